"""A whole model in one call."""

from transformers import PreTrainedModel

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner


def load_model(
    checkpoint: Checkpoint,
    reader: Reader,
    device: str,
    packed: bool | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    return Runner(reader, trust_remote_code).load_all(packed)
