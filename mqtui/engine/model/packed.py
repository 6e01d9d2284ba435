"""Keep a model's quantized weights in memory as they are stored, and decode them for each use."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from mqtui.engine.model.streamed import StreamedModel


class _Decoded(nn.Module):
    """Computes a layer's `weight` whenever it is read."""

    def __init__(self, decode: Callable[[torch.dtype], Tensor]) -> None:
        super().__init__()
        self._decode = decode

    def forward(self, placeholder: Tensor) -> Tensor:
        return self._decode(placeholder.dtype)


def keep_packed(streamed: StreamedModel) -> set[str]:
    """Returns the names of the weights that now need no loading."""
    reader, device, kept = streamed.reader, streamed.device, set()
    for name, linear in streamed.linears().items():
        module = streamed.checkpoint.selectable.get(name)
        if not module or module.tied or not (decode := reader.decoder(module)):
            continue
        target = streamed.targets[f"{name}.weight"]
        streamed.check_shape(f"{name}.weight", target, module.shape)
        linear.weight = nn.Parameter(torch.empty(0, dtype=linear.weight.dtype, device=device), False)
        register_parametrization(linear, "weight", _Decoded(decode), unsafe=True)
        kept.add(target)
    return kept
