"""The GPUs and the container that the user last chose, which every model that is opened is shown on."""

from contextlib import suppress

from pydantic import ValidationError

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.registry import CONTAINERS
from mqtui.formats.ggml import GGUF
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.gpus import names_ram
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.splits import working_ranks
from mqtui.tui.state.places import AppSettings


def remember_target(target: Serve | None, container: str | None = None) -> None:
    table = target and target.model_dump(exclude_defaults=True)
    AppSettings.load().model_copy(update={"serve": table, "container": container}).store()


def with_last_container(preset: Preset) -> Preset:
    """For a preset that has yet to decide anything."""
    container = AppSettings.load().container
    return preset.in_container(container) if container in CONTAINERS else preset


def last_target() -> Serve | None:
    with suppress(ValidationError):
        if table := AppSettings.load().serve:
            return Serve.model_validate(table)
    return None


def remembered_target(checkpoint: Checkpoint, container: str) -> Serve | None:
    """The last target, cut down to the number of GPUs and the context that this model allows."""
    if not (target := last_target()) or (names_ram(target.gpu) and container != GGUF):
        return None
    limit = architecture(checkpoint).max_context
    allowed = {
        "gpus": max(ranks for ranks in working_ranks(checkpoint) if ranks <= target.gpus),
        "context": target.context and min(target.context, limit or target.context),
    }
    return target.model_copy(update=allowed)


def reduction_text(target: Serve | None) -> str:
    """How a target from `remembered_target` falls short of what the user chose, if it does."""
    if not (target and (chosen := last_target())):
        return ""
    changes = []
    if target.gpus != chosen.gpus:
        changes.append(f"cannot be split over {chosen.gpus} GPUs, so it is shown on {target.gpus}")
    if target.context != chosen.context:
        changes.append(f"has a context of at most {target.context:,} tokens")
    return f"This model {', and '.join(changes)}." if changes else ""
