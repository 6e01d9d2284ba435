"""Every container, by the name that a preset gives it."""

from mqtui.checkpoint.declared import COMPRESSED_TENSORS
from mqtui.containers.compressed_tensors.container import CompressedTensors
from mqtui.containers.container import Container

CONTAINERS: dict[str, Container] = {COMPRESSED_TENSORS: CompressedTensors()}
