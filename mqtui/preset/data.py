"""What the name of the user's data stands for: a kind of file, or a data set on the Hub."""

import re
from pathlib import PurePath

_TEXT_KINDS = dict.fromkeys((".txt", ".md"), "text") | dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
_TEXT_KINDS |= dict.fromkeys((".csv", ".tsv"), "csv")
DATA_KINDS = _TEXT_KINDS | {".parquet": "parquet"} | dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow")


def data_kind(name: str) -> str | None:
    path = PurePath(name.lower())
    return (
        _TEXT_KINDS.get(PurePath(path.stem).suffix) if path.suffix == ".gz" else DATA_KINDS.get(path.suffix)
    )


def names_data_set(text: str) -> bool:
    """Whether it has the form of a data set's id on the Hub."""
    is_file_name = data_kind(text) or text.lower().endswith((".gz", ".py", ".xlsx", ".zip", ".zst"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", text)) and not is_file_name
