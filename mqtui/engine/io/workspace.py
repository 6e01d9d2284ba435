"""The output folder's safety: what may be replaced, where work happens, and how it is published."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mqtui.checkpoint.files import CONFIG
from mqtui.engine.io.output import create_shards
from mqtui.engine.io.tensor_files import make_durable
from mqtui.errors import InputError
from mqtui.plan.destination import work_path
from mqtui.plan.plan import Plan


def check_placement(plan: Plan, output: Path) -> None:
    """Refuse an output that could harm the source, whatever `--force` says."""
    source = plan.checkpoint.source
    held = [path for file in source.files if (path := source.local_path(file))]
    folder = Path(source.name) if source.revision is None else held[0].parent if held else None
    inside_source = folder is not None and output.is_relative_to(folder.resolve())
    places = {*(path.parent.resolve() for path in held), *(path.resolve() for path in held)}
    if inside_source or any(
        place.is_relative_to(own) for place in places for own in (output, work_path(output))
    ):
        raise InputError(
            f"The output {output} is the source, lies inside it or holds it. Choose another folder."
        )
    if Path.cwd().is_relative_to(output) or os.path.ismount(output):
        raise InputError(
            f"The output {output} is a mount point or holds the current folder, so it cannot be renamed "
            "into place. Name a new folder inside it."
        )
    if blocker := next((path for path in (output, *output.parents) if path.is_file()), None):
        raise InputError(
            f"{blocker} is a file, so the output cannot be written there. Choose another folder."
        )


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = work_path(output)
        self.checkpoint = self.folder / "checkpoint"
        self._fingerprint = self.folder / "fingerprint"
        self._replaced = self.folder / "replaced"

    @contextmanager
    def locked(self) -> Iterator[None]:
        path = self.output.with_name(f".{self.output.name}.mqtui-lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path, blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"Another job is writing {self.output}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise InputError(
                f"{path.parent} cannot be written: {error.strerror}. Choose another output."
            ) from None
        with lock:
            if self._replaced.exists() and not self.output.exists():  # killed between the two renames
                self._replaced.rename(self.output)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def check_replaceable(self, force: bool) -> None:
        if not self.output.exists() or not any(self.output.iterdir()):
            return
        if not ((self.output / CONFIG).is_file() and any(self.output.glob("*.safetensors"))):
            raise InputError(
                f"The output {self.output} is not empty and is not a checkpoint, so even --force will not "
                "replace it. Choose another folder."
            )
        if not force:
            raise InputError(
                f"The output {self.output} is not empty: it holds another checkpoint. "
                "Choose another folder, or add --force to replace it."
            )

    def can_resume(self, plan: Plan, fingerprint: str) -> bool:
        if not self._fingerprint.is_file() or self._fingerprint.read_text() != fingerprint:
            return False
        sizes = {path.name: path.stat().st_size for path in self.checkpoint.glob("*.safetensors")}
        return sizes == {shard.file: shard.size_bytes for shard in plan.shards}

    def start(self, plan: Plan, fingerprint: str) -> None:
        self.folder.mkdir()
        create_shards(plan, self.checkpoint)
        self._fingerprint.write_text(fingerprint)
        make_durable(self._fingerprint)
        make_durable(self.folder)

    def written_bytes(self) -> int:
        return sum(path.stat().st_blocks * 512 for path in self.checkpoint.glob("*.safetensors"))

    def discard(self) -> None:
        self._fingerprint.unlink(missing_ok=True)  # first, so that a half-removed folder is never resumed
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def publish(self) -> None:
        if self.output.exists():
            self.output.rename(self._replaced)
        try:
            self.checkpoint.rename(self.output)
        except BaseException:
            if self._replaced.exists() and not self.output.exists():
                self._replaced.rename(self.output)
            raise
        make_durable(self.output.parent)
        self.discard()
