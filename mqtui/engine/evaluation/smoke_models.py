"""Load a checkpoint for a smoke test: with stock transformers wherever that would load it right."""

import contextlib
import copy
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CONFIG, INDEX, SINGLE_SHARD
from mqtui.checkpoint.roles import text_config
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.hardware.memory import is_out_of_memory, memory_of
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.loader import load_model
from mqtui.errors import JobError, MqtuiError
from mqtui.plan.memory import Footprint
from mqtui.runtimes.subject import Subject
from mqtui.runtimes.verdicts import judge
from mqtui.text import error_text, names_text, size_text

STOCK, OWN = "transformers", "mqtui"
_CPU = torch.device("cpu")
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


class Placement(NamedTuple):
    device: torch.device
    loader: str
    reason: str | None
    """Why the loader is not the stock one."""


def placements(checkpoint: Checkpoint, device: torch.device) -> list[Placement]:
    """The ways to run a model that there seems to be memory for, best first."""
    footprint, found = Footprint.of(checkpoint), []
    loader, reason = _choose_loader(checkpoint)
    free_bytes = memory_of(device).free_bytes
    if footprint.running_bytes() <= free_bytes:
        found.append(Placement(device, loader, reason))
    if device.type == "cuda":
        is_packed = footprint.stored_bytes < footprint.dense_bytes
        if is_packed and footprint.running_bytes(packed=True) <= free_bytes:
            found.append(
                Placement(device, OWN, reason or "it fits the GPU only while its weights stay packed")
            )
        if footprint.running_bytes() <= memory_of(_CPU).free_bytes:
            found.append(Placement(_CPU, loader, reason))
    return list(dict.fromkeys(found))


def shortage(checkpoint: Checkpoint, device: torch.device) -> str:
    """Why there is no placement."""
    needed, free = Footprint.of(checkpoint).running_bytes(), memory_of(device).free_bytes
    return f"it needs {size_text(needed)} of memory and {size_text(free)} is free"


def _choose_loader(checkpoint: Checkpoint) -> tuple[str, str | None]:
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
    except Exception as error:
        if isinstance(error, MqtuiError | torch.AcceleratorError) or is_out_of_memory(error):
            raise
        raise JobError(
            f"{checkpoint.name} does not load or run in transformers ({error_text(error)}).",
            "Check that this version of transformers supports the model.",
            code="model-does-not-run",
        ) from error


def load(checkpoint: Checkpoint, loader: str, hardware: Hardware, trust_remote_code: bool) -> PreTrainedModel:
    device = hardware.device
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
        use_kernels=False,  # on CUDA it would otherwise download kernels from the Hub, and run them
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
