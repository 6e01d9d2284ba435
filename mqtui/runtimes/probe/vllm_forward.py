"""One forward pass of a model that vLLM has loaded, over one sequence and without a KV cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional


def logits_of(model: Any, config: Any, tokens: Tensor) -> Tensor:
    """[tokens, vocabulary]."""
    from vllm.forward_context import set_forward_context

    for attributes in (vars(layer) for layer in model.modules()):
        attributes.pop("_input_quant_key", None)  # with it, the norm before a layer rounds its input
        if "allow_cublas_router_gemm" in attributes:
            attributes["allow_cublas_router_gemm"] = False
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:
        positions = positions.repeat(3, 1)
    with torch.inference_mode(), _plain_attention(model), set_forward_context(None, config, len(tokens)):
        embeddings = model.embed_input_ids(tokens) if config.model_config.is_multimodal_model else None
        hidden = model(
            input_ids=tokens, positions=positions, intermediate_tensors=None, inputs_embeds=embeddings
        )
        logits: Tensor = model.compute_logits(hidden)
    return logits


def logit_error(found: Tensor, expected: Tensor) -> float:
    """The median over tokens of the relative error. A few tokens go to other experts by mere rounding."""
    found, expected = found.float(), expected[:, : found.shape[1]].float()
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(1, 1).median())


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention on [tokens, heads, size]. The queries belong to the last of the keys."""
    heads = query.shape[1]
    query, key, value = (
        part.float().repeat_interleave(heads // part.shape[1], 1).transpose(0, 1)
        for part in (query, key, value)
    )
    scores = query @ key.mT * scale
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    positions = torch.arange(key.shape[1])
    age = positions[-query.shape[1] :, None] - positions
    if slopes is not None:
        scores -= slopes[:, None, None] * age
    scores.masked_fill_((age < 0) | (age >= (window or len(positions))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, query.shape[1], 1)], -1)
    return (scores.softmax(-1)[..., : len(positions)] @ value).transpose(0, 1)


@contextmanager
def _plain_attention(model: Any) -> Iterator[None]:
    """Replace what lies between the projections of each kind of attention. It has no quantized weights."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    shared: dict[str, tuple[Tensor, Tensor]] = {}

    def attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        source = layer.kv_sharing_target_layer_name
        key, value = shared[layer.layer_name] = shared[source] if source else (key, value)
        key, value = (part.reshape(len(part), layer.num_kv_heads, -1) for part in (key, value))
        settings = (getattr(layer.impl, name, None) for name in ("logits_soft_cap", "alibi_slopes", "sinks"))
        query = query.reshape(len(query), layer.num_heads, -1)
        mixed = attend(query, key, value, layer.impl.scale, layer.sliding_window, *settings)
        return mixed.flatten(1).to(query.dtype)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Attention, "forward", attention))
        stack.enter_context(patch.object(MLAAttention, "forward", _latent_attention))
        for kind in {type(layer) for layer in model.modules()}:
            if kind.__name__ == "QwenGatedDeltaNetAttention":
                stack.enter_context(patch.object(kind, "_forward_core", _gated_delta_rule))
            elif kind.__name__ == "MambaMixer2":
                stack.enter_context(patch.object(kind, "conv_ssm_forward", _state_space))
        yield


def _latent_attention(layer: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, **_: Any) -> Tensor:
    """vLLM calls kv_b_proj for a prompt, but decodes with copies of its weights. Both must be right."""
    sizes = [layer.qk_nope_head_dim, layer.v_head_dim]
    key, value = layer.kv_b_proj(latent)[0].unflatten(-1, (layer.num_heads, -1)).split(sizes, -1)
    key[1::2] = torch.einsum("tl,hpl->thp", latent[1::2], layer.W_UK_T)
    value[1::2] = torch.einsum("tl,hlv->thv", latent[1::2], layer.W_UV)
    key = torch.cat([key, rotary_key.expand(-1, layer.num_heads, -1)], -1)
    return attend(query, key, value, layer.scale).flatten(1).to(query.dtype)


def _convolved(x: Tensor, convolution: Any) -> Tensor:
    """A causal depthwise convolution of [tokens, channels], and SiLU."""
    weight = convolution.weight.float().reshape(x.shape[1], 1, -1)
    bias = None if convolution.bias is None else convolution.bias.float()
    padded = functional.pad(x.float().T, (weight.shape[-1] - 1, 0))
    return functional.silu(functional.conv1d(padded, weight, bias, groups=len(weight))).T


def _gated_delta_rule(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    query, key, value = _convolved(mixed_qkv, layer.conv1d).split([layer.key_dim] * 2 + [layer.value_dim], -1)
    query, key = (
        functional.normalize(part.unflatten(-1, (layer.num_k_heads, -1)), dim=-1, eps=1e-3).repeat_interleave(
            layer.num_v_heads // layer.num_k_heads, 1
        )
        for part in (query, key)
    )
    value, rates = value.unflatten(-1, (layer.num_v_heads, -1)), b.float().sigmoid() * layer.beta_scale
    decays = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    state = torch.zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    for at in range(len(value)):
        state *= decays[at, :, None, None]
        correction = rates[at, :, None, None] * (value[at, :, None] - key[at, :, None] @ state)
        state += key[at, :, :, None] * correction
        core_attn_out[at] = (query[at, :, None] @ state)[:, 0] * layer.head_k_dim**-0.5


def _state_space(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    """Mamba-2's recurrence. The projection is the gate, then what is convolved, then the time steps."""
    heads, width = layer.num_heads, output.shape[1]
    convolved = _convolved(projected_states[:, width:-heads], layer.conv1d)
    x = convolved[:, :width].unflatten(-1, (heads, -1))
    groups = convolved[:, width:].unflatten(-1, (2, -1, layer.ssm_state_size))
    write, read = groups.repeat_interleave(heads // groups.shape[2], 2).unbind(1)
    steps = functional.softplus(projected_states[:, -heads:].float() + layer.dt_bias)[..., None, None]
    state = torch.zeros(heads, x.shape[-1], layer.ssm_state_size)
    for at, step in enumerate(steps):
        state = state * (step * layer.A[:, None, None]).exp() + step * x[at, :, :, None] * write[at, :, None]
        output[at] = ((state @ read[at, :, :, None])[..., 0] + layer.D[:, None] * x[at]).flatten()
