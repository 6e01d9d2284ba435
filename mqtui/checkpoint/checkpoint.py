"""Open a checkpoint: fold its tensors into modules, each with a role and a stored scheme."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mqtui.checkpoint.addresses import open_source
from mqtui.checkpoint.banks import BANK_TENSOR, is_bank_name, split_bank
from mqtui.checkpoint.declared import Declared, find_quantization_config, parse_declared
from mqtui.checkpoint.files import CONFIG, QUANTIZATION_FILES, read_json, read_tensors
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import Family, Place, classify, fused_siblings, text_config, without_expert
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.formats.compressed_tensors import as_declared, layout_fault
from mqtui.formats.layouts import as_stored
from mqtui.formats.tensors import FLOAT_DTYPES, Spec, Stored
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
                    (parameter, each.dtype, each.shape) for parameter, each in module.tensors.items()
                )
                alike[without_expert(module.name), module.stored, dtypes].append(module)
        # Alike names differ in one number, so the shorter is the smaller.
        cohorts += (tuple(sorted(each, key=lambda one: (len(one.name), one.name))) for each in alike.values())
        return sorted(cohorts, key=lambda cohort: natural_key(cohort[0].name))

    @cached_property
    def layer_count(self) -> int:
        """Of the language model, without MTP blocks and towers."""
        modules = (cohort[0] for cohort in self.cohorts)
        layers = (each.layer for each in modules if each.role not in (None, "vision") and not each.place.mtp)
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
        declared = parse_declared(find_quantization_config(config) or _separate_description(files))
        tensors, problems = read_tensors(files)
    except OSError as error:
        raise InputError(f"{error.filename or source} cannot be read: {error.strerror}. Check it.") from None
    family = Family.of(config)
    grouped = _group_tensors(tensors)
    specs = {name: tuple((key, *each[2:4]) for key, each in own.items()) for name, own in grouped.items()}
    inferred = {each: as_stored(_specs(each), declared.method, declared.raw) for each in set(specs.values())}
    places = {name: _place(name, inferred[specs[name]].shape, family) for name in grouped}
    head_name, embedding = _tied_head(config, places)
    kinds = {name: place.kind for name, place in places.items()}
    if embedding:
        kinds[head_name] = "linear"
    matching = Matching(declared, kinds, family.model_type)

    modules = {}
    readings: dict[object, Stored] = {}
    for name, own in grouped.items():
        key = (
            specs[name],
            name in matching.ignored,
            *(hit.group.name for hit in matching.hits.get(name, ())),
        )
        if key not in readings:
            readings[key] = _read(name, _specs(specs[name]), inferred[specs[name]], matching)
        stored = readings[key]
        if places[name].kind == "conv1d":
            stored = stored._replace(shape=stored.shape[::-1])
        modules[name] = Module(name, own, stored, places[name])
    head = None
    if embedding:
        place = Place("lm_head", "linear", None, False)
        head = Module(head_name, grouped[embedding], modules[embedding].stored, place, tied=True)
    return Checkpoint(files, config, tensors, modules, matching, head, tuple(problems))


def _specs(signature: tuple[tuple[Any, ...], ...]) -> dict[str, Spec]:
    return {parameter: Spec(dtype, shape) for parameter, dtype, shape in signature}


def _separate_description(source: Source) -> dict[str, Any] | None:
    """ModelOpt, GPTQ and AWQ once kept their settings in files of their own."""
    for file, method in zip(QUANTIZATION_FILES, ("modelopt", "gptq", "awq"), strict=True):
        if content := read_json(source, file):
            return {"quant_method": method} | content
    return None


def _group_tensors(tensors: dict[str, TensorInfo]) -> dict[str, dict[str, TensorInfo]]:
    grouped: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        if module.endswith(".experts") and (bank := BANK_TENSOR.fullmatch(name)):
            module, parameter = bank[1], bank[2] or "weight"
        grouped[module or name][parameter if module else ""] = tensor
    return grouped


def _place(name: str, shape: tuple[int, ...], family: Family) -> Place:
    place = classify(without_expert(name), len(shape) == 2 and all(shape), family)
    if len(shape) == 3 and all(shape) and is_bank_name(name):
        return place._replace(role="moe.routed", kind="linear")
    return place


def _read(name: str, specs: dict[str, Spec], inferred: Stored, matching: Matching) -> Stored:
    """Of the groups that match, the one that the tensors bear out, starting with the winner."""
    if matching.declared.is_foreign:
        return inferred
    winner = matching.winner(name)
    groups = [hit.group for hit in (*filter(None, [winner]), *matching.hits.get(name, ()))]
    readings = [
        reading
        for group in groups
        if group.scheme and (reading := as_declared(specs, group.scheme, group.storage))
    ]
    borne_out = [reading for reading in readings if not layout_fault(specs, reading)]
    return borne_out[0] if borne_out else inferred if inferred.scheme or not readings else readings[0]


def _tied_head(config: dict[str, Any], places: dict[str, Place]) -> tuple[str, str | None]:
    """The name of a head that has no tensor of its own, and the embedding that stands in for it."""
    generates = any(word in str(config.get("architectures")) for word in ("CausalLM", "Generation", "LMHead"))
    tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings", True))
    leaves = ("embed_tokens", "wte", "word_embeddings", "embeddings", "embed_in", "embed")
    embeddings = [
        name
        for name, place in places.items()
        if place.kind == "embedding" and not place.mtp and name.rpartition(".")[2] in leaves
    ]
    has_head = any(place.role == "lm_head" for place in places.values())
    if has_head or not (generates and tied) or config.get("is_encoder_decoder") or len(embeddings) != 1:
        return "lm_head", None
    return "language_model.lm_head" if embeddings[0].startswith("language_model.") else "lm_head", embeddings[
        0
    ]
