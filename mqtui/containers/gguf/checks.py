"""What llama.cpp needs of a GGUF file, beyond the tensors and settings that opening it has checked."""

from collections import Counter
from collections.abc import Iterator

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.gguf.header import Header
from mqtui.checkpoint.gguf.special_tokens import PREFIX
from mqtui.checkpoint.headers import TensorInfo
from mqtui.errors import Problem, Severity
from mqtui.formats.ggml import GGML_TYPES
from mqtui.formats.tensors import FLOAT_DTYPES
from mqtui.text import excerpt, names_text

_REMEDY = "Download or quantize it again."
_PIECE_BYTES = 1 << 22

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


def _fp16(*offsets: int) -> list[dict[int, int]]:
    return [{offset + 1: 0x7C} for offset in offsets]


# A float is infinite or NaN if all the bits of its exponent are set. For each float in a block, this has the
# bytes that hold those bits, and their masks. A type that is not listed starts with its one FP16 scale.
_EXPONENTS = {
    "F32": [{3: 0x7F, 2: 0x80}],
    "BF16": [{1: 0x7F, 0: 0x80}],
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _fp16(0, 2)),
    "Q2_K": _fp16(80, 82),
    "Q3_K": _fp16(108),
    "Q6_K": _fp16(208),
    "TQ1_0": _fp16(52),
    "TQ2_0": _fp16(64),
    "IQ1_M": [{53: 0xC0, 55: 0x70}],
    "MXFP4": [{0: 0xFF}],
    "NVFP4": [],
}


def check(checkpoint: Checkpoint, values: bool) -> Iterator[Problem]:
    if not (checkpoint.gguf and checkpoint.config):
        return
    header = checkpoint.gguf.header
    yield from _check_key_types(header)
    yield from _check_tokenizer(header, checkpoint.config["vocab_size"])
    vectors = {own.name for own in checkpoint.gguf.holders.values() if len(own.source_shape) != 2}
    if names := [own.name for own in header.tensors if own.name in vectors and own.dtype != "F32"]:
        yield _problem("error", f"llama.cpp needs {names_text(names, 5)} in F32.", "tensor-not-f32", names[0])
    if values and (names := [own.name for own in header.tensors if not _is_finite(checkpoint, own)]):
        cause = f"{names_text(names)} holds a scale or a weight that is infinite or NaN."
        yield _problem("error", cause, "scale-unusable", names[0])


def _problem(severity: Severity, cause: str, code: str, where: str) -> Problem:
    return Problem(severity, cause, _REMEDY, code=code, where=where)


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


def _is_finite(checkpoint: Checkpoint, tensor: TensorInfo) -> bool:
    import numpy as np
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if tensor.dtype not in (*FLOAT_DTYPES, *GGML_TYPES):
        return True
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
    step = _PIECE_BYTES // block_bytes * block_bytes
    with checkpoint.source.fetch(tensor.file).open("rb") as stream:
        stream.seek(tensor.offset)
        for start in range(0, tensor.size_bytes, step):
            piece = stream.read(min(step, tensor.size_bytes - start))
            blocks = np.frombuffer(piece, np.uint8).reshape(-1, block_bytes)
            for masks in _EXPONENTS.get(tensor.dtype, _fp16(0)):
                if np.all([blocks[:, at] & mask == mask for at, mask in masks.items()], axis=0).any():
                    return False
    return True
