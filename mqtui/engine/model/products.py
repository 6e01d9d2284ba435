"""Keep 16-bit models fast on CPUs that have no 16-bit matrix instructions.

There torch multiplies bfloat16 eight times slower than fp32 (Zen 3). Widening each product's operands as it
runs gives the same fp32 sums, rounded once, while the model stays in memory at 16 bits.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
# By operation: which argument is the left matrix, and how many of its results have that one's dtype.
_PRODUCTS = {
    _aten.mm.default: (0, 1),
    _aten.bmm.default: (0, 1),
    _aten.addmm.default: (1, 1),
    _aten._scaled_dot_product_flash_attention_for_cpu.default: (0, 1),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (0, 3),
}
# A vision tower's patch embedding would otherwise take longer than all its blocks.
_CONVOLUTIONS = {_aten.convolution.default: (0, 1), _aten.convolution_backward.default: (1, 3)}
_FEWEST_ROWS = 8  # below this, widening the weights takes longer than it saves


@cache
def slow_dtypes() -> frozenset[torch.dtype]:
    """The 16-bit floats for which torch has no tuned product on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return frozenset((torch.bfloat16, torch.float16))
    # With plain AVX-512, oneDNN claims bfloat16 and emulates it at under a third of fp32's speed (Ice Lake).
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    tuned = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype, is_tuned in tuned.items() if not is_tuned)


def product_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype for a Gram matrix of activations, which would overflow float16."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bf16 = device.type == "cpu" and torch.bfloat16 not in slow_dtypes()
    return torch.bfloat16 if has_bf16 and dtype.itemsize == 2 else torch.float32


def fast_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Wrap the forward and backward passes of a model of this dtype."""
    return _Widening(dtype) if device.type == "cpu" and dtype in slow_dtypes() else nullcontext()


class _Widening(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_of_images = operation in _CONVOLUTIONS and args[0].ndim > 3
        left, narrow = (_CONVOLUTIONS if is_of_images else _PRODUCTS).get(operation, (0, 0))
        if not narrow or args[left].dtype != self._dtype or args[left].shape[-2] < _FEWEST_ROWS:
            return operation(*args, **kwargs)
        result = operation(
            *map(self._widen, args), **{key: self._widen(value) for key, value in kwargs.items()}
        )
        if isinstance(result, Tensor):
            return result.to(self._dtype)
        return *(own if own is None else own.to(self._dtype) for own in result[:narrow]), *result[narrow:]

    def _widen(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == self._dtype else value
