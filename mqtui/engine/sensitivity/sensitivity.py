"""One pass forward and back over the text gives every fittable matrix its Fisher information."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from mqtui.checkpoint.checkpoint import Cohort
from mqtui.checkpoint.module import Module
from mqtui.engine.calibration.backward import Observer, backpropagate
from mqtui.engine.hardware.ranks import ALONE
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Blocks
from mqtui.engine.model.storage import choose_storage, scratch_folder
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.sensitivity.fisher import EmbeddingFisher, Fisher, LinearFisher
from mqtui.engine.sensitivity.sweep_gains import SweepTrial, conclude
from mqtui.engine.sensitivity.trials import trial_quantizer
from mqtui.errors import InputError
from mqtui.events import Emit
from mqtui.fit.measurement import Rounding
from mqtui.fit.options import divides
from mqtui.formats.schemes import Scheme
from mqtui.text import names_text

BATCH_TOKENS = 512


def take_fishers(
    streamed: StreamedModel,
    reader: Reader,
    cohorts: list[Cohort],
    schemes: Collection[Scheme],
    rounding: Rounding,
    tokens: Tensor,
    seed: int,
    emit: Emit,
) -> dict[str, Fisher]:
    blocks, linears, device = Blocks(streamed), streamed.linears(), reader.device
    modules = [module for cohort in cohorts for module in cohort if module.kind != "embedding"]
    if strangers := [module.name for module in modules if module.name not in linears]:
        raise InputError(
            f"{names_text(strangers)} are no linear layers once the model is loaded, so their effect cannot "
            "be measured.",
            "Go by the weights only, which does not run the model.",
            code="cannot-measure",
            module=strangers[0],
            options=("weights_only",),
        )
    fishers: dict[str, Fisher] = {}
    observers: dict[nn.Linear, Observer] = {}
    sweeps: dict[str, SweepTrial] = {}
    for module in modules:
        linear, fitting = linears[module.name], [scheme for scheme in schemes if divides(scheme, module)]
        fishers[module.name] = fisher = LinearFisher(module.name, linear, fitting, tokens.numel(), device)
        observers[linear] = fisher.observe
        if rounding.sweep and fitting:
            fisher.swept = min(fitting, key=_oddness)
            quantizer = trial_quantizer(reader, module, fisher.swept, rounding)
            is_guided = rounding.sweep == "guided" and module.role not in ("moe.routed", "lm_head")
            sweeps[module.name] = SweepTrial(linear, quantizer, is_guided)
            observers[linear] = partial(_observe_both, fisher, sweeps[module.name])
    blocks.load_stem()
    # Gradients of different rows are independent with mean zero, so a batch's sum may be squared as one.
    batches = list(tokens.split(max(1, BATCH_TOKENS // tokens.shape[1])))
    with scratch_folder() as folder:
        blocks.storage = choose_storage(reader.checkpoint, tokens.numel(), folder, ALONE, emit)
        gradients = backpropagate(blocks, batches, observers, seed, folder, emit, lambda _: conclude(sweeps))
    for name, sweep in sweeps.items():
        fishers[name].remaining = sweep.remaining
    for module in (first for first, *_ in cohorts if first.kind == "embedding"):
        fishers[module.name] = table = EmbeddingFisher(module.name, module.shape, tokens.numel(), device)
        multiplier = _embedding_multiplier(streamed, blocks, module, batches[0])
        for batch, gradient in zip(batches, gradients, strict=True):
            copies = gradient.float().reshape(batch.numel(), -1, module.shape[1])  # some keep several streams
            table.observe(batch.flatten(), multiplier * copies.sum(1))
    streamed.release()
    return fishers


def _oddness(scheme: Scheme) -> tuple[int, int]:
    """Its distance from int4 in groups of 64, which lies amid what a fit usually chooses."""
    return abs(scheme.bits - 4), abs((scheme.group_size or 0) - 64)


def _observe_both(fisher: LinearFisher, sweep: SweepTrial, x: Tensor, gradient: Tensor) -> None:
    fisher.observe(x, gradient)
    sweep.observe(x, gradient)


@torch.no_grad()
def _embedding_multiplier(streamed: StreamedModel, blocks: Blocks, module: Module, tokens: Tensor) -> float:
    """Some families scale the rows that they look up before the first block gets them."""
    rows = streamed.parameter(f"{module.name}.weight")[tokens.to(streamed.device)].float()
    call = blocks.arguments(0, tokens, None)
    assert call
    hidden = call[0][0]
    if hidden.numel() % rows.numel():
        raise InputError(
            f"{module.name} is projected before the first block, so its effect cannot be measured.",
            "Use the quick effort, which leaves the embedding alone.",
            code="cannot-measure",
            module=module.name,
            options=("effort",),
        )
    return math.sqrt(float(hidden.float().square().mean()) / (float(rows.square().mean()) or 1.0))
