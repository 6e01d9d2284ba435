"""What can keep a model from being run, or from being compared with its original."""

from typing import NamedTuple

import torch
from transformers import CONFIG_MAPPING

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.evaluation.placement import placements
from mqtui.engine.evaluation.task_type import generates_text, task_type_of
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.model.architecture import named_class
from mqtui.errors import JobError
from mqtui.events import Note
from mqtui.plan.memory import Footprint
from mqtui.preset.model import Smoke
from mqtui.text import size_text
from mqtui.verification.figures import SmokeResult, requires_kl


class Obstacle(NamedTuple):
    reason: str
    options: tuple[str, ...] = ()

    def warning(self, effect: str) -> Note:
        return Note(
            message=f"The smoke test {effect}: {self.reason}.", severity="warning", options=self.options
        )


def why_not_runnable(checkpoint: Checkpoint, trust_remote_code: bool) -> Obstacle | None:
    """Text is the only input that mqtui can give a model."""
    model_type = checkpoint.model_type
    if not model_type:
        return Obstacle("there is no config.json that names the architecture")
    if model_type not in CONFIG_MAPPING:
        if not isinstance(checkpoint.config.get("auto_map"), dict):
            return Obstacle(f"transformers does not know the model type {model_type!r}")
        if not trust_remote_code:
            return Obstacle("the model comes with its own code, which is not trusted", ("trust_remote_code",))
    elif named := named_class(checkpoint):
        if named.main_input_name != "input_ids":
            return Obstacle(f"{named.__name__} takes no text")
    elif not generates_text(checkpoint):
        return Obstacle(f"config.json names no class for the type {model_type}")
    return None


def why_no_room(checkpoint: Checkpoint, device: torch.device, to_generate: bool = False) -> Obstacle | None:
    if any(not (to_generate and own.is_streamed) for own in placements(checkpoint, device)):
        return None
    footprint = Footprint.of(checkpoint)
    needed = footprint.running_bytes() if to_generate else footprint.streaming_bytes()
    free = memory_of(device).free_bytes
    return Obstacle(f"it needs {size_text(needed)} of memory and {size_text(free)} is free")


def check_comparison(
    checkpoint: Checkpoint,
    original: Checkpoint | None,
    settings: Smoke,
    device: torch.device,
    skipped: Obstacle | None,
) -> Note | None:
    """A warning if the smoke test will make no comparison. Raises if it must check max_kl and cannot."""
    obstacle = skipped or _why_no_original(original, device)
    if requires_kl(settings) and (unchecked := obstacle or _why_no_kl(checkpoint)):
        raise JobError(
            f"max_kl = {settings.kl_limit:g} cannot be checked, as {unchecked.reason}.",
            "Fix that, or give no max_kl.",
            code="kl-not-checked",
            where="smoke.max_kl",
            options=unchecked.options,
            result=SmokeResult(skipped=unchecked.reason).model_dump(),
        )
    return obstacle and obstacle.warning("is skipped" if skipped else "makes no comparison")


def _why_no_original(original: Checkpoint | None, device: torch.device) -> Obstacle | None:
    if original is None:
        return Obstacle("the original's weights are not on this machine", ("against", "drop_source"))
    obstacle = why_no_room(original, device)
    return obstacle and Obstacle(f"for the original, {obstacle.reason}", ("device",))


def _why_no_kl(checkpoint: Checkpoint) -> Obstacle | None:
    if task_type_of(checkpoint) in ("generator", "classifier"):
        return None
    return Obstacle("the model's outputs are not probabilities, so they have no KL")
