"""Calibration text that the model writes itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from mqtui.engine.calibration.blocks import Blocks
from mqtui.engine.calibration.scripts import Script, write_scripts
from mqtui.engine.hardware.memory import Attempt, memory_of, release_memory
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.growing_cache import growing_in_place
from mqtui.engine.model.loader import load_model
from mqtui.engine.model.products import fast_products, slow_dtypes
from mqtui.engine.model.streamed import StreamedModel
from mqtui.events import Emit, Note, Progress
from mqtui.plan.memory import PAGED_TOKENS, Footprint, check_self_sampling

_MOST_ROWS = 64
_MEMORY_SHARE = 0.7  # of what the weights leave free; a growing cache fragments the rest
_RESIDENT_SHARE = 0.4  # of the free memory, for the blocks of a paged model that stay; the rest is its cache


@torch.no_grad()
def sample_rows(
    reader: Reader,
    device: torch.device,
    shape: tuple[int, int],
    seed: int,
    ranks: Ranks,
    emit: Emit,
    trust_remote_code: bool,
) -> Tensor:
    """Token ids [samples, sequence_length], drawn from the model's own distribution. Each rank draws some.

    Each row follows a script. The end-of-text token does not stop a row: the model goes on with a new
    document. A model that does not fit is read once for each position, so it writes many short passages side
    by side, and those are joined into rows.
    """
    checkpoint, (samples, length) = reader.checkpoint, shape
    footprint, tokenizer = Footprint.of(checkpoint), load_tokenizer(checkpoint, trust_remote_code)
    sharers = ranks.local_count if device.type == "cpu" else 1
    free_bytes = memory_of(device).free_bytes // sharers
    shortages = [*chain(*ranks.gather(check_self_sampling(checkpoint, str(device), free_bytes)))]
    with ExitStack() as stack:
        if shortages:
            emit(Note.of(shortages[0]))
            streamed = StreamedModel(checkpoint, reader, device, trust_remote_code)
            resident = int(_RESIDENT_SHARE * free_bytes // footprint.block_bytes)
            model = stack.enter_context(_paged(streamed, resident))
        else:
            model = load_model(checkpoint, reader, device, trust_remote_code=trust_remote_code)
        row_length = min(length, PAGED_TOKENS) if shortages else length
        count, row_bytes = samples * -(-length // row_length), footprint.generated_row_bytes(row_length)
        narrow_bytes = footprint.dense_bytes + min(count, _MOST_ROWS) * row_bytes
        if device.type == "cpu" and model.dtype in slow_dtypes() and 3 * narrow_bytes < free_bytes:
            # Widening the weights for every token would take as long as the products.
            model, row_bytes = model.float(), 2 * row_bytes

        vocabulary = model.config.get_text_config().vocab_size
        scripts = write_scripts(tokenizer, vocabulary, (count, row_length), seed)
        scripts = [scripts[row] for row in ranks.share(torch.arange(count)).tolist()]
        draws = ranks.share(torch.rand(count, row_length, generator=torch.Generator().manual_seed(seed)))
        visiting_bytes = footprint.block_bytes if shortages else 0
        room_bytes = _MEMORY_SHARE * (memory_of(device).free_bytes // sharers - visiting_bytes)
        batch_rows = int(max(min(room_bytes // row_bytes, count if shortages else _MOST_ROWS), 1))
        rows = _continued(model, scripts, draws.to(device), batch_rows, emit)
    return torch.cat(ranks.gather(rows)).view(samples, -1)[:, :length].contiguous()


@contextmanager
def _paged(streamed: StreamedModel, resident: int) -> Iterator[PreTrainedModel]:
    """The model with its head and so many blocks in memory. The others are read whenever they run."""
    blocks = Blocks(streamed)
    blocks.load_stem()

    def run(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with blocks.loaded(index):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        for index, module in enumerate(blocks.modules):
            if index < resident or module is blocks.head:
                stack.enter_context(blocks.loaded(index))
            else:
                module.forward = partial(run, index, module.forward)
        yield streamed.model


def _continued(
    model: PreTrainedModel, scripts: list[Script], draws: Tensor, batch_rows: int, emit: Emit
) -> Tensor:
    """Rows of the shape of `draws`, which holds a uniform random number for each token."""
    (count, length), device = draws.shape, draws.device

    def choose(first_row: int, readers: list[Callable[[int], int]], tokens: Tensor, logits: Tensor) -> Tensor:
        """Leave greedy decoding only the token that we drew, or the script's."""
        rows, position = tokens.shape
        done = first_row * length + rows * (position + 1)
        emit(Progress(label="Sampling text", done=done, total=count * length, unit="tokens"))
        drawn = _draw(logits, draws[first_row : first_row + rows, position, None]).flatten().tolist()
        chosen = tokens.new_tensor([[read(token)] for read, token in zip(readers, drawn, strict=True)])
        return logits.zero_().scatter_(1, chosen, 1.0)

    model.generation_config = GenerationConfig(max_length=length)  # no penalties, and nothing ends a row
    batches, batch_rows = [torch.empty(0, length, dtype=torch.long)], min(batch_rows, count)
    generate: Any = model.generate
    while (first_row := sum(map(len, batches))) < count:
        readers = [script.reader() for script in scripts[first_row : first_row + batch_rows]]
        rows = torch.tensor([[read(0)] for read in readers], device=device)  # no script starts with a draw
        processors = LogitsProcessorList([partial(choose, first_row, readers)])
        with (
            fast_products(device, model.dtype),
            growing_in_place(model, length),
            Attempt(last=batch_rows == 1) as attempt,
        ):
            if length > 1:
                rows = generate(rows, attention_mask=torch.ones_like(rows), logits_processor=processors)
            batches.append(rows.cpu())
        if attempt.ran_out:
            release_memory(device)
            batch_rows //= 2
            emit(Note(message=f"Memory ran out, so sampling goes on in batches of {batch_rows}."))
    return torch.cat(batches)


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """One token a row by inverse transform, which needs one random number a row, not one a token."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
