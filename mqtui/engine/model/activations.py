"""Quantize activations and the KV cache as a runtime would, with compressed-tensors' own arithmetic."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedConfig

from mqtui.formats.schemes import Activations

KeysAndValues = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def rounder(
    activations: Activations, scale: Tensor | None = None, zero_point: Tensor | None = None, mx: bool = False
) -> Callable[[Tensor], Tensor]:
    """A function that rounds [..., K] to the scheme's grid. `scale` is the stored one, static or global."""
    # compressed-tensors takes seconds to import, which weight-only checkpoints need not pay.
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    local = activations.dynamic == "local"
    arguments = QuantizationArgs(
        num_bits=activations.bits,
        type=activations.type,
        strategy=activations.strategy,
        dynamic=activations.dynamic,
        group_size=activations.group_size,
        symmetric=activations.symmetric,
        scale_dtype=torch.float8_e4m3fn if local else torch.uint8 if mx else None,
    )
    global_scale = scale if local else None

    def round_(x: Tensor) -> Tensor:
        rounded: Tensor
        if activations.dynamic:
            tokens = x.reshape(1, -1, x.shape[-1])
            steps, zeros = compute_dynamic_scales_and_zp(tokens, arguments, None, global_scale)
            rounded = fake_quantize(tokens, steps, zeros, arguments, global_scale=global_scale)
        else:
            rounded = fake_quantize(x, scale, zero_point, arguments)
        return rounded.reshape(x.shape).to(x.dtype)

    return round_


def tap_cache(attention: nn.Module, config: PreTrainedConfig, tap: KeysAndValues) -> RemovableHandle:
    """Pass an attention module's keys and values through `tap` on their way into the cache."""
    # transformers 5.24 renamed this argument.
    name = "cache" if "cache" in inspect.signature(attention.forward).parameters else "past_key_values"

    def swap_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        cache = kwargs.get(name)
        tapped = _TappedCache(DynamicCache(config=config) if cache is None else cache, tap)
        return args, kwargs | {name: tapped}

    return attention.register_forward_pre_hook(swap_cache, with_kwargs=True)


class _TappedCache:
    def __init__(self, cache: Any, tap: KeysAndValues) -> None:
        self._cache, self._tap = cache, tap

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(*self._tap(keys, values), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
