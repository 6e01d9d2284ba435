"""What each scheme costs each module, and the cache that keeps it between budgets."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from mqtui.atomic import read_cache, sealed, write_atomically
from mqtui.checkpoint.checkpoint import Checkpoint, Cohort
from mqtui.checkpoint.module import Module
from mqtui.errors import InputError, require_no_errors
from mqtui.fit.options import FitOptions
from mqtui.locations import cache_folder
from mqtui.preset.methods import CALIBRATED_METHODS
from mqtui.preset.model import Preset
from mqtui.preset.selectors import ROLES

MEASUREMENT_VERSION = 1
"""Raise it whenever the same inputs would give other costs."""

Search = Literal["rtn", "mse", "imatrix"]
Costs = dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
"""By the scheme's label, for the schemes that divide the module."""


class Measurement(BaseModel, frozen=True, extra="forbid"):
    schemes: tuple[str, ...]
    """The candidates, as `FitOptions` takes them."""
    search: Search
    text_shape: tuple[int, int] | None
    """The samples and their length; none if the model was not run."""
    costs: dict[str, Costs]
    """For each cohort as a whole, by its first module's name: nats of KL per token if the model was run,
    otherwise the squared weight error over the squared norm."""

    @property
    def predicts_kl(self) -> bool:
        return self.text_shape is not None

    @property
    def caveat(self) -> str | None:
        if self.predicts_kl:
            return None
        return (
            "The model was not run, so modules are ranked by weight error alone. "
            "That is the weaker estimate, and it predicts no KL."
        )


def search_of(method: str, model_runs: bool) -> Search:
    """The scale search that stands for a method. GPTQ and AWQ start from the weighted one."""
    if method in CALIBRATED_METHODS and model_runs:
        return "imatrix"
    return "rtn" if method == "rtn" else "mse"


def is_fittable(module: Module) -> bool:
    """The linear layers that text passes through. A tied head has no bytes of its own to save."""
    in_text_path = module.role in (*ROLES["linear"], "lm_head") and not module.place.mtp
    return in_text_path and module.kind == "linear" and len(module.shape) == 2 and not module.tied


def fittable_cohorts(checkpoint: Checkpoint) -> list[Cohort]:
    require_no_errors((*checkpoint.file_problems, *checkpoint.declared.problems))
    cohorts = [cohort for cohort in checkpoint.cohorts if is_fittable(cohort[0])]
    if not cohorts:
        raise InputError(
            f"{checkpoint.name} has no attention, MLP or expert layers that can be quantized.",
            "Inspect it to see what it holds.",
            code="nothing-to-fit",
            where=checkpoint.name,
        )
    return cohorts


def cache_path(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> Path:
    """Named after all that the costs depend on. Budgets, runtimes and pinned groups are not part of it."""
    source, runs = checkpoint.source, not options.weights_only
    identity = [MEASUREMENT_VERSION, checkpoint.config, [source.stamp(file) for file in checkpoint.shards]]
    identity += [source.name, search_of(options.chosen_method(runs), runs)]
    identity += [checkpoint.adapter.identity()] if checkpoint.adapter else []
    if runs:
        identity.append(base.calibration.model_dump(exclude={"data"}))
        identity.append(_text_identity(base))
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "fit" / f"{key}.json"


def _text_identity(base: Preset) -> str:
    try:
        with base.locate(base.calibration.data).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:  # `self`, a data set, or a missing file that measuring will report
        return base.calibration.data


def read_cached(path: Path) -> Measurement | None:
    try:
        return Measurement.model_validate_json(read_cache(path) or b"")
    except ValidationError:
        return None


def load_measurement(checkpoint: Checkpoint, base: Preset, options: FitOptions) -> Measurement | None:
    """The cached measurement, if there is one that covers these candidates."""
    wanted = options.candidates().keys()
    cached = read_cached(cache_path(checkpoint, base, options))
    if cached is None or cached.costs.keys() != {cohort[0].name for cohort in fittable_cohorts(checkpoint)}:
        return None
    return cached if wanted <= FitOptions(schemes=cached.schemes).candidates().keys() else None


def save_measurement(measurement: Measurement, path: Path) -> None:
    """Unlike `write_cache` it raises, since losing minutes of work deserves a warning."""
    write_atomically(path, sealed(measurement.model_dump_json().encode()))
