"""All of an output but its shards: the config, side files, the preset, the card and the manifest."""

import os
import shutil
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from mqtui.atomic import write_atomically
from mqtui.checkpoint.digests import file_sha256
from mqtui.checkpoint.files import CARD, MANIFEST, PRESET_AS_RUN
from mqtui.checkpoint.local_paths import cut_paths_in, may_hold_paths, without_local_paths
from mqtui.engine.io.files import make_durable
from mqtui.events import Emit, Note
from mqtui.plan.plan import Plan
from mqtui.plan.usage import runtime_files
from mqtui.preset.files import preset_text
from mqtui.text import names_text
from mqtui.verification.card import card_text
from mqtui.verification.manifest import Manifest, preset_as_run, read_manifest, record_files


def write_small_files(plan: Plan, folder: Path, copied: Mapping[str, Path], manifest: Manifest) -> None:
    for file, path in copied.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if may_hold_paths(file):
            (folder / file).write_bytes(_shared(plan, file, path))
        else:
            shutil.copyfile(path, folder / file)
    contents = plan.container.metadata_files(cut_paths_in(plan.config, _has_code(plan)), plan.shards)
    contents |= _descriptions(plan, manifest, folder)
    for file, content in contents.items():
        (folder / file).write_bytes(content)
    record_files(folder, manifest, {*copied, *contents})
    for path in (*folder.rglob("*"), folder):
        make_durable(path)


def update_small_files(plan: Plan, folder: Path, copied: Mapping[str, Path], emit: Emit) -> None:
    """Bring what changes no weight up to date with the plan and the manifest's smoke test.

    A file that the user has edited or deleted stays so.
    """
    manifest = read_manifest(folder)
    assert manifest
    plan = plan.on_builtin_text() if manifest.builtin_text else plan
    recorded = {own.file: own.sha256 for own in manifest.files or ()}
    side_files, written, stale = plan.side_files, [], []

    def update(file: str, content: bytes | None) -> None:
        path = folder / file
        if recorded.get(file) == (None if content is None else sha256(content).hexdigest()):
            return
        if recorded.get(file) != (file_sha256(path) if path.is_file() else None) or not os.access(
            folder, os.W_OK
        ):
            stale.append(file)
            return
        if content is None:
            path.unlink()
        else:
            write_atomically(path, content)
            make_durable(path)
        written.append(file)

    for file in sorted(copied.keys() - side_files.needed.keys()):
        if recorded.get(file) != file_sha256(copied[file]):
            update(file, _shared(plan, file, copied[file]))
    own = {PRESET_AS_RUN, CARD, *runtime_files(plan), *(shard.file for shard in manifest.shards)}
    own |= plan.container.metadata_files({}, []).keys()
    for file in sorted(recorded.keys() - side_files.copied().keys() - own):
        update(file, None)
    for file, content in _descriptions(plan, manifest, folder).items():
        update(file, content)
    if written:
        record_files(folder, manifest, written)
        make_durable(folder / MANIFEST)
        make_durable(folder)
    if stale:
        message = f"Out of date for this run, but edited or read-only and so left alone: {names_text(stale)}."
        emit(Note(message=message, severity="warning"))


def _descriptions(plan: Plan, manifest: Manifest, folder: Path) -> dict[str, bytes]:
    texts = {PRESET_AS_RUN: preset_text(preset_as_run(plan)), CARD: card_text(plan, manifest, folder)}
    return {file: text.encode() for file, text in (texts | runtime_files(plan)).items()}


def _has_code(plan: Plan) -> bool:
    return "auto_map" in plan.config


def _shared(plan: Plan, file: str, path: Path) -> bytes:
    content = path.read_bytes()
    return without_local_paths(file, content, _has_code(plan)) if may_hold_paths(file) else content
