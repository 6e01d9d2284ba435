"""Where a checkpoint's files are: a folder, a single file or the Hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from mqtui.checkpoint.headers import header_length

OnBytes = Callable[[int], None]


class Source(Protocol):
    name: str
    """The Hub id or absolute path, which opens this source again. For one GGUF file, it ends in that."""
    repo: str | None
    """The Hub id alone."""
    revision: str | None
    """The commit, for a Hub source."""
    files: dict[str, int]
    """The size in bytes of every file, by its relative path."""
    offline: bool
    """The Hub did not answer, so the source is known from the caches alone."""

    def header(self, file: str) -> bytes:
        """The JSON header of a safetensors file, without touching its data."""

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        """A few bytes of a file, without downloading the rest."""

    def local_path(self, file: str) -> Path | None:
        """Where the file is, if it needs no download."""

    def fetch(self, file: str, folder: Path | None = None, on_bytes: OnBytes | None = None) -> Path:
        """The file's path, after any download: into `folder` if given, otherwise into the Hub cache.

        `on_bytes` is called several times a second with the bytes received. Raising stops the download.
        """

    def stamp(self, file: str) -> str:
        """A value that changes with the file's content. For a local file, its times and mode count too."""


class LocalSource:
    repo: str | None = None
    revision: str | None = None
    offline = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.folder = path if path.is_dir() else path.parent
        if path.is_dir():
            self.files = _list_files(path)
        elif path.suffix != ".safetensors":
            self.files = {path.name: path.stat().st_size}
        else:
            beside = _list_files(self.folder, nested=False) if (self.folder / "config.json").exists() else {}
            self.files = {file: size for file, size in beside.items() if ".safetensors" not in file}
            self.files[path.name] = path.stat().st_size

    def header(self, file: str) -> bytes:
        return read_header(self.folder / file)

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        return read_span(self.folder / file, offset, size_bytes)

    def local_path(self, file: str) -> Path:
        return self.folder / file

    def fetch(self, file: str, folder: Path | None = None, on_bytes: OnBytes | None = None) -> Path:
        return self.folder / file

    def stamp(self, file: str) -> str:
        return file_stamp(self.folder / file)


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def read_header(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(header_length(stream.read(8), path.stat().st_size))


def read_span(path: Path, offset: int, size_bytes: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(size_bytes)


def _list_files(folder: Path, nested: bool = True) -> dict[str, int]:
    """Files are followed through links, as the Hub cache needs. Hidden folders are left out.

    So are linked ones, which may lead anywhere, unless they look like a sentence-transformers model's stages.
    """
    sizes = {}
    nested = nested and any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if nested and not name.startswith((".", "__")))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith("._")):
            if path.is_file():
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    if nested and "modules.json" in sizes:
        for stage in (path for path in sorted(folder.glob("[0-9]*_*")) if path.is_symlink()):
            sizes |= {f"{stage.name}/{file}": size for file, size in _list_files(stage, nested=False).items()}
    return sizes
