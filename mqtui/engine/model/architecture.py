"""What transformers supplies: a checkpoint's tokenizer, and its architecture with no weights in it."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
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
from mqtui.checkpoint.declared import CONFIG_KEYS
from mqtui.checkpoint.files import CONFIG, read_json
from mqtui.checkpoint.side_files import side_files
from mqtui.engine.model.experts import Experts, is_bank
from mqtui.errors import InputError

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def empty_model(checkpoint: Checkpoint, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model with its parameters on the meta device, and one linear layer per expert projection."""
    dtype = FLOAT_DTYPES[checkpoint.float_dtype]
    try:
        config = _config(checkpoint, trust_remote_code)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with init_empty_weights(include_buffers=False):
            model: PreTrainedModel
            if named and checkpoint.model_type in CONFIG_MAPPING and named.can_generate():
                model = named._from_config(config, dtype=dtype)
            else:
                model = AutoModelForCausalLM.from_config(
                    config, dtype=dtype, trust_remote_code=trust_remote_code
                )
    except InputError:
        raise
    except Exception as error:  # a config can break a model's constructor in any way
        raise InputError(
            f"transformers cannot build {checkpoint.name} as a text generator: {_first_line(error)}. "
            f"Check its {CONFIG}, or upgrade transformers."
        ) from error
    for name, module in list(model.named_modules()):
        if is_bank(module):
            model.set_submodule(name, Experts(module))
    if settings := read_json(checkpoint.source, "generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(settings)
    model.eval().requires_grad_(False)
    return model


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    folder = _fetch_side_files(checkpoint)
    config = _config(checkpoint, trust_remote_code)
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise InputError(
            f"{checkpoint.name} has no tokenizer that loads: {_first_line(error)}. "
            "Put the model's tokenizer files beside its weights."
        ) from error
    # Given no files, transformers builds some families' tokenizers with special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(
            f"{checkpoint.name} has no tokenizer. Put the model's tokenizer files beside its weights."
        )
    return tokenizer  # type: ignore[no-any-return]


def _config(checkpoint: Checkpoint, trust_remote_code: bool) -> PreTrainedConfig:
    settings = copy.deepcopy(checkpoint.config)
    for table in (settings, settings.get("text_config") or {}):
        for key in CONFIG_KEYS:
            table.pop(key, None)
    config: PreTrainedConfig
    if checkpoint.model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[checkpoint.model_type].from_dict(settings)
    elif "auto_map" not in settings:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {checkpoint.model_type!r} "
            f"of {checkpoint.name}, so it cannot be run. Upgrade transformers."
        )
    elif trust_remote_code:
        config = AutoConfig.from_pretrained(_fetch_side_files(checkpoint), trust_remote_code=True)
    else:
        raise InputError(
            f"Running {checkpoint.name} means running the Python code that comes with it. "
            "Read that code, then pass --trust-remote-code."
        )
    return config


def _fetch_side_files(checkpoint: Checkpoint) -> Path:
    for file in side_files(checkpoint.source):
        checkpoint.source.fetch(file)
    return checkpoint.source.fetch(CONFIG).parent


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
