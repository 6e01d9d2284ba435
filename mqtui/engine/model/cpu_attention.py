"""Quicker attention on a CPU, for two uses that torch's own kernel serves badly."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mqtui.engine.model.products import product_dtype

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor | None]
"""Takes queries, keys and values [rows, heads, positions, width], and the scale. None declines them."""

_LONGEST_ROUGH_ROW = 512  # beyond this, the matrix of scores leaves the cache


def fast_decoding(device: torch.device) -> AbstractContextManager[None]:
    """Wrap generation. On SmolLM2-135M and Zen 5, its attention then takes 0.3 times as long."""
    return _in_place_of_sdpa(_one_position) if device.type == "cpu" else nullcontext()


def rough_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Wrap a pass whose gradients only guide. Its scores are rounded to bf16, as in `eager` attention."""
    is_quicker = device.type == "cpu" and dtype == product_dtype(device, dtype) == torch.bfloat16
    return _in_place_of_sdpa(_by_products) if is_quicker else nullcontext()


def _one_position(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    if query.shape[2] > 1:
        return None
    return scaled_dot_product_attention(_packed(query, key), key, value, scale=scale)


def _by_products(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    length = query.shape[2]
    if not length == key.shape[2] <= _LONGEST_ROUGH_ROW:
        return None
    mask = query.new_full((length, length), -torch.inf).triu_(1).repeat(query.shape[1] // key.shape[1], 1)
    scores = torch.baddbmm(mask, _packed(query, key).flatten(0, 1), key.flatten(0, 1).mT, alpha=scale)
    return scores.softmax(-1) @ value.flatten(0, 1)


def _packed(query: Tensor, key: Tensor) -> Tensor:
    """The query heads that share a key head as the positions of one head, so that its keys are read once."""
    return query.reshape(*key.shape[:2], -1, query.shape[3])


@contextmanager
def _in_place_of_sdpa(attend: Attend) -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_attention, attend, ALL_ATTENTION_FUNCTIONS["sdpa"])
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attention(
    attend: Attend,
    stock: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """Anything but plain causal attention goes to transformers' own function."""
    extras = (attention_mask, *map(options.get, ("position_bias", "softcap", "s_aux", "is_causal")))
    if (
        getattr(module, "is_causal", False)
        and all(extra is None for extra in extras)
        and key.shape[:2] == value.shape[:2]
    ):
        output = attend(query, key, value, options.get("scaling") or query.shape[3] ** -0.5)
        if output is not None:
            return output.reshape(*query.shape[:3], -1).transpose(1, 2).contiguous(), None
    return stock(module, query, key, value, attention_mask, **options)
