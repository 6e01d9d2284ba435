"""The record that a finished output carries, and the fingerprint that ties it to its plan."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.files import CONFIG, MANIFEST
from mqtui.checkpoint.side_files import side_files
from mqtui.errors import MqtuiError
from mqtui.plan.plan import Plan
from mqtui.plan.reports import entry_json
from mqtui.preset.files import CALIBRATION_SUFFIXES, rebased
from mqtui.preset.model import Preset

MANIFEST_VERSION = 1


class _Source(BaseModel):
    name: str
    revision: str | None


class _Shard(BaseModel):
    file: str
    sha256: str


class _File(BaseModel):
    file: str
    size_bytes: int
    sha256: str


class _Module(BaseModel):
    name: str
    relative_error: float | None


class Manifest(BaseModel):
    """The parts of the file that mqtui reads back."""

    version: int
    fingerprint: str
    source: _Source
    shards: list[_Shard]
    modules: list[_Module]
    files: list[_File] | None = None
    """Every file that mqtui wrote, but for the manifest. The first release did not list them."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def fingerprint(plan: Plan) -> str:
    """Changes with anything that could change the output's weights: settings, source files or mqtui."""
    source, preset = plan.checkpoint.source, plan.preset
    files = [*plan.checkpoint.shards, *side_files(source), *({CONFIG} & source.files.keys())]
    facts: list[object] = [
        version("mqtui"),
        source.name,
        {file: source.stamp(file) for file in files},
        plan.config,
    ]
    for entry in plan.entries:
        tuning = entry.group and (entry.method, entry.group.n_candidates, entry.group.chunk_size)
        facts.append((entry.names, entry.action, entry.label, tuning, entry.carried, dict(entry.outputs)))
    if plan.needs_calibration:
        data = preset.locate(preset.calibration.data)
        is_file = preset.calibration.data.lower().endswith(CALIBRATION_SUFFIXES) and data.is_file()
        facts.append(preset.calibration.model_dump() | ({"data": file_sha256(data)} if is_file else {}))
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def preset_as_run(plan: Plan, folder: Path) -> Preset:
    """The preset with its source pinned. It names no output, so that it can be run again as it is."""
    source = plan.checkpoint.source
    pinned = {"model": source.name, "revision": source.revision, "output": None}
    return rebased(plan.preset, folder).model_copy(update=pinned)


def make_manifest(
    plan: Plan, identity: str, backend: str, errors: Mapping[str, float], checksums: Mapping[str, str]
) -> dict[str, Any]:
    modules: list[dict[str, Any]] = []
    for entry in plan.entries:
        if entry.tensor_count:
            common = entry_json(entry)
            modules += ({"name": name, **common, "relative_error": errors.get(name)} for name in entry.names)
    return {
        "version": MANIFEST_VERSION,
        "mqtui": version("mqtui"),
        "fingerprint": identity,
        "source": {"name": plan.checkpoint.name, "revision": plan.checkpoint.source.revision},
        "backend": backend,
        "shards": [
            {"file": shard.file, "size_bytes": shard.size_bytes, "sha256": checksums[shard.file]}
            for shard in plan.shards
        ],
        "smoothed_tensors": list(plan.smoothing.touched),
        "modules": modules,
    }


def list_files(folder: Path, checksums: Mapping[str, str]) -> list[dict[str, Any]]:
    """The manifest's `files`. `checksums` are those that are already known."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return [
        {"file": file, "size_bytes": path.stat().st_size, "sha256": checksums.get(file) or file_sha256(path)}
        for file, path in sorted(paths.items())
        if file != MANIFEST
    ]


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest of one of mqtui's outputs; `None` for any other folder."""
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        return None


def recorded_source(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint that one of mqtui's local outputs was made from, if its weights need no download."""
    path = checkpoint.source.local_path(MANIFEST) if checkpoint.source.revision is None else None
    manifest = read_manifest(path.parent) if path else None
    if manifest is None:
        return None
    try:
        original = open_checkpoint(manifest.source.name, manifest.source.revision)
    except MqtuiError:
        return None
    return original if all(map(original.source.local_path, original.shards)) else None
