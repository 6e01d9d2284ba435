"""Calibration text that the model writes itself."""

from collections.abc import Callable
from functools import partial
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, LogitsProcessorList

from mqtui.engine.calibration.scripts import Script, chat_opening_tokens, write_scripts
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import Attempt, memory_of, release_memory, trim_heap
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer, model_faults
from mqtui.engine.model.decoding import packing_queries
from mqtui.engine.model.growing_cache import growing_in_place
from mqtui.engine.model.products import slow_dtypes
from mqtui.engine.model.runner import Runner
from mqtui.engine.steps import SAMPLING
from mqtui.events import Emit, Note, Progress
from mqtui.plan.memory import Footprint
from mqtui.plan.workload import sampled_rows, samples_in_fp32

_LEAST_OPENINGS = 3  # a passage is at least so many times as long as what a chat template puts first
_POSITIONS_A_TRIM = 8


@torch.no_grad()
def sample_rows(
    reader: Reader, shape: tuple[int, int], may_join: bool, seed: int, context: RunContext
) -> Tensor:
    """Token ids [samples, sequence_length], drawn from the model's own distribution. Each rank draws some.

    Each row follows a script. The end-of-text token does not stop a row: the model goes on with a new
    document. With `may_join`, a row may be two passages, which take 0.6 times as long to write side by side.
    """
    checkpoint, device, ranks = reader.checkpoint, reader.device, context.ranks
    on_cpu = device.type == "cpu"
    footprint, tokenizer = Footprint.of(checkpoint), load_tokenizer(checkpoint, context.trust_remote_code)
    samples, length = shape
    if may_join and length % 2 == 0 and _LEAST_OPENINGS * chat_opening_tokens(tokenizer) <= length // 2:
        shape = 2 * samples, length // 2
    sharers = ranks.local_count if on_cpu else 1
    widens = on_cpu and samples_in_fp32(footprint, shape, memory_of(device).total_bytes // sharers)
    runner = Runner(reader, context.trust_remote_code)
    model = runner.load_all()
    row_bytes = footprint.generated_row_bytes(shape[1])
    if widens and model.dtype in slow_dtypes():
        model, row_bytes = model.float(), 2 * row_bytes

    scripts = write_scripts(tokenizer, model.config.get_text_config().vocab_size, shape, seed)
    scripts = [scripts[row] for row in ranks.share(torch.arange(shape[0])).tolist()]
    draws = ranks.share(torch.rand(shape, generator=torch.Generator().manual_seed(seed)))
    batch_rows = sampled_rows(row_bytes, memory_of(device).free_bytes // sharers, on_cpu)
    with model_faults(checkpoint.name, 'Use [calibration] data = "builtin", or method = "mse".'):
        passages = _continued(runner, scripts, draws.to(device), batch_rows, context.emit)
    return torch.cat(ranks.gather(passages)).view(samples, length)


def _continued(runner: Runner, scripts: list[Script], draws: Tensor, batch_rows: int, emit: Emit) -> Tensor:
    """Rows of the shape of `draws`, which holds a uniform random number for each token."""
    (count, length), device = draws.shape, draws.device

    def choose(first_row: int, readers: list[Callable[[int], int]], tokens: Tensor, logits: Tensor) -> Tensor:
        """Leave greedy decoding only the token that we drew, or the script's."""
        rows, position = tokens.shape
        if position % _POSITIONS_A_TRIM == 0 and device.type == "cpu":
            trim_heap()
        done = first_row * length + rows * (position + 1)
        emit(Progress(label=SAMPLING, done=done, total=count * length, unit="tokens"))
        uniform = draws[first_row : first_row + rows, position, None]
        drawn = draw(logits.softmax(-1, dtype=torch.float32), uniform).flatten().tolist()
        chosen = tokens.new_tensor([[read(token)] for read, token in zip(readers, drawn, strict=True)])
        return logits.zero_().scatter_(1, chosen, 1.0)

    # There are no penalties, and nothing ends a row.
    runner.model.generation_config = GenerationConfig(max_length=length)
    batches, batch_rows = [torch.empty(0, length, dtype=torch.long)], min(batch_rows, count)
    while (first_row := sum(map(len, batches))) < count:
        readers = [script.reader() for script in scripts[first_row : first_row + batch_rows]]
        rows = torch.tensor([[read(0)] for read in readers], device=device)  # no script starts with a draw
        processors = LogitsProcessorList([partial(choose, first_row, readers)])
        with (
            packing_queries(),
            growing_in_place(runner.model, length),
            Attempt(last=batch_rows == 1) as attempt,
        ):
            if length > 1:
                rows = runner.generate(rows, logits_processor=processors)
            batches.append(rows.cpu())
        if attempt.ran_out:
            release_memory(device)
            batch_rows //= 2
            emit(Note(message=f"Memory ran out, so sampling goes on in batches of {batch_rows}."))
    return torch.cat(batches)


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """One token a row [rows, 1] by inverse transform, which needs one random number a row, not one a token.

    A running sum is slow, so it first finds a run of tokens, and then the token in that run.
    """
    rows, vocabulary = probabilities.shape
    width = 1 << isqrt(vocabulary).bit_length()
    padded = pad(probabilities, (0, -vocabulary % width)) if vocabulary % width else probabilities
    runs = padded.view(rows, -1, width)
    bounds = pad(runs.sum(-1).cumsum(-1), (1, 0))
    mass = uniform * bounds[:, -1:]
    run = (bounds[:, 1:-1] < mass).sum(-1, keepdim=True)
    within = runs.gather(1, run[..., None].expand(-1, 1, width))[:, 0].cumsum(-1)
    # Rounding must not lead past the run's last possible token.
    rest = (mass - bounds.gather(1, run)).minimum(within[:, -1:])
    return run * width + (within < rest).sum(-1, keepdim=True)
