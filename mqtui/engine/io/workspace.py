"""The folder that a job works in: its lock, when it can be resumed, and how it becomes the output."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mqtui.atomic import copy_access
from mqtui.engine.io.files import make_durable
from mqtui.engine.io.output import prepare_shards
from mqtui.errors import InputError, require_no_errors
from mqtui.plan.destination import check_replaceable, draft_path, lock_path, output_taken, work_path
from mqtui.plan.plan import Plan
from mqtui.verification.ownership import foreign_files


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = work_path(output)
        self.checkpoint = draft_path(output)
        self._fingerprint = self.folder / "fingerprint"
        self._replaced = self.folder / "replaced"

    @contextmanager
    def locked(self) -> Iterator[None]:
        path = lock_path(self.output)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path, blocking=False).acquire()
        except Timeout:
            raise InputError.of([output_taken(self.output)]) from None
        except OSError as error:
            raise InputError(
                f"{path.parent} cannot be written: {error.strerror}.",
                "Choose another output.",
                code="output-unwritable",
                where=str(self.output),
                options=("output",),
            ) from None
        with lock:
            if self._replaced.exists() and not self.output.exists():  # killed between the two renames
                self._replaced.rename(self.output)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def require_replaceable(self, plan: Plan, force: bool) -> None:
        foreign = foreign_files(self.output, plan.checkpoint.source)
        require_no_errors(check_replaceable(self.output, foreign, force))

    def holds(self, fingerprint: str) -> bool:
        return self._fingerprint.is_file() and self._fingerprint.read_bytes() == fingerprint.encode()

    def start(self, plan: Plan, fingerprint: str) -> None:
        self.folder.mkdir()
        if self.output.exists():
            copy_access(self.output, self.folder)
        prepare_shards(plan, self.checkpoint)
        self._fingerprint.write_text(fingerprint)
        make_durable(self._fingerprint)
        make_durable(self.folder)

    def discard(self) -> None:
        self._fingerprint.unlink(missing_ok=True)  # first, so that a half-removed folder is never resumed
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def move_into_place(self) -> None:
        if self.output.exists():
            self._keep_access()
            self.output.rename(self._replaced)
        try:
            self.checkpoint.rename(self.output)
        except BaseException:
            if self._replaced.exists() and not self.output.exists():
                self._replaced.rename(self.output)
            raise
        make_durable(self.output.parent)
        self.discard()

    def _keep_access(self) -> None:
        """A file without a predecessor is no more open than the least open of the old ones."""
        old_files = [path for path in self.output.iterdir() if path.is_file()]
        closed = min(old_files, key=lambda path: (path.stat().st_mode & 0o077).bit_count(), default=None)
        for path in (*self.checkpoint.rglob("*"), self.checkpoint):
            old = self.output / path.relative_to(self.checkpoint)
            if model := old if old.exists() else closed if path.is_file() else self.output:
                copy_access(model, path)
