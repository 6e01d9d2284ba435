"""Two models can be compared only if they give one kind of output, and number their tokens alike."""

from math import inf

from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.gguf.pre_tokenizers import SPACE
from mqtui.checkpoint.gguf.special_tokens import PREFIX
from mqtui.checkpoint.roles import text_config
from mqtui.engine.evaluation.documents import Warn
from mqtui.engine.evaluation.obstacles import why_not_runnable
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.errors import InputError, Problem

_PROBE = "The Quick brown fox, naïvely, jumped 12345 times.\n\n    if x_1 >= 0: return '東京'"


def require_comparable(original: Checkpoint, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """The checkpoint must run, and give the same kind of output as the original."""
    if obstacle := why_not_runnable(checkpoint, trust_remote_code):
        cause = f"{checkpoint.name} cannot be compared: {obstacle.reason}."
        code, remedy = "cannot-compare", "Choose a text model that transformers runs."
        if obstacle.options:
            code, remedy = "untrusted-code", "Read that code, then choose to trust it."
        raise InputError(cause, remedy, code=code, where=checkpoint.name, options=obstacle.options)
    if _output_kind(checkpoint) != _output_kind(original):
        cause = f"{checkpoint.name} and {original.name} give different kinds of output."
        raise _not_its_original(checkpoint, cause, "outputs-differ")


def require_same_tokens(
    original: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    candidate: Checkpoint,
    trust_remote_code: bool,
    warn: Warn,
) -> None:
    """A candidate may add tokens of its own, as many add one for padding."""

    def different(fault: str) -> InputError:
        cause = f"{candidate.name} has a different tokenizer from {original.name}: {fault}."
        return _not_its_original(candidate, cause, "tokenizers-differ")

    def warning(fact: str, code: str) -> None:
        warn(Problem("warning", f"{candidate.name} {fact}", code=code, where=candidate.name))

    size = text_config(original.config).get("vocab_size")
    own_size = text_config(candidate.config).get("vocab_size")
    try:
        own = load_tokenizer(candidate, trust_remote_code)
    except InputError as error:
        if error.code not in ("no-tokenizer", "unknown-tokenizer"):
            raise
        own = None
    if not (own_tokens := _tokens_of(candidate, own)):
        if size != own_size:
            raise different(f"its vocabulary has {own_size} tokens, not {size}")
        return warning("has no tokenizer, so it is taken to have the original's.", "no-tokenizer")
    # A GGUF file holds neither a token that has no row in the embedding, nor always Gemma's image token.
    image = getattr(tokenizer, "image_token", None)
    tokens = {
        at: token for token, at in tokenizer.get_vocab().items() if token != image and at < (size or inf)
    }
    if moved := [at for at, token in tokens.items() if _plain(token) != _plain(own_tokens.get(at, ""))]:
        share, example = f"{len(moved):,} of {len(tokens):,}", tokens[min(moved)]
        raise different(f"{share} tokens, such as {example!r}, are missing or renumbered")
    if size and own_size and own_size < min(size, len(tokens)):
        raise different(f"its vocabulary has {own_size:,} tokens, not {size:,}")
    if own is None or _probe_tokens(own) != _probe_tokens(tokenizer):
        if not (candidate.gguf or original.gguf):  # llama.cpp only approximates some tokenizers
            raise different("it splits the same text differently")
        warning("may split text differently. The original's tokens are used for all.", "tokenizers-differ")
    elif own.chat_template != tokenizer.chat_template:
        warning("has a different chat template. The original's is used for all.", "chat-templates-differ")


def _tokens_of(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase | None) -> dict[int, str]:
    """A GGUF file lists them even if mqtui does not know how it splits text."""
    if tokenizer is not None:
        return {number: token for token, number in tokenizer.get_vocab().items()}
    return dict(enumerate(checkpoint.gguf.header.keys.get(f"{PREFIX}tokens", ()))) if checkpoint.gguf else {}


def _plain(token: str) -> str:
    """GGUF files spell the spaces in an added token plainly."""
    return token.replace(SPACE, " ")


def _probe_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those after a first word, since SentencePiece tokenizers differ in putting a space before it."""
    first, whole = tokenizer(["A", f"A {_PROBE}"], add_special_tokens=False)["input_ids"]
    return list(whole[len(first) :])


def _output_kind(checkpoint: Checkpoint) -> str | int:
    """A classifier's number of labels, which is two by default; for any other model, its task type."""
    task_type = task_type_of(checkpoint)
    return (len(checkpoint.config.get("id2label") or ()) or 2) if task_type == "classifier" else task_type


def _not_its_original(candidate: Checkpoint, cause: str, code: str) -> InputError:
    remedy = "Compare it with the model that it was made from."
    return InputError(cause, remedy, code=code, where=candidate.name, options=("against",))
