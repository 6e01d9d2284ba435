"""Open a checkpoint: fold its tensors into modules, each with a role and a stored scheme."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from mqtui.checkpoint.adapter import Adapter, is_adapter, merge_headers
from mqtui.checkpoint.adapter_base import Base, is_quantized_from, possible_originals
from mqtui.checkpoint.adapter_settings import read_settings
from mqtui.checkpoint.addresses import PLUS, open_source, split_adapter
from mqtui.checkpoint.allowed import model_files
from mqtui.checkpoint.declared import Declared, parse_declared
from mqtui.checkpoint.descriptions import find_description
from mqtui.checkpoint.files import CONFIG, read_json, read_tensors
from mqtui.checkpoint.folding import fold_modules
from mqtui.checkpoint.gguf.files import gguf_model, model_name
from mqtui.checkpoint.gguf.model import GgufModel, open_model
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings, text_config, without_expert
from mqtui.checkpoint.sizes import check_sizes
from mqtui.checkpoint.sources import Source
from mqtui.checkpoint.stacked_experts import unstack
from mqtui.checkpoint.strays import check_strays
from mqtui.errors import InputError, MqtuiError, Problem, errors_in, require_no_errors
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.preset.model import expand
from mqtui.preset.selectors import match_names
from mqtui.text import names_text, natural_key, one_line

ModuleSet = tuple[Module, ...]
"""One projection of all the like experts of a layer, or any other module alone. Planning goes by
module sets, which keeps it quick on tens of thousands of experts."""


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    source: Source
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    modules: dict[str, Module]
    """The modules as stored, so a stacked tensor of experts is one module and a tied head is absent."""
    stored_sets: list[ModuleSet]
    """The same modules, with the identically stored experts of each projection in one tuple."""
    matching: Matching
    tied_head: Module | None
    file_problems: tuple[Problem, ...]
    """What is wrong with the files, or between them. `declared` has the problems of the description."""
    adapter: Adapter | None = None
    """With one, `config`, `tensors` and `modules` are as merged, and `source` holds only the base's files."""
    gguf: GgufModel | None = None
    """For a GGUF file, `config` and `tensors` are as transformers would have them."""
    _selections: dict[str, set[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The text that opens this checkpoint again, together with the source's revision."""
        return self.source.name + (PLUS + self.adapter.name if self.adapter else "")

    @property
    def address(self) -> str:
        """`name`, with an adapter on the Hub pinned to its commit."""
        return self.source.name + (PLUS + self.adapter.address if self.adapter else "")

    @property
    def short_name(self) -> str:
        """The name for titles and file names. With an adapter, it is the adapter's."""
        return model_name((self.adapter or self).source.name).removesuffix(".safetensors")

    @property
    def container(self) -> str:
        """The name of the container that checks it, which for any safetensors is compressed-tensors."""
        return GGUF if self.gguf else COMPRESSED_TENSORS

    @property
    def preset_keys(self) -> dict[str, str | None]:
        """The preset keys that name exactly this checkpoint."""
        adapter = self.adapter.address if self.adapter else None
        return {"model": self.source.name, "revision": self.source.revision, "adapter": adapter}

    def adapted(self, adapter: str | Path | None, folder: Path = Path()) -> "Checkpoint":
        """With this adapter merged in, if one is given. A relative path starts at `folder`."""
        if adapter is None or (self.adapter and adapter in (self.adapter.name, self.adapter.address)):
            return self
        with _reporting_os_errors(adapter):
            source = open_source(str(adapter), None, folder)
            if self.adapter is None:
                return _merge(self, source, is_pinned=str(adapter).strip() != source.name)
        if (source.name, source.revision) == (self.adapter.source.name, self.adapter.source.revision):
            return self
        raise InputError(
            f"{self.name} has an adapter already, and {source.name} is a second one.",
            "Name the base as the model, and one adapter.",
            code="two-adapters",
            where="adapter",
        )

    @property
    def source_problems(self) -> tuple[Problem, ...]:
        """Why it can be run and inspected, but nothing can be made from it."""
        cause = f"{self.name} is a GGUF file, which mqtui can inspect, run and compare, but not quantize."
        remedy = "Name the safetensors model that it was made from."
        return (Problem("error", cause, remedy, code="gguf-source", where=self.name),) if self.gguf else ()

    @property
    def declared(self) -> Declared:
        return self.matching.declared

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @property
    def stored_tensors(self) -> Collection[TensorInfo]:
        """The tensors as the files name them."""
        return self.gguf.header.tensors if self.gguf else self.tensors.values()

    @cached_property
    def shards(self) -> list[str]:
        if self.adapter:
            return sorted({file for tensor in self.stored_tensors for file in self.files_of(tensor)})
        return sorted(set(map(attrgetter("file"), self.stored_tensors)))

    def files_of(self, tensor: TensorInfo) -> set[str]:
        """The source's files that are read for a tensor. A decoded one may have its scales elsewhere."""
        change = self.adapter.changes.get(tensor.name) if self.adapter else None
        parts = change.quantized.tensors.values() if change and change.quantized else ()
        return {tensor.file, *(part.file for part in parts)}

    @cached_property
    def side_files(self) -> set[str]:
        """The source's tokenizer, settings and code. Finding them parses files, so it is done once."""
        return set() if self.gguf else model_files(self.source)

    @property
    def size_bytes(self) -> int:
        return sum(self.source.files[file] for file in self.shards)

    @cached_property
    def float_dtype(self) -> str:
        """The dtype that the model runs in. Scales have it too, unless their format dictates another."""
        text = text_config(self.config)
        named = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
        sizes = dict.fromkeys(FLOAT_DTYPES, 0)
        for own in self.stored_sets:
            if not own[0].scheme and (weight := own[0].tensors.get("weight")) and weight.dtype in sizes:
                sizes[weight.dtype] += weight.size_bytes * len(own)
        configured = named.get(str(text.get("dtype") or text.get("torch_dtype")))
        return configured or max(sizes, key=sizes.__getitem__)

    @cached_property
    def module_sets(self) -> list[ModuleSet]:
        """Everything a preset can decide on, in natural order, with experts unstacked and any tied head."""
        module_sets: list[ModuleSet] = [(self.tied_head,)] if self.tied_head else []
        for own in self.stored_sets:
            unstacked = unstack(own[0], self.modules, self.model_type) if own[0].is_stacked else []
            module_sets += unstacked or [own]
        return sorted(module_sets, key=lambda module_set: natural_key(module_set[0].name))

    @cached_property
    def module_set_names(self) -> list[frozenset[str]]:
        return [frozenset([module.name for module in module_set]) for module_set in self.module_sets]

    @cached_property
    def layer_count(self) -> int:
        """The number of layers in the language model, not counting MTP blocks and vision towers."""
        places = (module_set[0].place for module_set in self.module_sets)
        layers = (place.layer for place in places if place.role not in (None, "vision") and not place.mtp)
        return 1 + max((layer for layer in layers if layer is not None), default=-1)

    @cached_property
    def selectable(self) -> dict[str, Module]:
        """The modules of `module_sets` by name."""
        return {module.name: module for module_set in self.module_sets for module in module_set}

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.selectable.keys() | self.modules.keys())

    def named_by(self, selector: str) -> set[str]:
        """The module names that a name, glob or regex matches. A stacked tensor stands for its experts."""
        if selector not in self._selections:
            names = match_names(selector, self._names)
            for module_set in self.module_sets:
                if module_set[0].slice and module_set[0].slice.stacked.name in names:
                    names.update(module.name for module in module_set)
            self._selections[selector] = names
        return self._selections[selector]

    def fused_set(self, module: Module) -> list[Module]:
        """The module with the siblings that servers join it to."""
        return [self.selectable[name] for name in fused_siblings(module.name) if name in self.selectable]


def module_set_name(module_set: ModuleSet) -> str:
    """The first module's name, with `*` for the expert where there are several."""
    name = module_set[0].name
    return without_expert(name).replace(".experts.0.", ".experts.*.") if len(module_set) > 1 else name


def module_sets_text(module_sets: Iterable[ModuleSet]) -> str:
    return _names_text(tuple(map(module_set_name, module_sets)))


_names_text = lru_cache(maxsize=64)(names_text)  # most problems recur each time a preset is edited


def open_checkpoint(
    source: str | Path,
    revision: str | None = None,
    *,
    folder: Path = Path(),
    adapter: str | Path | None = None,
) -> Checkpoint:
    """Read a folder, a `.safetensors` or GGUF file, a Hub id or a Hub URL, from its headers alone.

    A PEFT adapter opens as its base with the adapter merged in, and so does `BASE + ADAPTER`.
    Damaged shards do not raise: they are in `file_problems`, and the rest can still be looked at.
    """
    text, joined = split_adapter(str(source), folder)
    with _reporting_os_errors(source):
        files = open_source(text, revision, folder)
        if is_adapter(files):
            base, is_pinned = _named_base(files), bool(revision) or text.strip() != files.name
            checkpoint = _merge(base, files, is_pinned, _original_of(base))
        else:
            checkpoint = _read(files)
    return checkpoint.adapted(joined, folder).adapted(adapter, folder)


@contextmanager
def _reporting_os_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename or source} cannot be read: {error.strerror}."
        raise InputError(cause, "Check it.", code="source-unreadable", where=str(source)) from None


def _read(files: Source) -> Checkpoint:
    if first := gguf_model(files):
        model = open_model(files, first)
        folded = fold_modules(files, model.config, Declared(), model.tensors)
        return Checkpoint(files, model.config, model.tensors, *folded, tuple(model.problems), gguf=model)
    config = read_json(files, CONFIG)
    description, problems = find_description(files, config)
    declared = parse_declared(description)
    tensors, damage = read_tensors(files)
    folded = fold_modules(files, config, declared, tensors)
    # After a missing shard or an unknown format, these checks would only report its consequences.
    if not errors_in((*damage, *declared.problems)):
        problems += (*check_strays(folded.stored_sets, declared), *check_sizes(config, folded.stored_sets))
    return Checkpoint(files, config, tensors, *folded, (*damage, *problems))


def _named_base(adapter: Source) -> Checkpoint:
    """PEFT records the base as training named it, so a relative path is tried from each parent folder."""
    named, revision = read_settings(adapter).base
    starts = (Path(), *Path(adapter.name).parents) if adapter.revision is None else ()
    folder = next((start for start in starts if os.path.isfile(expand(named, start) / CONFIG)), Path())  # noqa: PTH113
    fault = "names no base"
    revision = None if os.path.exists(expand(named, folder)) else revision  # noqa: PTH110
    try:
        if named and not is_adapter(base := open_source(named, revision, folder)):
            return _read(base)
    except InputError as error:
        if error.code != "source-not-found":
            raise
        fault = f"was trained on {one_line(named)}, which is not found"
    raise InputError(
        f"The adapter {adapter.name} {fault}.",
        f'Name the base too: "BASE{PLUS}{adapter.name}", or model and adapter in a preset.',
        code="adapter-base-not-found",
        where=adapter.name,
    )


def _original_of(copy: Checkpoint) -> Checkpoint | None:
    """A LoRA that was trained on a bitsandbytes copy is usually merged into the model that was copied."""
    for name in possible_originals(copy.source) if copy.declared.method == "bitsandbytes" else ():
        with suppress(MqtuiError):  # it may be gated or gone, and the copy still serves
            original = _read(open_source(name))
            is_whole = not errors_in((*original.file_problems, *copy.file_problems))
            if is_whole and is_quantized_from(_as_base(copy), _as_base(original)):
                return original
    return None


def _as_base(model: Checkpoint, is_original: bool = False) -> Base:
    return Base(model.source, model.config, model.modules, model.tied_head, model.float_dtype, is_original)


def _merge(
    base: Checkpoint, source: Source, is_pinned: bool, original: Checkpoint | None = None
) -> Checkpoint:
    base, settings = original or base, read_settings(source)
    require_no_errors((*base.file_problems, *base.source_problems))
    merged = merge_headers(_as_base(base, bool(original)), source, settings)
    if merged.is_decoded:
        require_no_errors(base.declared.decoding_problems)
    declared = Declared() if merged.is_decoded else base.declared
    folded = fold_modules(base.source, merged.config, declared, merged.tensors)
    adapter = Adapter(source, source.name, merged.changes)
    adapter = replace(adapter, name=adapter.address) if is_pinned else adapter
    problems = (*base.file_problems, *merged.problems)
    return Checkpoint(base.source, merged.config, merged.tensors, *folded, problems, adapter)
