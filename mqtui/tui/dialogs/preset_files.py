"""Saving a draft, and editing it outside. Nothing in a file is lost without a question."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from textual.app import App, SuspendNotSupported

from mqtui.errors import InputError, MqtuiError
from mqtui.locations import short_path
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import load_preset, preset_text
from mqtui.preset.model import expand
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, Confirm
from mqtui.tui.state.draft import Draft, PresetFile, open_for
from mqtui.tui.state.places import remember

ELSEWHERE, OVERWRITE = "Save elsewhere", "Overwrite"


async def save(app: App[Any], draft: Draft, ask: bool = False, folder: Path | None = None) -> bool:
    """Save to the draft's file, or ask for one. Returns whether the draft is now saved."""
    file = None if ask else draft.file
    suggestion = short_path(expand(f"{draft.plan.pinned.label}.toml", folder or draft.preset.folder))
    while True:
        if file:
            path = file.path
        elif typed := await app.push_screen_wait(Ask("Save the preset", "Its file:", suggestion)):
            path, suggestion = expand(typed if typed.lower().endswith(".toml") else f"{typed}.toml"), typed
        else:
            return False
        try:
            own = draft.file if draft.file and draft.file.path == path else None
            if not (own and _is_up_to_date(own, draft)):
                answer = await _may_overwrite(app, path, own)
                if answer is None:
                    return False
                if answer == ELSEWHERE:
                    file = None
                    continue
                draft.save(path)
        except (InputError, OSError, ValueError) as error:
            app.notify(str(error), title="Not saved", severity="error")
            file = None
            continue
        remember(str(path))
        app.notify(f"Saved {short_path(path)}", timeout=2)
        return True


def _is_up_to_date(file: PresetFile, draft: Draft) -> bool:
    """Whether the file already holds the draft. It is then left alone, with its comments."""
    is_as_read = file.path.exists() and not file.changed_outside
    return is_as_read and not draft.is_dirty and load_preset(file.path).model == draft.preset.model


async def _may_overwrite(app: App[Any], path: Path, own: PresetFile | None) -> str | None:
    if not path.exists():
        return OVERWRITE
    if own is None:
        loss = "already exists. Overwriting replaces it"
    elif own.changed_outside:
        loss = "was changed outside mqtui since it was read. Overwriting discards that change"
    elif own.has_comments:
        loss = "has comments. Overwriting drops them"
    else:
        return OVERWRITE
    return await app.push_screen_wait(
        Confirm("Overwrite?", f"{short_path(path)} {loss}.", [ELSEWHERE, OVERWRITE])
    )


async def copy_command(app: App[Any], draft: Draft) -> None:
    """The command runs the file, so the draft is saved first."""
    if await _is_saved_with_consent(app, draft):
        assert draft.file
        words = ["mqtui", "run", str(draft.file.path)]
        if load_preset(draft.file.path).model != draft.preset.model:
            words += ["--model", draft.checkpoint.name]
            words += ["--revision", draft.preset.revision] if draft.preset.revision else []
        app.copy_to_clipboard(shlex.join(words))
        app.notify(shlex.join(words), title="Copied")


async def _is_saved_with_consent(app: App[Any], draft: Draft) -> bool:
    file = draft.file
    if file is None or not file.path.exists() or file.changed_outside:
        return await save(app, draft)  # which asks
    if not draft.is_dirty:
        return True
    question = f"The command runs a file, and {short_path(file.path)} does not have your edits yet."
    answer = await app.push_screen_wait(Confirm("Save first?", question, [ELSEWHERE, OVERWRITE]))
    return answer is not None and await save(app, draft, ask=answer == ELSEWHERE)


async def may_replace(app: App[Any], draft: Draft) -> bool:
    """Ask before another preset takes the open one's place."""
    if not (draft.file or draft.has_work_to_lose):
        return True
    name = short_path(draft.file.path) if draft.file else "Your preset"
    state = "has edits that are not saved" if draft.is_dirty else "stays on the disk as it is"
    question = f"{name} {state}. The new preset takes its place here, until you undo that."
    answers = ["Save first"] * draft.is_dirty + ["Replace", "Cancel"]
    answer = await app.push_screen_wait(Confirm("Replace the open preset?", question, answers))
    return answer == "Replace" or (answer == "Save first" and await save(app, draft))


async def edit_outside(app: App[Any], draft: Draft) -> None:
    """The file itself is edited where the draft has no changes of its own, and otherwise a copy."""
    if draft.file and not draft.is_dirty and draft.file.path.exists():
        if plan := await _edited(app, draft, draft.file.path):
            draft.apply(plan)
            draft.mark_saved(PresetFile.read(draft.file.path))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{draft.preset.label}.toml")
        path.write_text(preset_text(draft.as_saved(draft.preset)), encoding="utf-8")
        if plan := await _edited(app, draft, path):
            draft.apply(plan)
            if PresetFile.read(path).has_comments:
                app.notify("The comments were not kept. Save first, and the editor opens the file itself.")


async def _edited(app: App[Any], draft: Draft, path: Path) -> Plan | None:
    while True:
        try:
            run_editor(app, path)
            return await in_thread(_read_back, draft, path)
        except MqtuiError as error:
            question = Confirm("The edited preset cannot be used", str(error), ["Edit again", "Cancel"])
            if await app.push_screen_wait(question) != "Edit again":
                return None


def run_editor(app: App[Any], path: Path) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    failure: Exception | None = None
    try:
        with app.suspend():
            try:  # an exception that left this block would keep the app suspended
                subprocess.run([*shlex.split(editor), str(path)], check=True)
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
                failure = error
    except SuspendNotSupported as error:
        failure = error
    if failure:
        raise InputError(
            f"The editor {editor!r} failed: {failure}.",
            "Set $EDITOR to one that is installed.",
            code="editor-failed",
        )


def _read_back(draft: Draft, path: Path) -> Plan:
    old = draft.preset
    preset = load_preset(path).model_copy(update={"label": old.label, "folder": old.folder})
    if preset.model is None:
        named = {"model": old.model, "revision": old.revision, "adapter": preset.adapter or old.adapter}
        preset = preset.model_copy(update=named)
    same = (preset.model, preset.revision, preset.adapter) == (old.model, old.revision, old.adapter)
    return resolve(draft.checkpoint, draft.with_target(preset)) if same else resolve(*open_for(preset))
