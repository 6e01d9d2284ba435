"""What llama.cpp does with special tokens that no key of the file says plainly."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from mqtui.errors import InputError
from mqtui.text import names_text

PREFIX = "tokenizer.ggml."
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)

# llama.cpp stops at these, and at the ids under the keys below, but reads no list of end tokens.
_ENDS_BY_TEXT = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>"),
}
_END_KEYS = ("eot_token_id", "eom_token_id", "fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id")
_NOT_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}


def end_keys(ends: list[int], tokens: Sequence[str]) -> dict[str, Any]:
    """Keys, without their prefix, that make llama.cpp stop at each of these ids. Ollama reads the list."""
    first, *others = ends
    unknown = [end for end in others if tokens[end] not in _ENDS_BY_TEXT]
    if extra := [tokens[end] for end in unknown[len(_END_KEYS) :]]:
        raise InputError(
            f"A GGUF file cannot hold so many end tokens: llama.cpp would not stop at {names_text(extra)}.",
            "Shorten eos_token_id in its generation_config.json.",
            code="too-many-end-tokens",
            where="generation_config.json",
        )
    return {"eos_token_id": first, "eos_token_ids": ends} | dict(zip(_END_KEYS, unknown, strict=False))


def end_tokens(keys: Mapping[str, Any]) -> list[int]:
    """The ids that end a turn in a file with these keys, EOS first."""
    tokens = keys.get(f"{PREFIX}tokens", ())
    stated = [keys.get(PREFIX + key) for key in ("eos_token_id", *_END_KEYS)]
    by_text = [index for index, token in enumerate(tokens) if token in _ENDS_BY_TEXT]
    return [end for end in dict.fromkeys(stated + by_text) if isinstance(end, int) and 0 <= end < len(tokens)]


def strips_like_phi3(special: set[str], tokens: Container[str]) -> set[str]:
    """The tokens after which llama.cpp drops spaces, if the model's name has "Phi-3" in it."""
    loads = all(token in tokens for token in (*_NOT_STRIPPING, "</s>"))
    return special - _NOT_STRIPPING if loads else set()
