"""From filled shards to a checkpoint that is what the plan said."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mqtui.atomic import write_atomically
from mqtui.checkpoint.adapter_settings import read_settings
from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.digests import Reading, compare_with_now, digests_of
from mqtui.checkpoint.files import CONFIG, INDEX, MANIFEST, PRESET_AS_RUN
from mqtui.checkpoint.side_files import side_files
from mqtui.checkpoint.sources import Source
from mqtui.engine.io.files import make_durable
from mqtui.engine.io.local_paths import copy_without_local_paths, without_local_paths
from mqtui.errors import InputError, JobError, MqtuiError, Problem, errors_in
from mqtui.events import Emit, Note, Stage
from mqtui.plan.plan import Plan
from mqtui.plan.shards import shard_index
from mqtui.preset.files import preset_text
from mqtui.text import names_text
from mqtui.verification.card import card_text
from mqtui.verification.card_metadata import ADAPTER_CARD, CARD, kept_name
from mqtui.verification.checks import verify
from mqtui.verification.manifest import (
    Manifest,
    SmokeRecord,
    file_sha256,
    fingerprint,
    list_files,
    preset_as_run,
    read_manifest,
    record_file,
)

# Sound 4-bit rounding loses about a tenth of a module's norm; half means that its scales failed it.
# Narrower formats may lose four times what is typical of them, but never all.
_RUIN, _TOTAL_RUIN = 0.5, 0.95


def _error_limit(plan: Plan, name: str) -> float:
    scheme = plan.entry_of[name].scheme
    typical = math.sqrt(scheme.definition.typical_error or 0) if scheme else 0
    return min(max(_RUIN, 4 * typical), _TOTAL_RUIN)


def check_errors(plan: Plan, errors: Mapping[str, float], emit: Emit) -> None:
    suspects = (name for name, error in errors.items() if not error <= _RUIN)
    if ruined := [name for name in suspects if not errors[name] <= _error_limit(plan, name)]:
        raise JobError(
            f"{names_text(ruined)} would lose {errors[ruined[0]]:.0%} of their norm: the scales cannot "
            "hold their values.",
            'Set scale_dtype = "fp32" or a smaller group_size, or exclude them.',
            code="scales-out-of-range",
            module=ruined[0],
        )
    if requantized := [name for name, error in errors.items() if error and plan.entry_of[name].transcoded]:
        reason = "their stored scales do not suit the new layout, as when a fused set's global scales differ"
        emit(Note(message=f"{names_text(requantized)} were requantized: {reason}.", severity="warning"))


def write_side_files(plan: Plan, folder: Path, copied: Mapping[str, Path], manifest: dict[str, Any]) -> None:
    for file, path in copied.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        copy_without_local_paths(path, folder / kept_name(file))
    if adapter := plan.checkpoint.adapter:
        _keep_card(adapter.source, folder / ADAPTER_CARD)
    texts = {
        CONFIG: without_local_paths(json.dumps(plan.config, indent=2).encode()).decode() + "\n",
        INDEX: _index_text(plan),
        PRESET_AS_RUN: preset_text(preset_as_run(plan)),
    }
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    card = card_text(plan, SmokeRecord.model_validate(manifest["smoke"]), folder)
    (folder / CARD).write_bytes(card.encode())
    files = list_files(folder, {shard["file"]: shard["sha256"] for shard in manifest["shards"]})
    (folder / MANIFEST).write_text(json.dumps(manifest | {"files": files}) + "\n", encoding="utf-8")
    for path in (*folder.rglob("*"), folder):
        make_durable(path)


def _index_text(plan: Plan) -> str:
    """As with `indent=2`, which before Python 3.14 takes the slow encoder through every tensor."""
    index = shard_index(plan.shards)
    names = json.dumps(index["weight_map"], separators=(",\n    ", ": "))[1:-1]
    return json.dumps(index | {"weight_map": {}}, indent=2).replace("{}", f"{{\n    {names}\n  }}") + "\n"


def _keep_card(adapter: Source, copy: Path) -> None:
    """PEFT writes the base's path into an adapter's card."""
    if CARD in adapter.files:
        with suppress(MqtuiError):
            card, base = (
                adapter.fetch(CARD).read_bytes(),
                read_settings(adapter).base_model_name_or_path or "",
            )
            if base.startswith(("/", "~", ".")):
                card = card.replace(base.encode(), Path(base).name.encode())
            copy.write_bytes(card)


def write_card(plan: Plan, folder: Path) -> None:
    """With the manifest's smoke test. A card that the user has edited or deleted stays so."""
    manifest, card = read_manifest(folder), folder / CARD
    assert manifest
    recorded = next((own.sha256 for own in manifest.files or () if own.file == CARD), None)
    if recorded != (file_sha256(card) if card.is_file() else None) or not os.access(folder, os.W_OK):
        return
    plan = plan.on_builtin_text() if manifest.builtin_text else plan
    write_atomically(card, card_text(plan, manifest.smoke, folder))
    record_file(folder, CARD)
    for path in (card, folder / MANIFEST, folder):
        make_durable(path)


def verify_against_plan(plan: Plan, folder: Path, checksums: bool = False) -> Checkpoint:
    """Read the folder back as a stranger would."""
    written = open_checkpoint(folder)
    faults = errors_in(verify(written, checksums=checksums).problems)
    if written.tensors != plan.tensors:
        faults.append(Problem("error", "Its tensors are not the planned ones.", code="not-as-planned"))
    if faults:
        failed = Problem(
            "error", "The checkpoint failed verification.", code="verification-failed", where=str(folder)
        )
        raise JobError.of([failed, *faults])
    return written


def unchanged_digests(plan: Plan, identity: str, readings: Iterable[Reading]) -> dict[str, str]:
    """The digests of a local source's shards, which must be as they were when the job read them."""
    source = plan.checkpoint.source
    now = compare_with_now(source, readings)
    if now.changed or now.unknown or fingerprint(plan) != identity:
        raise JobError(
            "The source changed while it was being read.",
            "Run the job again.",
            code="source-changed",
            where=source.name,
        )
    digests = {file: str(reading.digest) for file, reading in now.same.items()}
    digests |= digests_of(source, set(plan.checkpoint.shards) - digests.keys())
    return dict(sorted(digests.items()))


def finished_output(
    plan: Plan, identity: str, folder: Path, emit: Emit
) -> tuple[Checkpoint, Manifest] | None:
    """The checkpoint in the folder, if this plan and these very weights made it. Damage to it raises."""
    manifest = read_manifest(folder)
    if not manifest or manifest.fingerprint != identity:
        return None
    emit(Stage(message=f"Checking the existing {folder}"))
    if digests_of(plan.checkpoint.source, plan.checkpoint.shards) != manifest.source.digests:
        return None
    needed = {CONFIG, INDEX, *side_files(plan.checkpoint).needed}
    listed = {entry.file: entry.sha256 for entry in manifest.files or () if entry.file in needed}
    try:
        written = verify_against_plan(plan, folder, checksums=True)
    except MqtuiError as error:
        raise _damaged(folder, str(error)) from None
    if missing := [file for file in listed if not (folder / file).is_file()]:
        raise _damaged(folder, f"It lacks {names_text(missing)}.")
    if edited := [file for file, digest in listed.items() if file_sha256(folder / file) != digest]:
        emit(Note(message=f"Changed since {folder} was written: {names_text(edited)}.", severity="warning"))
    return written, manifest


def _damaged(folder: Path, fault: str) -> InputError:
    return InputError(
        f"{folder} came from this plan but is damaged. {fault}",
        "Replace it.",
        code="output-damaged",
        where=str(folder),
        options=("force",),
    )
