"""Measure a checkpoint for `fit`: one pass forward and back over the text, then one over the weights."""

import math
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet
from mqtui.checkpoint.roles import text_config
from mqtui.engine.calibration.data import load_tokens
from mqtui.engine.context import RunContext
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.engine.sensitivity.fisher import Fisher
from mqtui.engine.sensitivity.reranking import measure_plans
from mqtui.engine.sensitivity.sensitivity import BATCH_TOKENS, take_fishers
from mqtui.engine.sensitivity.trials import divergences, relative_errors
from mqtui.errors import InputError, JobError
from mqtui.events import Emit, Note, Progress, Stage
from mqtui.fit.measurement import (
    Costs,
    Measurement,
    Rounding,
    fingerprint,
    fittable_module_sets,
    load_measurement,
    measurement_path,
    save_measurement,
)
from mqtui.fit.options import FitOptions, divides
from mqtui.formats.schemes import Scheme
from mqtui.plan.duration import Workloads, searching
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.plan.workload import text_shape
from mqtui.preset.model import Calibration, Preset
from mqtui.text import counted, duration_text

# Less text than a job takes by default: ranking modules needs less than GPTQ does.
_CPU_SHAPE = (32, 128)
_GPU_SHAPE = (64, 512)
# In forward passes over the same tokens: writing them, and measuring without and with trials of a solver.
_SAMPLING_PASSES = 1.5
_PASSES = (4.0, 5.5)
_WEIGHTS_ONLY = "Or go by the weights only, which does not run the model."


def measure(
    checkpoint: Checkpoint, base: Preset, options: FitOptions, context: RunContext, device: str = "auto"
) -> Measurement:
    """Measure afresh and cache the result, under the `device` as the user named it."""
    emit, hardware = context.emit, context.hardware
    module_sets = fittable_module_sets(checkpoint, options.fits_embeddings)
    path = measurement_path(checkpoint, base, options, device)
    texts, schemes = tuple(options.scheme_names), options.choices().keys()
    rounding = Rounding.of(options, model_runs=not options.weights_only)
    trials = len(schemes) * sum(
        math.prod(module_set[0].shape) * len(module_set) for module_set in module_sets
    )

    with _reading(checkpoint, context) as reader:
        fishers, shape = None, None
        if not options.weights_only:
            runner, tokens = _prepared(reader, base, rounding, context, trials)
            emit(Stage(message=f"Measuring sensitivity on {tokens.numel():,} tokens"))
            seed = base.calibration.seed
            fishers = take_fishers(runner, module_sets, schemes, rounding, tokens, seed, context)
            shape = tokens.shape[0], tokens.shape[1]
        emit(Stage(message=f"Trying {len(schemes)} schemes with the {hardware.description}"))
        costs = {}
        for done, module_set in enumerate(module_sets, 1):
            costs[module_set[0].name] = _module_set_costs(reader, module_set, schemes, rounding, fishers)
            emit(Progress(label="Trying schemes", done=done, total=len(module_sets), unit="modules"))
    measurement = Measurement(schemes=texts, method=rounding.method, text_shape=shape, costs=costs)
    return _kept(measurement, path, emit)


def rerank(
    plans: Sequence[Plan], base: Preset, options: FitOptions, context: RunContext, device: str = "auto"
) -> Measurement:
    """The measurement, with the KL of these plans on its text."""
    checkpoint, emit = plans[0].checkpoint, context.emit
    path = measurement_path(checkpoint, base, options, device)
    known = load_measurement(checkpoint, base, options, device)
    known = known or measure(checkpoint, base, options, context, device)
    with _reading(checkpoint, context) as reader:
        runner, tokens = _prepared(reader, base, Rounding.of(options, True), context)
        emit(Stage(message=f"Measuring the KL of {counted(len(plans), 'plan')}"))
        kls = measure_plans(runner, plans, tokens, emit)
    found = {
        fingerprint(plan): kl if math.isfinite(kl) else sys.float_info.max
        for plan, kl in zip(plans, kls, strict=True)
    }
    measurement = known.model_copy(update={"finalists": known.finalists | found})
    return _kept(measurement, path, emit)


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
    reader: Reader, base: Preset, rounding: Rounding, context: RunContext, trials: int = 0
) -> tuple[Runner, Tensor]:
    """The model and its text. With a count of `trials`, it first says how long all will take."""
    checkpoint, device = reader.checkpoint, reader.device
    try:
        _require_text_generator(checkpoint)
        runner = Runner.for_steps(reader, context.trust_remote_code)
        # A solver's job samples its longer text anyway, so measuring takes half of that.
        settings = base.calibration if rounding.solves else _settings(base.calibration, checkpoint, device)
        samples, length = text_shape(checkpoint, settings, device.type == "cpu")
        rows = -(-samples // 2) if rounding.solves else samples
        if trials:
            passes = _SAMPLING_PASSES * settings.is_sampled + _PASSES[rounding.solves] * rows / samples
            machine = this_machine(str(device))
            forward = Workloads(checkpoint, machine).forward(samples * length, length, BATCH_TOKENS)
            elapsed_s = (forward * passes + searching(trials)).elapsed_s(machine.speed())
            message = f"Measuring will take {duration_text(elapsed_s)}, beside any download."
            context.emit(Note(message=message))
        tokens = load_tokens(reader, settings, context, base.folder)
    except InputError as error:
        raise InputError.of(
            replace(
                problem,
                remedy=f"{problem.remedy} {_WEIGHTS_ONLY}".lstrip(),
                options=(*problem.options, "weights_only"),
            )
            for problem in error.problems
        ) from None
    return runner, tokens[:rows]


def _require_text_generator(checkpoint: Checkpoint) -> None:
    classes = str(checkpoint.config.get("architectures") or "CausalLM")
    if checkpoint.config.get("is_encoder_decoder") or not re.search("CausalLM|Generation|LMHead", classes):
        raise InputError(
            f"{checkpoint.name} does not continue text, so it has no KL.",
            "Choose a model that does.",
            code="cannot-measure",
        )


def _settings(given: Calibration, checkpoint: Checkpoint, device: torch.device) -> Calibration:
    samples, length = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    length = min(length, text_config(checkpoint.config).get("max_position_embeddings") or length)
    shape = {"samples": given.samples or samples, "sequence_length": given.sequence_length or length}
    return given.model_copy(update=shape)


def _module_set_costs(
    reader: Reader,
    module_set: ModuleSet,
    schemes: Collection[Scheme],
    rounding: Rounding,
    fishers: dict[str, Fisher] | None,
) -> Costs:
    fitting = [scheme for scheme in schemes if divides(scheme, module_set[0])]
    if fishers is None:
        costs = relative_errors(reader, module_set, fitting, rounding)
    else:
        parts = [
            divergences(reader, module, fitting, rounding, fishers[module.name]) for module in module_set
        ]
        costs = {scheme: sum(part[scheme] for part in parts) for scheme in fitting}
    if not all(map(math.isfinite, costs.values())):
        raise JobError(
            f"The gradient at {module_set[0].name} is not finite.",
            f"A float16 model may need bfloat16 in its config.json. {_WEIGHTS_ONLY}",
            code="activations-not-finite",
            module=module_set[0].name,
            options=("weights_only",),
        )
    return {scheme.label: cost for scheme, cost in costs.items()}
