"""Calibrate the embedding of tokens.

A linear layer's error costs most where its inputs are large. An embedding's error costs most where the
gradient at its output is, so that gradient takes the inputs' place, in the importance and in the Hessian.
"""

import torch
from torch import Tensor, nn

from mqtui.engine.calibration.observe import LayerInput, pool, require_finite
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.model.storage import Storage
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


def as_input(
    name: str, gradients: list[Tensor], ranks: Ranks, device: torch.device, storage: Storage
) -> LayerInput:
    """The gradients at the first block's input, standing in for a layer's inputs."""
    seen = {name: LayerInput([name])}
    for gradient in gradients:
        rows = gradient.flatten(0, -2).to(device, torch.float32)
        # A hundredth of the tokens has a hundred times the median's squared norm, and would hide the rest.
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        seen[name].add(rows := rows / lengths.sqrt().clamp(min=1e-15))
        seen[name].batches.append(storage.keep(rows))
    require_finite(seen, {name: torch.float32})
    pool(seen, ranks, device)
    return seen[name]
