"""Freeing unfinished work and caches, as `mqtui clean` does."""

from typing import Any

from textual.app import App

from mqtui.jobs.cleaning import Leftover, find_leftovers, free
from mqtui.jobs.record import current_folder
from mqtui.text import one_line, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Confirm

_MOST_LISTED = 9
_KINDS = {"Caches": {"cache"}, "Unfinished": {"unfinished"}, "All": {"cache", "unfinished"}}


async def clean(app: App[Any]) -> None:
    found = await in_thread(find_leftovers, list(filter(None, [current_folder()])))
    spare = sorted((leftover for leftover in found if not leftover.in_use), key=lambda own: -own.size_bytes)
    if not spare:
        app.notify("There is nothing to free" + (" but what jobs are using." if found else "."))
        return
    lines = list(map(_line, spare[:_MOST_LISTED]))
    if rest := spare[_MOST_LISTED:]:
        lines.append(f"{_size(rest):>9}  in {len(rest):,} more places")
    kinds = {leftover.kind for leftover in spare}
    loss = " A stopped job whose work is deleted starts afresh." if "unfinished" in kinds else ""
    text = "\n".join([*lines, "", f"Results and downloaded models stay.{loss} Delete which?"])
    answers = list(_KINDS) if len(kinds) > 1 else ["All"]
    answer = await app.push_screen_wait(Confirm(f"Free {_size(spare)}?", text, ["None", *answers]))
    if answer in _KINDS:
        freed, problems = await in_thread(free, [own for own in spare if own.kind in _KINDS[answer]])
        for problem in problems:
            app.notify(looks.worded(problem), severity="error")
        app.notify(f"Freed {_size(freed)}.", timeout=3)


def _size(leftovers: list[Leftover]) -> str:
    return size_text(sum(leftover.size_bytes for leftover in leftovers))


def _line(leftover: Leftover) -> str:
    what = leftover.description
    if leftover.kind == "unfinished":
        what = f"unfinished {one_line(leftover.path.stem)}"
    return f"{size_text(leftover.size_bytes):>9}  {what}"
