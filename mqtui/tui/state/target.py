"""The GPUs that the user last chose, which every model that is opened starts with."""

from contextlib import suppress

from pydantic import ValidationError

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.serving.architecture import architecture
from mqtui.runtimes.serving.splits import working_ranks
from mqtui.tui.state.places import AppSettings


def remember_target(target: Serve | None) -> None:
    table = target and target.model_dump(exclude_defaults=True)
    AppSettings.load().model_copy(update={"serve": table}).store()


def with_remembered_target(checkpoint: Checkpoint, preset: Preset) -> Preset:
    """A preset's own target stands. The remembered one is cut down to what this model allows."""
    if preset.serve is None and (table := AppSettings.load().serve):
        with suppress(ValidationError):
            target = Serve.model_validate(table)
            limit = architecture(checkpoint).max_context
            allowed = {
                "gpus": max(ranks for ranks in working_ranks(checkpoint) if ranks <= target.gpus),
                "context": target.context and min(target.context, limit or target.context),
            }
            return preset.model_copy(update={"serve": target.model_copy(update=allowed)})
    return preset
