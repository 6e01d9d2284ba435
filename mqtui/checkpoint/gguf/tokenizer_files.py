"""A source's tokenizer, read from its files without transformers.

tokenizer.json decides how text is split. It is what the model was trained with, whereas transformers 5 builds
some classes' pipelines anew: its GPT2Tokenizer, for one, loses SmolLM's splitting of digits.
"""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from mqtui.checkpoint.allowed import leads_out
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import read_json
from mqtui.checkpoint.gguf.pre_tokenizers import BY_NAME, SPACE, Step
from mqtui.checkpoint.side_files import TOKENIZER_CONFIG, SideFiles, require_cached
from mqtui.errors import InputError
from mqtui.text import error_text, one_line

TokenId = Annotated[int, msgspec.Meta(ge=0)]
DEFAULT_TEMPLATE = "default"

_CLASS_PRE_TOKENIZERS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Model(msgspec.Struct):
    vocab: dict[str, TokenId] | list[Any]
    type: str = "BPE"
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    scores: list[float] = []
    """By id. Only tokenizer.model has them, in place of merges."""

    def pairs(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in self.merges]


class Pipeline(msgspec.Struct):
    """What tokenizer.json holds."""

    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class TokenizerFiles:
    """The files that another container would copy, so an adapter's come before its base's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.files = SideFiles(checkpoint).needed
        config = self.json(TOKENIZER_CONFIG)
        # As in transformers, the two older files count only if the config does not list the added tokens.
        self._is_old = "added_tokens_decoder" not in config
        self.settings = config | (self.json("special_tokens_map.json") if self._is_old else {})

    def json(self, file: str) -> dict[str, Any]:
        return read_json(*self.files[file]) if file in self.files and self._path(file) else {}

    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like."""
        named = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        texts = {key: own.get("content") if isinstance(own, dict) else own for key, own in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def chat_templates(self) -> dict[str, str]:
        """By name. Jinja files come first, then the tokenizer's settings, then the processor's."""
        others = (file for file in self.files if file.startswith("additional_chat_templates/"))
        names = {file: PurePosixPath(file).stem for file in others}
        names |= dict.fromkeys(self.files.keys() & {"chat_template.jinja"}, DEFAULT_TEMPLATE)
        if names:
            return {name: self._template(file) for file, name in names.items()}
        found = self.settings.get("chat_template") or self.json("chat_template.json").get("chat_template")
        if isinstance(found, list):
            found = {own["name"]: own["template"] for own in found}
        return msgspec.convert(
            {DEFAULT_TEMPLATE: found} if isinstance(found, str) else found or {}, dict[str, str]
        )

    def pipeline(self) -> Pipeline:
        """With the tokens that the other files add."""
        if "tokenizer.json" in self.files:
            pipeline = msgspec.json.decode(self._path("tokenizer.json").read_text("utf-8-sig"), type=Pipeline)
        elif "tokenizer.model" in self.files:
            pipeline = self._from_sentencepiece()
        elif {"vocab.json", "merges.txt"} <= self.files.keys():
            pipeline = self._from_merges()
        else:
            raise InputError(
                f"GGUF includes the tokenizer, and {self.name} has no tokenizer.json or tokenizer.model.",
                "Put its tokenizer files beside its weights. transformers' save_pretrained writes them.",
                code="no-tokenizer",
                where=self.name,
            )
        older = self.json("added_tokens.json") if self._is_old else {}
        listed = [{"id": index, "content": text} for text, index in older.items()]
        listed += [
            own | {"id": int(key)} for key, own in self.settings.get("added_tokens_decoder", {}).items()
        ]
        stated = msgspec.convert(listed, list[AddedToken])
        tokens = [*stated, *pipeline.added_tokens] if self._is_old else [*pipeline.added_tokens, *stated]
        pipeline.added_tokens = list({token.id: token for token in tokens}.values())
        return pipeline

    def _path(self, file: str) -> Path:
        source, name = self.files[file]
        require_cached(source, [name])
        return source.fetch(name)

    def _template(self, file: str) -> str:
        """Any text passes for a template, so a link could put a private file into the output."""
        path = self._path(file)
        if leads_out(*self.files[file]):
            raise InputError(
                f"The model needs {one_line(file)}, but a link there leads out of its folder.",
                "Put a copy in the link's place.",
                code="link-leads-out",
                where=one_line(file),
            )
        return path.read_text("utf-8-sig")

    def _from_merges(self) -> Pipeline:
        """These two files have no patterns, so the tokenizer's class supplies them."""
        lines = self._path("merges.txt").read_text("utf-8-sig").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        model = msgspec.convert({"vocab": self.json("vocab.json"), "merges": merges}, Model)
        name = _CLASS_PRE_TOKENIZERS.get(str(self.settings.get("tokenizer_class")).removesuffix("Fast"))
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
            for pattern in (BY_NAME[name].patterns if name else ())
        ]
        last = _BYTE_LEVEL | {"add_prefix_space": self.settings.get("add_prefix_space")}
        return Pipeline(model, pre_tokenizer={"type": "Sequence", "pretokenizers": [*splits, last]})

    def _from_sentencepiece(self) -> Pipeline:
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2

        messages: Any = sentencepiece_model_pb2  # it makes its classes as it is imported
        try:
            proto = messages.ModelProto.FromString(self._path("tokenizer.model").read_bytes())
        except DecodeError as error:
            raise ValueError(f"tokenizer.model is not SentencePiece's: {error_text(error)}") from None
        trainer, normalizer, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
        model = Model(
            {piece.piece: index for index, piece in enumerate(proto.pieces)},
            "BPE" if trainer.model_type == trainer.BPE else "Unigram",
            unk_token=trainer.unk_piece,
            byte_fallback=trainer.byte_fallback,
            scores=[piece.score for piece in proto.pieces],
        )
        added = [
            AddedToken(piece.piece, index, special=piece.type != kinds.USER_DEFINED, normalized=True)
            for index, piece in enumerate(proto.pieces)
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
        defaults = {"bos_token": trainer.bos_piece, "eos_token": trainer.eos_piece, "add_bos_token": True}
        self.settings = defaults | self.settings
        stated = self.settings.get("add_prefix_space")
        has_prefix = normalizer.add_dummy_prefix if stated is None else stated
        scheme = "never" if not has_prefix else "always" if self.settings.get("legacy", True) else "first"
        metaspace = {"type": "Metaspace", "replacement": SPACE, "split": False, "prepend_scheme": scheme}
        changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
        return Pipeline(model, added, {"type": "Precompiled"} if changes_text else None, metaspace)
