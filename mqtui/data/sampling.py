"""The one way in which calibration, fit, smoke and compare take documents from the user's data."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from mqtui.data.documents import Document, parse_document
from mqtui.data.files import Files
from mqtui.data.hub import hub_records
from mqtui.data.records import MAX_RECORDS, Record
from mqtui.preset.model import data_path

FULLY_CHECKED = 200
"""So many of the first records get the slow checks, whether they are sampled or not."""
_FIRST_PASS, _LARGEST_PASS = 64, 16_384


def open_records(
    name: str, splits: tuple[str, ...], rows: int, row_tokens: int, folder: Path = Path()
) -> Iterable[Record]:
    """Of a file, a folder or a data set on the Hub, of which enough is fetched for so many `rows`."""
    path = data_path(name, folder)
    return Files(path, splits, row_tokens) if path else hub_records(name, rows, splits)


class Shuffled:
    """The documents that are not empty, in an order that the seed decides. Without a seed they keep theirs.

    Only their numbers are held. They are fetched in a few passes, each for more than the one before.
    """

    def __init__(
        self,
        records: Iterable[Record],
        seed: int | None,
        admits: Callable[[Document, bool], bool] = lambda *_: True,
    ) -> None:
        """All records are checked now. `admits` is given each document, and whether to check it in full."""
        self._records, self._order, count = records, array("I"), 0
        for count, document in enumerate(map(parse_document, records), 1):
            if document.content and admits(document, count <= FULLY_CHECKED):
                self._order.append(count - 1)
        if seed is not None:
            random.Random(seed).shuffle(self._order)
        self.limit = f"the first {count:,} records" if count == MAX_RECORDS else None
        """The part of the data that was read, if that is not all."""
        if isinstance(records, Files) and len(records.taken) < len(records.found):
            self.limit = self.limit or f"the first {len(records.taken):,} files"

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Document]:
        order, size = iter(self._order), _FIRST_PASS
        while numbers := list(islice(order, size)):
            wanted, records = set(numbers), islice(self._records, max(numbers) + 1)
            found = {at: parse_document(record) for at, record in enumerate(records) if at in wanted}
            yield from (found.pop(at) for at in numbers if at in found)
            size = min(4 * size, _LARGEST_PASS)
