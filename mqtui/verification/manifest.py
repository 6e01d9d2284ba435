"""The record that a finished output carries, and the fingerprint that ties it to its plan."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from mqtui.atomic import write_atomically
from mqtui.checkpoint.adapter import Adapter
from mqtui.checkpoint.addresses import PLUS
from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.digests import digests_of
from mqtui.checkpoint.files import CONFIG, MANIFEST
from mqtui.checkpoint.side_files import side_files
from mqtui.checkpoint.sources import Source
from mqtui.errors import MqtuiError
from mqtui.locations import aliased_path, path_alias
from mqtui.plan.plan import Plan
from mqtui.plan.reports import entry_json
from mqtui.preset.files import CALIBRATION_SUFFIXES
from mqtui.preset.model import Preset, Smoke

MANIFEST_VERSION = 1


class _Adapter(BaseModel):
    name: str
    """Its alias, or its Hub id with the commit."""
    identity: str


class _Source(BaseModel):
    name: str
    revision: str | None
    digests: dict[str, str] = {}
    """Of a local source's shards."""
    adapter: _Adapter | None = None

    @property
    def address(self) -> str:
        """The Hub id or, where this user made the output, the source's path; then any adapter's."""
        names = (self.name, *([self.adapter.name] if self.adapter else []))
        return PLUS.join(str(aliased_path(name) or name) for name in names)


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


class SmokeRecord(BaseModel):
    status: str
    """passed, failed, not compared, skipped or off."""
    max_kl: float | None
    prompts: tuple[str, ...]
    max_new_tokens: int
    kl: float | None = None
    top1_agreement: float | None = None
    tokens: int | None = None
    kl_low: float | None = None
    kl_high: float | None = None
    """With `kl_low`, a 95% interval."""
    cosine: float | None = None
    rank_agreement: float | None = None
    label_agreement: float | None = None
    sequences: int | None = None
    text_id: str | None = None
    """A digest of the scored tokens."""
    loader: str | None = None
    skipped: str | None = None

    @classmethod
    def of(cls, status: str, settings: Smoke, result: Mapping[str, Any]) -> Self:
        return cls.model_validate({**result, **settings.model_dump(), "status": status})


class Manifest(BaseModel):
    """The parts of the file that mqtui reads back."""

    version: int
    fingerprint: str
    source: _Source
    shards: list[_Shard]
    modules: list[_Module]
    files: list[_File] | None = None
    """Every file that mqtui wrote, but for the manifest. The first release did not list them."""
    smoke: SmokeRecord | None = None
    builtin_text: bool = False
    """Whether it was calibrated on the built-in text, which may have stood in for the model's own."""
    card: bool = False
    """Whether README.md is mqtui's. It used to be the source's."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_gate(settings: Smoke) -> bool:
    """A max_kl that the user gave must be checked. The default applies only where it can be."""
    return "max_kl" in settings.model_fields_set and math.isfinite(settings.max_kl)


def fingerprint(plan: Plan) -> str:
    """Changes with anything that could change the output, but for the data in a local source's shards.

    Reading those would delay every start, so their digests are taken during the job and kept apart.
    """
    checkpoint, preset = plan.checkpoint, plan.preset
    source = checkpoint.source
    facts: list[object] = [version("mqtui"), plan.config]
    if source.revision:
        facts += [source.name, source.revision]
    else:
        facts.append(digests_of(source, [*side_files(checkpoint).needed, *({CONFIG} & source.files.keys())]))
        facts.append({file: hashlib.sha256(source.header(file)).hexdigest() for file in checkpoint.shards})
    if checkpoint.adapter:
        facts.append(checkpoint.adapter.identity())
    for entry in plan.entries:
        tuning = entry.group and (
            entry.rounding,
            entry.transform,
            entry.group.n_candidates,
            entry.group.chunk_size,
            entry.group.signed_scales,
        )
        facts.append((entry.names, entry.action, entry.label, tuning, entry.carried, dict(entry.outputs)))
    if plan.needs_calibration:
        data = preset.locate(preset.calibration.data)
        is_file = preset.calibration.data.lower().endswith(CALIBRATION_SUFFIXES) and data.is_file()
        facts.append(preset.calibration.model_dump() | ({"data": file_sha256(data)} if is_file else {}))
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _public_name(source: Source) -> str:
    return source.name if source.revision else path_alias(Path(source.name))


def _public_adapter(adapter: Adapter) -> str:
    return adapter.address if adapter.source.revision else _public_name(adapter.source)


def preset_as_run(plan: Plan) -> Preset:
    """The preset with its source pinned and no local path. It names no output, so that it can run again."""
    source, calibration = plan.checkpoint.source, plan.preset.calibration
    if calibration.data.lower().endswith(CALIBRATION_SUFFIXES):
        calibration = calibration.model_copy(
            update={"data": path_alias(plan.preset.locate(calibration.data))}
        )
    pinned = {"model": _public_name(source), "revision": source.revision, "output": None}
    if adapter := plan.checkpoint.adapter:
        pinned["adapter"] = _public_adapter(adapter)
    return plan.preset.model_copy(update=pinned | {"calibration": calibration})


def make_manifest(
    plan: Plan,
    identity: str,
    backend: str,
    errors: Mapping[str, float],
    checksums: Mapping[str, str],
    source_digests: Mapping[str, str],
) -> dict[str, Any]:
    """All but `files`, and as if the smoke test were off."""
    source = plan.checkpoint.source
    origin: dict[str, Any] = {
        "name": _public_name(source),
        "revision": source.revision,
        "digests": source_digests,
    }
    if adapter := plan.checkpoint.adapter:
        origin["adapter"] = {"name": _public_adapter(adapter), "identity": adapter.identity()}
    modules: list[dict[str, Any]] = []
    for entry in plan.entries:
        if entry.tensor_count:
            common = entry_json(entry)
            modules += ({"name": name, **common, "relative_error": errors.get(name)} for name in entry.names)
    return {
        "version": MANIFEST_VERSION,
        "mqtui": version("mqtui"),
        "fingerprint": identity,
        "source": origin,
        "backend": backend,
        "shards": [
            {"file": shard.file, "size_bytes": shard.size_bytes, "sha256": checksums[shard.file]}
            for shard in plan.shards
        ],
        "smoothed_tensors": list(plan.smoothing.touched),
        "smoke": _smoke_json(SmokeRecord.of("off", plan.preset.smoke, {})),
        "builtin_text": plan.needs_calibration and plan.preset.calibration.is_builtin,
        "card": True,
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


def record_smoke(folder: Path, record: SmokeRecord) -> None:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"smoke": _smoke_json(record)}) + "\n")


def record_file(folder: Path, file: str) -> None:
    """List a file that was written, or written again, after the manifest."""
    manifest, path = json.loads((folder / MANIFEST).read_bytes()), folder / file
    files = {own["file"]: own for own in manifest["files"]}
    files[file] = {"file": file, "size_bytes": path.stat().st_size, "sha256": file_sha256(path)}
    listed = [files[name] for name in sorted(files)]
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"files": listed}) + "\n")


def _smoke_json(record: SmokeRecord) -> Any:
    return json.loads(record.model_dump_json())  # which writes null for infinity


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
    source = manifest.source
    with suppress(MqtuiError):
        original = open_checkpoint(source.address, source.revision)
        is_here = all(map(original.source.local_path, original.shards))
        return original if is_here and _has_adapter(original, source.adapter) else None
    # An alias means nothing to another user, but an original beside the output is known by its digests.
    with suppress(MqtuiError, OSError):
        if source.digests:
            beside = Path(checkpoint.name).parent
            adapter = beside / Path(source.adapter.name).name if source.adapter else None
            original = open_checkpoint(beside / Path(source.name).name, adapter=adapter)
            is_same = digests_of(original.source, original.shards) == source.digests
            return original if is_same and _has_adapter(original, source.adapter) else None
    return None


def _has_adapter(checkpoint: Checkpoint, recorded: _Adapter | None) -> bool:
    """Training goes on saving into the same folder, which then holds another original."""
    return (checkpoint.adapter and checkpoint.adapter.identity()) == (recorded and recorded.identity)
