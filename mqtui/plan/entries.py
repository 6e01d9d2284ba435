"""What a plan does with each module: its action, its scheme and the tensors written for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.headers import Listed
from mqtui.checkpoint.module import Module
from mqtui.containers.container import Container, WeightSet
from mqtui.formats.compressed_tensors import STRAY_SCALES
from mqtui.formats.schemes import Scheme
from mqtui.formats.tensors import FLOAT_DTYPES, SCALE_DTYPES, UNREADABLE, Spec, Specs, stored_scale_dtype
from mqtui.plan.selection import GroupMatch
from mqtui.preset.methods import METHODS, Needs
from mqtui.preset.model import Group, Preset

Action = Literal["quantize", "decode", "keep"]

_cached = lru_cache(maxsize=4096)  # an edit leaves most entries as they were


@dataclass(frozen=True, eq=False)
class ModulePlan(WeightSet):
    """Modules that a plan treats alike: the experts of one projection, or a module alone."""

    choice: GroupMatch
    group: Group | None
    action: Action
    carried: tuple[str, ...]
    """The parameters that are copied byte for byte."""
    outputs: Specs = field(default_factory=dict)
    """The parameters that are computed."""
    scale_dtype: str = ""
    """The dtype of the computed scales."""
    transcoded: bool = False
    """The source's codes already are the requested format, and are only laid out anew."""
    carried_dtype: str = ""
    """If it is set, the carried parameters are converted to it."""
    is_left_out: bool = False
    """The container has no place for it."""

    @property
    def repacked(self) -> bool:
        """Whether it keeps its scheme and its values, but moves from another tool's layout into ours."""
        return self.action == "keep" and bool(self.scheme and self.outputs) and self.module.is_foreign

    @property
    def method(self) -> str | None:
        return self.group.method if self.group and self.action == "quantize" else None

    @cached_property
    def rounding(self) -> str | None:
        """The method in effect. A search that has only one scale to try is plain rounding."""
        if not (self.group and self.scheme and self.method):
            return None
        has_choice = self.group.n_candidates > 1 and self.scheme.definition.searches_scales
        return self.group.rounding if has_choice or METHODS[self.group.rounding].solver else "rtn"

    @cached_property
    def needs(self) -> Needs:
        """What calibration must measure to round these modules."""
        return METHODS[self.rounding].needs.for_role(self.module.role) if self.rounding else Needs.NOTHING

    @property
    def transform(self) -> str | None:
        return self.group.applied_transform if self.group and self.action == "quantize" else None

    @property
    def how(self) -> str:
        """The transform and the method that make its codes, such as `awq + imatrix`."""
        return "" if self.transcoded else " + ".join(filter(None, (self.transform, self.rounding)))

    @property
    def is_calibrated(self) -> bool:
        """Whether its weights, and not only an activation scale, depend on calibration."""
        return bool(self.needs or self.transform)

    @property
    def measured_scale(self) -> str | None:
        """The activation scale that calibration has to supply."""
        if self.action != "quantize" or not self.scheme:
            return None
        inherited = self.transcoded and self.module.scheme == self.scheme
        return None if inherited else self.scheme.input_scale_name

    @property
    def needs_calibration(self) -> bool:
        return self.is_calibrated or self.measured_scale is not None

    @property
    def format(self) -> str:
        if self.scheme:
            return self.scheme.format
        if self.carried_dtype and self.tensors:
            return FLOAT_DTYPES[self.tensors.get("weight", Spec(self.carried_dtype, ())).dtype]
        return "bf16" if self.action == "decode" else self.module.format

    @property
    def label(self) -> str:
        if self.is_left_out:
            return "left out"
        return self.scheme.label if self.scheme else self.format.upper()

    @cached_property
    def source_bytes(self) -> int:
        return self.module.size_bytes * len(self.modules)

    @cached_property
    def size_bytes(self) -> int:
        return sum(spec.size_bytes for spec in self.tensors.values()) * len(self.modules)

    @property
    def is_copied(self) -> bool:
        return self.action == "keep" and not (self.repacked or self.carried_dtype)

    @property
    def storage(self) -> str:
        return self.scheme.storage if self.scheme and self.outputs else self.module.layout

    @cached_property
    def tensors(self) -> Specs:
        stored = super().tensors
        carried = {name: stored[name] for name in self.carried}
        if self.carried_dtype:
            carried = {name: Spec(self.carried_dtype, spec.shape) for name, spec in carried.items()}
        return {**carried, **self.outputs}

    @property
    def tensor_count(self) -> int:
        return len(self.tensors) * len(self.modules)


def output_name(module: Module, parameter: str) -> str:
    """The name of a computed tensor."""
    if module.is_bare:
        return module.name if parameter == "weight" else f"{module.name}_{parameter}"
    return f"{module.name}.{parameter}"


def output_tensors(entries: Iterable[ModulePlan]) -> dict[str, list[Listed]]:
    """Every tensor that is written for these entries, under the source file that it comes from."""
    tensors: dict[str, list[Listed]] = defaultdict(list)
    for entry in entries:
        for parameter in entry.carried:
            for name, file, dtype, shape, _, _ in (module.tensors[parameter] for module in entry.modules):
                tensors[file].append((name, entry.carried_dtype or dtype, shape))
        files = [module.main_tensor.file for module in entry.modules] if entry.outputs else []
        for parameter, (dtype, shape) in entry.outputs.items():
            ending = output_name(entry.module, parameter).removeprefix(entry.module.name)
            for file, name in zip(files, entry.names, strict=True):
                tensors[file].append((name + ending, dtype, shape))
    return tensors


def targets_in(container: Container, preset: Preset) -> list[Scheme | None]:
    """Each group's scheme. One that belongs to another container is an error, and counts as none."""
    targets = (group.target() for group in preset.groups)
    return [own if own and own.definition.container == container.formats else None for own in targets]


def make_entries(
    checkpoint: Checkpoint, preset: Preset, container: Container, choices: list[tuple[ModuleSet, GroupMatch]]
) -> Iterator[ModulePlan]:
    targets = targets_in(container, preset)
    groups = [None if choice.group is None else preset.groups[choice.group] for _, choice in choices]
    split, untie = set(), False
    for (module_set, choice), group in zip(choices, groups, strict=True):
        module = module_set[0]
        is_quantized = choice.group is not None and targets[choice.group] is not None
        if module.slice and (is_quantized or _passes_through(preset, module, group)):
            split.add(_moe_block(module))
        # transformers unties the head of a quantized embedding, so it then needs a weight of its own.
        untie |= is_quantized and module.kind == "embedding"
    stacked = set()
    for (module_set, choice), group in zip(choices, groups, strict=True):
        module = module_set[0]
        if module.slice and _moe_block(module) not in split:
            if module.slice.stacked in stacked:
                continue
            stacked.add(module.slice.stacked)
            module_set = (module.slice.stacked,)
        target = None if choice.group is None else targets[choice.group]
        if group and target and len(module_set[0].shape) == 2:
            yield quantized_entry(checkpoint, container, module_set, choice, group, target)
        elif _passes_through(preset, module_set[0], group):
            yield _repacked(container, module_set, choice, group)
        else:
            yield _unquantized(checkpoint, module_set, choice, group, untie)


def repacking_obstacle(module: Module, preset: Preset) -> str | None:
    """Why another tool's module cannot pass through as it is."""
    scheme = module.scheme
    assert scheme
    if scheme.definition.type == "table":
        return f"compressed-tensors has no {scheme.format.upper()}"
    if module.stored.reordered:
        return "compressed-tensors has no activation order"
    if (module.slice or module.is_stacked) and preset.runtimes:
        return "compressed-tensors has no stacked experts, and the runtimes load these experts only stacked"
    if module.is_stacked:
        return "their tensor cannot be split into experts"
    if module.kind in ("conv1d", "embedding") or module.tied:
        return "they are not linear layers"
    if module.shape[1] % (scheme.group_size or 1) or module.shape[1] % scheme.word_width:
        return "compressed-tensors has no partial groups"
    return None


def _passes_through(preset: Preset, module: Module, group: Group | None) -> bool:
    is_left_alone = not preset.decode_foreign and (group is None or group.format == "keep")
    return (
        is_left_alone
        and module.is_foreign
        and module.scheme is not None
        and not repacking_obstacle(module, preset)
    )


def _moe_block(module: Module) -> str:
    return module.name.rpartition(".experts.")[0]


def _rewritten(module: Module, weight: Specs) -> tuple[tuple[str, ...], Specs]:
    """What is carried and what is computed when a module's weight is written anew."""
    rest = module.other_parameters
    if module.slice:
        bias = {"bias": Spec(module.tensors["bias"].dtype, module.shape[:1])} if "bias" in rest else {}
        return (), {**weight, **bias}
    return () if module.tied else rest, weight


@_cached
def quantized_entry(
    checkpoint: Checkpoint,
    container: Container,
    module_set: ModuleSet,
    choice: GroupMatch,
    group: Group,
    scheme: Scheme,
) -> ModulePlan:
    module = module_set[0]
    asked = SCALE_DTYPES[group.scale_dtype] if group.scale_dtype else None
    held = transcodable_scale(checkpoint, module, scheme)
    transcoded = bool(held) and not group.needs_calibration and asked in (None, held, "F32")
    scale_dtype = stored_scale_dtype(
        scheme, asked or (held if transcoded else None) or checkpoint.float_dtype
    )
    carried, outputs = _rewritten(module, container.specs(scheme, module.shape, scale_dtype))
    return ModulePlan(
        module_set, scheme, choice, group, "quantize", carried, outputs, scale_dtype, transcoded
    )


def transcodable_scale(checkpoint: Checkpoint, module: Module, scheme: Scheme) -> str | None:
    """If the stored codes suit the scheme as they are, a float dtype that holds their scales exactly."""
    if not module.scheme or module.scheme.weights_only != scheme.weights_only:
        return None
    if (module.has_group_index and not module.is_foreign) or checkpoint.declared.raw.get("desc_act"):
        return None
    return _scale_dtype(module)


def _scale_dtype(module: Module) -> str | None:
    scale = module.scale_tensor
    return scale and (scale.dtype if scale.dtype in FLOAT_DTYPES else "F32")


@_cached
def _repacked(
    container: Container, module_set: ModuleSet, choice: GroupMatch, group: Group | None
) -> ModulePlan:
    module = module_set[0]
    scheme = module.scheme
    assert scheme
    scale_dtype = stored_scale_dtype(scheme, _scale_dtype(module) or "F32")
    specs = dict(container.specs(scheme, module.shape, scale_dtype))
    if scheme.input_scale_name:
        specs[scheme.input_scale_name] = Spec("F32", (1,))
    return ModulePlan(module_set, scheme, choice, group, "keep", *_rewritten(module, specs), scale_dtype)


@_cached
def _unquantized(
    checkpoint: Checkpoint, module_set: ModuleSet, choice: GroupMatch, group: Group | None, untie: bool
) -> ModulePlan:
    module = module_set[0]
    to_bf16 = group is not None and group.format == "bf16" and module.format != "bf16"
    if module.tied and not untie:
        return ModulePlan(module_set, None, choice, group, "keep", ())
    if module.kind != "conv1d" and module.layout != UNREADABLE and (to_bf16 or module.is_foreign):
        carried, outputs = _rewritten(module, {"weight": Spec("BF16", module.shape)})
        return ModulePlan(module_set, None, choice, group, "decode", carried, outputs)
    if module.slice or module.tied:
        carried, outputs = _rewritten(module, {"weight": Spec(module.main_tensor.dtype, module.shape)})
        return ModulePlan(module_set, None, choice, group, "keep", carried, outputs)
    carried = tuple(module.tensors)
    declared = checkpoint.declared
    if not module.scheme and (declared.is_foreign or not declared.is_compressed):
        # No written config describes these scales, and loaders would report them as unexpected.
        carried = tuple(parameter for parameter in carried if parameter not in STRAY_SCALES)
    return ModulePlan(module_set, module.scheme, choice, group, "keep", carried)
