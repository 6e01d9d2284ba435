"""`resolve` decides everything about a job from headers alone. It reads and writes nothing."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.declared import parse_declared
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.identity import digest_of
from mqtui.checkpoint.matching import Matching
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import text_tables
from mqtui.checkpoint.side_files import SideFiles
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import Container, Rearrangement, Shard
from mqtui.containers.registry import container_of
from mqtui.errors import Problem, errors_in, require_no_errors, worst_first
from mqtui.formats.compressed_tensors import CACHE_PARAMETERS, CACHE_SCALES
from mqtui.formats.schemes import Activations
from mqtui.plan.auto import Auto, settle, with_method
from mqtui.plan.checks import check_calibration, check_entries, check_unused
from mqtui.plan.container_checks import check_container
from mqtui.plan.conversion import converted_entries
from mqtui.plan.decoding import in_final_form
from mqtui.plan.entries import ModulePlan, make_entries, output_tensors
from mqtui.plan.machine import Machine, this_machine
from mqtui.plan.selection import choose, group_title
from mqtui.plan.transforms import TransformPlan, plan_transforms
from mqtui.preset.model import UNNAMED, Group, Preset
from mqtui.runtimes.serving.assessment import assess
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.verdicts import Verdict, judge
from mqtui.text import excerpt

_FP8_CACHE = Activations(8, "float", "tensor", dynamic=False)

_NAMED_KEYS = Group.model_fields.keys() - {
    "exclude",
    "layers",
    "scale_dtype",
    "n_candidates",
    "signed_scales",
}

CHANGES_NOTHING = Problem(
    "error", "The preset changes no module.", "Add a group that selects some.", code="changes-nothing"
)


@dataclass(frozen=True, eq=False, repr=False)  # the repr of a large plan would take a second
class Plan:
    checkpoint: Checkpoint
    preset: Preset
    """As it was written. `pinned` has what the plan chose for it."""
    machine: Machine
    """The machine for which `auto` was chosen."""
    groups: tuple[Group, ...]
    """The preset's groups, with nothing left open."""
    auto: Auto | None
    container: Container
    entries: tuple[ModulePlan, ...]
    """Every module of the output, and a tied head, in natural order."""
    cached_attention: dict[str, Module]
    """The attention modules that get measured KV-cache scales, each with its key projection."""
    config: dict[str, Any]
    """The source's config as the container writes it."""
    transforms: dict[str, TransformPlan]
    verdicts: dict[str, Verdict]
    problems: tuple[Problem, ...]
    serving: Serving | None = None
    """The output on the GPUs that the preset names."""

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        return self.config.get("quantization_config")

    @cached_property
    def pinned(self) -> Preset:
        """The preset that gives this plan on any machine."""
        label = _recipe_name(self) if self.preset.label == UNNAMED else self.preset.label
        return self.preset.model_copy(update={"groups": self.groups, "label": label})

    def on(self, machine: Machine) -> "Plan":
        """The plan with `auto` chosen for this machine."""
        if self.auto and machine.idle() != self.machine.idle():
            return resolve(self.checkpoint, self.preset, machine)
        return self if machine == self.machine else replace(self, machine=machine)

    def with_method(self, method: str) -> "Plan":
        """The plan with this method in place of `auto`."""
        groups = with_method(self.preset.groups, method)
        return resolve(self.checkpoint, self.preset.model_copy(update={"groups": groups}), self.machine)

    @property
    def named_verdicts(self) -> dict[str, Verdict]:
        """Those of the preset's runtimes, or all if it names none."""
        return {name: self.verdicts[name] for name in self.preset.runtimes} or self.verdicts

    @property
    def methods(self) -> list[str]:
        """The methods in effect, each after its transform."""
        return list(dict.fromkeys(entry.how for entry in self.entries if entry.how))

    @property
    def needs_calibration(self) -> bool:
        return bool(self.cached_attention) or any(entry.needs_calibration for entry in self.entries)

    @property
    def transformed_tensors(self) -> list[str]:
        """The tensors that a transform changes although they are not quantized."""
        return [tensor for planned in self.transforms.values() for tensor in planned.changed]

    @cached_property
    def entry_of(self) -> dict[str, ModulePlan]:
        return {
            module.name: entry for entry in self.entries for module in (*entry.modules, *entry.module.parts)
        }

    @cached_property
    def inventory(self) -> Inventory:
        return _inventory(list(self.entries), self.config, self.preset.container)

    @cached_property
    def tensor_bytes(self) -> int:
        """The output's size less its headers: unlike `size_bytes`, quick on any checkpoint."""
        return sum(entry.size_bytes for entry in self.entries)

    @cached_property
    def bits_per_weight(self) -> float:
        """All output bits, scales included, per weight of the source. A tied head counts as no weights."""
        weights = sum(
            entry.module.weight_count * len(entry.modules) for entry in self.entries if entry.tensors
        )
        return 8 * self.tensor_bytes / max(1, weights)

    @cached_property
    def quantized_bits_per_weight(self) -> float | None:
        """The same for the quantized modules alone."""
        quantized = [entry for entry in self.entries if entry.scheme and entry.tensors]
        weights = sum(prod(entry.module.shape) * len(entry.modules) for entry in quantized)
        return 8 * sum(entry.size_bytes for entry in quantized) / weights if weights else None

    @cached_property
    def shards(self) -> list[Shard]:
        tensors = output_tensors(self.entries)
        for attention, projection in self.cached_attention.items():
            tensors[projection.main_tensor.file] += [
                (f"{attention}.{scale}", self.checkpoint.float_dtype, (1,)) for scale in CACHE_SCALES
            ]
        return self.container.lay_out(self.checkpoint, self.config, tensors)

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {tensor.name: tensor for shard in self.shards for tensor in shard.tensors}

    @cached_property
    def rearranged(self) -> dict[str, Rearrangement]:
        return {name: how for shard in self.shards for name, how in shard.rearranged.items()}

    @property
    def tied_pair(self) -> tuple[Module, Module] | None:
        """The embedding and the head, if the embedding's entry stands for both."""
        return self.container.tied_pair(self.checkpoint)

    @property
    def side_files(self) -> SideFiles:
        return SideFiles(self.checkpoint, self.preset.extra_files, self.container.embeds_side_files)

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)

    def why(self, entry: ModulePlan) -> str:
        """Which group decided, and over which others."""
        if entry.is_left_out:
            return f"{self.preset.container} has no place for it"
        if not self.container.slot(self.checkpoint, entry.module).takes_scheme:
            return f"{self.preset.container} always holds it in {entry.label}"
        titles = [group_title(self.preset, index) for index in entry.choice.matched]
        if entry.choice.excluded_by:
            overriding = f", overriding {', '.join(titles)}" if titles else ""
            return f"excluded by {entry.choice.excluded_by!r}{overriding}"
        if not titles:
            return "no group selects it"
        *overridden, last = titles
        return f"{last} selects it" + (f" and overrides {', '.join(overridden)}" if overridden else "")

    def on_builtin_text(self) -> "Plan":
        """The plan as it is run when the model cannot write its own calibration text."""
        calibration = self.preset.calibration.on_builtin_text()
        return replace(self, preset=self.preset.model_copy(update={"calibration": calibration}))

    def require_sound(self) -> None:
        require_no_errors(self.problems)


def resolve(checkpoint: Checkpoint, preset: Preset, machine: Machine | None = None) -> Plan:
    """Apply a preset to a checkpoint's headers. What is wrong is in `problems`, not raised."""
    machine, written = machine or this_machine(), preset
    choices, problems = choose(checkpoint, preset)
    groups, auto = settle(checkpoint, preset, choices, machine)
    preset = preset.model_copy(update={"groups": groups})
    container = container_of(preset.container)
    if container.vector_dtype:
        entries = converted_entries(checkpoint, preset, container, choices)
    else:
        entries = in_final_form(checkpoint, list(make_entries(checkpoint, preset, container, choices)))
    unheld = list(check_container(checkpoint, preset, container, entries))
    problems += unheld

    declared = checkpoint.declared
    kv_cache = declared.kv_cache if not declared.is_foreign and declared.is_compressed else None
    if kv_cache and not preset.kv_cache and not any(entry.scheme for entry in entries):
        kv_cache, entries = None, [_without_cache_scales(entry) for entry in entries]
    cached_attention = {}
    if preset.kv_cache and not (kv_cache or container.cache_advice):
        kv_cache, cached_attention = _FP8_CACHE, _cached_attention(checkpoint)
        if not cached_attention:
            cause = "kv_cache needs attention with a key projection."
            problems.append(Problem("error", cause, "Remove it.", code="no-kv-cache", where="kv_cache"))

    untie = any(entry.outputs and (entry.module.tied or entry.module.role == "lm_head") for entry in entries)
    config = container.config(checkpoint, entries, kv_cache)
    for table in text_tables(config) if untie else ():
        table["tie_word_embeddings"] = False
    inventory = _inventory(entries, config, preset.container)
    serving = assess(checkpoint, inventory, preset.serve) if preset.serve else None
    verdicts = judge(inventory, serving, preset.runtimes)
    if errors_in(unheld):
        verdicts = {name: verdict.without_a_file() for name, verdict in verdicts.items()}

    is_changed = checkpoint.adapter or cached_attention or not all(entry.is_copied for entry in entries)
    if not is_changed and not errors_in(problems):
        problems.append(CHANGES_NOTHING)
    problems += check_entries(checkpoint, preset, entries)
    transforms = plan_transforms(checkpoint, entries)
    problems += (problem for planned in transforms.values() for problem in planned.problems)
    is_calibrated = bool(cached_attention) or any(entry.needs_calibration for entry in entries)
    problems += check_unused(checkpoint, preset, is_calibrated)
    problems += check_calibration(checkpoint, entries, cached_attention) if is_calibrated else ()
    problems += serving.problems if serving else ()
    if preset.adapter and not checkpoint.adapter:
        adapter, remedy = excerpt(preset.adapter), "Open both together."
        cause = f"The preset names the adapter {adapter}, but the model was opened without it."
        problems.append(Problem("error", cause, remedy, code="adapter-not-opened", where="adapter"))
    for runtime, verdict in verdicts.items():
        problems += verdict.problems(required=True) if runtime in preset.runtimes else ()
    if damage := errors_in((*checkpoint.source_problems, *checkpoint.file_problems, *declared.problems)):
        problems = damage  # whatever else was found may only follow from it
    problems += checkpoint.file_problems
    return Plan(
        checkpoint,
        written,
        machine,
        groups,
        auto,
        container,
        tuple(entries),
        cached_attention,
        config,
        transforms,
        verdicts,
        worst_first(problems),
        serving,
    )


def _recipe_name(plan: Plan) -> str:
    """Such as `w4a16-g32-mse`. Unless one plain group takes all the linear layers, a digest follows."""
    labels = list(dict.fromkeys(entry.label for entry in plan.entries if entry.action != "keep"))
    words = [*labels, *plan.methods] if len(labels) == 1 else ["mixed"] if labels else ["repacked"]
    words = [plan.preset.container, *words] if plan.container.vector_dtype else words
    recipe = plan.preset.model_dump(include={"exclude", "kv_cache", "calibration"}, exclude_defaults=True)
    groups = [group.model_dump(exclude_defaults=True, exclude={"name"}) for group in plan.preset.groups]
    is_plain = len(groups) == 1 and groups[0].keys() <= _NAMED_KEYS and groups[0]["select"] == ("linear",)
    if recipe or not is_plain:
        words.append(digest_of(recipe, groups, plan.methods)[:4])
    return re.sub(r"\W+", "-", " ".join(words)).lower()


def _without_cache_scales(entry: ModulePlan) -> ModulePlan:
    return replace(entry, carried=tuple(name for name in entry.carried if name not in CACHE_PARAMETERS))


def _cached_attention(checkpoint: Checkpoint) -> dict[str, Module]:
    return {
        parent: module
        for name, module in checkpoint.modules.items()
        for parent, _, leaf in [name.rpartition(".")]
        if module.role == "attention" and not module.place.mtp and leaf in ("k_proj", "qkv_proj")
        if not parent.endswith("linear_attn")
    }


def _inventory(entries: list[ModulePlan], config: dict[str, Any], container: str) -> Inventory:
    """The output as runtimes will see it: the written config is read back and matched afresh."""
    matrices = (entry.modules for entry in entries if entry.module.kind != "other")
    kinds = {module.name: module.kind for modules in matrices for module in (modules[0], modules[-1])}
    declared = parse_declared(config.get("quantization_config"))
    return Inventory(config, Matching(declared, kinds, model_type=None), entries, container=container)
