"""Where a plan's output goes, and whether its disk has the room for it."""

import shutil
from pathlib import Path

from mqtui.errors import Problem
from mqtui.plan.plan import Plan
from mqtui.preset.model import expand
from mqtui.text import size_text


def output_path(plan: Plan, override: str | Path | None = None) -> Path:
    """The given path, else the preset's, else NAME-PRESET in the current folder."""
    if override is not None:
        return expand(override).resolve()
    if plan.preset.output:
        return plan.preset.locate(plan.preset.output).resolve()
    name = Path(plan.checkpoint.name).name.removesuffix(".safetensors")
    return expand(f"./{name}-{plan.preset.label}").resolve()


def work_path(output: Path) -> Path:
    """The folder that holds a job until it is verified, and after an interruption."""
    return output.with_name(f"{output.name}.mqtui-partial")


def missing_shards(plan: Plan) -> dict[str, int]:
    """The size of each source shard that has yet to be downloaded."""
    source = plan.checkpoint.source
    return {file: source.files[file] for file in plan.checkpoint.shards if not source.local_path(file)}


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def check_disk(plan: Plan, output: Path, written_bytes: int = 0, drop_source: bool = False) -> list[Problem]:
    """`written_bytes` is what an interrupted run has already put on the disk."""
    places = {_nearest_existing(output.parent): max(0, plan.tensor_bytes - written_bytes)}
    if sizes := sorted(missing_shards(plan).values()):
        from huggingface_hub.constants import HF_HUB_CACHE

        # Dropping keeps the shard in use and the next one, beside the output; calibration needs them all.
        folder = _nearest_existing(output.parent if drop_source else Path(HF_HUB_CACHE))
        folder = next((each for each in places if each.stat().st_dev == folder.stat().st_dev), folder)
        held = sizes[-3:] if drop_source and not plan.needs_calibration else sizes
        places[folder] = places.get(folder, 0) + sum(held)
    advice = ", or add --drop-source" if sizes and not drop_source else ""
    return [
        Problem(
            "error",
            f"The job needs {size_text(needed)} on the disk of {folder}, which has "
            f"{size_text(free_bytes(folder))} free. Make room, choose another output{advice}.",
        )
        for folder, needed in places.items()
        if needed > free_bytes(folder)
    ]
