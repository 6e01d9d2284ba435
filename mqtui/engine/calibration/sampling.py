"""Calibration text that the model writes itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from mqtui.engine.hardware.memory import Attempt, memory_of, release_memory
from mqtui.engine.model.products import fast_products
from mqtui.events import Emit, Note, Progress
from mqtui.plan.memory import Footprint

_MOST_ROWS = 64
_MEMORY_SHARE = 0.7  # of what the weights leave free; a growing cache fragments the rest


@torch.no_grad()
def sample_rows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    shape: tuple[int, int],
    seed: int,
    footprint: Footprint,
    emit: Emit,
) -> Tensor:
    """Token ids [samples, sequence_length], drawn from the model's own distribution.

    Each row opens with a random token, which spreads the rows over topics. The end-of-text token does not
    stop a row: the model goes on with a new document.
    """
    samples, length = shape
    generator = torch.Generator().manual_seed(seed)
    ordinary = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    vocabulary = model.config.get_text_config().vocab_size
    ordinary = [token for token in ordinary if token < vocabulary]
    lead = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    openers = torch.tensor(ordinary)[torch.randint(len(ordinary), (samples, 1), generator=generator)]
    prompts = torch.cat([torch.tensor(lead, dtype=torch.long).expand(samples, -1), openers], 1)
    draws = torch.rand(samples, length, generator=generator).to(model.device)

    def choose(first_row: int, tokens: Tensor, logits: Tensor) -> Tensor:
        """Leave greedy decoding only the token that we drew."""
        rows, position = tokens.shape
        done = first_row * length + rows * (position + 1)
        emit(Progress(label="Sampling text", done=done, total=samples * length, unit="tokens"))
        drawn = _draw(logits, draws[first_row : first_row + rows, position, None])
        return logits.zero_().scatter_(1, drawn, 1.0)

    if prompts.shape[1] >= length:
        return prompts[:, :length].contiguous()
    model.generation_config = GenerationConfig(max_length=length)  # no penalties, and nothing ends a row
    batches: list[Tensor] = []
    room_bytes = _MEMORY_SHARE * memory_of(model.device).free_bytes
    batch_rows = int(min(max(room_bytes // footprint.generated_row_bytes(length), 1), _MOST_ROWS, samples))
    generate: Any = model.generate
    while (first_row := sum(map(len, batches))) < samples:
        prompt = prompts[first_row : first_row + batch_rows].to(model.device)
        processors = LogitsProcessorList([partial(choose, first_row)])
        with fast_products(model.device, model.dtype), Attempt(last=batch_rows == 1) as attempt:
            rows = generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=processors)
            batches.append(rows.cpu())
        if attempt.ran_out:
            release_memory(model.device)
            batch_rows //= 2
            emit(Note(message=f"Memory ran out, so sampling goes on in batches of {batch_rows}."))
    return torch.cat(batches)


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """One token a row by inverse transform, which needs one random number a row, not one a token."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
