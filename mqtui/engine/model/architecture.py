"""What transformers supplies: a checkpoint's tokenizer, and its architecture with no weights in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.descriptions import without_descriptions
from mqtui.checkpoint.files import CONFIG, read_json
from mqtui.checkpoint.side_files import SideFiles, tokenizer_folder
from mqtui.engine.hardware.memory import is_out_of_memory
from mqtui.engine.model.experts import Experts, is_stacked
from mqtui.engine.model.gguf_tokenizer import gguf_tokenizer
from mqtui.errors import InputError, JobError, MqtuiError
from mqtui.text import error_text

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CHANGED_BY_ADAPTERS = ("vocab_size", "tie_word_embeddings")
_LEAST_WEIGHT_ELEMENTS: dict[Any, int] = {torch.empty: 2**20, torch.zeros: 2**26}
_ADD_TOKENIZER = "Put the model's tokenizer files beside its weights."


def named_class(checkpoint: Checkpoint) -> Any:
    """The class that config.json names, if it is one of transformers' own."""
    name = architecture_name(checkpoint)
    return getattr(transformers, name, None) if checkpoint.model_type in CONFIG_MAPPING else None


@contextmanager
def model_faults(
    name: str, remedy: str = "Check that this version of transformers supports the model."
) -> Iterator[None]:
    """Report a failure inside a model's own code as the job's."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MqtuiError | torch.AcceleratorError) or is_out_of_memory(error):
            raise
        cause = f"{name} does not load or run in transformers ({error_text(error)})."
        raise JobError(cause, remedy, code="model-does-not-run", where=name) from error


class _WithoutLargeTensors(TorchFunctionMode):
    """accelerate empties a parameter only once it has been allocated, and one layer's experts may not fit.

    Buffers must keep their values, so this goes by size. Tables of positions start as zeros, but are smaller.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if least := _LEAST_WEIGHT_ELEMENTS.get(function):
            placeholder = function(*args, **kwargs | {"device": "meta"})
            if placeholder.numel() >= least:
                return placeholder
        return function(*args, **kwargs)


def empty_model(
    checkpoint: Checkpoint,
    trust_remote_code: bool = False,
    *,
    to_generate: bool = True,
    dtype: torch.dtype | None = None,
) -> PreTrainedModel:
    """The model with its parameters on the meta device, and one linear layer per expert projection.

    A classifier or an embedding model is built as what it is, unless it is wanted `to_generate`.
    """
    dtype = dtype or FLOAT_DTYPES[checkpoint.float_dtype]
    try:
        config, named = _config(checkpoint, trust_remote_code), named_class(checkpoint)
        with init_empty_weights(include_buffers=False), _WithoutLargeTensors():
            model: PreTrainedModel
            if named and (named.can_generate() or not to_generate):
                model = named._from_config(config, dtype=dtype)
            else:
                auto_class = AutoModelForCausalLM if to_generate else _auto_class(checkpoint)
                model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except MqtuiError:
        raise
    except Exception as error:  # a config can break a model's constructor in any way
        purpose = " as a text generator" if to_generate else ""
        raise InputError(
            f"transformers cannot build {checkpoint.name}{purpose} ({error_text(error)}).",
            f"Check its {CONFIG}, or upgrade transformers.",
            code="model-cannot-be-built",
            where=CONFIG,
        ) from error
    for name, module in list(model.named_modules()):
        if is_stacked(module):
            model.set_submodule(name, Experts(module))
    has_pooler = any("pooler." in name for name in checkpoint.tensors)
    if not has_pooler and getattr(model, "pooler", None) is not None:
        model.register_module("pooler", None)  # embedding models never use it, and are often saved without
    if settings := not checkpoint.gguf and read_json(checkpoint.source, "generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(settings)
    model.eval().requires_grad_(False)
    return model


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    if checkpoint.gguf:
        return gguf_tokenizer(checkpoint.gguf.header.keys, checkpoint.name)
    folder = tokenizer_folder(checkpoint)
    config = _config(checkpoint, trust_remote_code)
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise _no_tokenizer(checkpoint, f" that loads ({error_text(error)})") from error
    # Given no files, transformers builds some families' tokenizers with special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise _no_tokenizer(checkpoint)
    return tokenizer  # type: ignore[no-any-return]


def _no_tokenizer(checkpoint: Checkpoint, detail: str = "") -> InputError:
    cause = f"{checkpoint.name} has no tokenizer{detail}."
    return InputError(cause, _ADD_TOKENIZER, code="no-tokenizer", where=checkpoint.name)


def stock_config(model_type: str, settings: dict[str, Any]) -> PreTrainedConfig:
    """As transformers would read it from a file, where infinity is spelled {"__float__": "Infinity"}."""
    decoded = json.loads(
        json.dumps(settings),
        object_hook=lambda table: float(table["__float__"]) if table.keys() == {"__float__"} else table,
    )
    return CONFIG_MAPPING[model_type].from_dict(decoded)


def _config(checkpoint: Checkpoint, trust_remote_code: bool) -> PreTrainedConfig:
    settings = without_descriptions(checkpoint.config)
    config: PreTrainedConfig
    if checkpoint.model_type in CONFIG_MAPPING:
        config = stock_config(checkpoint.model_type, settings)
    elif "auto_map" not in settings:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {checkpoint.model_type!r} "
            f"of {checkpoint.name}, so it cannot be run.",
            "Upgrade transformers.",
            code="unknown-model-type",
            where=CONFIG,
        )
    elif trust_remote_code:
        SideFiles(checkpoint).fetch()
        config = AutoConfig.from_pretrained(checkpoint.source.fetch(CONFIG).parent, trust_remote_code=True)
        config.update({key: settings[key] for key in settings.keys() & _CHANGED_BY_ADAPTERS})
    else:
        raise InputError(
            f"Running {checkpoint.name} means running the Python code that comes with it.",
            "Read that code, then choose to trust it.",
            code="untrusted-code",
            where=checkpoint.name,
            options=("trust_remote_code",),
        )
    return config


def architecture_name(checkpoint: Checkpoint) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _auto_class(checkpoint: Checkpoint) -> Any:
    """The one under which a model's own code offers the class that config.json names."""
    offered = checkpoint.config.get("auto_map") or {}
    names = [
        name for name, target in offered.items() if str(target).endswith(f".{architecture_name(checkpoint)}")
    ]
    if not names or "AutoModelForCausalLM" in names:
        return AutoModelForCausalLM
    return getattr(transformers, names[0])
