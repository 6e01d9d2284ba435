"""The original of one of mqtui's outputs: the very model that its job read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.checkpoint.digests import digests_of
from mqtui.checkpoint.files import MANIFEST
from mqtui.checkpoint.identity import file_digests
from mqtui.errors import MqtuiError, Problem
from mqtui.text import names_text
from mqtui.verification.manifest import SourceRecord, manifest_of


def recorded_original(output: Checkpoint) -> Checkpoint | Problem | None:
    """Open the model that the manifest names. A problem says why the one found there is not the original."""
    if not (manifest := manifest_of(output)):
        return None
    record, first_problem = manifest.source, None
    # An alias means nothing to another user, but an original beside the output is known by its digests.
    beside = output.source.fetch(MANIFEST).parent.parent
    adapter = beside / Path(record.adapter.name).name if record.adapter else None
    places: list[tuple[str | Path, Path | None]] = [(record.address, None)]
    places += [(beside / Path(record.name).name, adapter)] if record.digests else []
    for address, adapter in places:
        with suppress(MqtuiError, OSError):
            original = open_checkpoint(address, record.revision, adapter=adapter)
            if not (record.revision or record.digests):
                cause = f"{output.name} is of a release that did not record its source's content."
                remedy = "Name the model to compare it with."
                return Problem("warning", cause, remedy, code="original-unknown", options=("against",))
            if not (problem := mismatch(output, original)):
                return original
            first_problem = first_problem or problem
    return first_problem


def chosen_original(output: Checkpoint, against: str | None) -> tuple[Checkpoint | None, Problem | None]:
    """The model that the user names, or else the manifest's if it needs no download; and any problem."""
    if against:
        problem = mismatch(output, named := open_checkpoint(against))
        return named, problem and replace(problem, remedy="", options=())
    if isinstance(original := recorded_original(output), Problem):
        return None, original
    is_here = original and all(map(original.source.local_path, original.shards))
    return original if is_here else None, None


def is_made_from(output: Checkpoint, model: Checkpoint) -> bool:
    """Whether the manifest proves it."""
    if not (manifest := manifest_of(output)):
        return False
    record, source = manifest.source, model.source
    is_comparable = record.name == source.name if source.revision else bool(record.digests)
    return is_comparable and not _differences(record, model)


def mismatch(output: Checkpoint, model: Checkpoint) -> Problem | None:
    """A warning if `model` is not the original. A Hub commit and a local copy cannot be compared."""
    manifest = manifest_of(output)
    if not (changed := _differences(manifest.source, model) if manifest else []):
        return None
    cause = f"{model.name} is not, or no longer, the model that {output.name} was made from."
    cause += f" It differs in {names_text(changed, 5)}."
    remedy = "Quantize it again, or name the model to compare it with."
    return Problem("warning", cause, remedy, code="original-changed", where=model.name, options=("against",))


def _differences(record: SourceRecord, model: Checkpoint) -> list[str]:
    source, adapter = model.source, model.adapter
    changed = []
    if record.revision and record.name == source.name and record.revision != source.revision:
        changed.append("its revision")
    if record.digests and not source.revision:
        then, now = record.digests, digests_of(source, model.shards)
        if record.files is not None:
            then, now = then | record.files, now | file_digests(model)
        changed += sorted(file for file in then.keys() | now.keys() if then.get(file) != now.get(file))
    if (adapter and adapter.identity()) != (record.adapter and record.adapter.identity):
        changed.append("its adapter")
    return changed
