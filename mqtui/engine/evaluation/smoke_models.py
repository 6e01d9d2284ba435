"""Load a checkpoint for a smoke test: with stock transformers wherever that would load it right."""

import contextlib
import copy
import io
import re
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CONFIG, INDEX, SINGLE_SHARD
from mqtui.checkpoint.roles import text_config
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.loader import load_model
from mqtui.errors import JobError, MqtuiError
from mqtui.formats.tensors import DTYPE_BITS
from mqtui.runtimes.subject import Subject
from mqtui.runtimes.verdicts import judge
from mqtui.text import names_text, size_text

STOCK, OWN = "transformers", "mqtui"
_HEADROOM = 1.3  # for activations, and for weights that exist twice while they are decoded
_LEGACY_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")


def why_not_a_generator(checkpoint: Checkpoint, trust_remote_code: bool) -> str | None:
    config = checkpoint.config
    if not checkpoint.model_type:
        return "there is no config.json that names the architecture"
    if checkpoint.model_type not in CONFIG_MAPPING:
        if "auto_map" not in config:
            return f"transformers does not know the model type {checkpoint.model_type!r}"
        return (
            None
            if trust_remote_code
            else "the model comes with its own code, which needs --trust-remote-code"
        )
    named = _named_class(checkpoint)
    takes_text = named and named.can_generate() and named.main_input_name == "input_ids"
    if not takes_text and (
        named or type(CONFIG_MAPPING[checkpoint.model_type]()) not in AutoModelForCausalLM._model_mapping
    ):
        return f"{named.__name__ if named else checkpoint.model_type} is not a text generator"
    return None


def _named_class(checkpoint: Checkpoint) -> Any:
    names = checkpoint.config.get("architectures")
    return getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None


def choose_loader(checkpoint: Checkpoint, device: torch.device) -> tuple[str | None, str | None]:
    """The loader and why it is not the stock one; or no loader, and why none will do."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    weights = sum(prod(module.shape) for module in checkpoint.modules.values())
    dense_bytes = weights * DTYPE_BITS[checkpoint.float_dtype] // 8
    if dense_bytes * _HEADROOM > free:
        if device.type == "cuda" and checkpoint.size_bytes * _HEADROOM <= free:
            return OWN, "it fits the GPU only while its weights stay packed"
        return (
            None,
            f"it needs {size_text(int(dense_bytes * _HEADROOM))} of memory and {size_text(free)} is free",
        )
    verdict = judge(Subject.stored(checkpoint))["transformers"]
    if checkpoint.declared.is_foreign or verdict.status in ("refuses", "loads wrong"):
        return OWN, f"transformers {verdict.status}: {verdict.findings[0].reason}"
    source = checkpoint.source
    if Path(source.name).is_file() or not {INDEX, SINGLE_SHARD} & source.files.keys():
        return OWN, "its files are not named as transformers expects"
    return STOCK, None


@contextlib.contextmanager
def running(checkpoint: Checkpoint) -> Iterator[None]:
    """Report any failure of the model's code as the job's, and silence the libraries' own bars and logs."""
    transformers.logging.set_verbosity_error()
    try:
        with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            yield
    except (MqtuiError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise JobError(f"{checkpoint.name} does not load or run in transformers ({cause}).") from error


def load(checkpoint: Checkpoint, loader: str, hardware: Hardware, trust_remote_code: bool) -> PreTrainedModel:
    device = hardware.devices[0]
    if loader == OWN:
        reader = Reader(checkpoint, hardware.backend, device)
        return load_model(checkpoint, reader, device, trust_remote_code=trust_remote_code)
    source = checkpoint.source
    for file in (*checkpoint.shards, *({INDEX, "generation_config.json"} & source.files.keys())):
        source.fetch(file)
    named = _named_class(checkpoint) if checkpoint.model_type in CONFIG_MAPPING else None
    folder = source.fetch(CONFIG).parent
    # Given the config, transformers does not read config.json, where a byte-order mark would stop it.
    config = (
        CONFIG_MAPPING[checkpoint.model_type].from_dict(copy.deepcopy(checkpoint.config)) if named else None
    )
    model_class: Any = named or AutoModelForCausalLM
    model, report = model_class.from_pretrained(
        folder,
        config=config,
        dtype="auto",
        device_map={"": device},
        output_loading_info=True,
        **({} if named else {"trust_remote_code": trust_remote_code}),
    )
    unexpected = [key for key in report["unexpected_keys"] if not _is_never_loaded(checkpoint, key)]
    for keys, fault in ((report["missing_keys"], "finds no weights for"), (unexpected, "has no use for")):
        if keys:
            raise JobError(
                f"transformers {fault} {names_text(sorted(keys))}, so {checkpoint.name} would load wrong."
            )
    return model.eval()  # type: ignore[no-any-return]


def _is_never_loaded(checkpoint: Checkpoint, key: str) -> bool:
    """MTP blocks serve speculative decoding, which transformers' classes leave out."""
    layer = re.search(r"layers\.(\d+)\.", key)
    text = text_config(checkpoint.config)
    past_the_end = (
        layer and text.get("num_nextn_predict_layers") and int(layer[1]) >= text["num_hidden_layers"]
    )
    return bool(past_the_end or re.search(r"(^|\.)mtp", key) or _LEGACY_BUFFERS.search(key))
