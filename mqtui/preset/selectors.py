"""Selectors name modules: by role, by name, by glob or by regex."""

import fnmatch
import re
import time
from functools import lru_cache

import regex

from mqtui.errors import InputError

REGEX_PREFIX = "re:"
TARGET_PREFIX = "target:"
"""What follows is read as llm-compressor reads a target: a class, or a name or regex in the loaded model."""
MAX_REGEX_S = 3.0
MAX_LAYER = 100_000

ROLES = {
    "attention": ("attention",),
    "mlp": ("mlp",),
    "moe": ("moe.routed", "moe.shared"),
    "moe.routed": ("moe.routed",),
    "moe.shared": ("moe.shared",),
    "linear": ("attention", "mlp", "moe.routed", "moe.shared"),
    "lm_head": ("lm_head",),
    "embedding": ("embedding",),
    "vision": ("vision",),
    "mtp": ("mtp",),
}
"""Each role selector, and the module roles that it takes."""


def clean_selector(selector: str) -> str:
    """The selector as it is matched, or a `ValueError` saying what is wrong with it."""
    selector = selector.strip()
    if not selector:
        raise ValueError("a selector is empty. Give a role such as mlp, a name, a glob or re:REGEX")
    if selector.lower() in ROLES:
        return selector.lower()
    entry = selector.removeprefix(TARGET_PREFIX)
    if entry.startswith(REGEX_PREFIX) and (fault := regex_fault(entry)):
        raise ValueError(f"{selector!r} is not a valid regex ({fault}). Escape the character or use a glob")
    return selector


@lru_cache(maxsize=256)
def regex_fault(entry: str) -> str | None:
    """Why a `re:` entry does not compile. Runtimes use `re`; `regex` adds the time limit here."""
    try:
        re.compile(entry.removeprefix(REGEX_PREFIX))
        regex.compile(entry.removeprefix(REGEX_PREFIX))
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        return str(error)
    return None


@lru_cache(maxsize=64)  # an edit leaves most of a plan's targets as they were
def match_regex(entry: str, names: frozenset[str]) -> frozenset[str]:
    """The names that a `re:` entry matches from their start."""
    match = regex.compile(entry.removeprefix(REGEX_PREFIX)).match
    deadline = time.thread_time() + MAX_REGEX_S
    found = set()
    try:
        for index, name in enumerate(names):
            if match(name, timeout=MAX_REGEX_S):
                found.add(name)
            if index % 8 == 7 and time.thread_time() > deadline:
                raise TimeoutError
    except TimeoutError:
        raise InputError(
            f"The regex {entry!r} takes more than {MAX_REGEX_S:g} s to match.",
            "Remove nested repetition such as (.*)* from it, or use a glob.",
            code="regex-too-slow",
        ) from None
    return frozenset(found)


def is_bare_name(selector: str) -> bool:
    """Whether it could be the last part of modules' names, such as `down_proj`."""
    return bool(re.fullmatch(r"\w+", selector)) and selector.lower() not in ROLES


def match_names(selector: str, names: frozenset[str]) -> set[str]:
    """The names that a name, glob or regex selector takes. A real name is never read as a glob."""
    if selector in names:
        return {selector}
    if is_bare_name(selector):
        return {name for name in names if name.endswith(f".{selector}")}
    if selector.startswith(REGEX_PREFIX):
        return set(match_regex(selector, names))
    match = re.compile(fnmatch.translate(selector)).match
    literal = max(re.split(r"[*?]", selector.partition("[")[0]), key=len)  # far quicker to look for
    return {name for name in names if literal in name and match(name)}


def parse_layers(text: str, layer_count: int = 0) -> frozenset[int]:
    """The layers of a filter such as `0-3, 8` or `last 4`, in a model with `layer_count` of them."""
    if text.strip().lower() == "all":
        return frozenset(range(layer_count))
    layers: set[int] = set()
    for piece in text.strip().removesuffix(",").split(","):
        if found := re.fullmatch(r"\s*(first|last)\s+([1-9]\d{0,8})\s*", piece, re.IGNORECASE):
            count, every = int(found[2]), range(layer_count)
            layers.update(every[:count] if found[1].lower() == "first" else every[-count:])
            continue
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-–]\s*(\d{1,9})\s*)?", piece)
        if not found:
            raise ValueError(
                f'{piece.strip()!r} is not a layer or range. Write it like "0-3, 8", "first 2" or "last 4"'
            )
        first, last = int(found[1]), int(found[2] or found[1])
        if first > last:
            raise ValueError(f'the range runs backwards. Write "{last}-{first}"')
        if last > MAX_LAYER:
            raise ValueError(f"layer {last} is past the limit of {MAX_LAYER:,}. Name the model's last layer")
        layers.update(range(first, last + 1))
    return frozenset(layers)
