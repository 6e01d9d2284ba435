"""What a preset asks for that its container does not have."""

from collections.abc import Iterator, Sequence

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.container import Container
from mqtui.containers.registry import CONTAINERS
from mqtui.errors import Problem
from mqtui.formats.registry import written_formats
from mqtui.plan.entries import ModulePlan
from mqtui.plan.selection import group_title
from mqtui.preset.files import usual_presets
from mqtui.preset.model import Preset
from mqtui.text import excerpt


def check_container(
    checkpoint: Checkpoint, preset: Preset, container: Container, entries: Sequence[ModulePlan]
) -> Iterator[Problem]:
    if preset.container not in CONTAINERS:
        cause, remedy = f"{excerpt(preset.container)} is not a container.", f"Use {' or '.join(CONTAINERS)}."
        yield Problem("error", cause, remedy, code="unknown-container", where="container")
        return
    for index, group in enumerate(preset.groups):
        if (scheme := group.target()) and (home := scheme.definition.container) != container.formats:
            title, held = group_title(preset, index), written_formats(container.formats).values()
            nearest = min(held, key=lambda own: (own.bits < scheme.bits, abs(own.bits - scheme.bits)))
            key = "scheme" if nearest.block_bytes else "format"
            usual = usual_presets(preset.container).recommended
            yield Problem(
                "error",
                f"In {title}, {scheme.label} belongs to the container {home}, not to {preset.container}.",
                f'Its equivalent here is {key} = "{nearest.name}". Or start from a preset such as {usual}, '
                f'or set container = "{home}".',
                code="scheme-not-in-container",
                where=title,
            )
    if preset.kv_cache and container.cache_advice:
        cause = f"kv_cache has no meaning in {preset.container}."
        yield Problem(
            "error", cause, f"Remove it. {container.cache_advice}", code="no-kv-cache", where="kv_cache"
        )
    yield from container.problems(checkpoint, entries)
