"""From filled shards to a checkpoint that is what the plan said."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.files import CONFIG, INDEX, MANIFEST, PRESET_AS_RUN
from mqtui.checkpoint.side_files import side_files
from mqtui.engine.io.tensor_files import make_durable
from mqtui.errors import JobError, errors_in
from mqtui.events import Emit, Note
from mqtui.plan.plan import Plan
from mqtui.plan.shards import shard_index
from mqtui.preset.files import preset_text
from mqtui.text import names_text
from mqtui.verification.checks import verify
from mqtui.verification.manifest import list_files, preset_as_run

# Sound 4-bit rounding loses about a tenth of a module's norm; half means that its scales failed it.
MAX_RELATIVE_ERROR = 0.5


def check_errors(plan: Plan, errors: Mapping[str, float], emit: Emit) -> None:
    if ruined := [name for name, error in errors.items() if not error <= MAX_RELATIVE_ERROR]:
        raise JobError(
            f"{names_text(ruined)} would lose {errors[ruined[0]]:.0%} of their norm: the scales cannot "
            'hold their values. Set scale_dtype = "fp32" or a smaller group_size, or exclude them.'
        )
    if requantized := [name for name, error in errors.items() if error and plan.entry_of[name].transcoded]:
        reason = "their stored scales do not suit the new layout, as when a fused set's global scales differ"
        emit(Note(message=f"{names_text(requantized)} were requantized: {reason}.", severity="warning"))


def write_side_files(plan: Plan, folder: Path, manifest: dict[str, Any]) -> None:
    source = plan.checkpoint.source
    for file in side_files(source):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.fetch(file), folder / file)
    texts = {
        CONFIG: json.dumps(plan.config, indent=2) + "\n",
        INDEX: json.dumps(shard_index(plan.shards), indent=2) + "\n",
        PRESET_AS_RUN: preset_text(preset_as_run(plan, folder)),
    }
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    files = list_files(folder, {shard["file"]: shard["sha256"] for shard in manifest["shards"]})
    (folder / MANIFEST).write_text(json.dumps(manifest | {"files": files}) + "\n", encoding="utf-8")
    for path in (*folder.rglob("*"), folder):
        make_durable(path)


def verify_against_plan(plan: Plan, folder: Path, checksums: bool = False) -> Checkpoint:
    """Read the folder back as a stranger would."""
    written = open_checkpoint(folder)
    faults = [problem.message for problem in errors_in(verify(written, checksums=checksums).problems)]
    if written.tensors != plan.tensors:
        faults.append("Its tensors are not the planned ones.")
    if faults:
        raise JobError("\n".join(["The checkpoint failed verification.", *faults]))
    return written
