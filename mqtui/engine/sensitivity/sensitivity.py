"""One pass forward and back over the text gives every fittable matrix its Fisher information."""

from collections.abc import Collection
from functools import partial
from statistics import fmean

from torch import Tensor, nn

from mqtui.checkpoint.checkpoint import ModuleSet
from mqtui.engine.calibration.backward import Observer, backpropagate, observing_gradients
from mqtui.engine.calibration.data import encoded_images
from mqtui.engine.calibration.embedding import embedding_multiplier
from mqtui.engine.calibration.rows import Samples
from mqtui.engine.context import RunContext
from mqtui.engine.methods.solver import solver_of
from mqtui.engine.model.blocks import text_batches, token_count
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.storage import choose_storage, scratch_folder
from mqtui.engine.model.tower import TowerRunner
from mqtui.engine.sensitivity.fisher import EmbeddingFisher, Fishers, HeadFisher, LinearFisher
from mqtui.engine.sensitivity.solver_trials import SolverTrial
from mqtui.engine.sensitivity.trials import trial_quantizer
from mqtui.errors import InputError
from mqtui.events import Progress
from mqtui.fit.effort import BATCH_TOKENS, tried_modules
from mqtui.fit.measurement import Rounding
from mqtui.fit.options import divides
from mqtui.formats.schemes import Scheme
from mqtui.text import names_text


def take_fishers(
    runner: Runner,
    module_sets: list[ModuleSet],
    schemes: Collection[Scheme],
    rounding: Rounding,
    samples: Samples,
    seed: int,
    context: RunContext,
) -> Fishers:
    reader, linears, device = runner.weights.reader, runner.weights.linears(), runner.device
    # Gradients of different rows are independent with mean zero, so a batch's sum may be squared as one.
    batches = text_batches(samples.tokens, max(1, BATCH_TOKENS // samples.tokens.shape[1]))
    batches += encoded_images(reader, samples.images, context)
    tokens, tower = runner.text_count(batches), None
    if in_tower := {own[0].name for own in module_sets if own[0].role == "vision"}:
        if not samples.images:
            cause = "None of the samples has an image, so the vision tower cannot be measured."
            raise InputError(cause, "Take more samples.", code="cannot-measure", options=("samples",))
        tower = TowerRunner.for_steps(reader, context.trust_remote_code)
        linears |= {name: layer for name, layer in tower.weights.linears().items() if name in in_tower}
    modules = [module for module_set in module_sets for module in module_set if module.kind != "embedding"]
    if strangers := [module.name for module in modules if module.name not in linears]:
        raise InputError(
            f"{names_text(strangers)} are not linear layers once the model is loaded, so their effect "
            "cannot be measured.",
            "Go by weight error alone, which does not run the model.",
            code="cannot-measure",
            module=strangers[0],
            options=("weights_only",),
        )
    fishers: Fishers = {}
    observers: dict[nn.Linear, Observer] = {}
    trials: dict[str, SolverTrial] = {}
    tried = {module.name for module_set in module_sets for module in tried_modules(module_set)}
    for module in modules:
        linear, fitting = linears[module.name], [scheme for scheme in schemes if divides(scheme, module)]
        kind = HeadFisher if linear is runner.head else LinearFisher
        fishers[module.name] = fisher = kind(module.name, linear, fitting, tokens, device)
        observers[linear] = fisher.observe
        solved = [scheme for scheme in fitting if rounding.solves and rounding.calibrates(module, scheme)]
        fisher.solved_scheme = min(solved, key=_distance_from_usual, default=None)
        if fisher.solved_scheme and module.name in tried and module.name not in in_tower:
            quantizer = trial_quantizer(reader, module, fisher.solved_scheme, rounding)
            needs = rounding.needs.for_role(module.role)
            trials[module.name] = SolverTrial(linear, quantizer, solver_of(rounding.method), needs)
            observers[linear] = partial(_observe_both, fisher, trials[module.name])

    def conclude(_: int) -> None:
        for trial in trials.values():
            trial.conclude()

    runner.load_stem()
    with scratch_folder() as folder:
        runner.storage = choose_storage(reader.checkpoint, token_count(batches), folder, context)
        gradients = backpropagate(runner, batches, observers, seed, folder, context.emit, conclude)
    for module_set in module_sets:
        found = [share for own in module_set if own.name in trials and (share := trials[own.name].remaining)]
        for module in module_set if found else ():
            fishers[module.name].remaining = sum(found) / len(found)
    if tower:
        with tower, observing_gradients(observers, tower.model):
            count = len(samples.images)
            for done, (row, gradient) in enumerate(zip(samples.images, gradients[-count:], strict=True), 1):
                tower.backward(runner, row, gradient)
                context.emit(
                    Progress(label="Measuring the vision tower", done=done, total=count, unit="chats")
                )
        # A trial would hold the inputs of all the tower's layers at once, so the text's trials stand in.
        usual = fmean([trial.remaining for trial in trials.values() if trial.remaining] or [1.0])
        for name in in_tower:
            fishers[name].remaining = usual
    for module in (first for first, *_ in module_sets if first.kind == "embedding"):
        fishers[module.name] = table = EmbeddingFisher(module.name, module.shape, tokens, device)
        multiplier = embedding_multiplier(runner, module.name, batches[0])
        for batch, gradient in zip(batches, gradients, strict=True):
            ids = batch["input_ids"].flatten()
            copies = gradient.float().reshape(len(ids), -1, module.shape[1])  # some keep several streams
            is_text = ~runner.image_positions(batch)
            table.observe(ids[is_text], multiplier * copies.sum(1)[is_text])
    runner.release()
    return fishers


def _distance_from_usual(scheme: Scheme) -> tuple[int, int]:
    """Its distance from int4 in groups of 64, which lies amid what a fit usually chooses."""
    return abs(scheme.bits - 4), abs((scheme.group_size or 0) - 64)


def _observe_both(fisher: LinearFisher, trial: SolverTrial, x: Tensor, gradient: Tensor) -> None:
    fisher.observe(x, gradient)
    trial.observe(x, gradient)
