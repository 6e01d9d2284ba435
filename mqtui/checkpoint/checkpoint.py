"""Open a checkpoint: fold its tensors into modules, each with a role and a stored scheme."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mqtui.checkpoint.addresses import open_source
from mqtui.checkpoint.banks import split_bank
from mqtui.checkpoint.declared import Declared, parse_declared
from mqtui.checkpoint.descriptions import find_description
from mqtui.checkpoint.files import CONFIG, read_json, read_tensors
from mqtui.checkpoint.folding import fold_modules
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import fused_siblings, text_config, without_expert
from mqtui.checkpoint.sizes import check_sizes
from mqtui.checkpoint.sources import Source
from mqtui.checkpoint.strays import check_strays
from mqtui.errors import InputError, Problem, errors_in
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.preset.selectors import match_names
from mqtui.text import names_text, natural_key

Cohort = tuple[Module, ...]
"""One projection of all the like experts of a layer, or any other module alone. Planning goes by
cohorts, which keeps it quick on tens of thousands of experts."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: Source
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    modules: dict[str, Module]
    """As stored: an expert bank is one module, and a tied head is none."""
    matching: Matching
    tied_head: Module | None
    file_problems: tuple[Problem, ...]
    """What is wrong with the files, or between them. `declared` has the problems of the description."""
    _selections: dict[str, set[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def declared(self) -> Declared:
        return self.matching.declared

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @cached_property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def size_bytes(self) -> int:
        return sum(self.source.files[file] for file in self.shards)

    @cached_property
    def float_dtype(self) -> str:
        """The header dtype that the model runs in, which untyped scales take too."""
        text = text_config(self.config)
        named = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
        sizes = dict.fromkeys(FLOAT_DTYPES, 0)
        for module in self.modules.values():
            if not module.scheme and (weight := module.tensors.get("weight")) and weight.dtype in sizes:
                sizes[weight.dtype] += weight.size_bytes
        return named.get(str(text.get("dtype") or text.get("torch_dtype"))) or max(
            sizes, key=sizes.__getitem__
        )

    @cached_property
    def cohorts(self) -> list[Cohort]:
        """Everything a preset can decide on, in natural order: banks split, a tied head included."""
        alike: dict[object, list[Module]] = defaultdict(list)
        cohorts: list[Cohort] = [(self.tied_head,)] if self.tied_head else []
        for module in self.modules.values():
            if module.is_bank:
                cohorts += split_bank(module, self.modules, self.model_type) or [(module,)]
            else:
                dtypes = tuple(
                    (parameter, tensor.dtype, tensor.shape) for parameter, tensor in module.tensors.items()
                )
                alike[without_expert(module.name), module.stored, dtypes].append(module)
        # Alike names differ in one number, so the shorter is the smaller.
        cohorts += (
            tuple(sorted(like, key=lambda module: (len(module.name), module.name))) for like in alike.values()
        )
        return sorted(cohorts, key=lambda cohort: natural_key(cohort[0].name))

    @cached_property
    def layer_count(self) -> int:
        """Of the language model, without MTP blocks and towers."""
        modules = (cohort[0] for cohort in self.cohorts)
        layers = (
            module.layer for module in modules if module.role not in (None, "vision") and not module.place.mtp
        )
        return 1 + max((layer for layer in layers if layer is not None), default=-1)

    @cached_property
    def selectable(self) -> dict[str, Module]:
        """The modules of `cohorts` by name."""
        return {module.name: module for cohort in self.cohorts for module in cohort}

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.selectable.keys() | self.modules.keys())

    def named_by(self, selector: str) -> set[str]:
        """The names that a name, glob or regex takes. A bank's name takes its experts."""
        if selector not in self._selections:
            names = match_names(selector, self._names)
            for cohort in self.cohorts:
                if cohort[0].slice and cohort[0].slice.bank.name in names:
                    names.update(module.name for module in cohort)
            self._selections[selector] = names
        return self._selections[selector]

    def fused_set(self, module: Module) -> list[Module]:
        """The module with the siblings that servers join it to."""
        return [self.selectable[name] for name in fused_siblings(module.name) if name in self.selectable]


def cohort_name(cohort: Cohort) -> str:
    """The first module's name, with `*` for the expert where there are several."""
    name = cohort[0].name
    return without_expert(name).replace(".experts.0.", ".experts.*.") if len(cohort) > 1 else name


def cohorts_text(cohorts: Iterable[Cohort]) -> str:
    return names_text(map(cohort_name, cohorts))


def open_checkpoint(source: str | Path, revision: str | None = None, *, folder: Path = Path()) -> Checkpoint:
    """Read a folder, a `.safetensors` file, a Hub id or a Hub URL, from its headers alone.

    Damaged shards do not raise: they are in `file_problems`, and the rest can still be looked at.
    """
    try:
        files = open_source(str(source), revision, folder)
        config = read_json(files, CONFIG)
        description, problems = find_description(files, config)
        declared = parse_declared(description)
        tensors, damage = read_tensors(files)
        modules, matching, head = fold_modules(files, config, declared, tensors)
    except OSError as error:
        cause = f"{error.filename or source} cannot be read: {error.strerror}."
        raise InputError(cause, "Check it.", code="source-unreadable", where=str(source)) from None
    # A missing shard or an unknown format would be reported again, as all that follows from it.
    if not errors_in((*damage, *declared.problems)):
        problems += (*check_strays(modules, declared), *check_sizes(config, modules.values()))
    return Checkpoint(files, config, tensors, modules, matching, head, (*damage, *problems))
