"""Work out from the headers which tensors of a base model a LoRA adapter changes, and how."""

import copy
import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mqtui.checkpoint.adapter_base import BITSANDBYTES_SUFFIX, Base
from mqtui.checkpoint.adapter_changes import Change
from mqtui.checkpoint.adapter_heads import update_vocabulary, with_task_head
from mqtui.checkpoint.adapter_overlay import Overlay, Target, unquantized_targets
from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG, AdapterSettings
from mqtui.checkpoint.allowed import model_files
from mqtui.checkpoint.descriptions import without_descriptions
from mqtui.checkpoint.digests import digests_of
from mqtui.checkpoint.files import CONFIG, read_shard
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.formats.compressed_tensors import STRAY_SCALES
from mqtui.text import one_line

ADAPTER_WEIGHTS = "adapter_model.safetensors"
GIVE_THE_ORIGINAL = 'If there is an unquantized release, give that: "BASE + ADAPTER".'


@dataclass(frozen=True, eq=False)
class Adapter:
    source: Source
    name: str
    """Its path, or its Hub id with any revision that was asked for."""
    changes: dict[str, Change]
    """By the name of the merged tensor."""

    @property
    def address(self) -> str:
        """The name with the commit, if it is on the Hub, so that it opens the same files again."""
        return "@".join(filter(None, (self.source.name, self.source.revision)))

    @cached_property
    def side_files(self) -> list[str]:
        """The tokenizer, chat template and settings that it was trained with. They replace the base's."""
        return sorted(model_files(self.source))

    def identity(self) -> str:
        """A hash that depends on the adapter's content but not its path. Local files are read for it."""
        digests = digests_of(self.source, (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *self.side_files))
        return hashlib.sha256(json.dumps(digests or self.address).encode()).hexdigest()


class Merged(NamedTuple):
    changes: dict[str, Change]
    tensors: dict[str, TensorInfo]
    config: dict[str, Any]
    is_decoded: bool
    """Whether the base was quantized, and the merged model is not."""
    problems: list[Problem]


def is_adapter(source: Source) -> bool:
    """A model with an adapter beside its weights does not count. Its plan asks which of the two is meant."""
    weights = (file for file in source.files if file.endswith(".safetensors") and "/" not in file)
    is_model = CONFIG in source.files and any(not file.startswith("adapter") for file in weights)
    return ADAPTER_CONFIG in source.files and not is_model


def merge_headers(base: Base, source: Source, settings: AdapterSettings) -> Merged:
    """If the adapter changes any quantized module, the whole base is decoded."""
    saved, config, stored = _read_header(source), copy.deepcopy(base.config), unquantized_targets(base)
    targets = with_task_head(base, stored, config, saved, settings) or stored
    heads = {}
    if (head := base.tied_head) and targets is stored:
        heads[f"{head.name}.weight"] = _tied_target(base, stored)
    overlay = Overlay(base, targets | heads, source, settings)
    overlay.add_all(saved)
    problems = [*_check_named_base(base, source, settings), *update_vocabulary(overlay, config)]
    is_decoded = any(change.quantized for change in overlay.changes.values())
    if is_decoded:
        problems.append(_decode_all(overlay))
        config = without_descriptions(config)
        tensors = {
            name: own.tensor for name, own in targets.items() if name.rpartition(".")[2] not in STRAY_SCALES
        }
    else:
        dropped = {own.module.name for name, own in stored.items() if name not in targets}
        kept = (module for name, module in base.modules.items() if name not in dropped)
        tensors = {tensor.name: tensor for module in kept for tensor in module.tensors.values()}
    tensors |= {name: change.merged_tensor(name) for name, change in overlay.changes.items()}
    return Merged(overlay.changes, tensors, config, is_decoded, problems)


def _tied_target(base: Base, targets: dict[str, Target]) -> Target:
    """The embedding's weight, as the head's."""
    assert base.tied_head
    embedding = base.tied_head.main_tensor.name.rpartition(".")[0]
    return targets[f"{embedding}.weight"]._replace(module=base.tied_head)


def _decode_all(overlay: Overlay) -> Problem:
    quantized = {name: own.module for name, own in overlay.targets.items() if own.is_quantized}
    for name, module in quantized.items():
        if fault := module.storage_fault:
            cause = f"mqtui cannot read {module.name} of {overlay.base.name}: {fault}."
            raise InputError(cause, GIVE_THE_ORIGINAL, code="module-unreadable", module=module.name)
        if not module.tied:
            overlay.change(name)
    label = next(iter(quantized.values())).label
    cause = f"{overlay.base.name} is quantized ({label}). It is decoded for the merge, and its error remains."
    return Problem(
        "warning", cause, GIVE_THE_ORIGINAL, code="adapter-base-quantized", where=overlay.base.name
    )


def _read_header(source: Source) -> list[TensorInfo]:
    if ADAPTER_WEIGHTS not in source.files:
        is_pickle = "adapter_model.bin" in source.files
        fault = "pickle weights, which can run code when read" if is_pickle else f"no {ADAPTER_WEIGHTS}"
        remedy = "Load it with PEFT and call save_pretrained." if is_pickle else "Download or save it again."
        raise InputError(f"{source.name} holds {fault}.", remedy, code="no-safetensors", where=source.name)
    tensors = read_shard(source, ADAPTER_WEIGHTS)
    if isinstance(tensors, Problem):
        raise InputError.of([replace(tensors, cause=f"In {one_line(source.name)}, {tensors.cause}")])
    if not tensors:
        cause = f"{ADAPTER_WEIGHTS} in {source.name} holds no tensors."
        raise InputError(cause, "Save the adapter again.", code="shard-damaged", where=ADAPTER_WEIGHTS)
    return tensors


def _check_named_base(base: Base, source: Source, settings: AdapterSettings) -> list[Problem]:
    named, _ = settings.base
    wanted, given = Path(named).name.lower(), base.name.lower()
    if wanted in given:
        return []
    cause = one_line(f"The adapter was trained on {named}, and is merged into {base.name}")
    stem = BITSANDBYTES_SUFFIX.sub("", wanted)
    is_original = stem != wanted and (stem.endswith(Path(given).name) or given.endswith(stem))
    if is_original or base.is_original:
        cause += ", from which that was quantized."
        remedy = one_line(f'To decode the quantized copy instead, give "{named} + {source.name}".')
        return [Problem("note", cause, remedy, code="adapter-original-base", where=source.name)]
    remedy = "Check that these are the same model."
    return [Problem("warning", f"{cause}.", remedy, code="adapter-other-base", where=source.name)]
