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
from mqtui.checkpoint.local_paths import cut_paths_in
from mqtui.checkpoint.sources import Source
from mqtui.data.files import Files
from mqtui.errors import InputError
from mqtui.locations import aliased_path, path_alias
from mqtui.plan.plan import Plan
from mqtui.plan.reports import modules_json
from mqtui.plan.workload import text_shape
from mqtui.preset.model import Preset
from mqtui.verification.figures import SmokeRecord, SmokeResult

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


class SpotCheck(BaseModel, frozen=True):
    passed: list[str]
    """The back ends that wrote weights."""
    rejected: list[dict[str, str]]


class _FileRecord(BaseModel):
    file: str
    size_bytes: int
    sha256: str


class _ModuleRecord(BaseModel, extra="allow"):
    name: str
    relative_error: float | None
    shape: list[int] = []
    size_bytes: int = 0
    scheme: str | None = None
    method: str | None = None
    rounding: str | None = None
    """The method in effect. Older manifests do not have it."""
    transform: str | None = None


class Manifest(BaseModel, extra="allow"):
    version: int
    mqtui: str = ""
    fingerprint: str
    source: SourceRecord
    backend: str = ""
    spot_check: SpotCheck | None = None
    shards: list[_FileRecord]
    smoothed_tensors: list[str] = []
    files: list[_FileRecord] | None = None
    """Every file that mqtui wrote, but for the manifest. Older manifests have no list."""
    smoke: SmokeRecord | None = None
    builtin_text: bool = False
    """Whether it was calibrated on the built-in text, which may have stood in for the model's own."""
    calibration_shape: tuple[int, int] | None = None
    """The number of sequences that calibration asked for, and their length."""
    tower_images: str | None = None
    """What a vision tower whose method calibrates got: `given`, `drawn` or `no` images."""
    card: bool = False
    """Whether README.md is mqtui's. With an older manifest, it is the source's."""
    modules: list[_ModuleRecord]


def fingerprint(plan: Plan) -> str:
    """Changes with anything that could change the weights, but for the data in a local source's shards."""
    preset = plan.preset
    facts: list[object] = [version("mqtui"), plan.config, identity(plan.checkpoint)]
    for entry in plan.entries:
        tuning = entry.group and (
            entry.rounding,
            entry.transform,
            entry.group.n_candidates,
            bool(entry.group.signed_scales),
        )
        facts.append((entry.names, entry.action, entry.label, tuning, entry.carried, dict(entry.outputs)))
    if plan.needs_calibration:
        facts.append(calibration_facts(preset))
    return digest_of(facts)


def calibration_facts(preset: Preset) -> dict[str, Any]:
    """The settings, with the content of the data and its images in place of its path."""
    facts = preset.calibration.model_dump()
    with suppress(OSError, InputError):  # reading the text will report it
        facts |= {"data": Files(file).digest()} if (file := preset.calibration_file) else {}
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
    extra = plan.side_files.extra
    pinned["extra_files"] = tuple(sorted(glob.escape(file) for _, file in extra.values()))
    if adapter := plan.checkpoint.adapter:
        pinned["adapter"] = _public_adapter(adapter)
    return plan.pinned.model_copy(update=pinned | {"calibration": calibration})


def make_manifest(
    plan: Plan,
    plan_fingerprint: str,
    backend: str,
    spot_check: SpotCheck,
    errors: Mapping[str, float],
    checksums: Mapping[str, str],
    source_digests: Mapping[str, str],
    on_cpu: bool,
) -> Manifest:
    """The manifest does not list `files` yet, and records the smoke test as off."""
    source, adapter = plan.checkpoint.source, plan.checkpoint.adapter
    shape = text_shape(plan.checkpoint, plan.preset.calibration, on_cpu) if plan.needs_calibration else None
    return Manifest(
        version=MANIFEST_VERSION,
        mqtui=version("mqtui"),
        fingerprint=plan_fingerprint,
        source=SourceRecord(
            name=_public_name(source),
            revision=source.revision,
            digests=dict(source_digests),
            files=file_digests(plan.checkpoint),
            adapter=_AdapterRecord(name=_public_adapter(adapter), identity=adapter.identity())
            if adapter
            else None,
        ),
        backend=backend,
        spot_check=SpotCheck.model_validate(cut_paths_in(spot_check.model_dump())),
        shards=[
            _FileRecord(file=own.file, size_bytes=own.size_bytes, sha256=checksums[own.file])
            for own in plan.shards
        ],
        smoothed_tensors=plan.transformed_tensors,
        smoke=SmokeRecord.of("off", plan.preset.smoke, SmokeResult()),
        builtin_text=plan.needs_calibration and plan.preset.calibration.is_builtin,
        calibration_shape=shape,
        card=True,
        modules=[_ModuleRecord(**own, relative_error=errors.get(own["name"])) for own in modules_json(plan)],
    )


def record_files(folder: Path, manifest: Manifest, files: Collection[str]) -> None:
    """Write the manifest, after listing these files anew. They are new, changed or gone."""
    listed = [own for own in manifest.files or manifest.shards if own.file not in files]
    for file in files:
        if (path := folder / file).exists():
            listed.append(_FileRecord(file=file, size_bytes=path.stat().st_size, sha256=file_sha256(path)))
    write_manifest(folder, manifest.model_copy(update={"files": sorted(listed, key=lambda own: own.file)}))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = manifest.model_dump_json(exclude_unset=True, exclude={"smoke": {"quality"}})  # it is derived
    write_atomically(folder / MANIFEST, text + "\n")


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
