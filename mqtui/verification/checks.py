"""Find a stored checkpoint's faults, without loading it."""

from collections.abc import Iterator
from dataclasses import dataclass

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.digests import file_sha256
from mqtui.checkpoint.files import MANIFEST
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.container import Container
from mqtui.containers.registry import CONTAINERS
from mqtui.errors import Problem, errors_in, worst_first
from mqtui.runtimes.verdicts import Verdict, judge
from mqtui.verification.manifest import read_manifest


@dataclass(frozen=True)
class Verification:
    problems: tuple[Problem, ...]
    verdicts: dict[str, Verdict]
    values_checked: bool
    """Whether the scales were read, and not only the headers."""

    @property
    def ok(self) -> bool:
        return not errors_in(self.problems)


def verify(
    checkpoint: Checkpoint,
    *,
    values: bool | None = None,
    checksums: bool = True,
    container: Container | None = None,
) -> Verification:
    """Find a checkpoint's faults. Values are read for a local one, and for one on the Hub if `values`.

    They are its scales and, unless `checksums` is off, every byte of the shards in an mqtui manifest.
    """
    problems = [*checkpoint.file_problems, *checkpoint.declared.problems]
    if values is None:
        values = checkpoint.source.revision is None
    problems += (container or CONTAINERS[checkpoint.container]).check(checkpoint, values)
    problems += _check_checksums(checkpoint) if values and checksums else ()
    return Verification(worst_first(problems), judge(Inventory.stored(checkpoint)), values)


def _check_checksums(checkpoint: Checkpoint) -> Iterator[Problem]:
    source = checkpoint.source
    if MANIFEST in source.files and (manifest := read_manifest(source.fetch(MANIFEST).parent)):
        recorded = {shard.file: shard.sha256 for shard in manifest.shards}
        for file in checkpoint.shards:
            if file in recorded and file_sha256(source.fetch(file)) != recorded[file]:
                cause = f"{file} no longer has the checksum in {MANIFEST}."
                yield Problem("error", cause, "Copy or quantize it again.", code="checksum-wrong", where=file)
