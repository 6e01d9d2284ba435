"""Quantize activations and the KV cache as a runtime would, with compressed-tensors' own arithmetic."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, DynamicCache, PreTrainedConfig

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import JobError
from mqtui.formats.schemes import Activations

KeysAndValues = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
FakeQuantizer = Callable[[Tensor], Tensor]

_FP8 = Activations(8, "float", "tensor", dynamic=False)
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale")
_WITH_ROUNDED_QUERIES = "mqtui_rounded_queries"


def quantize_activations(streamed: StreamedModel) -> None:
    """Make the model fake-quantize its activations and its KV cache as the checkpoint declares."""
    reader, checkpoint = streamed.reader, streamed.checkpoint
    for binding in streamed.bindings:
        source = binding.sources[0]
        if source.key == f"{source.module.name}.weight" and (round_ := _for_input(source.module, reader)):
            for target in binding.targets:
                streamed.owner(target).register_forward_pre_hook(partial(_round_input, round_))
    scheme = checkpoint.declared.kv_cache
    for name, module in checkpoint.modules.items():
        has_scales = {"k_scale", "v_scale"} <= module.tensors.keys()
        if scheme and has_scales and (attention := streamed.attention(name)) is not None:
            scales = {key: reader.tensor(f"{name}.{key}") for key in _CACHE_SCALES if key in module.tensors}
            rounding_cache(attention, streamed.model.config, scheme=scheme, **scales)


def rounding_cache(
    attention: nn.Module,
    config: PreTrainedConfig,
    k_scale: Tensor,
    v_scale: Tensor,
    q_scale: Tensor | None = None,
    scheme: Activations = _FP8,
) -> ExitStack:
    """Round an attention module's keys and values from now on, or until the result is closed.

    With an FP8 cache, vLLM's attention kernels take the queries in FP8 too, by default at a scale of 1.
    """
    undo = ExitStack()
    tap = partial(_round_pair, fake_quantizer(scheme, k_scale), fake_quantizer(scheme, v_scale))
    undo.enter_context(tap_cache(attention, config, tap))
    if scheme.type == "float" and (own := getattr(attention, "config", None)):
        if q_scale is None:
            scheme, q_scale = _FP8, torch.ones(1, device=k_scale.device)
        # Queries exist only inside `forward`, which gives them to the function that its config names.
        changed = copy(own)
        changed._attn_implementation_internal = _WITH_ROUNDED_QUERIES
        changed.query_rounding = own._attn_implementation, fake_quantizer(scheme, q_scale)
        attention.config = changed
        undo.callback(setattr, attention, "config", own)
    return undo


def _attend_with_rounded_queries(attention: Any, queries: Tensor, *args: Any, **kwargs: Any) -> Any:
    implementation, round_ = attention.config.query_rounding
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    return AttentionInterface().get(implementation, eager)(attention, round_(queries), *args, **kwargs)


AttentionInterface.register(_WITH_ROUNDED_QUERIES, _attend_with_rounded_queries)


def _for_input(module: Module, reader: Reader) -> FakeQuantizer | None:
    if not (module.scheme and (activations := module.scheme.activations)):
        return None
    stored = {
        key: reader.tensor(tensor.name) for key, tensor in module.tensors.items() if key.startswith("input_")
    }
    if module.layout == "modelopt" and activations.dynamic == "local" and "input_scale" in stored:
        stored["input_global_scale"] = 1 / stored["input_scale"]
    if (name := activations.scale_name) and name not in stored:
        raise JobError(
            f"{module.name} quantizes its input with {name}, which is missing.",
            "Quantize it again.",
            code="scale-missing",
            module=module.name,
        )
    mx = module.scheme.scale_type == "e8m0"
    return fake_quantizer(activations, stored.get(name or ""), stored.get("input_zero_point"), mx)


def _round_input(round_: FakeQuantizer, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return round_(args[0]), *args[1:]


def _round_pair(
    round_keys: FakeQuantizer, round_values: FakeQuantizer, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    return round_keys(keys), round_values(values)


def fake_quantizer(
    activations: Activations, scale: Tensor | None = None, zero_point: Tensor | None = None, mx: bool = False
) -> FakeQuantizer:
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
