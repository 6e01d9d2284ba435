"""Readers of Parquet and Arrow, which hold a few rows at a time however the file is divided."""

import json
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from mqtui.data.records import Entries, bad_file
from mqtui.text import error_text

_ROWS = 64  # a row may hold images
_BUFFER_BYTES = 1 << 20


def parquet_rows(path: Path) -> Entries:
    with _faults(path), path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        first = 0
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            batches = partial(file.iter_batches, _ROWS, [group], use_threads=False)
            yield from _Rows(path, batches).entries(first, count)
            first += count


def arrow_rows(path: Path) -> Entries:
    """The file format, which is also Feather, or the stream format, which `datasets` writes."""
    with _faults(path), path.open("rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

        def slices(batch: Any) -> Iterator[Any]:
            for start in range(0, len(batch), _ROWS):
                yield batch.slice(start, _ROWS)
                mapped.madvise(mmap.MADV_DONTNEED)

        if mapped[:6] == b"ARROW1":
            file = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))
        first = 0
        for batch in batches:
            yield from _Rows(path, partial(slices, batch)).entries(first, len(batch))
            first += len(batch)
            mapped.madvise(mmap.MADV_DONTNEED)


class _Rows:
    """A part of a file. It is read only as far as its rows are asked for, which they must be in order."""

    def __init__(self, path: Path, batches: Callable[[], Iterator[Any]]) -> None:
        self._path, self._open = path, batches
        self._batches: Iterator[Any] | None = None
        self._rows: list[dict[str, Any]] = []
        self._end = 0

    def entries(self, first: int, count: int) -> Entries:
        return ((f"record {first + index + 1}", partial(self._row, index)) for index in range(count))

    def _row(self, index: int) -> dict[str, Any]:
        if index >= self._end:
            with _faults(self._path):
                self._batches = self._batches or self._open()
                while index >= self._end:
                    self._end += len(batch := next(self._batches))
                batch.validate(full=True)
                kinds = {field.name: field.type for field in batch.schema}
                self._rows = [
                    {name: _plain(value, kinds[name]) for name, value in row.items()}
                    for row in batch.to_pylist()
                ]
        return self._rows[index - self._end]


def _plain(value: Any, kind: Any) -> Any:
    """A value as it was before it went into a table, whose structs give a missing key a null."""
    if isinstance(value, str):
        return json.loads(value) if isinstance(kind, pyarrow.JsonType) else value
    if isinstance(value, dict) and isinstance(kind, pyarrow.StructType):
        return {key: _plain(own, kind[key].type) for key, own in value.items() if own is not None}
    if isinstance(value, list) and isinstance(kind, pyarrow.MapType):
        return {key: _plain(own, kind.item_type) for key, own in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner = kind.value_type
        return value if pyarrow.types.is_primitive(inner) else [_plain(own, inner) for own in value]
    return value


@contextmanager
def _faults(path: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, StopIteration) as error:
        remedy = "Save or download it again. In a Git clone, run `git lfs pull`."
        raise bad_file(path, f" cannot be read ({error_text(error)}).", remedy, "data-damaged") from None
