"""The gradients that guide rounding: taken once before calibration, and kept for a resumed job."""

import io
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mqtui.atomic import read_cache, write_cache
from mqtui.engine.calibration.backward import backpropagate
from mqtui.engine.calibration.blocks import Blocks
from mqtui.engine.quantize.guided import Guide, block_rows
from mqtui.errors import JobError
from mqtui.events import Emit


def take_guides(
    blocks: Blocks, linears: Mapping[str, nn.Linear], batches: list[Tensor], seed: int, path: Path, emit: Emit
) -> tuple[dict[str, Guide], list[Tensor]]:
    """A layer that the gradient does not reach for every token gets no guide.

    Also returns the gradients at the first block's input, unless the guides were kept from an earlier run.
    """
    if kept := read_cache(path):
        stored = torch.load(io.BytesIO(kept), weights_only=True)
        return {name: Guide(**parts) for name, parts in stored.items()}, []
    rows = block_rows([linear.out_features for linear in linears.values()])
    guides = {name: Guide.empty(linear.out_features, rows) for name, linear in linears.items()}
    observers = {linear: partial(_add, guides[name]) for name, linear in linears.items()}
    at_input = backpropagate(blocks, batches, observers, seed, emit)
    count = sum(batch.numel() for batch in batches)
    guides = {name: guide for name, guide in guides.items() if len(guide.token_energy) == count}
    if name := next((name for name, guide in guides.items() if not guide.products.isfinite().all()), None):
        raise JobError(
            f"The gradient at {name} is not finite.",
            'A float16 model may need bfloat16 in its config.json. Or use method = "gptq".',
            code="activations-not-finite",
            module=name,
        )
    for guide in guides.values():
        guide.products = guide.products.bfloat16()
    torch.save({name: vars(guide) for name, guide in guides.items()}, content := io.BytesIO())
    write_cache(path, content.getvalue())
    return guides, at_input


def _add(guide: Guide, _: Tensor, gradient: Tensor) -> None:
    guide.add(gradient)
