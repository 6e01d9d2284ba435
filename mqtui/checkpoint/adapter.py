"""Work out from the headers which tensors of a base model a LoRA adapter changes, and how."""

import copy
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG, AdapterSettings, unsupported
from mqtui.checkpoint.allowed import model_files
from mqtui.checkpoint.digests import digests_of
from mqtui.checkpoint.files import CONFIG, read_shard
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.renames import WRAPPERS, runtime_names
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS, text_config, text_tables
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.formats.tensors import DENSE, FLOAT_DTYPES, tensor_bytes
from mqtui.text import names_text, one_line

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_WRAPPED = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
_FACTOR = re.compile(
    r"(.+)\.lora_(?:(?:embedding_)?(A|B)(?:\.weight)?|(B)\.(bias)|magnitude_vector(?:\.weight)?)"
)


@dataclass(frozen=True)
class Change:
    """The merged tensor is `(saved or base) + scaling * up @ down`. All but `base` lie in the adapter."""

    base: TensorInfo
    saved: TensorInfo | None = None
    down: TensorInfo | None = None
    """LoRA's A, [rank, in]. A bias has no A, because its `up` is the whole difference."""
    up: TensorInfo | None = None
    """LoRA's B, [out, rank]."""
    magnitude: TensorInfo | None = None
    """DoRA rescales each output's weights to this norm."""
    scaling: float = 1.0
    kind: str = "linear"
    """An embedding and a conv1d are stored as [in, out]."""

    @property
    def is_transposed(self) -> bool:
        return self.kind in ("embedding", "conv1d")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.saved or self.base).shape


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


class Base(NamedTuple):
    name: str
    config: dict[str, Any]
    modules: Mapping[str, Module]
    tied_head: Module | None


class Merged(NamedTuple):
    changes: dict[str, Change]
    tensors: dict[str, TensorInfo]
    """The changed tensors with their merged shapes. They keep the base's offsets, and so its order."""
    config: dict[str, Any]
    problems: list[Problem]


def is_adapter(source: Source) -> bool:
    """A model with an adapter beside its weights does not count. Its plan asks which of the two is meant."""
    weights = (file for file in source.files if file.endswith(".safetensors") and "/" not in file)
    is_model = CONFIG in source.files and any(not file.startswith("adapter") for file in weights)
    return ADAPTER_CONFIG in source.files and not is_model


def merge_headers(base: Base, source: Source, settings: AdapterSettings) -> Merged:
    overlay = _Overlay(base, source, settings)
    overlay.add_all(_read_header(source))
    config = copy.deepcopy(base.config)
    problems = [*_check_named_base(base, source, settings), *overlay.update_head(config)]
    tensors = {}
    for name, change in overlay.changes.items():
        overlay.check_shapes(name, change)
        size_bytes = tensor_bytes(change.base.dtype, change.shape)
        tensors[name] = change.base._replace(name=name, shape=change.shape, size_bytes=size_bytes)
    return Merged(overlay.changes, tensors, config, problems)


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
    named = settings.base_model_name_or_path
    if not named or Path(named).name.lower() in base.name.lower():
        return []
    cause = one_line(f"The adapter was trained on {named}, and is merged into {base.name}.")
    remedy = "Check that these are the same model."
    return [Problem("warning", cause, remedy, code="adapter-other-base", where=source.name)]


def _unwrapped(name: str) -> str:
    """The name without the wrapper modules, which differ between a loaded model and its checkpoint."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS and part != "vision_model")


class _Overlay:
    def __init__(self, base: Base, source: Source, settings: AdapterSettings) -> None:
        self._base, self._source, self._settings = base, source, settings
        self._modules = dict(base.modules) | ({base.tied_head.name: base.tied_head} if base.tied_head else {})
        self._by_unwrapped_name: dict[str, set[str]] = defaultdict(set)
        for name in self._modules:
            for alias in (name, *runtime_names(name, str(base.config.get("model_type")))):
                self._by_unwrapped_name[_unwrapped(alias)].add(name)
        self._copied: set[str] = set()
        self._resizable: set[str] = set()
        self.changes: dict[str, Change] = {}

    def add_all(self, tensors: list[TensorInfo]) -> None:
        missing = [owner for tensor in tensors if (owner := self._add(tensor))]
        if missing:
            raise self._misfit(f"the model has no {names_text(dict.fromkeys(missing), 3)}")

    def _add(self, tensor: TensorInfo) -> str | None:
        """Record the change. If the base lacks the tensor's target, return that target's name instead."""
        if ".original_module." in tensor.name:  # saved beside the trained copy that replaces it
            return None
        key = _WRAPPED.sub(".", tensor.name.removeprefix("base_model.model."))
        parts: dict[str, Any]
        if factor := _FACTOR.fullmatch(key):
            owner, parameter = factor[1], factor[4] or "weight"
            part = {"A": "down", "B": "up", None: "magnitude"}[factor[2] or factor[3]]
            parts = {part: tensor, "scaling": self._settings.scaling(owner)}
            if part == "down" and tensor.shape[:1] != (rank := self._settings.rank(owner),):
                raise self._misfit(f"{key} is {list(tensor.shape)}, but its config gives the rank {rank}")
        elif ".lora_" in key:
            raise unsupported(self._source, f"holds {one_line(key)}")
        else:
            (owner, _, parameter), parts = key.rpartition("."), {"saved": tensor}
        found = {owner} & self._modules.keys() or self._by_unwrapped_name.get(_unwrapped(owner), set())
        if len(found) != 1:
            return owner or key
        module = self._modules[min(found)]
        if module.layout != DENSE:
            raise InputError(
                f"The adapter changes {module.name}, which {self._base.name} holds as {module.label}.",
                "Merge it into the unquantized release: give that as the model, beside the adapter.",
                code="adapter-base-quantized",
                module=module.name,
            )
        if parameter not in module.tensors:
            return f"{owner}.{parameter}"
        base = module.tensors[parameter]
        if module.is_stacked or (factor and len(base.shape) > 2):
            raise unsupported(self._source, f"changes {module.name}, a stack of experts or a convolution")
        if not {tensor.dtype, base.dtype} <= FLOAT_DTYPES.keys() and (factor or tensor.dtype != base.dtype):
            raise unsupported(self._source, f"holds {one_line(key)} as {tensor.dtype}")
        name = f"{module.name}.weight" if module.tied else base.name
        kind = "embedding" if ".lora_embedding_" in key else module.kind
        known = self.changes.get(name) or Change(base, kind=kind)
        self.changes[name] = replace(known, **parts, kind="embedding" if kind == "embedding" else known.kind)
        if self._settings.copies(owner):
            self._copied.add(name)
        return None

    def update_head(self, config: dict[str, Any]) -> list[Problem]:
        """Update the config if training has grown the vocabulary or untied the head from the embedding."""
        heads = [module for module in self._modules.values() if module.role == "lm_head"]
        embeddings = [
            module
            for name, module in self._modules.items()
            if name.rpartition(".")[2] in TOKEN_EMBEDDINGS and not module.place.mtp
        ]
        pair = {
            f"{module.name}.weight": module
            for module in (*embeddings[:1], *heads[:1])
            if "weight" in module.tensors and len(module.shape) == 2
        }
        if not pair.keys() & self.changes.keys():
            return []
        self._resizable = {*pair, *(f"{head.name}.bias" for head in heads)}
        is_tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))
        unties = len(pair) == 2 and bool(self._base.tied_head or is_tied) and self._share_or_untie(pair)
        sizes = {
            (self.changes[name].shape if name in self.changes else module.shape)[0]
            for name, module in pair.items()
            if name in self.changes or not module.tied
        }
        is_resized = sizes != {module.shape[0] for module in pair.values()}
        if is_resized and len(sizes) > 1:
            raise self._misfit(f"its embedding and head would have {min(sizes):,} and {max(sizes):,} tokens")
        for table in text_tables(config):
            table |= {"vocab_size": max(sizes)} if is_resized and "vocab_size" in table else {}
            table |= {"tie_word_embeddings": False} if unties else {}
        cause = "The adapter was trained with a head that differs from the embedding, so both are stored."
        return [Problem("note", cause, code="adapter-unties-head", module=heads[0].name)] if unties else []

    def _share_or_untie(self, pair: dict[str, Module]) -> bool:
        """Return whether head and embedding differed in training, in which case both must be stored."""
        embedding, head = pair
        own = {name: self.changes.get(name) or Change(module.main_tensor) for name, module in pair.items()}
        saved = (change.saved for name, change in own.items() if name not in self._copied)
        shared = next(filter(None, saved), None)
        own = {name: replace(change, saved=change.saved or shared) for name, change in own.items()}
        if self._settings.ensure_weight_tying:
            differ = embedding not in self.changes
        else:
            differ = any(name in self._copied or change.up for name, change in own.items())
        if not differ:
            own[head] = replace(own[embedding], base=own[head].base)
        self.changes |= own
        if pair[head].tied and not differ:
            del self.changes[head]
        return differ

    def check_shapes(self, name: str, change: Change) -> None:
        fixed = slice(1 if name in self._resizable else 0, None)
        if change.shape[fixed] != change.base.shape[fixed] or len(change.shape) != len(change.base.shape):
            raise self._misfit(f"{name} is {list(change.shape)} in it, but {list(change.base.shape)} there")
        if not (change.up or change.down or change.magnitude):
            return
        wanted: list[tuple[int, ...] | None]
        if len(change.shape) == 1:
            wanted = [change.shape, None, None]
        else:
            outputs, inputs = change.shape[::-1] if change.is_transposed else change.shape
            rank = change.down.shape[0] if change.down else self._settings.r
            wanted = [(outputs, rank), (rank, inputs), (outputs,) if self._settings.use_dora else None]
        parts = {"lora_B": change.up, "lora_A": change.down, "magnitude": change.magnitude}
        for (label, part), shape in zip(parts.items(), wanted, strict=True):
            if (part and part.shape) != shape:
                found, needed = list(part.shape) if part else "missing", list(shape) if shape else "none"
                raise self._misfit(f"the {label} of {name} is {found}, where the model needs {needed}")

    def _misfit(self, fault: str) -> InputError:
        return InputError(
            one_line(f"The adapter {self._source.name} does not fit {self._base.name}: {fault}."),
            "Give the model that it was trained on, and an intact copy of the adapter.",
            code="adapter-does-not-fit",
            where=self._source.name,
        )
