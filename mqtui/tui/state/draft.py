"""The preset being edited: its plan, its history and its file."""

import json
import tomllib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.errors import InputError, Problem
from mqtui.plan.plan import CHANGES_NOTHING, Plan, resolve
from mqtui.preset.files import bundled_presets, load_preset, preset_table, rebased, save_preset, user_presets
from mqtui.preset.model import Group, Preset, expand
from mqtui.tui.state.edits import edit_text
from mqtui.tui.state.target import remembered_target, with_last_container

UNDO_STEPS = 200
_KEPT_PLANS = 8  # a large model's plan takes megabytes, so older steps are resolved again


@dataclass(frozen=True)
class PresetFile:
    """A preset's file as it was when the app last read or wrote it."""

    path: Path
    content: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, _content(path))

    @property
    def changed_outside(self) -> bool:
        return self.path.exists() and _content(self.path) != self.content

    @property
    def has_comments(self) -> bool:
        """A `#` that is in no key or value starts a comment."""
        with suppress(ValueError):
            text = self.content.decode("utf-8-sig")
            return text.count("#") > json.dumps(tomllib.loads(text), default=str).count("#")
        return False


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.",
            "Choose another path.",
            code="path-unusable",
            where=str(path),
        ) from None


def names_a_preset(target: str) -> bool:
    named = target in bundled_presets() | user_presets() and not expand(target).exists()
    return named or target.lower().endswith(".toml")


def read_preset(target: str) -> tuple[Preset, PresetFile | None]:
    """A bundled preset comes without its file, which is not the user's to overwrite."""
    preset = load_preset(target)
    if preset.folder in {path.parent for path in bundled_presets().values()}:
        return preset.model_copy(update={"folder": Path()}), None
    path = expand(target) if expand(target).is_file() else preset.folder / f"{preset.label}.toml"
    return preset, PresetFile.read(path)


def open_for(preset: Preset, source: str | None = None) -> tuple[Checkpoint, Preset]:
    """Open the preset's model, or else `source`, which the returned preset then names."""
    if source is None:
        if preset.model is None:
            raise InputError(
                "The preset names no model.", 'Put model = "org/name" at its top.', code="no-model"
            )
        checkpoint = open_checkpoint(preset.model, preset.revision, folder=preset.folder)
        return checkpoint.adapted(preset.adapter, preset.folder), preset
    checkpoint = open_checkpoint(source).adapted(preset.adapter, preset.folder)
    base, adapter = checkpoint.source, checkpoint.adapter
    # Anything typed beyond the plain id may name a revision, which has to be kept.
    revision = None if source.strip() in (base.name, checkpoint.name) else base.revision
    named = {"model": base.name, "revision": revision, "adapter": adapter and adapter.name}
    return checkpoint, preset.model_copy(update=named)


def is_blank(plan: Plan) -> bool:
    """Nothing has been asked for yet."""
    return not (plan.preset.groups or plan.preset.kv_cache)


def shown_problems(plan: Plan) -> list[Problem]:
    """Everyone starts from a blank preset, so the errors that nothing would be made are not shown."""
    hidden = (CHANGES_NOTHING, *plan.checkpoint.source_problems) if is_blank(plan) else ()
    return [problem for problem in plan.problems if problem not in hidden]


def with_group(preset: Preset, index: int, group: Group | None) -> Preset:
    """The preset with one group replaced, removed (`None`) or, past the last, added."""
    groups = (*preset.groups[:index], *filter(None, [group]), *preset.groups[index + 1 :])
    return preset.model_copy(update={"groups": groups})


@dataclass
class _OpenPreset:
    """One preset through its edits. Taking another in its place starts a new one, which has no file."""

    file: PresetFile | None
    saved: dict[str, Any] | None
    """The preset's table when it was last opened or saved. None for a new preset."""
    recoverable: dict[str, Any]
    """The table when it was last opened, picked or run. Discarding that state loses no work."""


class _UndoStep(NamedTuple):
    checkpoint: Checkpoint
    preset: Preset
    document: _OpenPreset


class Draft:
    def __init__(self, checkpoint: Checkpoint, preset: Preset, file: PresetFile | None = None) -> None:
        if checkpoint.gguf:
            preset = preset.in_container(checkpoint.container)
        elif not (file or preset.groups):
            preset = with_last_container(preset)
        self.borrowed_target = None if preset.serve else remembered_target(checkpoint, preset.container)
        """The user's last GPU. Plans are made for it, but it is no part of the preset that is saved."""
        self.plan = resolve(checkpoint, self.with_target(preset))
        self._document = _OpenPreset(file, self._table(), self._decisions())
        self._past: deque[_UndoStep] = deque(maxlen=UNDO_STEPS)
        self._future: deque[_UndoStep] = deque()
        self._recent = deque([self.plan], maxlen=_KEPT_PLANS)

    @property
    def file(self) -> PresetFile | None:
        return self._document.file

    @property
    def checkpoint(self) -> Checkpoint:
        return self.plan.checkpoint

    @property
    def preset(self) -> Preset:
        return self.plan.preset

    def with_target(self, preset: Preset) -> Preset:
        return preset.model_copy(update={"serve": preset.serve or self.borrowed_target})

    def as_saved(self, preset: Preset) -> Preset:
        return preset.model_copy(update={"serve": None}) if preset.serve == self.borrowed_target else preset

    def choose_target(self, plan: Plan) -> None:
        """A target that is chosen for this preset belongs to it, even if it is the borrowed one."""
        if plan.preset.serve == self.borrowed_target:
            self.borrowed_target = None
        self.apply(plan)

    @property
    def is_dirty(self) -> bool:
        return self._table() != self._document.saved

    @property
    def has_work_to_lose(self) -> bool:
        """An unsaved preset that is still as it was picked or run can be had again."""
        return self.is_dirty and (bool(self.file) or self._decisions() != self._document.recoverable)

    @property
    def can_undo(self) -> bool:
        return bool(self._past)

    @property
    def can_redo(self) -> bool:
        return bool(self._future)

    def apply(self, plan: Plan) -> None:
        if (plan.checkpoint, plan.preset) != (self.checkpoint, self.preset):
            self._advance(plan)

    def replace(self, plan: Plan) -> None:
        """Take another preset. Saving will ask for a file, and undo brings back the old one with its own."""
        self._advance(plan)
        self._document = _OpenPreset(None, None, self._decisions())

    def undo(self) -> str:
        """Returns what it undid."""
        self._future.append(self._step)
        self._go_to(self._past.pop())
        return _step_text(self._step, self._future[-1])

    def redo(self) -> str:
        self._past.append(self._step)
        self._go_to(self._future.pop())
        return _step_text(self._past[-1], self._step)

    def adopted(self, recipe: Preset) -> Preset:
        """Another preset's decisions, for this draft's model and GPU. A file's output stays the file's."""
        own = {key: getattr(self.preset, key) for key in ("model", "revision", "adapter")}
        own |= {
            "output": None if self.file else self.preset.output,
            "serve": self.as_saved(self.preset).serve or recipe.serve or self.preset.serve,
        }
        return rebased(recipe, self.preset.folder).model_copy(update=own)

    def mark_recoverable(self) -> None:
        self._document.recoverable = self._decisions()

    def mark_edited(self) -> None:
        self._document.saved = None

    def save(self, path: Path) -> None:
        save_preset(self.as_saved(self.preset), path)
        self.mark_saved(PresetFile.read(path))

    def mark_saved(self, file: PresetFile) -> None:
        self._document.file = file
        self._restore(self.checkpoint, self.preset)
        self._document.saved = self._table()

    @property
    def _step(self) -> _UndoStep:
        return _UndoStep(self.checkpoint, self.preset, self._document)

    def _advance(self, plan: Plan) -> None:
        self._past.append(self._step)
        self._future.clear()
        self._recent.append(plan)
        self.plan = plan

    def _go_to(self, step: _UndoStep) -> None:
        self._document = step.document
        self._restore(step.checkpoint, step.preset)

    def _restore(self, checkpoint: Checkpoint, preset: Preset) -> None:
        preset = self._at_home(preset)
        kept = (plan for plan in self._recent if plan.checkpoint is checkpoint and plan.preset == preset)
        self.plan = next(kept, None) or resolve(checkpoint, preset)

    def _at_home(self, preset: Preset) -> Preset:
        """Once there is a file, it names the output and anchors the paths, as it does for `mqtui run`."""
        if self.file is None:
            return preset
        return rebased(preset, self.file.path.parent).model_copy(update={"label": self.file.path.stem})

    def _table(self) -> dict[str, Any]:
        return preset_table(self.as_saved(self.preset))

    def _decisions(self) -> dict[str, Any]:
        """The GPU and the container are remembered apart from any preset."""
        return preset_table(self.preset.model_copy(update={"serve": None})) | {"container": None}


def _step_text(before: _UndoStep, after: _UndoStep) -> str:
    if before.document is after.document:
        return edit_text(before.preset, after.preset)
    return f"taking the preset {after.preset.label}"
