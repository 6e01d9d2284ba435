"""An edit of a preset in a few words, for undo and redo."""

from mqtui.preset.model import Group, Preset
from mqtui.tui import looks

_SETTINGS = {
    "model": "the model",
    "revision": "the revision",
    "adapter": "the adapter",
    "output": "the output",
    "container": "the container",
    "runtimes": "the runtimes",
    "kv_cache": "the KV cache",
    "calibration": "the calibration",
    "smoke": "the smoke test",
    "serve": "the GPU to serve on",
}


def edit_text(before: Preset, after: Preset) -> str:
    """Such as `adding group 2 (mlp: W4A16 g32)`."""
    edits = [_groups_text(before.groups, after.groups)]
    for verb, more, fewer in (("excluding", after, before), ("no longer excluding", before, after)):
        if selectors := [selector for selector in more.exclude if selector not in fewer.exclude]:
            edits.append(f"{verb} {', '.join(selectors)}")
    if changed := [name for key, name in _SETTINGS.items() if getattr(before, key) != getattr(after, key)]:
        edits.append(f"changing {', '.join(changed)}")
    return " and ".join(filter(None, edits)) or "an edit of the preset"


def _groups_text(before: tuple[Group, ...], after: tuple[Group, ...]) -> str:
    if before == after:
        return ""
    shared = min(len(before), len(after))
    at = next((at for at in range(shared) if before[at] != after[at]), shared)
    if len(after) > len(before) and before[at:] == after[at + 1 :]:
        return f"adding group {at + 1} ({_text(after[at])})"
    if len(after) < len(before) and before[at + 1 :] == after[at:]:
        return f"deleting group {at + 1} ({_text(before[at])})"
    if len(after) == len(before) and before[at + 1 :] == after[at + 1 :]:
        return f"changing group {at + 1} (to {_text(after[at])})"
    if after == (*before[:at], *reversed(before[at : at + 2]), *before[at + 2 :]):
        return f"swapping groups {at + 1} and {at + 2}"
    return "replacing the groups"


def _text(group: Group) -> str:
    return f"{looks.selection_label(group)}: {looks.target_label(group)}"
