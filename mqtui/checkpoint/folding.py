"""Fold a checkpoint's tensors into modules, and work out how each is stored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from mqtui.checkpoint.declared import Declared
from mqtui.checkpoint.families import lacks_bias
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS, Family, Place, classify, text_config, without_expert
from mqtui.checkpoint.sources import Source
from mqtui.checkpoint.stacked_experts import STACKED_TENSOR, is_stacked_name
from mqtui.formats import bitsandbytes
from mqtui.formats.compressed_tensors import as_declared, layout_fault
from mqtui.formats.gptq import SPARE_BIAS
from mqtui.formats.layouts import as_stored
from mqtui.formats.tensors import Spec, Stored
from mqtui.text import template

Parameters = dict[str, TensorInfo]
Signature = tuple[tuple[str, str, tuple[int, ...]], ...]
"""The name, dtype and shape of each parameter. Modules that share one are read once."""
_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")


class Folded(NamedTuple):
    modules: dict[str, Module]
    stored_sets: list[tuple[Module, ...]]
    """The same modules, with the peers experts of one projection together and in order."""
    matching: Matching
    """The declared groups, matched against them."""
    tied_head: Module | None


class _Peers(NamedTuple):
    """Modules that differ only in their expert's number, so that they can be classified together."""

    names: list[str]
    signature: Signature
    inferred: Stored
    place: Place


def fold_modules(
    source: Source, config: dict[str, Any], declared: Declared, tensors: Mapping[str, TensorInfo]
) -> Folded:
    family = Family.of(config)
    grouped = _group_tensors(tensors, config)
    peer_sets = list(_infer(source, declared, grouped, family))
    head_name, embedding = _tied_head(config, {peers.names[0]: peers.place for peers in peer_sets})
    kinds = {name: peers.place.kind for peers in peer_sets for name in peers.names}
    if embedding:
        kinds[head_name] = "linear"
    matching = Matching(declared, kinds, family.model_type)

    stored_sets, readings = [], dict[object, Stored]()
    for peers in peer_sets:
        for stored, names in _by_storage(peers, matching, readings).items():
            if peers.place.kind == "conv1d" and not stored.scheme:
                stored = stored._replace(shape=stored.shape[::-1])
            stored_sets.append(tuple([Module(name, grouped[name], stored, peers.place) for name in names]))
    by_name = {module.name: module for own in stored_sets for module in own}
    modules = {name: by_name[name] for name in grouped}  # in the order of the files
    head = None
    if embedding:
        place = Place("lm_head", "linear", None, False)
        head = Module(head_name, grouped[embedding], modules[embedding].stored, place, tied=True)
    return Folded(modules, stored_sets, matching, head)


def _by_storage(peers: _Peers, matching: Matching, readings: dict[object, Stored]) -> dict[Stored, list[str]]:
    """Split the modules by how they are stored. Declared targets may give experts different schemes."""
    if not matching.declared.groups or matching.declared.is_foreign:
        return {peers.inferred: peers.names}
    by_groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name in peers.names:
        hits = matching.hits.get(name, ())
        by_groups[name in matching.ignored, *[hit.group.name for hit in hits]].append(name)
    found: dict[Stored, list[str]] = defaultdict(list)
    for groups, names in by_groups.items():
        if (key := (peers.signature, groups)) not in readings:
            readings[key] = _as_declared(names[0], _specs(peers.signature), peers.inferred, matching)
        found[readings[key]] = _in_order([*found[readings[key]], *names])
    return found


def _in_order(names: list[str]) -> list[str]:
    """Sort names that differ in one number. A shorter name has the smaller number."""
    return sorted(sorted(names), key=len)


def _specs(signature: Signature) -> dict[str, Spec]:
    return {parameter: Spec(dtype, shape) for parameter, dtype, shape in signature}


def _group_tensors(tensors: Mapping[str, TensorInfo], config: dict[str, Any]) -> dict[str, Parameters]:
    grouped: dict[str, Parameters] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        if module.endswith(".experts") and (found := STACKED_TENSOR.fullmatch(name)):
            module, parameter = found[1], found[2] or "weight"
        elif ".weight." in name and (found := bitsandbytes.TENSOR_NAME.fullmatch(name)):
            module, parameter = found.groups()
        elif parameter == "activation_scale" and f"{module}.weight_scale_inv" in tensors:
            parameter = "input_scale"  # as every other writer calls it
        elif parameter == "bias" and f"{module}.qweight" in tensors and lacks_bias(config, module):
            parameter = SPARE_BIAS
        grouped[module or name][parameter if module else ""] = tensor
    return grouped


def _infer(
    source: Source, declared: Declared, grouped: dict[str, Parameters], family: Family
) -> Iterator[_Peers]:
    """Each module as its tensors and another tool's settings describe it."""
    settings = declared.raw | ({"quant_method": declared.method} if declared.method else {})
    by_module = settings.get("quantized_layers")
    by_module = by_module if isinstance(by_module, dict) else {}
    stored_sets: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, own in grouped.items():
        own_settings = str(by_module.get(name)) if by_module else ""
        stored_sets[without_expert(name), own_settings, *own, *map(_DTYPE_AND_SHAPE, own.values())].append(
            name
        )
    readings: dict[object, Stored] = {}
    for names in map(_in_order, stored_sets.values()):
        name, own = names[0], grouped[names[0]]
        signature = tuple((parameter, tensor.dtype, tensor.shape) for parameter, tensor in own.items())
        given = by_module[name] if isinstance(by_module.get(name), dict) else {}
        state = next(filter(None, map(own.get, bitsandbytes.STATES)), None)
        # bitsandbytes' quant_state lies outside the header, so it is read once for all layers.
        key = ((template(name), _without_states(signature)) if state else signature, str(given))
        if key not in readings:
            if state and state.size_bytes <= bitsandbytes.MAX_STATE_BYTES:
                given = {"quant_state": source.read(state.file, state.offset, state.size_bytes)}
            readings[key] = as_stored(_specs(signature), settings | given)
        yield _Peers(names, signature, readings[key], _place(name, readings[key].shape, family))


def _without_states(signature: Signature) -> Signature:
    """Drop each quant_state's length, which varies with the digits of the numbers in it."""
    return tuple((*part[:2], ()) if part[0] in bitsandbytes.STATES else part for part in signature)


def _place(name: str, shape: tuple[int, ...], family: Family) -> Place:
    place = classify(without_expert(name), len(shape) == 2 and all(shape), family)
    if len(shape) == 3 and all(shape) and is_stacked_name(name):
        return place._replace(role="moe.routed", kind="linear")
    return place


def _as_declared(name: str, specs: dict[str, Spec], inferred: Stored, matching: Matching) -> Stored:
    """Read the module by the first matching group that fits its tensors, trying the winner first."""
    winner = matching.winner(name)
    groups = [hit.group for hit in (*filter(None, [winner]), *matching.hits.get(name, ()))]
    readings = [
        reading
        for group in groups
        if group.scheme and (reading := as_declared(specs, group.scheme, group.storage))
    ]
    fitting = [reading for reading in readings if not layout_fault(specs, reading)]
    return fitting[0] if fitting else inferred if inferred.scheme or not readings else readings[0]


def _tied_head(config: dict[str, Any], places: dict[str, Place]) -> tuple[str, str | None]:
    """The name of a head that has no tensor of its own, and the embedding that stands in for it."""
    generates = any(word in str(config.get("architectures")) for word in ("CausalLM", "Generation", "LMHead"))
    tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings", True))
    embeddings = [
        name
        for name, place in places.items()
        if place.kind == "embedding" and not place.mtp and name.rpartition(".")[2] in TOKEN_EMBEDDINGS
    ]
    has_head = any(place.role == "lm_head" for place in places.values())
    if has_head or not (generates and tied) or config.get("is_encoder_decoder") or len(embeddings) != 1:
        return "lm_head", None
    name = "language_model.lm_head" if embeddings[0].startswith("language_model.") else "lm_head"
    return name, None if name in places else embeddings[0]  # such as a head that has only a bias
