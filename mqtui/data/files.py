"""The records of a file, or of the files of a folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path
from pkgutil import resolve_name

from mqtui.checkpoint.digests import cached_digest, content_digest, file_sha256
from mqtui.checkpoint.identity import digest_of
from mqtui.data.documents import parse_document
from mqtui.data.images import IMAGE_SUFFIXES
from mqtui.data.records import MAX_RECORDS, Entries, Record, bad_file
from mqtui.data.text_files import text_pieces
from mqtui.errors import InputError
from mqtui.preset.data import DATA_KINDS, data_kind

TRAINING, HELD_OUT = ("train",), ("test", "valid", "val", "eval", "dev")
"""The names of the splits to calibrate on, and of those to score."""
MAX_FOLDER_BYTES = 4_000_000_000
"""A folder's files are read until they add up to this."""

# pyarrow takes a while to import, so the readers are named.
_READERS = {
    "json": "mqtui.data.text_files:json_records",
    "csv": "mqtui.data.text_files:csv_rows",
    "parquet": "mqtui.data.tables:parquet_rows",
    "arrow": "mqtui.data.tables:arrow_rows",
}
# Plain text is sampled in pieces of this many characters a token, so that one piece fills a row.
_CHARACTERS_PER_TOKEN = 8
# What `datasets`, Spark and Git repositories keep beside their data.
_NOT_DATA = re.compile(
    r"[._].*|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|croissant\.json|requirements\.txt"
    r"|(readme|licen[cs]e|changelog|contributing)([._-][\w.-]+)?\.(md|txt)",
    re.IGNORECASE,
)
_MOST_HASHED_IMAGES = 2000


@dataclass(frozen=True)
class Files:
    path: Path
    splits: tuple[str, ...] = TRAINING
    """If a folder has files of such a split, those of its other splits are left out."""
    row_tokens: int = 256
    """Plain text comes in pieces that hold at least so many tokens."""

    def __iter__(self) -> Iterator[Record]:
        return islice(chain.from_iterable(map(self._records, self.taken)), MAX_RECORDS)

    @cached_property
    def found(self) -> list[Path]:
        """A folder without any text is taken for its images."""
        with _reading(self.path):
            files = list(_walk(self.path)) if self.path.is_dir() else [self.path]
        data = [file for file in files if data_kind(file.name)]
        if not (files := data or [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
            cause = " holds no file of" if self.path.is_dir() else " is not a file of"
            remedy = f"Save the data in one of those, as {', '.join(DATA_KINDS)}."
            raise bad_file(self.path, f"{cause} text, JSON, CSV, Parquet or Arrow.", remedy, "data-kind")
        words = {file: {*re.split(r"[^a-z]+", str(file.relative_to(self.path)).lower())} for file in files}
        splits = {file: own & {*TRAINING, *HELD_OUT, "training", "validation"} for file, own in words.items()}
        wanted = {file for file in files if any(word.startswith(self.splits) for word in splits[file])}
        return [file for file in files if not wanted or file in wanted or not splits[file]]

    @cached_property
    def taken(self) -> list[Path]:
        with _reading(self.path):
            before = list(accumulate((file.stat().st_size for file in self.found), initial=0))
        return [file for file, size in zip(self.found, before, strict=False) if size < MAX_FOLDER_BYTES]

    def _records(self, file: Path) -> Iterator[Record]:
        with _reading(file):
            for place, read in self._entries(file):
                yield Record(f"{file}, {place}" if place else str(file), read, file.parent)

    def _entries(self, file: Path) -> Entries:
        if (kind := data_kind(file.name)) is None:
            return iter([("", lambda: {"image": file.name})])
        if kind == "text":
            return text_pieces(file, self.row_tokens * _CHARACTERS_PER_TOKEN)
        entries: Entries = resolve_name(_READERS[kind])(file)
        return entries

    def digest(self) -> str:
        """Changes with any file that is read, and with any image that a record names."""
        digests = [cached_digest(file_sha256, file) for file in self.taken]
        named = {file: json.loads(cached_digest(_named_images, file)) for file in self.taken}
        images = list(dict.fromkeys(file.parent / name for file, names in named.items() for name in names))
        marks = [_image_mark(image, index < _MOST_HASHED_IMAGES) for index, image in enumerate(images)]
        return digest_of(digests, marks) if marks or len(digests) > 1 else digests[0]


def _walk(folder: Path) -> Iterator[Path]:
    """In order of names. Links to folders are not followed, since they may lead in a circle."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _NOT_DATA.fullmatch(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry))
        elif entry.is_file() or (entry.is_symlink() and not entry.is_dir()):
            yield Path(entry)


def _named_images(file: Path) -> str:
    """The image files that a file's records name, as JSON."""
    names: list[str] = []
    with suppress(InputError):  # reading the data will report it
        for record in Files(file) if data_kind(file.name) not in ("text", None) else ():
            images = parse_document(record).images
            names += [
                os.path.relpath(own.source, file.parent) for own in images if isinstance(own.source, Path)
            ]
    return json.dumps(names)


def _image_mark(path: Path, by_content: bool) -> object:
    with suppress(OSError, ValueError):
        if path.is_file():
            return content_digest(path) if by_content else (path.stat().st_size, path.stat().st_mtime_ns)
    return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        named = Path(error.filename or path)
        raise bad_file(
            named, f" cannot be read: {error.strerror}.", "Check the path.", "data-unreadable"
        ) from None
