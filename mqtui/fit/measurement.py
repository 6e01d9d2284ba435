"""What each scheme costs each module, and the cache that keeps it between budgets."""

import math
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from mqtui.atomic import read_cache, sealed, write_atomically
from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.identity import cache_key, cache_path, digest_of
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS, text_config
from mqtui.errors import InputError, require_no_errors
from mqtui.fit.options import FitOptions
from mqtui.formats.schemes import Scheme
from mqtui.plan.auto import LOSSLESS_BITS
from mqtui.plan.duration import Workloads
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.preset.methods import AFTER_TRANSFORM, AUTO, METHODS, UNCALIBRATED, Needs
from mqtui.preset.model import Preset
from mqtui.preset.selectors import ROLES
from mqtui.verification.manifest import calibration_facts

MEASUREMENT_VERSION = 6
"""Raise it whenever the same inputs would give other costs."""

CACHE_ALONE = digest_of([[], True])
"""The `fingerprint` of a plan that has an FP8 KV cache and quantizes no weight."""

_REFINEMENTS = {"signed_scales", "n_candidates", "scale_dtype"}
Costs = dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
"""By the scheme's label, for the schemes that divide the module."""


class Measurement(BaseModel, frozen=True, extra="forbid"):
    schemes: tuple[str, ...]
    """The measured schemes, as `FitOptions` takes them."""
    method: str
    """The one whose costs these are."""
    text_shape: tuple[int, int] | None
    """The samples and their length; none if the model was not run."""
    costs: dict[str, Costs]
    """For each module set as a whole, by its first module's name: nats of KL per token if the model was run,
    otherwise the squared weight error over the squared norm, times its `weight_shares`."""
    finalists: dict[str, float] = {}
    """The measured KL of whole plans, by `fingerprint`."""

    @property
    def predicts_kl(self) -> bool:
        return self.text_shape is not None

    def unmeasured(self, plans: list[Plan]) -> list[Plan]:
        return [plan for plan in plans if fingerprint(plan) not in self.finalists]

    def kl_of(self, plan: Plan) -> float:
        return self.finalists[fingerprint(plan)]

    @property
    def cache_kl(self) -> float | None:
        """What an FP8 KV cache alone costs, if that was measured."""
        return self.finalists.get(CACHE_ALONE)

    @property
    def caveat(self) -> str | None:
        if self.predicts_kl:
            return None
        return (
            "The model was not run, so modules are ranked by weight error alone. "
            "That is the weaker estimate, and it predicts no KL."
        )


class Rounding(NamedTuple):
    """How weights are rounded while measuring. Scales are signed, and no transform is applied."""

    method: str
    is_auto: bool = False
    plain_ends: bool = False

    @classmethod
    def of(cls, options: FitOptions, model_runs: bool) -> Self:
        method = options.measured_method or options.chosen_method(model_runs)
        method = method if method in METHODS else AFTER_TRANSFORM
        if not model_runs:
            return cls(UNCALIBRATED if METHODS[method].needs else method)
        return cls(method, options.chosen_method(model_runs) == AUTO, options.plain_ends)

    def calibrates(self, module: Module, scheme: Scheme) -> bool:
        """`auto` rounds the widest schemes without calibration."""
        is_plain = (self.plain_ends and is_end(module)) or (self.is_auto and scheme.bits >= LOSSLESS_BITS)
        return bool(self.needs) and not is_plain

    @property
    def needs(self) -> Needs:
        return METHODS[self.method].needs

    @property
    def solves(self) -> bool:
        return Needs.HESSIAN in self.needs


def fingerprint(plan: Plan) -> str:
    """The same for plans that round the same modules, and the KV cache, in the same way."""
    ways = [
        (entry.names, entry.scheme.label, entry.rounding, entry.group.model_dump(include=_REFINEMENTS))
        for entry in plan.entries
        if entry.action == "quantize" and entry.scheme and entry.group
    ]
    return digest_of([ways, bool(plan.cached_attention)])


def is_token_embedding(module: Module) -> bool:
    return module.kind == "embedding" and module.name.rpartition(".")[2] in TOKEN_EMBEDDINGS


def is_end(module: Module) -> bool:
    """Whether it is the embedding or the head."""
    return module.kind == "embedding" or module.role == "lm_head"


def is_fittable(module: Module, embeddings: bool, tower: bool = False) -> bool:
    """The matrices that the data passes through. A tied head saves bytes only together with the embedding."""
    if len(module.shape) != 2 or module.place.mtp:
        return False
    if module.role == "vision":
        return tower and module.kind == "linear"
    if module.tied or is_token_embedding(module):
        return embeddings
    return module.role in (*ROLES["linear"], "lm_head") and module.kind == "linear"


def fittable_module_sets(
    checkpoint: Checkpoint, embeddings: bool = False, tower: bool = False
) -> list[ModuleSet]:
    require_no_errors((*checkpoint.source_problems, *checkpoint.file_problems, *checkpoint.declared.problems))
    # With several embeddings of tokens, names do not tell which one feeds the text's blocks. One that is
    # projected before the first block does not get that block's gradient.
    firsts = (module_set[0] for module_set in checkpoint.module_sets)
    widths = [first.shape[1] for first in firsts if is_token_embedding(first) and is_fittable(first, True)]
    hidden_size = text_config(checkpoint.config).get("hidden_size")
    embeddings &= len(widths) == 1 and hidden_size in (None, *widths)
    module_sets = [
        module_set for module_set in checkpoint.module_sets if is_fittable(module_set[0], embeddings, tower)
    ]
    if not module_sets:
        raise InputError(
            f"{checkpoint.name} has no attention, MLP or expert layers that can be quantized.",
            "Inspect it to see what it holds.",
            code="nothing-to-fit",
            where=checkpoint.name,
        )
    return module_sets


def weight_shares(checkpoint: Checkpoint, module_sets: list[ModuleSet]) -> dict[str, float]:
    """Each set's share of the weights that one token uses, by its first module's name.

    If every module counted alike instead, the large ones would get so few bits that one scheme throughout
    would be better.
    """
    workloads = Workloads(checkpoint, this_machine("cpu"))
    used = {own[0].name: math.prod(own[0].shape) * workloads.active(own) for own in module_sets}
    total = sum(used.values())
    return {name: count / total for name, count in used.items()}


def measurement_path(checkpoint: Checkpoint, base: Preset, options: FitOptions, device: str) -> Path:
    """Named after all that the costs depend on. Budgets, runtimes and pinned groups are not part of it."""
    runs = not options.weights_only
    labels = sorted(scheme.label for scheme in options.choices())
    facts = MEASUREMENT_VERSION, Rounding.of(options, runs), options.is_wide, labels
    text = (calibration_facts(base), bool(this_machine(device).gpu)) if runs else None
    return cache_path("fit", cache_key(checkpoint), facts, text, *["tower"] * options.with_tower)


def load_measurement(
    checkpoint: Checkpoint, base: Preset, options: FitOptions, device: str = "auto"
) -> Measurement | None:
    fittable_module_sets(checkpoint, options.is_wide)  # refuses what cannot be measured
    cached = read_cache(measurement_path(checkpoint, base, options, device))
    try:
        return Measurement.model_validate_json(cached or b"")
    except ValidationError:
        return None


def save_measurement(measurement: Measurement, path: Path) -> None:
    """Unlike `write_cache` it raises, since losing minutes of work deserves a warning."""
    write_atomically(path, sealed(measurement.model_dump_json().encode()))
