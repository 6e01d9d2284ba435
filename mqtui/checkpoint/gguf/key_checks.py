"""What llama.cpp needs of a GGUF file's keys, beyond the settings that make its config."""

from collections import Counter
from collections.abc import Iterator

from mqtui.checkpoint.gguf.header import Header
from mqtui.checkpoint.gguf.pre_tokenizers import BY_NAME
from mqtui.checkpoint.gguf.special_tokens import PREFIX
from mqtui.errors import Problem, Severity
from mqtui.text import excerpt, one_line

_COUNTS = (
    "block_count context_length embedding_length expert_count expert_used_count expert_feed_forward_length "
    "attention.key_length attention.value_length attention.sliding_window rope.dimension_count"
)
_REALS = (
    "attention.layer_norm_rms_epsilon attention.scale embedding_scale residual_scale logit_scale "
    "rope.freq_base rope.scaling.factor"
)
# llama.cpp converts no value: a key of another type stops it from loading the file.
_KEY_TYPES = {
    **{f"{{}}.{key}": "UINT32" for key in _COUNTS.split()},
    **{f"{{}}.{key}": "FLOAT32" for key in _REALS.split()},
    **{f"{PREFIX}{token}_token_id": "UINT32" for token in ("bos", "eos", "eot", "unknown", "padding")},
    **{PREFIX + key: "STRING" for key in ("model", "pre", "tokens", "merges")},
    **{PREFIX + key: "BOOL" for key in ("add_bos_token", "add_eos_token", "add_space_prefix")},
    "tokenizer.chat_template": "STRING",
}


def check_keys(header: Header, rows: int) -> Iterator[Problem]:
    """`rows` are the embedding's."""
    yield from _check_key_types(header)
    yield from _check_tokenizer(header, rows)


def _problem(severity: Severity, cause: str, code: str, where: str) -> Problem:
    return Problem(
        severity, one_line(cause), "Use another release of the model.", code=code, where=one_line(where)
    )


def _check_key_types(header: Header) -> Iterator[Problem]:
    from gguf import GGUFValueType

    for pattern, wanted in _KEY_TYPES.items():
        key = pattern.format(header.keys["general.architecture"])
        if key in header.keys and (found := GGUFValueType(header.value_types[key]).name) != wanted:
            yield _problem("error", f"{key} is {found}, and llama.cpp needs {wanted}.", "gguf-key-type", key)


def _check_tokenizer(header: Header, rows: int) -> Iterator[Problem]:
    keys = {key.removeprefix(PREFIX): value for key, value in header.keys.items() if key.startswith(PREFIX)}

    def fault(key: str, text: str, severity: Severity = "error") -> Problem:
        return _problem(severity, f"{PREFIX}{key} {text}.", "tokenizer-unusable", PREFIX + key)

    if keys.get("model") in ("none", "no_vocab"):
        yield fault("model", "says that there is no tokenizer, so the file cannot take text", "warning")
        return
    needed = ("tokens", "merges") if keys.get("model") == "gpt2" else ("tokens",)
    missing = [key for key in needed if not isinstance(keys.get(key), list)]
    if missing := missing if "model" in keys else ["model"]:
        yield fault(missing[0], "is missing")
        return
    for key in ("tokens", "token_type", "scores"):
        if key in keys and not (isinstance(keys[key], list) and len(keys[key]) == rows):
            yield fault(key, f"does not have one entry for each of the embedding's {rows:,} rows")
    if repeated := [token for token, count in Counter(keys["tokens"]).items() if token and count > 1]:
        yield fault("tokens", f"has {excerpt(repeated[0])} twice")
    for key, value in keys.items():
        if key.endswith("_token_id") and type(value) is int and value >= rows:
            yield fault(key, f"is {value:,}, which is no token, so llama.cpp ignores it", "warning")
    if keys["model"] == "gpt2" and "pre" not in keys:
        yield fault("pre", "is missing, so llama.cpp may split text wrongly", "warning")
    elif keys["model"] == "gpt2" and str(keys["pre"]) not in BY_NAME:
        unknown = "which mqtui does not know: it cannot chat with the file, or say if llama.cpp can"
        yield fault("pre", f"is {excerpt(keys['pre'])}, {unknown}", "warning")
