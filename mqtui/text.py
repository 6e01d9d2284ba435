"""Names, numbers and suggestions as people read them."""

import difflib
import os
import re
import reprlib
import shlex
import time
from collections.abc import Iterable
from itertools import groupby, pairwise

from rich.filesize import decimal

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_PLAIN_BYTES = set(range(32, 127)) - set(b"'\\")
_EXCERPTS = reprlib.Repr()
_EXCERPTS.maxlevel, _EXCERPTS.maxstring = 2, 200


def printable(text: str) -> str:
    """Spell out control characters and bytes that are not UTF-8, so that a name cannot drive the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """A name as `printable` gives it, which starts no line either."""
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def shell_text(words: Iterable[str]) -> str:
    """A command for a POSIX shell. Control characters are spelled out, so that it is safe to print."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        spelt = (chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in os.fsencode(word))
        return f"$'{''.join(spelt)}'"

    return " ".join(map(quoted, words))


def excerpt(value: object) -> str:
    """A value from a file, as short as a message needs it however long or deep it is."""
    return _EXCERPTS.repr(value)


def error_text(error: BaseException) -> str:
    """Another library's failure, in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def size_text(size_bytes: int) -> str:
    return decimal(size_bytes)


def duration_text(elapsed_s: float) -> str:
    """An estimate, no more exact than it is."""
    if elapsed_s < 45:
        return "under a minute"
    return f"about {elapsed_s / 3600:.1f} h" if elapsed_s > 5400 else f"about {round(elapsed_s / 60)} min"


def moment_text(seconds: float) -> str:
    """Twelve columns: the day, with its time in this year and otherwise with its year."""
    moment = time.localtime(seconds)
    return time.strftime("%b %d %H:%M" if moment.tm_year == time.localtime().tm_year else "%b %d  %Y", moment)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural_key(name: str) -> list[str]:
    """Sort `layers.2` before `layers.10`."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def ranges_text(numbers: Iterable[int]) -> str:
    """`0-3, 8`, as a group's `layers` key takes it."""
    offsets = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in offsets]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def template(name: str) -> str:
    """The name with every layer and expert index replaced by `*`."""
    return _INDEX.sub("*", name)


def fold(names: Iterable[str]) -> list[str]:
    """Fold names that differ only in their indices: `layers.{0-29}.mlp.up_proj`."""
    indices: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        indices.setdefault(tuple(_INDEX.split(name)), []).append(_INDEX.findall(name))
    folded = []
    for pieces, rows in indices.items():
        spans = [_span(set(column)) for column in zip(*rows, strict=True)]
        folded.append("".join(piece + span for piece, span in zip(pieces, [*spans, ""], strict=True)))
    return folded


def _span(indices: set[str]) -> str:
    numbers = set(map(int, indices))
    if len(numbers) == 1:
        return indices.pop()
    forms = [_series(numbers)]
    if max(numbers) - min(numbers) < 2 * len(numbers) and len(forms[0]) > 20:
        gaps = set(range(min(numbers), max(numbers))) - numbers
        forms.append(f"{min(numbers)}-{max(numbers)} except {_series(gaps)}")
    return "{" + min(forms, key=len) + "}"


def _series(numbers: set[int]) -> str:
    """`0-3,8`, or `3,7..63` for a steady step."""
    ordered = sorted(numbers)
    steps = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]}..{ordered[-1]}"
    return ranges_text(ordered).replace(" ", "")


def names_text(names: Iterable[str], limit: int = 12) -> str:
    """Every name in a sentence, folded; only a list that stays long is cut."""
    folded = fold(names)
    rest = f" and {len(folded) - limit:,} more" if len(folded) > limit else ""
    return one_line(", ".join(folded[:limit])) + rest


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choices, or nothing if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(by_lower[near] for near in nearest)}?" if nearest else ""
