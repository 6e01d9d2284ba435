"""Where a plan's output goes, and whether it may go there and has the room."""

import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from mqtui.errors import Problem
from mqtui.plan.plan import Plan
from mqtui.preset.model import expand
from mqtui.text import names_text, size_text

_ROOM_FOR_OWN_PATHS = 256
"""Bytes of the system's limit on a path that are left for the files inside the work folder."""


def output_path(plan: Plan, override: str | Path | None = None) -> Path:
    """The given path, else the preset's, else NAME-PRESET in the current folder."""
    if override is not None:
        path = expand(override)
    elif plan.preset.output:
        path = plan.preset.locate(plan.preset.output)
    else:
        path = expand(f"./{plan.checkpoint.short_name}-{plan.pinned.label}")
    # Path.resolve raises on a loop of links, and both do on a NUL. `check_placement` explains those.
    return path if "\0" in str(path) else Path(os.path.realpath(path))


def work_path(output: Path) -> Path:
    """The folder that holds a job until it is verified, and after an interruption."""
    return output.parent / f"{output.name}.mqtui-partial"


def draft_path(output: Path) -> Path:
    """The folder in which the unfinished checkpoint is written."""
    return work_path(output) / "checkpoint"


def lock_path(output: Path) -> Path:
    return output.parent / f".{output.name}.mqtui-lock"


def missing_shards(plan: Plan) -> dict[str, int]:
    """The size of each source shard that has yet to be downloaded."""
    source = plan.checkpoint.source
    return {file: source.files[file] for file in plan.checkpoint.shards if not source.local_path(file)}


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110  (never raises)


def _refusal(
    code: str, path: Path, cause: str, remedy: str = "Choose another output.", *also: str
) -> Problem:
    return Problem("error", cause, remedy, code=code, where=str(path), options=("output", *also))


def check_spelling(path: str | Path) -> list[Problem]:
    """safetensors and tokenizers open only paths that are UTF-8."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        cause = f"The path {shown} is not UTF-8, so the libraries that load a model cannot open it."
        return [Problem("error", cause, "Rename it.", code="path-not-utf8", where=shown)]
    return []


def check_placement(plan: Plan, output: Path) -> list[Problem]:
    """The problems that rule a path out as the output, even if replacing it is allowed."""
    if problems := check_spelling(plan.checkpoint.name) or check_spelling(output):
        return problems
    problem = _unusable(output) or _overlaps_source_or_cwd(plan, output) or _unwritable(output)
    problem = problem or _named_as_a_file(output)
    return [problem] if problem else []


def _named_as_a_file(output: Path) -> Problem | None:
    if output.suffix.lower() != ".gguf" or output.is_dir():
        return None
    cause = f"The output is a folder, but {output.name} is the name of a file."
    remedy = f'Name a folder, such as {output.stem}. With container = "gguf", the GGUF file is written in it.'
    return _refusal("output-named-as-file", output, cause, remedy, "container")


def _unusable(output: Path) -> Problem | None:
    if "\0" in str(output):
        return _refusal("output-unusable", output, "The output's path holds a NUL character.")
    work, existing = work_path(output), _nearest_existing(output.parent)
    longest_name = max(len(os.fsencode(name)) for name in work.relative_to(existing).parts)
    excess = max(
        longest_name - os.pathconf(existing, "PC_NAME_MAX"),
        len(os.fsencode(work)) + _ROOM_FOR_OWN_PATHS - os.pathconf(existing, "PC_PATH_MAX"),
    )
    if excess > 0:
        cause = f"The output's name is too long for its file system, by {excess:,} bytes."
        return _refusal("output-too-long", output, cause, "Choose a shorter one.")
    for path in (*reversed(output.parents), output, work):
        try:
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except FileNotFoundError:
            is_folder = True
        except OSError as error:
            return _refusal("output-unusable", output, f"{path} cannot be used: {error.strerror}.")
        if not is_folder or path.is_symlink():
            kind = "link" if is_folder else "file"
            cause = f"{path} is a {kind}, so the output cannot be written there."
            return _refusal("output-unusable", output, cause)
    return None


def _overlaps_source_or_cwd(plan: Plan, output: Path) -> Problem | None:
    source = plan.checkpoint.source
    held = [path for file in source.files if (path := source.local_path(file))]
    folder = Path(source.name) if source.revision is None else held[0].parent if held else None
    places = {*(path.parent.resolve() for path in held), *(path.resolve() for path in held)}
    replaced = (output, work_path(output))
    if (folder and output.is_relative_to(folder.resolve())) or any(
        place.is_relative_to(own) for place in places for own in replaced
    ):
        cause = f"The output {output} is the source, lies inside it or holds it."
        return _refusal("output-is-source", output, cause)
    if any(map(Path.cwd().is_relative_to, replaced)) or os.path.ismount(output):
        cause = (
            f"The output {output} is a mount point or holds the current folder, so it cannot be renamed "
            "into place."
        )
        return _refusal("output-in-use", output, cause, "Name a new folder inside it.")
    return None


def _unwritable(output: Path) -> Problem | None:
    for folder in (_nearest_existing(output.parent), *filter(Path.exists, (output, work_path(output)))):
        if not os.access(folder, os.W_OK | os.X_OK):
            cause = f"{folder} cannot be written: it is read-only, or someone else's."
            return _refusal("output-unwritable", output, cause)
    return None


def output_taken(output: Path) -> Problem:
    remedy = "Wait for it, or choose another output."
    return _refusal("output-taken", output, f"Another job is writing {output}.", remedy)


def check_lock(output: Path) -> list[Problem]:
    """Report early that another job holds the output. The engine takes the lock itself when it starts."""
    try:
        if lock_path(output).exists():
            with FileLock(lock_path(output), blocking=False):
                pass
    except Timeout:
        return [output_taken(output)]
    return []


def check_replaceable(output: Path, foreign: Sequence[str], force: bool) -> list[Problem]:
    """`foreign` names what the folder holds beside the files that mqtui wrote there."""
    if foreign:
        cause = (
            f"The output {output} holds files that mqtui did not write, or that have been changed since: "
            f"{names_text(foreign)}. Those are never replaced."
        )
        remedy = "Move them away, or choose another output."
        return [_refusal("output-holds-other-files", output, cause, remedy)]
    if force or not (output.exists() and any(output.glob("[!.]*"))):
        return []
    cause = f"The output {output} is not empty: it holds another checkpoint."
    remedy = "Choose another output, or have it replaced."
    return [_refusal("output-not-empty", output, cause, remedy, "force")]


def check_disk(plan: Plan, output: Path, drop_source: bool = False, scratch_bytes: int = 0) -> list[Problem]:
    """The files of an interrupted job count as room: they are either resumed or discarded."""
    written = (*draft_path(output).glob("*"), *work_path(output).glob("calibration*/*"))
    written_bytes = sum(path.stat().st_blocks * 512 for path in written)
    needs = {_nearest_existing(output.parent): max(0, plan.tensor_bytes + scratch_bytes - written_bytes)}
    if sizes := sorted(missing_shards(plan).values()):
        from huggingface_hub.constants import HF_HUB_CACHE

        # Dropping keeps the shard in use and the next one, beside the output; calibration needs them all.
        folder = _nearest_existing(output.parent if drop_source else Path(HF_HUB_CACHE))
        folder = next((other for other in needs if other.stat().st_dev == folder.stat().st_dev), folder)
        held = sizes[-3:] if drop_source and not plan.needs_calibration else sizes
        needs[folder] = needs.get(folder, 0) + sum(held)
    remedy, also = "Make room, or choose another output.", []
    if sizes and not drop_source:
        remedy = "Make room, choose another output, or have each downloaded shard dropped once it is used."
        also = ["drop_source"]
    if plan.auto and plan.needs_calibration:
        remedy += ' Without calibration, by method = "mse", it needs less.'
        also += ["method"]
    problems = []
    for folder, needed in needs.items():
        if needed > (free := free_bytes(folder)):
            available = size_text(free)
            cause = f"The job needs {size_text(needed)} on the disk of {folder}, which has {available} free."
            problems.append(_refusal("disk-too-small", folder, cause, remedy, *also))
    return problems
