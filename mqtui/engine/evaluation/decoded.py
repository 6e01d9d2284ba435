"""The logits of a checkpoint's decoded weights in FP32, which a runtime's own are compared with."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.evaluation.scoring import running
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.runner import Runner
from mqtui_kernels.backends import load_backend

_TEXT = (
    "The lighthouse stood on a low rock two miles from the shore. Every evening its keeper climbed the 114 "
    "steps, trimmed the wick and wrote the weather in a log."
)
_MOST_TOKENS = 48


def decoded_logits(checkpoint: Checkpoint, tokens: Tensor) -> Tensor:
    """[rows, tokens, vocabulary]. One block is in memory at a time, and activations are not quantized."""
    reader = Reader(checkpoint, load_backend("reference"))
    with running(checkpoint), Runner(reader, dtype=torch.float32, weights_only=True) as runner:
        return torch.stack([runner.logits(row) for row in runner.hidden({"input_ids": tokens})])


@contextmanager
def expected_logits(checkpoint: Checkpoint, tokens: Sequence[int] = ()) -> Iterator[Path]:
    """A file for `LoaderProbe.compute`. By default the tokens are those of two English sentences.

    Rounding alone can send an early token to another expert, which disturbs all that attend to it. So there
    is a second row, in another order. A real fault shows in both.
    """
    row = torch.tensor(tokens or load_tokenizer(checkpoint)(_TEXT)["input_ids"][:_MOST_TOKENS])
    rows = torch.stack([row, row.roll(len(row) // 2)])
    with tempfile.TemporaryDirectory(prefix="mqtui-logits-") as folder:
        file = Path(folder, "expected.safetensors")
        save_file({"tokens": rows, "logits": decoded_logits(checkpoint, rows)}, file)
        yield file
