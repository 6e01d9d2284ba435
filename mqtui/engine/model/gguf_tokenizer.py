"""The tokenizer in a GGUF file's keys, as a transformers tokenizer that gives llama.cpp's ids."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from mqtui.checkpoint.gguf.pre_tokenizers import BY_NAME, SPACE
from mqtui.checkpoint.gguf.special_tokens import PHI3_NAME, PREFIX, strips_like_phi3
from mqtui.checkpoint.gguf.vocabulary import CHAT_TEMPLATE, TokenType
from mqtui.errors import InputError
from mqtui.text import error_text, excerpt

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}


def gguf_tokenizer(keys: Mapping[str, Any], name: str) -> PreTrainedTokenizerBase:
    own = {key.removeprefix(PREFIX): value for key, value in keys.items()}
    model, pre = str(own.get("model")), str(own.get("pre", "default"))
    if "tokens" not in own:
        raise InputError(f"{name} has no tokenizer.", "Use a complete file.", code="no-tokenizer", where=name)
    if model != "llama" and (model != "gpt2" or pre not in BY_NAME):
        part = f"pre-tokenizer {excerpt(pre)}" if model == "gpt2" else f"tokenizer {excerpt(model)}"
        raise InputError(
            f"{name} has the {part}, which mqtui does not know, so it cannot turn text into its tokens.",
            "Run the file with llama.cpp, or quantize its source model again.",
            code="unknown-tokenizer",
            where=name,
        )
    defaults = _SENTENCEPIECE_DEFAULTS if model == "llama" else {"add_bos_token": BY_NAME[pre].adds_bos}
    try:
        return _build(defaults | own)
    except Exception as error:  # the tokenizers library raises plain exceptions
        cause = f"The tokenizer in {name} is damaged ({error_text(error)})."
        raise InputError(cause, "Download the file again.", code="tokenizer-unusable", where=name) from error


def _build(keys: dict[str, Any]) -> PreTrainedTokenizerBase:
    tokens = list(keys["tokens"])
    types = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    added = {index: kind for index, kind in enumerate(types) if kind in _ADDED}
    if "</s>" in tokens:  # llama.cpp makes it a control token, even in Qwen's vocabulary
        added[tokens.index("</s>")] = TokenType.CONTROL
    is_sentencepiece = keys["model"] == "llama"
    # Gemma's runs of spaces get their spelling in the source back, and are found after normalization.
    can_mark = is_sentencepiece and not keys.get("add_space_prefix", True)
    marked = {index for index in added if can_mark and " " in tokens[index]}
    for index in marked:
        tokens[index] = tokens[index].replace(" ", SPACE)
    vocab = {
        token: index
        for index, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind != TokenType.UNUSED or token != f"[PAD{index}]"
    }
    core = _sentencepiece(keys, vocab) if is_sentencepiece else _byte_level(keys, vocab)
    is_phi3 = PHI3_NAME.search(str(keys.get("general.name")))
    stripping = strips_like_phi3({tokens[index] for index in added}, vocab) if is_phi3 else set()
    core.add_tokens(
        [
            AddedToken(
                tokens[index],
                rstrip=tokens[index] in stripping,
                normalized=index in marked,
                special=kind != TokenType.USER_DEFINED,
            )
            for index, kind in added.items()
        ]
    )
    ids = {name: keys.get(f"{key}_token_id", -1) for key, name in _NAMED.items()}
    named = {name: tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)}
    others = {name: keys[f"{CHAT_TEMPLATE}.{name}"] for name in keys.get("tokenizer.chat_templates", ())}
    default = keys.get(CHAT_TEMPLATE)
    tokenizer: PreTrainedTokenizerBase = PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=others | {"default": default} if others and default else default,
        add_bos_token=bool(keys["add_bos_token"]),
        add_eos_token=bool(keys.get("add_eos_token")),
        # Naming a single character would make it special wherever it stands.
        **{name: token for name, token in named.items() if len(token) > 1},
    )
    return tokenizer


def _byte_level(keys: dict[str, Any], vocab: dict[str, int]) -> Tokenizer:
    row = BY_NAME[keys["pre"]]
    pairs = (merge.partition(" ")[::2] for merge in keys["merges"])
    merges = [
        (left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab
    ]
    core = Tokenizer(BPE(vocab, merges, ignore_merges=row.ignore_merges))
    splits = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in row.approximation or row.patterns
    ]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(keys: dict[str, Any], vocab: dict[str, int]) -> Tokenizer:
    """Any two tokens that make a third are a merge, and the third's score ranks it."""
    scores = keys.get("scores", [0.0] * len(keys["tokens"]))
    # Among equal scores llama.cpp takes the leftmost pair. In a run of one character, that is the longest.
    ranked = sorted(
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    core = Tokenizer(BPE(vocab, [merge[2:] for merge in ranked], byte_fallback=True))
    has_prefix = keys.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", left=1)] if has_prefix else []
    core.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return core
