"""A source's tokenizer as the `tokenizer.*` keys of a GGUF file, or why llama.cpp cannot run it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.gguf.families import OTHER_CONTAINER
from mqtui.checkpoint.gguf.pre_tokenizers import BY_NAME, SPACE, byte_level_rows, space_prefix, steps
from mqtui.checkpoint.gguf.special_tokens import PHI3_NAME, PREFIX, end_keys, strips_like_phi3
from mqtui.checkpoint.gguf.tokenizer_files import DEFAULT_TEMPLATE, TokenizerFiles
from mqtui.checkpoint.roles import text_config
from mqtui.errors import InputError, MqtuiError, Problem
from mqtui.text import error_text, excerpt, names_text

CHAT_TEMPLATE = "tokenizer.chat_template"

_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    keys: Mapping[str, Any]
    """Empty after an error. An int is a UINT32, and lists hold strings, INT32 or FLOAT32."""
    problems: tuple[Problem, ...] = ()
    strips_like_phi3: bool = False

    def model_name(self, name: str) -> str:
        """The `general.name` to write. llama.cpp takes "Phi-3" in it to mean that model's special tokens."""
        if not self.strips_like_phi3:
            return PHI3_NAME.sub(r"\1 \2", name)
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"


@lru_cache(maxsize=2)
def vocabulary(checkpoint: Checkpoint, height: int) -> Vocabulary:
    """The keys for an embedding of so many rows."""
    try:
        return _Converter(checkpoint, height).convert()
    except MqtuiError as error:
        return Vocabulary({}, error.problems)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"The tokenizer of {checkpoint.name} cannot be read ({error_text(error)})."
        remedy = "Repair or download its files."
        return Vocabulary(
            {}, (Problem("error", cause, remedy, code="tokenizer-unusable", where="tokenizer"),)
        )


class _Converter:
    def __init__(self, checkpoint: Checkpoint, height: int) -> None:
        self._configs, self._height = (checkpoint.config, text_config(checkpoint.config)), height
        self._files = TokenizerFiles(checkpoint)
        self._pipeline = self._files.pipeline()
        self._model = model = self._pipeline.model
        if model.type != "BPE" or not isinstance(model.vocab, dict):
            raise self._unknown(f"its model is {excerpt(model.type)}, not BPE")
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            raise self._unknown("it marks the parts of words")
        self._vocab = model.vocab
        # An added token without a row, such as the image token of a text-only Gemma 3, is of no use.
        self._added = [token for token in self._pipeline.added_tokens if token.id < height]
        self._prefix = space_prefix(self._pipeline.normalizer, self._pipeline.pre_tokenizer)
        self._templates = self._files.chat_templates()
        self._problems: list[Problem] = []

    def convert(self) -> Vocabulary:
        keys = self._sentencepiece_keys() if self._prefix else self._byte_level_keys()
        tokens, types = self._tokens()
        ids = {token: index for index, token in enumerate(tokens)}
        if len(ids) < len(tokens):
            raise self._unknown(f"it has the token {excerpt(Counter(tokens).most_common(1)[0][0])} twice")
        keys |= {"tokens": tokens, "token_type": types} | self._special_keys(tokens, ids)
        is_phi3 = self._check_stripping(ids)
        keys = {PREFIX + key: value for key, value in keys.items()} | self._template_keys()
        return Vocabulary(keys, tuple(self._problems), is_phi3)

    def _unknown(self, reason: str) -> InputError:
        cause = f"llama.cpp is not known to have the tokenizer of {self._files.name}: {reason}."
        return InputError(cause, OTHER_CONTAINER, code="unknown-tokenizer", where="tokenizer")

    def _byte_level_keys(self) -> dict[str, Any]:
        stages = (self._pipeline.normalizer, self._pipeline.pre_tokenizer)
        rows = byte_level_rows(*stages)
        if not rows:
            kinds = ", ".join(str(step.get("type")) for stage in stages for step in steps(stage))
            raise self._unknown(
                f"its way of splitting text ({excerpt(kinds or 'none')}) matches no pre-tokenizer"
            )
        row = next((row for row in rows if row.ignore_merges == self._model.ignore_merges), rows[0])
        if row.ignore_merges != self._model.ignore_merges and not self._merges_make_every_token():
            raise self._unknown(f"it differs from the pre-tokenizer {row.name} in ignore_merges")
        # Some Mistral releases have Llama 3's pattern in tokenizer.json by mistake. tekken.json is right.
        if row.name == "llama-bpe" and "tekken.json" in self._files.files:
            row = BY_NAME["tekken"]
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in self._model.merges]
        # llama.cpp demands the key, and the gguf package has no empty lists. No text has these two symbols.
        return {"model": "gpt2", "pre": row.name, "merges": merges or ["[NO] [MERGES]"]}

    def _merges_make_every_token(self) -> bool:
        """If they do, `ignore_merges` changes nothing."""
        from tokenizers.models import BPE

        pairs = [pair for pair in self._model.pairs() if {*pair, "".join(pair)} <= self._vocab.keys()]
        model, added = BPE(self._vocab, pairs), {token.content for token in self._added}
        return all(len(model.tokenize(token)) == 1 for token in self._vocab.keys() - added)

    def _sentencepiece_keys(self) -> dict[str, Any]:
        missing = [byte for byte, token in enumerate(_BYTES) if token not in self._vocab]
        # Some conversions of Gemma's have a tab in place of its byte.
        if not self._model.byte_fallback or any(
            byte > 127 or chr(byte) not in self._vocab for byte in missing
        ):
            raise self._unknown("it has no tokens for single bytes")
        if self._model.ignore_merges and not self._merges_make_every_token():
            raise self._unknown("it sets ignore_merges")
        # llama.cpp joins the two neighbours that make the token of the highest score, so a token's score is
        # minus the rank of its first merge.
        pairs = self._model.pairs()
        scores = (self._model.scores + [-1.0 - len(pairs)] * self._height)[: self._height]
        for rank in reversed(range(len(pairs))):
            if (index := self._vocab["".join(pairs[rank])]) < self._height:
                scores[index] = float(-rank)
        # llama.cpp puts the space both at the start and after each special token, or nowhere. Without it,
        # a chat keeps its tokens, whereas with it every turn would gain one.
        for_chats = self._prefix == "first" and bool(self._templates)
        has_prefix = self._prefix != "never" and not for_chats
        return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}

    def _tokens(self) -> tuple[list[str], list[int]]:
        added_ids = {token.id for token in self._pipeline.added_tokens}
        if (needed := 1 + max(set(self._vocab.values()) - added_ids, default=0)) > self._height:
            raise InputError(
                f"The tokenizer of {self._files.name} has {needed:,} tokens, "
                f"but its embedding has only {self._height:,} rows.",
                "Put the model's own tokenizer files beside its weights.",
                code="tokenizer-too-large",
                where="tokenizer",
            )
        texts = {index: token for token, index in self._vocab.items()}
        kinds = {self._vocab[token]: TokenType.BYTE for token in self._vocab.keys() & _BYTES if self._prefix}
        named = set(self._files.special_tokens().values())
        kinds |= {self._vocab[text]: TokenType.CONTROL for text in named & self._vocab.keys()}
        for token in self._added:
            text, kind = token.content, TokenType.USER_DEFINED
            if token.special or text in named or _LOOKS_SPECIAL.fullmatch(text):
                kind = TokenType.CONTROL
            elif self._prefix and SPACE in text:
                # llama.cpp looks for a user-defined token in the raw text. Gemma's runs of spaces are not
                # looked for at all, but come from merges.
                if token.normalized:
                    text = text.replace(SPACE, " ")
                elif text in self._vocab:
                    continue
            texts[token.id], kinds[token.id] = text, kind
        if self._prefix and self._model.unk_token in self._vocab:
            kinds[self._vocab[self._model.unk_token]] = TokenType.UNKNOWN
        rows = range(self._height)
        normal, unused = TokenType.NORMAL, TokenType.UNUSED
        types = [int(kinds.get(index, normal if index in texts else unused)) for index in rows]
        return [texts.get(index) or f"[PAD{index}]" for index in rows], types

    def _special_keys(self, tokens: list[str], ids: dict[str, int]) -> dict[str, Any]:
        named = {key: ids[text] for key, text in self._files.special_tokens().items() if text in ids}
        configs = (self._files.json("generation_config.json"), *self._configs)

        def ids_of(key: str) -> list[int]:
            """The tokenizer's own, then those of the first config that has any, as in generation."""
            stated = next((own for config in configs if (own := config.get(f"{key}_id")) is not None), None)
            found = [named.get(key), *(stated if isinstance(stated, list) else [stated])]
            return [own for own in dict.fromkeys(found) if type(own) is int and 0 <= own < len(tokens)]

        before, after = self._added_around()
        if len(before) > 1 or not all(0 <= index < len(tokens) for index in before):
            raise self._unknown("it starts every text with more than a BOS token")
        if not (ends := ids_of("eos_token")):
            # Without the key llama.cpp would stop at some common token, but no text has the byte 255.
            ends = [ids.get("<0xFF>", ids.get("\xff", len(tokens) - 1))]
            cause = f"{self._files.name} names no token that ends a text, so its answers will not end."
            remedy = "Set eos_token in its tokenizer_config.json."
            self._problems.append(Problem("warning", cause, remedy, code="no-end-token", where="tokenizer"))
        keys = end_keys(ends, tokens)
        # Without the key, llama.cpp would take some ordinary token for BOS.
        keys["bos_token_id"] = [*before, *ids_of("bos_token"), *ends][0]
        others = {"unknown_token_id": "unk_token", "padding_token_id": "pad_token"}
        keys |= {key: named[name] for key, name in others.items() if name in named}
        # llama.cpp would end a chat's prompt with EOS too, which transformers never does.
        return keys | {
            "add_bos_token": bool(before),
            "add_eos_token": after == ends[:1] and not self._templates,
        }

    def _added_around(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after every text. Beside a tokenizer.json, the settings have no say."""
        if "tokenizer.json" not in self._files.files:
            ids = self._vocab | {token.content: token.id for token in self._added}
            named = self._files.special_tokens()
            wanted = [
                key if self._files.settings.get(f"add_{key}") else "" for key in ("bos_token", "eos_token")
            ]
            before, after = ([ids[named[key]]] if key in named else [] for key in wanted)
            return before, after
        before, after = [], []
        for step in steps(self._pipeline.post_processor):
            if step["type"] not in ("TemplateProcessing", "ByteLevel"):
                raise self._unknown(f"its post-processor is {excerpt(step['type'])}")
            side = before
            for part in step.get("single", ()):
                if "Sequence" in part:
                    side = after
                else:
                    side += step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
        return before, after

    def _check_stripping(self, ids: dict[str, int]) -> bool:
        """Whether llama.cpp should drop spaces after special tokens. Notes where it then differs."""

        def wrong(stripping: set[str]) -> list[str]:
            return [
                own.content for own in self._added if own.lstrip or own.rstrip != (own.content in stripping)
            ]

        plain, as_phi3 = wrong(set()), wrong(strips_like_phi3({own.content for own in self._added}, ids))
        if left := min(plain, as_phi3, key=len):
            cause = f"llama.cpp treats spaces next to these tokens unlike the source: {names_text(left, 4)}."
            self._problems.append(Problem("note", cause, code="spaces-beside-tokens", where="tokenizer"))
        return len(as_phi3) < len(plain)

    def _template_keys(self) -> dict[str, Any]:
        """llama.cpp gives a template only `bos_token` and `eos_token`, so any other is assigned first."""
        named = self._files.special_tokens()
        keys: dict[str, Any] = {}
        for name, template in self._templates.items():
            used = sorted(named.keys() & set(re.findall(r"\w+", template)) - {"bos_token", "eos_token"})
            assignments = (
                f"{{% set {key} = {json.dumps(named[key], ensure_ascii=False)} %}}\n" for key in used
            )
            key = CHAT_TEMPLATE if name == DEFAULT_TEMPLATE else f"{CHAT_TEMPLATE}.{name}"
            keys[key] = "".join(assignments) + template
        if others := sorted(self._templates.keys() - {DEFAULT_TEMPLATE}):
            keys["tokenizer.chat_templates"] = others
        return keys
