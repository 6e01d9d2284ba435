"""Small tokenizers with the pipelines of real ones, trained on awkward text."""

import io
import json
from functools import cache

import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from support.vocabularies import AWKWARD, MARKS

ENDS = ["<|im_end|>", "<|endoftext|>", "<stop>", "<halt>", "<wait>", "<done>", "<over>", "<quit>"]

# Spelled as in the publishers' files, and not taken from our table.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GPT4O = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def split(pattern, behavior="isolated", invert=False):
    return Sequence(
        [Split(Regex(pattern), behavior, invert), ByteLevel(add_prefix_space=False, use_regex=False)]
    )


PIPELINES = {
    "gpt-2": ByteLevel(add_prefix_space=False),
    "smollm": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
    "llama-bpe": split(LLAMA3),
    "dbrx": split(LLAMA3, "removed", invert=True),
    "qwen2": transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
    "qwen35": transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer,
    "tekken": split(TEKKEN),
    "gpt-4o": split(GPT4O, "removed", invert=True),
}


@cache
def trained():
    """Every piece that any pipeline cuts is a token, so that a cut in another place changes the ids."""
    pieces = [piece for own in PIPELINES.values() for piece, _ in own.pre_tokenize_str(AWKWARD + MARKS)]
    core = Tokenizer(models.BPE())
    core.train_from_iterator(
        pieces, trainers.BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    )
    model = json.loads(core.to_str())["model"]
    vocab = model["vocab"] | {"Ġunmerged": len(model["vocab"])}
    return vocab, list(map(tuple, model["merges"]))


def byte_level(name):
    core = Tokenizer(models.BPE(*trained(), ignore_merges=name in ("llama-bpe", "tekken")))
    core.pre_tokenizer, core.decoder = PIPELINES[name], decoders.ByteLevel()
    core.normalizer = normalizers.NFC() if name.startswith("qwen") else None
    core.add_special_tokens(["<s>", "</s>", *ENDS])
    core.add_tokens(["<think>", "</think>"])
    if name in ("llama-bpe", "qwen35"):
        bos = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))]
        )
        core.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    return core


@cache
def sentencepiece_model(prefix=True, symbols=(), **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(AWKWARD.replace("你好", "").split("\n") * 3),
        model_writer=model,
        vocab_size=700,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        user_defined_symbols=list(symbols),
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        hard_vocab_limit=False,
        **{"model_type": "bpe", "normalization_rule_name": "identity"} | settings,
    )
    return model.getvalue()


def llama2(tmp_path, **settings):
    """As transformers converts SentencePiece's own file."""
    (folder := tmp_path / "sentencepiece").mkdir()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return transformers.LlamaTokenizer.from_pretrained(
        folder, add_bos_token=True, **settings
    ).backend_tokenizer


def legacy(core):
    core.pre_tokenizer = None
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return core
