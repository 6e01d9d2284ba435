"""Where a whole model has room, and how to load it: with stock transformers wherever that loads it right."""

import re
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CONFIG, INDEX, SINGLE_SHARD
from mqtui.checkpoint.roles import Family, classify
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import empty_model, named_class, stock_config
from mqtui.engine.model.bindings import misfit
from mqtui.engine.model.runner import Runner
from mqtui.errors import InputError
from mqtui.plan.memory import Footprint
from mqtui.runtimes.verdicts import judge
from mqtui.text import names_text

STOCK, OWN = "transformers", "mqtui"
_MOST_EXCESS = 2  # times the stored weights; a smaller mismatch is harmless, and loading reports it
_CPU = torch.device("cpu")
_LEGACY_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")


class Placement(NamedTuple):
    device: torch.device
    loader: str
    reason: str | None
    """Why the loader is not the stock one."""
    is_streamed: bool = False
    """Whether it runs one block at a time. That can score a text, but is too slow to generate."""


def fits(checkpoint: Checkpoint, device: torch.device, *, packed: bool = False, copies: int = 1) -> bool:
    """Whether the device has room for the whole model now."""
    return copies * Footprint.of(checkpoint).running_bytes(packed=packed) <= memory_of(device).free_bytes


def placements(checkpoint: Checkpoint, device: torch.device) -> list[Placement]:
    """The ways to run a model for which there seems to be memory, with the best first."""
    if task_type_of(checkpoint) != "generator":  # only generating needs the whole model at once
        return [Placement(device, OWN, None, is_streamed=True)]
    loader, reason = _choose_loader(checkpoint)
    found = [Placement(device, loader, reason)] if fits(checkpoint, device) else []
    footprint = Footprint.of(checkpoint)
    can_pack = footprint.stored_bytes < footprint.dense_bytes and fits(checkpoint, device, packed=True)
    if device.type == "cuda":
        if can_pack:
            packed = "it fits the GPU only while its weights stay packed"
            found.append(Placement(device, OWN, reason or packed))
        if fits(checkpoint, _CPU):
            found.append(Placement(_CPU, loader, reason))
    if footprint.streaming_bytes() <= memory_of(device).free_bytes:
        found.append(Placement(device, OWN, "only one block at a time fits in memory", is_streamed=True))
    # Without a GPU, decoding for each use is no faster at scoring. But this one can generate.
    if device.type != "cuda" and can_pack and not fits(checkpoint, device):
        found.append(Placement(device, OWN, reason or "it fits only while its weights stay packed"))
    return list(dict.fromkeys(found))


def _choose_loader(checkpoint: Checkpoint) -> tuple[str, str | None]:
    if checkpoint.gguf:
        return OWN, None
    if checkpoint.adapter:
        return OWN, "its adapter is merged as it is read"
    if ADAPTER_CONFIG in checkpoint.source.files:
        return OWN, "transformers would add the adapter that lies beside it"
    verdict = judge(Inventory.stored(checkpoint), named=["transformers"])["transformers"]
    if checkpoint.declared.is_foreign or verdict.status in ("refuses", "loads wrong"):
        return OWN, f"transformers {verdict.status}: {verdict.findings[0].reason}"
    source = checkpoint.source
    if Path(source.name).is_file() or not {INDEX, SINGLE_SHARD} & source.files.keys():
        return OWN, "its files are not named as transformers expects"
    return STOCK, None


def require_fitting_config(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """transformers allocates all that a config describes, with default sizes, before it misses a weight."""
    try:
        with running(checkpoint):
            described = empty_model(checkpoint, trust_remote_code).num_parameters()
    except InputError:  # loading will tell whether transformers' own way fails too
        return
    stored = sum(prod(module.shape) for module in checkpoint.selectable.values())
    if described > _MOST_EXCESS * stored:
        raise InputError(
            f"The {CONFIG} of {checkpoint.name} describes {described:,} weights, but it holds {stored:,}.",
            "Check that the two belong together, and that the config gives every size.",
            code="tensors-do-not-fit-model",
            where=CONFIG,
        )


def load_whole(reader: Reader, loader: str, trust_remote_code: bool) -> PreTrainedModel:
    """With the stock loader, any missing or unexpected key is an error."""
    if loader == OWN:
        is_packed = reader.device.type != "cpu" or not fits(reader.checkpoint, reader.device)
        return Runner(reader, trust_remote_code).load_all(is_packed)
    checkpoint, device = reader.checkpoint, reader.device
    require_fitting_config(checkpoint, trust_remote_code)
    source = checkpoint.source
    for file in (*checkpoint.shards, *({INDEX, "generation_config.json"} & source.files.keys())):
        source.fetch(file)
    named = named_class(checkpoint)
    folder = source.fetch(CONFIG).parent
    # Given the config, transformers does not read config.json, where a byte-order mark would stop it.
    config = stock_config(checkpoint.model_type, checkpoint.config) if named else None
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
            cause = f"transformers {fault} {names_text(sorted(keys))}, so {checkpoint.name} would load wrong."
            raise misfit(cause, checkpoint.name)
    return model.eval()  # type: ignore[no-any-return]


def _is_never_loaded(checkpoint: Checkpoint, key: str) -> bool:
    """MTP blocks serve speculative decoding, which transformers' classes leave out."""
    return classify(key, False, Family.of(checkpoint.config)).mtp or bool(_LEGACY_BUFFERS.search(key))
