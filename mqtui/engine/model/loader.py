"""Load any checkpoint that mqtui writes, including those that stock transformers loads wrongly."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.activations import rounder, tap_cache
from mqtui.engine.model.streamed import StreamedModel
from mqtui.errors import JobError
from mqtui_kernels.codec import Quantized


def load_model(
    checkpoint: Checkpoint,
    reader: Reader,
    device: torch.device | str,
    *,
    packed: bool | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """The whole model, ready to generate, quantizing its activations as the checkpoint declares.

    With `packed`, the default off the CPU, quantized weights stay as stored and are decoded for each use.
    """
    streamed = StreamedModel(checkpoint, reader, device, trust_remote_code)
    if packed is None:
        packed = streamed.device.type != "cpu"
    kept_packed = _keep_packed(streamed, reader) if packed else set()
    streamed.load(lambda name: name not in kept_packed)
    simulate_rounding(streamed, reader)
    return streamed.model


def simulate_rounding(streamed: StreamedModel, reader: Reader) -> None:
    """Have the model quantize its activations and its KV cache as the checkpoint declares."""
    for binding in streamed.bindings:
        source = binding.sources[0]
        if source.key == f"{source.module.name}.weight" and (round_ := _input_rounder(source.module, reader)):
            for target in binding.targets:
                streamed.owner(target).register_forward_pre_hook(partial(_round_input, round_))
    _quantize_cache(streamed, reader)


def attention_module(streamed: StreamedModel, name: str) -> nn.Module | None:
    """The model's attention module for its name in the checkpoint, found through one of its projections."""
    children = (key for key in streamed.targets if key.rpartition(".")[0].rpartition(".")[0] == name)
    child = next(children, None)
    return streamed.owner(streamed.targets[child].rpartition(".")[0]) if child else None


class _Decoded(nn.Module):
    """Computes a layer's `weight` whenever it is read."""

    def __init__(self, decode: Callable[[torch.dtype], Tensor]) -> None:
        super().__init__()
        self._decode = decode

    def forward(self, placeholder: Tensor) -> Tensor:
        return self._decode(placeholder.dtype)


def _keep_packed(streamed: StreamedModel, reader: Reader) -> set[str]:
    device, kept = streamed.device, set()
    for name, linear in streamed.linears().items():
        module = streamed.checkpoint.selectable.get(name)
        if not module or module.tied or not reader.has_codes(module):
            continue
        target = streamed.targets[f"{name}.weight"]
        streamed.check_shape(f"{name}.weight", target, module.shape)
        stored, codec = reader.quantized(module)
        zero_point = None if stored.zero_point is None else stored.zero_point.to(device)
        stored = Quantized(stored.codes.to(device), stored.scale.to(device), zero_point, stored.global_scale)
        decode = partial(reader.backend.decode, stored, codec, module.shape[1])
        linear.weight = nn.Parameter(torch.empty(0, dtype=linear.weight.dtype, device=device), False)
        register_parametrization(linear, "weight", _Decoded(decode), unsafe=True)
        kept.add(target)
    return kept


def _input_rounder(module: Module, reader: Reader) -> Callable[[Tensor], Tensor] | None:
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
    return rounder(activations, stored.get(name or ""), stored.get("input_zero_point"), mx)


def _round_input(
    round_: Callable[[Tensor], Tensor], _: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return round_(args[0]), *args[1:]


def _quantize_cache(streamed: StreamedModel, reader: Reader) -> None:
    scheme = streamed.checkpoint.declared.kv_cache
    for module in streamed.checkpoint.modules.values():
        if scheme and {"k_scale", "v_scale"} <= module.tensors.keys():
            attention = attention_module(streamed, module.name)
            if attention is not None:
                keys, values = (
                    rounder(scheme, reader.tensor(f"{module.name}.{side}_scale")) for side in "kv"
                )
                tap_cache(attention, streamed.model.config, partial(_round_pair, keys, values))


def _round_pair(
    round_keys: Callable[[Tensor], Tensor],
    round_values: Callable[[Tensor], Tensor],
    keys: Tensor,
    values: Tensor,
) -> tuple[Tensor, Tensor]:
    return round_keys(keys), round_values(values)
