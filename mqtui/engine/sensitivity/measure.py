"""Measure a checkpoint for `fit`: one pass forward and back over the text, then one over the weights."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.engine.calibration.data import encoded_images, load_samples
from mqtui.engine.calibration.rows import Samples
from mqtui.engine.context import RunContext
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.engine.sensitivity.fisher import Fishers
from mqtui.engine.sensitivity.reranking import measure_plans
from mqtui.engine.sensitivity.sensitivity import take_fishers
from mqtui.engine.sensitivity.trials import divergences, relative_errors
from mqtui.errors import InputError, JobError
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.fit.effort import measured_text
from mqtui.fit.measurement import (
    CACHE_ALONE,
    Costs,
    Measurement,
    Rounding,
    fingerprint,
    fittable_module_sets,
    load_measurement,
    measurement_path,
    save_measurement,
    weight_shares,
)
from mqtui.fit.options import FitOptions, divides
from mqtui.fit.prediction import module_set_cost
from mqtui.formats.schemes import Scheme
from mqtui.plan.plan import Plan
from mqtui.preset.model import Preset
from mqtui.text import counted

_WEIGHTS_ONLY = "Or go by weight error alone, which does not run the model."


def measure(
    checkpoint: Checkpoint, base: Preset, options: FitOptions, context: RunContext, device: str = "auto"
) -> Measurement:
    """Measure afresh and cache the result, under the `device` as the user named it."""
    emit, hardware = context.emit, context.hardware
    module_sets = fittable_module_sets(checkpoint, options.is_wide, options.with_tower)
    path = measurement_path(checkpoint, base, options, device)
    texts, schemes = tuple(options.scheme_names), options.choices().keys()
    rounding = Rounding.of(options, model_runs=not options.weights_only)

    with _reading(checkpoint, context) as reader:
        fishers, shape = None, None
        if not options.weights_only:
            runner, samples = _prepared(reader, base, rounding, context)
            images = f" and {counted(len(samples.images), 'chat')} with images" if samples.images else ""
            emit(Stage(message=f"Measuring sensitivity on {samples.tokens.numel():,} tokens{images}"))
            seed = base.calibration.seed
            fishers = take_fishers(runner, module_sets, schemes, rounding, samples, seed, context)
            shape = samples.rows, samples.tokens.shape[1]
        emit(Stage(message=f"Trying {len(schemes)} schemes on {hardware.description}"))
        costs = {}
        for done, module_set in enumerate(module_sets, 1):
            costs[module_set[0].name] = _module_set_costs(reader, module_set, schemes, rounding, fishers)
            emit(Progress(label="Trying schemes", done=done, total=len(module_sets), unit="modules"))
    if options.weights_only:
        shares = weight_shares(checkpoint, module_sets)
        costs = {name: {label: shares[name] * own[label] for label in own} for name, own in costs.items()}
    measurement = Measurement(schemes=texts, method=rounding.method, text_shape=shape, costs=costs)
    return _kept(measurement, path, emit)


def rerank(
    plans: Sequence[Plan],
    base: Preset,
    options: FitOptions,
    context: RunContext,
    device: str = "auto",
    known: Measurement | None = None,
) -> Measurement:
    """The measurement, with the KL of these plans on its text."""
    checkpoint, emit = plans[0].checkpoint, context.emit
    path = measurement_path(checkpoint, base, options, device)
    known = known or load_measurement(checkpoint, base, options, device)
    known = known or measure(checkpoint, base, options, context, device)
    with _reading(checkpoint, context) as reader:
        rounding = Rounding.of(options, model_runs=True)
        runner, samples = _prepared(reader, base, rounding, context)
        is_cache = list(map(fingerprint, plans)) == [CACHE_ALONE]
        what = "an FP8 KV cache" if is_cache else counted(len(plans), "preset")
        emit(Stage(message=f"Measuring the KL of {what}"))
        encoded = Samples(samples.tokens, encoded_images(reader, samples.images, context))
        kls = measure_plans(runner, plans, encoded, rounding.solves, emit)
    found = {
        fingerprint(plan): kl + _tower_cost(plan, known) if math.isfinite(kl) else sys.float_info.max
        for plan, kl in zip(plans, kls, strict=True)
    }
    measurement = known.model_copy(update={"finalists": known.finalists | found})
    return _kept(measurement, path, emit)


def _tower_cost(plan: Plan, known: Measurement) -> float:
    """The plans are run behind the original vision tower, so its share stays a prediction."""
    entries = (own for own in plan.entries if own.module.role == "vision" and own.module.name in known.costs)
    return sum(
        module_set_cost(known, own.module, own.scheme)
        for own in entries
        if own.action == "quantize" and own.scheme
    )


@contextmanager
def _reading(checkpoint: Checkpoint, context: RunContext) -> Iterator[Reader]:
    hardware = context.hardware
    downloads = Downloads(checkpoint.source, checkpoint.shards, None, context.emit)
    try:
        with hardware.in_use(f"Lower sequence_length. {_WEIGHTS_ONLY}", "sequence_length", "weights_only"):
            yield Reader(checkpoint, hardware.backend, hardware.device, downloads.path)
    finally:
        downloads.close(keep_files=True)


def _kept(measurement: Measurement, path: Path, emit: Emit) -> Measurement:
    try:
        save_measurement(measurement, path)
    except OSError as error:
        message = f"The measurement cannot be kept in {path.parent}: {error.strerror}."
        emit(Note(message=f"{message} Another budget will measure again.", severity="warning"))
    return measurement


def _prepared(
    reader: Reader, base: Preset, rounding: Rounding, context: RunContext
) -> tuple[Runner, Samples]:
    """The model and its text."""
    try:
        runner = Runner.for_steps(reader, context.trust_remote_code)
        settings, rows = measured_text(reader.checkpoint, base, rounding, reader.device.type == "cpu")
        samples = load_samples(reader, settings, context, base.folder)
    except InputError as error:
        raise InputError.of(
            replace(
                problem,
                remedy=f"{problem.remedy} {_WEIGHTS_ONLY}".lstrip(),
                options=(*problem.options, "weights_only"),
            )
            for problem in error.problems
        ) from None
    return runner, samples.first(rows)


def _module_set_costs(
    reader: Reader,
    module_set: ModuleSet,
    schemes: Collection[Scheme],
    rounding: Rounding,
    fishers: Fishers | None,
) -> Costs:
    fitting = [scheme for scheme in schemes if divides(scheme, module_set[0])]
    if fishers is None:
        costs = relative_errors(reader, module_set, fitting, rounding)
    else:
        costs = divergences(reader, module_set, fitting, rounding, fishers)
    if not all(map(math.isfinite, costs.values())):
        raise JobError(
            f"The gradient at {module_set[0].name} is not finite.",
            f"A float16 model may need bfloat16 in its config.json. {_WEIGHTS_ONLY}",
            code="activations-not-finite",
            module=module_set[0].name,
            options=("weights_only",),
        )
    return {scheme.label: cost for scheme, cost in costs.items()}
