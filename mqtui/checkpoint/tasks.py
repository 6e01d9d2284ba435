"""What a model is for, from its config and the names of its files."""

from typing import Literal

from mqtui.checkpoint.allowed import MODULE_LIST
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import read_json
from mqtui.errors import MqtuiError

Task = Literal[
    "text-generation",
    "image-text-to-text",
    "automatic-speech-recognition",
    "text2text-generation",
    "sentence-similarity",
    "text-classification",
    "token-classification",
    "feature-extraction",
]
"""The Hub's pipeline tags."""

_TEMPLATE_FILES = {"chat_template.jinja", "chat_template.json", "tekken.json"}
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}


def task_of(checkpoint: Checkpoint) -> Task:
    config, classes = checkpoint.config, str(checkpoint.config.get("architectures") or "CausalLM")
    if "SequenceClassification" in classes:
        return "text-classification"
    if "TokenClassification" in classes:
        return "token-classification"
    if MODULE_LIST in checkpoint.source.files:
        return "sentence-similarity"
    if "ForCTC" in classes or (config.get("is_encoder_decoder") and "num_mel_bins" in config):
        return "automatic-speech-recognition"
    if not generates(checkpoint):
        return "feature-extraction"
    if config.get("is_encoder_decoder"):
        return "text2text-generation"
    return "image-text-to-text" if config.get("vision_config") else "text-generation"


def generates(checkpoint: Checkpoint) -> bool:
    """Whether its class can generate tokens, whatever it is used for."""
    classes = str(checkpoint.config.get("architectures") or "CausalLM")
    return any(word in classes for word in ("CausalLM", "Generation", "LMHead", "GLMModel"))


def has_tower(checkpoint: Checkpoint) -> bool:
    """Whether it writes text about images."""
    return task_of(checkpoint) == "image-text-to-text"


def takes_images(checkpoint: Checkpoint) -> bool:
    """Whether it has a vision tower, and the settings of the processor that feeds it."""
    return not _PROCESSOR_FILES.isdisjoint(checkpoint.source.files) and has_tower(checkpoint)


def has_chat_template(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf:
        return bool(checkpoint.gguf.header.keys.get("tokenizer.chat_template"))
    if _TEMPLATE_FILES & checkpoint.source.files.keys():
        return True
    try:
        return bool(read_json(checkpoint.source, "tokenizer_config.json").get("chat_template"))
    except (MqtuiError, OSError):  # whatever needs the tokenizer will report it
        return False
