"""The first records of a data set on the Hub."""

from itertools import islice
from typing import Any

from packaging.version import Version

from mqtui.checkpoint.background import BackgroundPool, first_result
from mqtui.data.documents import IMAGE_FIELDS
from mqtui.data.records import Record, without_nulls
from mqtui.errors import InputError

_RECORDS_PER_ROW, _IMAGE_RECORDS_PER_ROW = 64, 4
_LAST_HANGING_DATASETS = Version("4.8.5")


def hub_records(name: str, rows: int, splits: tuple[str, ...]) -> list[Record]:
    """`name` is `org/name` or `org/name:configuration`. A split that starts like one of `splits` is taken."""
    try:
        import datasets
    except ImportError:
        raise no_datasets_package(name) from None
    if Version(datasets.__version__) <= _LAST_HANGING_DATASETS:
        raise InputError(
            f"datasets {datasets.__version__} would hang on streaming {name}.",
            f"Upgrade it: pip install 'datasets>{_LAST_HANGING_DATASETS}'.",
            code="datasets-too-old",
            where=name,
        )
    repo, _, configuration = name.partition(":")

    def stream() -> list[Any]:
        found = datasets.load_dataset(repo, configuration or None, streaming=True)
        split = found[min(found, key=lambda split: not split.startswith(splits))]
        if set(IMAGE_FIELDS) & set(getattr(split, "features", None) or ()):
            return list(islice(split.decode(False), rows * _IMAGE_RECORDS_PER_ROW))
        return list(islice(split, rows * _RECORDS_PER_ROW))

    try:
        records = first_result(BackgroundPool().submit(stream))  # Ctrl-C does not reach into Arrow's reads
    except Exception as error:  # from the Hub client, from `datasets` or from a file reader
        raise InputError(
            f"{name} is neither a file nor a Hub data set that loads: {str(error).partition(chr(10))[0]}",
            "Check the name; a configuration goes after a colon, as in org/name:english.",
            code="data-set-not-found",
            where=name,
        ) from error
    return [
        Record.of(f"{name}, record {number}", {key: without_nulls(own) for key, own in record.items()})
        for number, record in enumerate(records, 1)
    ]


def no_datasets_package(name: str) -> InputError:
    cause = f"{name} is not a file, and Hub data sets need the datasets package."
    remedy = "Install mqtui with its extra: pip install '.[datasets]' in a clone."
    return InputError(cause, remedy, code="datasets-missing", where=name)
