"""The ways of splitting text that llama.cpp has compiled in, and which of them a tokenizer.json describes.

A GGUF file holds no patterns, only a name for them, and a wrong name silently gives other tokens.
"""

from dataclasses import dataclass
from typing import Any, Literal

Step = dict[str, Any]
"""A normalizer, pre-tokenizer or post-processor, as tokenizer.json has it."""
SpacePrefix = Literal["always", "first", "never"]
"""Where SentencePiece puts a space: before all text between special tokens, at the very start, or nowhere."""

SPACE = "▁"

_DIGIT = r"\p{N}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPELLINGS = {
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    "\r": r"\r",
    "\n": r"\n",
}
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UNICODE_CASES = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
_ASCII_CASES = (r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]")


def _words(number: str, letter: str = r"\p{L}", symbol: str = r"[^\s\p{L}\p{N}]") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbol}+[\r\n]*|{_BLANKS}",)


def _cased_words(number: str, cases: tuple[str, str], ending: str = "") -> tuple[str]:
    upper, lower = cases
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


@dataclass(frozen=True)
class PreTokenizer:
    name: str
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """What llama.cpp does if the file does not say."""
    aliases: tuple[str, ...] = ()
    approximation: tuple[str, ...] = ()
    """What llama.cpp runs in place of `patterns`, if its regular expressions cannot express them."""


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (_GPT2,), aliases=("phi-2", "olmo", "mpt", "trillion", "granite-docling")),
    PreTokenizer("smollm", (_DIGIT, _GPT2), aliases=("refact", "starcoder", "command-r", "minerva-7b")),
    PreTokenizer(
        "llama-bpe",
        _words(r"\p{N}{1,3}"),
        ignore_merges=True,
        adds_bos=True,
        aliases=("llama3", "llama-v3", "falcon3", "pixtral"),
    ),
    PreTokenizer("dbrx", _words(r"\p{N}{1,3}"), aliases=("smaug-bpe",)),
    PreTokenizer("qwen2", _words(_DIGIT), aliases=("deepseek-r1-qwen", "megrez")),
    PreTokenizer("qwen35", _words(_DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]")),
    PreTokenizer(
        "tekken",
        _cased_words(_DIGIT, _UNICODE_CASES),
        ignore_merges=True,
        adds_bos=True,
        approximation=_cased_words(_DIGIT, _ASCII_CASES),
    ),
    PreTokenizer(
        "gpt-4o",
        _cased_words(r"\p{N}{1,3}", _UNICODE_CASES, f"{_CONTRACTION}?"),
        aliases=("llama4",),
        approximation=_cased_words(r"\p{N}{1,3}", _ASCII_CASES, f"{_CONTRACTION}?"),
    ),
)
BY_NAME = {name: row for row in PRE_TOKENIZERS for name in (row.name, *row.aliases)}


def steps(stage: Step | None) -> list[Step]:
    """A stage of the pipeline as a flat list."""
    if stage is None or stage.get("type") != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in inner for step in steps(part)]


def byte_level_rows(normalizer: Step | None, pre_tokenizer: Step | None) -> list[PreTokenizer]:
    """The rows with this pipeline's patterns. There may be two, which differ in `ignore_merges`.

    llama.cpp never normalizes. NFC is accepted all the same, since nearly all text is in that form already.
    """
    *splits, last = steps(pre_tokenizer) or [{}]
    is_plain = all(step.get("type") == "NFC" for step in steps(normalizer))
    if not is_plain or last.get("type") != "ByteLevel" or last.get("add_prefix_space"):
        return []
    patterns = (*map(_pattern, splits), *([_GPT2] if last.get("use_regex", True) else []))
    return [row for row in PRE_TOKENIZERS if row.patterns == patterns]


def _pattern(step: Step) -> str | None:
    if step == {"type": "Digits", "individual_digits": True}:
        return _DIGIT
    if step.get("type") != "Split":
        return None
    pattern = str(step["pattern"].get("Regex"))
    for spelling, usual in _SPELLINGS.items():
        pattern = pattern.replace(spelling, usual)
    # The table's other patterns match all text, so that keeping only their matches drops nothing.
    keeps_matches = step["behavior"] == "Removed" and step.get("invert") and pattern != _DIGIT
    return pattern if step["behavior"] == "Isolated" or keeps_matches else None


def space_prefix(normalizer: Step | None, pre_tokenizer: Step | None) -> SpacePrefix | None:
    """None unless the pipeline is SentencePiece's, which marks spaces and does not split the text."""
    mark = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    # Gemma splits at spaces when none is left.
    idle = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    pipeline = [*steps(normalizer), *steps(pre_tokenizer)]
    if pipeline in ([mark], [mark, idle]):
        return "never"
    if pipeline == [{"type": "Prepend", "prepend": SPACE}, mark]:
        return "always"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "split": False}
    schemes: tuple[SpacePrefix, ...] = ("always", "first", "never")
    return next((scheme for scheme in schemes if pipeline == [metaspace | {"prepend_scheme": scheme}]), None)
