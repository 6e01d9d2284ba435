"""A cache of keys and values that grows in place.

transformers copies the whole cache for every new token. On a CPU that took half the time of sampling.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer


def growing_in_place(model: nn.Module, length: int) -> AbstractContextManager[Any]:
    """Preallocate the cache for `length` tokens. Sliding and recurrent layers stay as they are."""

    def adopt(_: nn.Module, __: Any, output: Any) -> None:
        for cache in output.values() if isinstance(output, Mapping) else ():
            for index, layer in enumerate(cache.layers if isinstance(cache, Cache) else ()):
                if type(layer) is DynamicLayer and layer.get_seq_length():
                    cache.layers[index] = _PreallocatedLayer(layer, length)

    return model.register_forward_hook(adopt)


class _PreallocatedLayer(DynamicLayer):
    def __init__(self, begun: Any, length: int) -> None:
        vars(self).update(vars(begun))
        self._room = [
            part.new_empty(*part.shape[:-2], length, part.shape[-1]) for part in (begun.keys, begun.values)
        ]
        self._write(0, begun.keys, begun.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._write(self.get_seq_length(), key_states, value_states)

    def _write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stop = start + keys.shape[-2]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = keys, values = [room[..., :stop, :] for room in self._room]
        return keys, values
