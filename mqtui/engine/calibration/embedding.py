"""Calibrate the embedding of tokens.

A linear layer's error costs most where its inputs are large. An embedding's error costs most where the
gradient at its output is, so that gradient takes the inputs' place, in the importance and in the Hessian.

Where one tensor serves as the head too, the two costs add, and so do the two Hessians. It is still rounded
first, on the original model's last hidden states, so that the blocks can make up for its error as an input.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.observe import LayerInput, pool, require_finite
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.model.blocks import FEATURES, Batch
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.streamed import StreamedModel
from mqtui.plan.plan import Plan
from mqtui.preset.methods import Needs


def calibrated_embedding(plan: Plan, streamed: StreamedModel) -> dict[str, nn.Embedding]:
    """The embedding that feeds the first block, by its name in the checkpoint, if its method wants text."""
    names = (name for name, entry in plan.entry_of.items() if entry.module.kind == "embedding")
    owners = {
        name: streamed.owner(streamed.targets[f"{name}.weight"])
        for name in names
        if Needs.IMPORTANCE in plan.entry_of[name].needs and f"{name}.weight" in streamed.targets
    }
    width = getattr(streamed.model.config.get_text_config(), "hidden_size", None)
    return {
        name: owner
        for name, owner in owners.items()
        if owner is streamed.model.get_input_embeddings()
        if isinstance(owner, nn.Embedding) and owner.embedding_dim == width
    }


@torch.no_grad()
def embedding_multiplier(runner: Runner, name: str, batch: Batch) -> float:
    """Some families scale the rows that they look up before the first block gets them."""
    if FEATURES in batch:
        batch = {"input_ids": batch["input_ids"][:, ~runner.image_positions(batch)]}
    rows = runner.weights.parameter(f"{name}.weight")[batch["input_ids"].to(runner.device)].float()
    call = runner.step(0, [batch], None).call(0)
    assert call
    hidden = call[0][0]
    return math.sqrt(float(hidden.float().square().mean()) / (float(rows.square().mean()) or 1.0))


class HeadInputs:
    """Observes the head in a backward pass. It keeps each input, times the length of its gradient."""

    def __init__(self, runner: Runner) -> None:
        self._storage, self.batches = runner.storage, list[Tensor]()

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        lengths = torch.linalg.vector_norm(gradient, dim=1, keepdim=True, dtype=torch.float32)
        self.batches.append(self._storage.keep(x * lengths, torch.bfloat16))


def as_input(
    name: str, gradients: list[Tensor], head: HeadInputs, batch: Batch, runner: Runner, ranks: Ranks
) -> LayerInput:
    """The gradients at the first block's input, and any inputs of the head, standing in for a layer's.

    A hundredth of the tokens has a hundred times the median's squared norm, and would hide the rest. So each
    row is divided by the root of its length, and the two uses keep their shares of the whole.
    """
    uses = [(gradients, 1.0)]
    if head.batches and (own := _shrinkage(gradients) * embedding_multiplier(runner, name, batch)):
        uses.append((head.batches, _shrinkage(head.batches) / own))
    seen = {name: LayerInput([name])}
    for batches, factor in uses:
        for stored in batches:
            rows = stored.flatten(0, -2).to(runner.device, torch.float32)
            seen[name].add(rows := factor * rows / _lengths(rows).sqrt().clamp(min=1e-15))
            seen[name].batches.append(runner.storage.keep(rows))
    require_finite(seen, {name: torch.float32})
    pool(seen, ranks, runner.device)
    return seen[name]


def _shrinkage(batches: Sequence[Tensor]) -> float:
    """By how much these rows shrink as a whole, when each is divided by the root of its length."""
    lengths = torch.cat([_lengths(rows.flatten(0, -2)) for rows in batches]).double()
    return math.sqrt(float(lengths.square().sum()) / (float(lengths.sum()) or 1.0))


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    return lengths
