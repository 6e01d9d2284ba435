"""Weights that no method can quantize."""

from collections.abc import Iterator
from contextlib import contextmanager

from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.module import Module
from mqtui.errors import InputError
from mqtui_kernels.codec import NonFiniteError


class DamagedWeights(InputError):
    """Only another source can help, so no work is worth keeping."""


def damaged_weights(module: Module, tensor: TensorInfo | None = None) -> DamagedWeights:
    tensor = tensor or module.main_tensor
    return DamagedWeights(
        f"{tensor.name} in {tensor.file} holds NaN or infinity.",
        "Use an intact copy of the model.",
        code="weights-not-finite",
        module=module.name,
    )


@contextmanager
def naming_non_finite(module: Module) -> Iterator[None]:
    try:
        yield
    except NonFiniteError:
        raise damaged_weights(module) from None
