"""The record that a finished output carries, and the fingerprint that ties it to its plan."""

import glob
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mqtui.atomic import write_atomically
from mqtui.checkpoint.adapter import Adapter
from mqtui.checkpoint.addresses import PLUS
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.digests import file_sha256
from mqtui.checkpoint.files import MANIFEST
from mqtui.checkpoint.identity import digest_of, file_digests, identity
from mqtui.checkpoint.side_files import SideFiles
from mqtui.checkpoint.sources import Source
from mqtui.locations import aliased_path, path_alias
from mqtui.plan.plan import Plan
from mqtui.plan.reports import entry_json
from mqtui.preset.model import Preset
from mqtui.verification.figures import SmokeRecord as SmokeRecord
from mqtui.verification.figures import SmokeResult

MANIFEST_VERSION = 1


class _AdapterRecord(BaseModel):
    name: str
    """Its alias, or its Hub id with the commit."""
    identity: str


class SourceRecord(BaseModel):
    name: str
    revision: str | None
    digests: dict[str, str] = {}
    """The digests of a local source's shards."""
    files: dict[str, str] | None = None
    """The digests of its config, tokenizer and code. Older manifests do not have them."""
    adapter: _AdapterRecord | None = None

    @property
    def address(self) -> str:
        """The Hub id or, where this user made the output, the source's path; then any adapter's."""
        names = (self.name, *([self.adapter.name] if self.adapter else []))
        return PLUS.join(str(aliased_path(name) or name) for name in names)

    @property
    def identity(self) -> str:
        """The same for outputs of the very same model, wherever it lay."""
        return digest_of(self.revision, self.digests, self.files, self.adapter and self.adapter.identity)


class _ShardRecord(BaseModel, extra="allow"):
    file: str
    sha256: str


class _FileRecord(BaseModel):
    file: str
    size_bytes: int
    sha256: str


class _ModuleRecord(BaseModel, extra="allow"):
    name: str
    relative_error: float | None


class Manifest(BaseModel, extra="allow"):
    """The fields are those that mqtui reads back. The others are kept as they are."""

    version: int
    fingerprint: str
    source: SourceRecord
    shards: list[_ShardRecord]
    modules: list[_ModuleRecord]
    files: list[_FileRecord] | None = None
    """Every file that mqtui wrote, but for the manifest. Older manifests have no list."""
    smoke: SmokeRecord | None = None
    builtin_text: bool = False
    """Whether it was calibrated on the built-in text, which may have stood in for the model's own."""
    card: bool = False
    """Whether README.md is mqtui's. With an older manifest, it is the source's."""


def fingerprint(plan: Plan) -> str:
    """Changes with anything that could change the weights, but for the data in a local source's shards."""
    preset = plan.preset
    facts: list[object] = [version("mqtui"), plan.config, identity(plan.checkpoint)]
    for entry in plan.entries:
        tuning = entry.group and (
            entry.rounding,
            entry.transform,
            entry.group.n_candidates,
            entry.group.signed_scales,
        )
        facts.append((entry.names, entry.action, entry.label, tuning, entry.carried, dict(entry.outputs)))
    if plan.needs_calibration:
        facts.append(calibration_facts(preset))
    return digest_of(facts)


def calibration_facts(preset: Preset) -> dict[str, Any]:
    """The settings, with a file's content in place of its path."""
    facts = preset.calibration.model_dump()
    with suppress(OSError):  # reading the text will report it
        facts |= {"data": file_sha256(file)} if (file := preset.calibration_file) else {}
    return facts


def _public_name(source: Source) -> str:
    return source.name if source.revision else path_alias(Path(source.name))


def _public_adapter(adapter: Adapter) -> str:
    return adapter.address if adapter.source.revision else _public_name(adapter.source)


def preset_as_run(plan: Plan) -> Preset:
    """The preset with its source pinned and no local path. It names no output, so that it can run again."""
    source, calibration = plan.checkpoint.source, plan.preset.calibration
    if file := plan.preset.calibration_file:
        calibration = calibration.model_copy(update={"data": path_alias(file)})
    pinned: dict[str, Any] = {"model": _public_name(source), "revision": source.revision, "output": None}
    # A glob would also take whatever is put into the output later.
    extra = SideFiles(plan.checkpoint, plan.preset.extra_files).extra
    pinned["extra_files"] = tuple(sorted(glob.escape(file) for _, file in extra.values()))
    if adapter := plan.checkpoint.adapter:
        pinned["adapter"] = _public_adapter(adapter)
    return plan.preset.model_copy(update=pinned | {"calibration": calibration})


def make_manifest(
    plan: Plan,
    plan_fingerprint: str,
    backend: str,
    errors: Mapping[str, float],
    checksums: Mapping[str, str],
    source_digests: Mapping[str, str],
) -> dict[str, Any]:
    """The fields of a `Manifest`, without `files`, and as if the smoke test were off."""
    source = plan.checkpoint.source
    origin: dict[str, Any] = {
        "name": _public_name(source),
        "revision": source.revision,
        "digests": source_digests,
        "files": file_digests(plan.checkpoint),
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
        "fingerprint": plan_fingerprint,
        "source": origin,
        "backend": backend,
        "shards": [
            {"file": shard.file, "size_bytes": shard.size_bytes, "sha256": checksums[shard.file]}
            for shard in plan.shards
        ],
        "smoothed_tensors": plan.transformed_tensors,
        "smoke": SmokeRecord.of("off", plan.preset.smoke, SmokeResult()).model_dump(mode="json"),
        "builtin_text": plan.needs_calibration and plan.preset.calibration.is_builtin,
        "card": True,
        "modules": modules,
    }


def list_files(folder: Path, checksums: Mapping[str, str]) -> list[dict[str, Any]]:
    """The manifest's `files`. `checksums` are those that are already known."""
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [_listing(folder, file, checksums.get(file)) for file in files if file != MANIFEST]


def record_files(folder: Path, files: Collection[str]) -> None:
    """List files that were written or deleted after the manifest."""
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    listed = [own for own in manifest.files or () if own.file not in files]
    listed += (_FileRecord(**_listing(folder, file, None)) for file in files if (folder / file).exists())
    manifest.files = sorted(listed, key=lambda own: own.file)
    write_manifest(folder, manifest)


def _listing(folder: Path, file: str, checksum: str | None) -> dict[str, Any]:
    path = folder / file
    return {"file": file, "size_bytes": path.stat().st_size, "sha256": checksum or file_sha256(path)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, manifest.model_dump_json(exclude_unset=True) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest of one of mqtui's outputs; `None` for any other folder."""
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        return None


def manifest_of(checkpoint: Checkpoint) -> Manifest | None:
    """The manifest of a local output. The path aliases in one on the Hub are someone else's."""
    source = checkpoint.source
    is_own = MANIFEST in source.files and not (source.revision or checkpoint.adapter)
    return read_manifest(source.fetch(MANIFEST).parent) if is_own else None
