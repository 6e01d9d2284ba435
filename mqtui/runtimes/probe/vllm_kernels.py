"""PyTorch stand-ins for vLLM's compiled operators. Each is named after the one that it replaces.

They read weights, scales and zero points in the order and the encoding that vLLM's Python gives them for the
real kernel. Only the shuffling of codes into tiles, which is compiled too, is left out on both sides.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

Operator = TypeVar("Operator", bound=Callable[..., Any])
Activation = Callable[[Tensor], Tensor]

STAND_INS: dict[str, Callable[..., Any]] = {}

_FP8, _FP8_MAX, _FP8_BLOCK = torch.float8_e4m3fn, 448, 128
_FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_MARLIN_GROUP_ORDER = [i + 8 * j for i in range(8) for j in range(8)]
_MARLIN_CHANNEL_ORDER = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]
_MARLIN_ZERO_POINT_ORDERS = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}

_last_quantized = SimpleNamespace(codes=None, exact=None)
"""The latest activations, before and after rounding. Products use the former, since noise hides faults."""


def _stand_in(function: Operator) -> Operator:
    STAND_INS[function.__name__] = function
    return function


def unpack(words: Tensor, bits: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Unsigned codes from a little-endian stream of bits along the last axis."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return (octets[..., None] >> shifts & (1 << bits) - 1).flatten(-2).to(dtype)
    starts = torch.arange(0, words.shape[-1] * 32, bits)
    octets = functional.pad(octets, (0, 1)).int()
    pairs = octets[..., :-1] | octets[..., 1:] << 8
    return (pairs[..., starts // 8] >> (starts % 8).int() & (1 << bits) - 1).to(dtype)


def minifloats(codes: Tensor, exponent_bits: int, *_: Any) -> Tensor:
    """The values of E4M3 or E2M1 codes."""
    return codes.to(torch.uint8).view(_FP8).float() if exponent_bits == 4 else _FP4_VALUES[codes]


def _unpermuted(values: Tensor, order: list[int]) -> Tensor:
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(values.shape)


def _spread(scales: Tensor, like: Tensor, block: int | None = None) -> Tensor:
    """Scales for a tensor, or for each row, column, group or block, in a shape that broadcasts."""
    scales = scales.float()
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.ndim == 1:
        return scales if len(scales) == like.shape[-1] else scales[:, None]
    for axis in (-2, -1):
        if 1 < (count := scales.shape[axis]) < (size := like.shape[axis]):
            scales = scales.repeat_interleave(block or size // count, axis).narrow(axis, 0, size)
    return scales


def _scalar_type(type_id: int) -> Any:
    from vllm.scalar_type import ScalarType

    return ScalarType.from_id(type_id)


def _expert_rows(rows: Tensor, experts: Tensor, padded: Tensor, block: int, count: int) -> Iterator[Any]:
    """Each expert with the rows of the output that it computes, from `moe_align_block_size`'s results."""
    rows = rows[: int(padded)].long()
    owners = experts.repeat_interleave(block)[: len(rows)]
    for expert in owners[(owners >= 0) & (rows < count)].unique().tolist():
        yield expert, rows[(owners == expert) & (rows < count)]


def _gated(x: Tensor, activation: Activation = functional.silu) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


@_stand_in
def swigluoai_and_mul(out: Tensor, x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    gate, up = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
    out.copy_((up + 1) * gate * (alpha * gate).sigmoid())


# Products with packed weights


@_stand_in
def gptq_marlin_repack(weight: Tensor, k: int, n: int, bits: int) -> Tensor:
    return weight.reshape(k // 16, n * bits // 2)


@_stand_in
def marlin_gemm(
    a: Tensor, out: Tensor | None, weight: Tensor, bias: Tensor | None, scales: Tensor,
    global_scale: Tensor | None, zeros: Tensor | None, _workspace: Any, type_id: int, m: int, n: int, k: int,
    *_: Any,
) -> Tensor:  # fmt: skip
    assert a.shape == (m, k) and scales.shape[1] == n
    assert scales.itemsize == 1 or scales.dtype == a.dtype, "Marlin reads scales in the activations' type"
    kind, exponent_bias = _scalar_type(type_id), 127 if a.dtype == torch.bfloat16 else 15
    codes = unpack(weight.reshape(-1, n).T, kind.size_bits).T
    factor: Any = 1.0
    if kind.is_integer():
        values = codes.float() - kind.bias
    else:  # the kernel leaves the codes' exponents too small, and vLLM makes up for that in the scales
        values, factor = minifloats(codes, kind.exponent), 2.0 ** (7 - exponent_bias)
    if scales.itemsize == 1:
        octets = _unpermuted(scales.view(torch.uint8), [0, 2, 1, 3]).to(torch.int16)
        if global_scale is None:  # E8M0, beside which the kernel restores the exponents itself
            scales, factor = torch.exp2(octets - 127.0), 1.0
        else:  # E5M3 without a sign
            scales, factor = (
                (octets << 7).view(torch.half),
                global_scale.double() * 2.0 ** (1 - exponent_bias),
            )
    scales = _unpermuted(scales, _MARLIN_GROUP_ORDER if len(scales) > 1 else _MARLIN_CHANNEL_ORDER)
    if zeros is not None and zeros.numel():
        zeros = _unpermuted(unpack(zeros, kind.size_bits), _MARLIN_ZERO_POINT_ORDERS[kind.size_bits])
        values -= _spread(_unpermuted(zeros, _MARLIN_GROUP_ORDER), values)
    product = a.float() @ values.mul_(_spread(scales.double() * factor, values))
    if bias is not None:
        product += _unpermuted(bias, _MARLIN_CHANNEL_ORDER)
    return product.to(a.dtype) if out is None else out.copy_(product)


@_stand_in
def moe_wna16_marlin_gemm(
    a: Tensor, out: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, global_scale: Tensor | None,
    zeros: Tensor | None, _workspace: Any, sorted_rows: Tensor, experts: Tensor, padded: Tensor,
    routing: Tensor, block: int, top_k: int, is_weighted: bool, type_id: int, m: int, n: int, k: int, *_: Any,
) -> Tensor:  # fmt: skip
    for expert, rows in _expert_rows(sorted_rows, experts, padded, block, m * top_k):
        stacks = (weight, bias, scales, global_scale, zeros)
        own: Any = [None if stack is None else stack[expert] for stack in stacks]
        product = STAND_INS["marlin_gemm"](a[rows // top_k], None, *own, None, type_id, len(rows), n, k)
        out[rows] = (product * routing.flatten()[rows, None]).to(a.dtype) if is_weighted else product
    return out


@_stand_in
def machete_mm(
    a: Tensor, weight: Tensor, type_id: int, _out_type: Any, scales: Tensor, zeros: Tensor | None, *_: Any
) -> Tensor:
    kind = _scalar_type(type_id)
    values = unpack(weight.T, kind.size_bits, torch.float32).T - kind.bias
    values *= _spread(scales, values)
    product: Tensor = a.float() @ (values if zeros is None else values + _spread(zeros, values))
    return product.to(a.dtype)


def humming_gemm(
    *, layer_config: str, inputs: Tensor, weight: Tensor, outputs: Any = None, bias: Tensor | None = None,
    top_k: int = 1, **named: Any,
) -> Any:  # fmt: skip
    """The weights are decoded by Humming's own reference decoder."""
    from humming.dtypes import DataType
    from humming.utils.weight import dequantize_weight

    config = SimpleNamespace(**json.loads(layer_config))
    n, k = config.shape_n - config.pad_shape_n, config.shape_k - config.pad_shape_k
    scales = [named.get(name) for name in ("weight_scale", "zero_point", "weight_scale_2")]
    if scales[0] is not None and scales[0].ndim < weight.ndim:  # one for each whole matrix
        scales[0] = scales[0].reshape(*weight.shape[:-2], 1, 1)
    values = dequantize_weight(weight, *scales, DataType.from_str(config.b_dtype), packed=True)[..., :n, :k]
    biases = values.new_zeros(values.shape[:-1]) if bias is None else bias[..., :n].float()
    dtype, x = getattr(torch, config.c_dtype), _dequantized(inputs, named.get("input_scale"))
    if not config.num_experts:
        return functional.linear(x, values, biases).to(dtype)
    tunings = json.loads(named["tuning_config"])
    block = next(own["block_shape"][0] for low, high, own in tunings if low < named["valid_shape_m"] <= high)
    alignment = named["sorted_ids"], named["expert_ids"], named["num_tokens_padded"]
    for expert, rows in _expert_rows(*alignment, block, len(outputs)):
        outputs[rows] = functional.linear(x[rows // top_k], values[expert], biases[expert]).to(dtype)
    return outputs


def humming_process_input(
    inputs: Tensor, *, outputs: Any, quant_mode: str, quant_dtype: Any, activation_type: str,
    activation_impl: str, **_: Any,
) -> tuple[Tensor, None, Tensor | None]:  # fmt: skip
    """An activation function, which comes as CUDA source, and then the quantization of the input."""
    from vllm.model_executor.layers.quantization.utils.humming import activation as sources

    x = inputs.float()
    if activation_type != "none":
        functions = {getattr(sources, f"_{name.upper()}_IMPL"): own for name, own in _ACTIVATIONS.items()}
        is_gated = activation_type == "binary_split"
        x = _gated(x, functions[activation_impl[1:-5]]) if is_gated else functions[activation_impl](x)
    if quant_mode == "none":
        return outputs.copy_(x), None, None
    dtype, quantize = {
        ("dynamic_token", "int8"): (torch.int8, dynamic_scaled_int8_quant),
        ("dynamic_token", "float8e4m3"): (_FP8, dynamic_per_token_scaled_fp8_quant),
    }[quant_mode, quant_dtype]
    outputs = torch.empty_like(x, dtype=dtype) if outputs is None else outputs
    quantize(outputs, x, scales := torch.empty(len(x), 1), None)
    return outputs, None, scales


# Quantized activations


def _dequantized(codes: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return codes.float()
    is_last = _last_quantized.codes is not None and _last_quantized.codes.data_ptr() == codes.data_ptr()
    values: Tensor = _last_quantized.exact.reshape(codes.shape) if is_last else codes.float()
    return values * _spread(scales, values)


@_stand_in
def cutlass_scaled_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    assert a_scales.dtype == b_scales.dtype == torch.float32 and b.stride(0) == 1
    b_scales = b_scales.flatten() if b_scales.numel() == b.shape[1] else b_scales
    product = _dequantized(a, a_scales) @ b.float().mul_(_spread(b_scales, b, _FP8_BLOCK))
    out.copy_(product if bias is None else product + bias)


@_stand_in
def cutlass_moe_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, starts: Tensor, *_: Any
) -> None:
    x = _dequantized(a, a_scales)
    for expert, (start, end) in enumerate(pairwise([*starts.tolist(), len(x)])):
        out[start:end] = x[start:end] @ b[expert].float().T * b_scales[expert].flatten()


@_stand_in
def static_scaled_int8_quant(out: Tensor, x: Tensor, scales: Tensor, zero_point: Tensor | None) -> None:
    assert zero_point is None, "no mock for asymmetric activations"
    _last_quantized.codes, _last_quantized.exact = out, x.float() / scales
    out.copy_(_last_quantized.exact.round().clamp(-128, 127))


@_stand_in
def dynamic_scaled_int8_quant(out: Tensor, x: Tensor, scales: Tensor, zero_point: Tensor | None) -> None:
    steps = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    scales.copy_(steps.reshape(scales.shape))
    static_scaled_int8_quant(out, x, steps, zero_point)


@_stand_in
def static_scaled_fp8_quant(out: Tensor, x: Tensor, scales: Tensor, _group_shape: Any = None) -> None:
    _last_quantized.codes, _last_quantized.exact = out, x.float() / _spread(scales, x)
    out[: len(x)].copy_(_last_quantized.exact.clamp(-_FP8_MAX, _FP8_MAX))


@_stand_in
def dynamic_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    static_scaled_fp8_quant(out, x, scale.fill_(x.float().abs().max().clamp(min=1e-30) / _FP8_MAX))


@_stand_in
def dynamic_per_token_scaled_fp8_quant(out: Tensor, x: Tensor, scales: Tensor, _upper_bound: Any) -> None:
    steps = (x.float().abs().amax(-1, keepdim=True) / _FP8_MAX).clamp(min=1 / (_FP8_MAX * 512))
    static_scaled_fp8_quant(out, x, scales[: len(x)].copy_(steps))


@_stand_in
def per_token_group_fp8_quant(
    x: Tensor, out: Tensor, scales: Tensor, group_size: int, least: float = 1e-10, _low: float = 0,
    _high: float = 0, is_power_of_two: bool = False, *_: Any,
) -> None:  # fmt: skip
    steps = x.float().unflatten(-1, (-1, group_size)).abs().amax(-1).clamp(min=least) / _FP8_MAX
    static_scaled_fp8_quant(out, x, scales.copy_(steps.log2().ceil().exp2() if is_power_of_two else steps))


# Routing tokens to experts


def _route(scores: Tensor, weights: Tensor, ids: Tensor, renormalize: bool, bias: Tensor | None) -> None:
    ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen)


@_stand_in
def topk_softmax(
    weights: Tensor, ids: Tensor, _rows: Any, logits: Tensor, renormalize: bool, bias: Any, *_: Any
) -> None:
    _route(logits.float().softmax(-1), weights, ids, renormalize, bias)


@_stand_in
def topk_sigmoid(
    weights: Tensor,
    ids: Tensor,
    _rows: Any,
    logits: Tensor,
    renormalize: bool,
    bias: Any,
    factor: float,
    *_: Any,
) -> None:
    _route(logits.float().sigmoid(), weights, ids, renormalize, bias)
    weights *= factor


@_stand_in
def moe_align_block_size(
    ids: Tensor, count: int, block: int, sorted_rows: Tensor, experts: Tensor, padded: Tensor,
    _expert_map: Any, scatter: Tensor | None = None,
) -> None:  # fmt: skip
    """Sort the rows by expert, and pad each expert's to whole blocks."""
    sorted_rows.fill_(ids.numel())
    experts.fill_(-1)
    end = 0
    for expert in range(count):
        rows = (ids.flatten() == expert).nonzero()[:, 0]
        start, end = end, end + -(-len(rows) // block) * block
        sorted_rows[start : start + len(rows)], experts[start // block : end // block] = rows, expert
    if scatter is not None:
        scatter.copy_(torch.arange(ids.numel())[:, None])
    padded.fill_(end)


@_stand_in
def moe_permute(
    x: Tensor, ids: Tensor, _rows: Any, _expert_map: Any, count: int, _local_count: int, top_k: int,
    permuted: Tensor, starts: Tensor, places: Tensor, order: Tensor,
) -> None:  # fmt: skip
    """Sort the rows themselves by expert."""
    order.copy_(ids.flatten().argsort(stable=True))
    places.copy_(order.argsort().view_as(places))
    starts.copy_(torch.searchsorted(ids.flatten()[order], torch.arange(count + 1)))
    _last_quantized.codes, _last_quantized.exact = permuted, _dequantized(x, torch.ones(1))[order // top_k]
    permuted.copy_(x.float()[order // top_k])


@_stand_in
def moe_unpermute(
    rows: Tensor, weights: Tensor, places: Tensor, _starts: Any, _top_k: int, out: Tensor
) -> None:
    out.copy_((rows[places.view_as(weights)].float() * weights[..., None]).sum(1))


STAND_INS |= {
    "get_cutlass_moe_mm_problem_sizes_from_expert_offsets": lambda *_: None,
    "moe_permute_unpermute_supported": lambda: False,  # so that vLLM keeps no buffers for it
    "gptq_shuffle": lambda *_: None,
    "machete_prepack_B": lambda weight, *_: weight,
    "moe_sum": lambda parts, out, *_: out.copy_(parts.float().sum(1)),
    "silu_and_mul_quant": lambda out, x, scale: static_scaled_fp8_quant(out, _gated(x), scale),
    "silu_and_mul_per_block_quant": lambda out, input, scales, group_size, *_, **__: (
        per_token_group_fp8_quant(_gated(input), out, scales, group_size)
    ),
    **{
        f"{name}_and_mul": lambda out, x, activation=activation: out.copy_(_gated(x, activation))
        for name, activation in _ACTIVATIONS.items()
    },
}
