"""Measure a checkpoint for `fit`: one pass forward and back over the text, then one over the weights."""

import math
import re
from collections.abc import Collection
from dataclasses import replace

import torch

from mqtui.checkpoint.checkpoint import Checkpoint, Cohort
from mqtui.checkpoint.roles import text_config
from mqtui.engine.calibration.backward import backpropagate
from mqtui.engine.calibration.blocks import Blocks
from mqtui.engine.calibration.data import calibration_tokens
from mqtui.engine.evaluation.fisher import Fisher
from mqtui.engine.evaluation.trials import divergences, relative_errors
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.hardware.rehearsal import reads_fp8
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import InputError, JobError
from mqtui.events import Emit, Note, Progress, Stage, discard
from mqtui.fit.measurement import (
    Costs,
    Measurement,
    Search,
    cache_path,
    fittable_cohorts,
    read_cached,
    save_measurement,
    search_of,
)
from mqtui.fit.options import FitOptions, divides
from mqtui.formats.schemes import Scheme
from mqtui.plan.memory import check_self_sampling
from mqtui.preset.model import Calibration, Preset
from mqtui.text import names_text

# Less text than a job takes by default: ranking modules needs less than GPTQ does.
_CPU_SHAPE = (32, 128)
_GPU_SHAPE = (64, 512)
_BATCH_TOKENS = 512
_WEIGHTS_ONLY = "Or go by the weights only, which does not run the model."


def measure(
    checkpoint: Checkpoint,
    base: Preset,
    options: FitOptions,
    emit: Emit = discard,
    device: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> Measurement:
    """Measure afresh and cache the result. Candidates of an earlier measurement are measured again too."""
    cohorts = fittable_cohorts(checkpoint)
    path = cache_path(checkpoint, base, options)
    earlier = read_cached(path)
    texts = tuple(dict.fromkeys((*options.scheme_names, *(earlier.schemes if earlier else ()))))
    schemes = FitOptions(schemes=texts).candidates().keys()
    fp8 = reads_fp8(checkpoint) or not all(scheme.is_integer for scheme in schemes)
    hardware = choose_hardware(device, backend, emit, fp8=fp8)
    runs = not options.weights_only and _has_text(checkpoint, base, hardware.device, emit)
    search = search_of(options.chosen_method(runs), runs)

    downloads = Downloads(checkpoint.source, checkpoint.shards, None, emit)
    try:
        with hardware.in_use(f"Lower sequence_length. {_WEIGHTS_ONLY}", "sequence_length", "weights_only"):
            reader = Reader(checkpoint, hardware.backend, hardware.device, downloads.path)
            fishers, shape = None, None
            if runs:
                fishers, shape = _run_model(reader, base, cohorts, schemes, emit, trust_remote_code)
            emit(Stage(message=f"Trying {len(schemes)} candidates with the {hardware.description}"))
            costs = {}
            for done, cohort in enumerate(cohorts, 1):
                costs[cohort[0].name] = _cohort_costs(reader, cohort, schemes, search, fishers)
                emit(Progress(label="Trying candidates", done=done, total=len(cohorts), unit="modules"))
    finally:
        downloads.close(keep_files=True)

    measurement = Measurement(schemes=texts, search=search, text_shape=shape, costs=costs)
    try:
        save_measurement(measurement, path)
    except OSError as error:
        message = f"The measurement cannot be kept in {path.parent}: {error.strerror}."
        emit(Note(message=f"{message} Another budget will measure again.", severity="warning"))
    return measurement


def _has_text(checkpoint: Checkpoint, base: Preset, device: torch.device, emit: Emit) -> bool:
    """The model is run a block at a time, but it must fit whole to write its own text."""
    if not base.calibration.is_sampled:
        return True
    problems = check_self_sampling(checkpoint, str(device), memory_of(device).total_bytes)
    for problem in problems:
        emit(Note.of(replace(problem, severity="warning", options=("data",))))
    return not problems


def _run_model(
    reader: Reader,
    base: Preset,
    cohorts: list[Cohort],
    schemes: Collection[Scheme],
    emit: Emit,
    trust_remote_code: bool,
) -> tuple[dict[str, Fisher], tuple[int, int]]:
    checkpoint, device = reader.checkpoint, reader.device
    try:
        _require_text_generator(checkpoint)
        streamed = StreamedModel(checkpoint, reader, device, trust_remote_code)
        blocks = Blocks(streamed)
        settings = _settings(base.calibration, checkpoint, device)
        tokens = calibration_tokens(
            checkpoint,
            reader,
            device,
            settings,
            folder=base.folder,
            emit=emit,
            trust_remote_code=trust_remote_code,
        )
    except InputError as error:
        raise InputError.of(
            replace(
                problem,
                remedy=f"{problem.remedy} {_WEIGHTS_ONLY}".lstrip(),
                options=(*problem.options, "weights_only"),
            )
            for problem in error.problems
        ) from None
    linears = streamed.linears()
    modules = [module for cohort in cohorts for module in cohort]
    if strangers := [module.name for module in modules if module.name not in linears]:
        raise InputError(
            f"{names_text(strangers)} are no linear layers once the model is loaded, so their effect cannot "
            "be measured.",
            "Go by the weights only, which does not run the model.",
            code="cannot-measure",
            module=strangers[0],
            options=("weights_only",),
        )
    emit(Stage(message=f"Measuring sensitivity on {tokens.numel():,} tokens"))
    fishers = {}
    for module in modules:
        fitting = [scheme for scheme in schemes if divides(scheme, module)]
        fishers[module.name] = Fisher(module.name, linears[module.name], fitting, tokens.numel(), device)
    observers = {linears[name]: fisher.observe for name, fisher in fishers.items()}
    blocks.load_stem()
    # Gradients of different rows are independent with mean zero, so a batch's sum may be squared as one.
    batches = list(tokens.split(max(1, _BATCH_TOKENS // tokens.shape[1])))
    backpropagate(blocks, batches, observers, settings.seed, emit)
    streamed.release()
    return fishers, (tokens.shape[0], tokens.shape[1])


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


def _cohort_costs(
    reader: Reader,
    cohort: Cohort,
    schemes: Collection[Scheme],
    search: Search,
    fishers: dict[str, Fisher] | None,
) -> Costs:
    fitting = [scheme for scheme in schemes if divides(scheme, cohort[0])]
    if fishers is None:
        costs = relative_errors(reader, cohort, fitting, search)
    else:
        parts = [divergences(reader, module, fitting, search, fishers[module.name]) for module in cohort]
        costs = {scheme: sum(part[scheme] for part in parts) for scheme in fitting}
    if not all(map(math.isfinite, costs.values())):
        raise JobError(
            f"The gradient at {cohort[0].name} is not finite.",
            f"A float16 model may need bfloat16 in its config.json. {_WEIGHTS_ONLY}",
            code="activations-not-finite",
            module=cohort[0].name,
            options=("weights_only",),
        )
    return {scheme.label: cost for scheme, cost in costs.items()}
