"""From filled shards to a checkpoint that is what the plan said."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.digests import (
    Reading,
    cached_digest,
    compare_with_now,
    content_digest,
    digests_of,
    file_sha256,
)
from mqtui.errors import InputError, JobError, MqtuiError, Problem, errors_in
from mqtui.events import Emit, Note, Stage
from mqtui.plan.plan import Plan
from mqtui.text import names_text
from mqtui.verification.checks import verify
from mqtui.verification.manifest import Manifest, fingerprint, read_manifest

# Sound 4-bit rounding loses about a tenth of a module's norm; half means that its scales failed it.
# Narrower formats may lose four times what is typical of them, but never all.
_LEAST_LIMIT, _MOST_LIMIT = 0.5, 0.95


def _error_limit(plan: Plan, name: str) -> float:
    """The largest relative error that a module's weight may have."""
    scheme = plan.entry_of[name].scheme
    typical = math.sqrt(scheme.definition.typical_error or 0) if scheme else 0
    return min(max(_LEAST_LIMIT, 4 * typical), _MOST_LIMIT)


def check_errors(plan: Plan, errors: Mapping[str, float], emit: Emit) -> None:
    suspects = (name for name, error in errors.items() if not error <= _LEAST_LIMIT)
    if ruined := [name for name in suspects if not errors[name] <= _error_limit(plan, name)]:
        scheme = plan.entry_of[ruined[0]].scheme
        has_fixed_scales = scheme and scheme.scale_type
        raise JobError(
            f"{names_text(ruined)} would lose {errors[ruined[0]]:.0%} of their norm: the scales cannot "
            "hold their values.",
            "Exclude them."
            if has_fixed_scales
            else 'Set scale_dtype = "fp32" or a smaller group_size, or exclude them.',
            code="scales-out-of-range",
            module=ruined[0],
        )
    if requantized := [name for name, error in errors.items() if error and plan.entry_of[name].transcoded]:
        reason = "their stored scales do not suit the new layout, as when a fused set's global scales differ"
        emit(Note(message=f"{names_text(requantized)} were requantized: {reason}.", severity="warning"))


def verify_against_plan(plan: Plan, folder: Path, checksums: bool = False) -> Checkpoint:
    """Read the folder back as a stranger would."""
    written = plan.container.open(folder)
    faults = errors_in(verify(written, checksums=checksums, container=plan.container).problems)
    if not plan.container.is_as_planned(written, plan.shards):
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
    digests = {
        file: cached_digest(content_digest, source.fetch(file), own.digest) for file, own in now.same.items()
    }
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
    needed = {*plan.container.metadata_files({}, []), *plan.side_files.needed}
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
        "Delete any shard that has changed, and replace the rest.",
        code="output-damaged",
        where=str(folder),
        options=("force",),
    )
