"""Every container, by the name that a preset gives it."""

from mqtui.containers.compressed_tensors.container import CompressedTensors
from mqtui.containers.container import Container
from mqtui.containers.gguf.container import Gguf
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF

CONTAINERS: dict[str, Container] = {COMPRESSED_TENSORS: CompressedTensors(), GGUF: Gguf()}


def container_of(name: str) -> Container:
    """A plan reports an unknown name, and goes on with the default."""
    return CONTAINERS.get(name, CONTAINERS[COMPRESSED_TENSORS])
