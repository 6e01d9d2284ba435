"""Whether calibration can run a model, told from its config and its names without importing transformers."""

import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from mqtui.checkpoint.allowed import VOCABULARY
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS
from mqtui.checkpoint.tasks import generates, task_of
from mqtui.text import excerpt

_IMAGE_FIRST = ("blip", "blip-2", "instructblip", "instructblipvideo", "kosmos-2", "pi0", "pi05")
"""The families that generate text, but not without an image."""
_OWN_BLOCKS = ("ergo", "prophetnet")
"""The families that run in transformers, but whose blocks calibration cannot step through."""
_NOT_TOWERS = {"quantization_config", "compression_config"}


class Obstacle(NamedTuple):
    code: str
    reason: str
    """It follows "The model" in a sentence."""
    remedy: str = ""


def calibration_obstacle(checkpoint: Checkpoint) -> Obstacle | None:
    """What keeps the model from being run on text, one block at a time."""
    return _architecture_obstacle(checkpoint) or _tokenizer_obstacle(checkpoint)


def needs_own_code(checkpoint: Checkpoint) -> bool:
    return "auto_map" in checkpoint.config and not is_known_type(checkpoint.model_type)


@lru_cache(maxsize=4)
def writes_text(checkpoint: Checkpoint) -> bool:
    """Whether it predicts tokens. Sampling text needs that, and so do the gradients of `guided`."""
    return generates(checkpoint) and not checkpoint.config.get("is_encoder_decoder")


def takes_text(checkpoint: Checkpoint) -> bool:
    if checkpoint.model_type in _IMAGE_FIRST or task_of(checkpoint) == "automatic-speech-recognition":
        return False
    return writes_text(checkpoint) or any(own[0].kind == "embedding" for own in checkpoint.module_sets)


@lru_cache(maxsize=4)
def is_plain_text_model(checkpoint: Checkpoint) -> bool:
    """Whether text alone is sure to run it. A model such as CLIP fails only at its first block."""
    modules = [own[0] for own in checkpoint.module_sets]
    if writes_text(checkpoint):
        return any(module.role == "lm_head" for module in modules)
    embeddings = {module.name.rpartition(".")[2] for module in modules if module.kind == "embedding"}
    has_towers = any(key.endswith("_config") for key in checkpoint.config.keys() - _NOT_TOWERS)
    return not embeddings.isdisjoint(TOKEN_EMBEDDINGS) and not has_towers


@lru_cache(maxsize=4)
def _architecture_obstacle(checkpoint: Checkpoint) -> Obstacle | None:
    if not (is_known_type(checkpoint.model_type) or "auto_map" in checkpoint.config):
        reason = f"has the model type {excerpt(checkpoint.model_type)}, which transformers does not know"
        return Obstacle("unknown-model-type", reason, "Check its config.json, or upgrade transformers.")
    if not takes_text(checkpoint):
        return Obstacle("cannot-calibrate", "takes an input that is not text")
    if checkpoint.config.get("is_encoder_decoder"):
        return Obstacle("cannot-calibrate", "has both an encoder and a decoder")
    if checkpoint.model_type in _OWN_BLOCKS:
        return Obstacle("cannot-calibrate", "has blocks that cannot be run one at a time")
    return None


def _tokenizer_obstacle(checkpoint: Checkpoint) -> Obstacle | None:
    files = {*checkpoint.side_files, *(checkpoint.adapter.side_files if checkpoint.adapter else ())}
    if any(file.startswith(("tokenizer", "tekken")) or VOCABULARY.fullmatch(file) for file in files):
        return None
    return Obstacle("no-tokenizer", "has no tokenizer", "Put its tokenizer files beside its weights.")


def is_known_type(model_type: str) -> bool:
    known = _known_types()
    return model_type in known or bool(model_type and not known)


@cache
def _known_types() -> frozenset[str]:
    """transformers' table of model types, read as text because importing it takes seconds.

    If a later release moves the table, this is empty and every type is given the benefit of the doubt.
    """
    package = find_spec("transformers")
    folder = Path(package.origin or "").parent / "models" / "auto" if package else Path()
    files = (folder / name for name in ("auto_mappings.py", "configuration_auto.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files if file.is_file())
    found = frozenset(re.findall(r'"([\w.-]+)"[,:]\s*"\w+Config"', text))
    return found if "llama" in found else frozenset()
