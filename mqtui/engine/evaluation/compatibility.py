"""Two models can be compared only if they give one kind of output, and number their tokens alike."""

from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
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

    size = text_config(original.config).get("vocab_size")
    own_size = text_config(candidate.config).get("vocab_size")
    try:
        own = load_tokenizer(candidate, trust_remote_code)
    except InputError as error:
        if error.code != "no-tokenizer":
            raise
        if size != own_size:
            raise different(f"its vocabulary has {own_size} tokens, not {size}") from None
        cause = f"{candidate.name} has no tokenizer, so it is taken to have the original's."
        warn(Problem("warning", cause, code="no-tokenizer", where=candidate.name))
        return
    # A GGUF file holds neither a token that has no row in the embedding, nor always Gemma's image token.
    image, own_vocabulary = getattr(tokenizer, "image_token", None), own.get_vocab()
    vocabulary = {
        token: number
        for token, number in tokenizer.get_vocab().items()
        if token != image and (not size or number < size)
    }
    if moved := [token for token, number in vocabulary.items() if own_vocabulary.get(token) != number]:
        share, example = f"{len(moved):,} of {len(vocabulary):,}", min(moved, key=vocabulary.__getitem__)
        raise different(f"{share} tokens, such as {example!r}, are missing or renumbered")
    if size and own_size and own_size < min(size, len(vocabulary)):
        raise different(f"its vocabulary has {own_size:,} tokens, not {size:,}")
    if _probe_tokens(own) != _probe_tokens(tokenizer):
        raise different("it splits the same text differently")
    if own.chat_template != tokenizer.chat_template:
        cause = f"{candidate.name} has a different chat template. The original's is used for all."
        warn(Problem("warning", cause, code="chat-templates-differ", where=candidate.name))


def _output_kind(checkpoint: Checkpoint) -> str | int:
    """A classifier's number of labels, which is two by default; for any other model, its task type."""
    task_type = task_type_of(checkpoint)
    return (len(checkpoint.config.get("id2label") or ()) or 2) if task_type == "classifier" else task_type


def _not_its_original(candidate: Checkpoint, cause: str, code: str) -> InputError:
    remedy = "Compare it with the model that it was made from."
    return InputError(cause, remedy, code=code, where=candidate.name, options=("against",))


def _probe_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those after a first word, since SentencePiece tokenizers differ in putting a space before it."""
    first, whole = tokenizer(["A", f"A {_PROBE}"], add_special_tokens=False)["input_ids"]
    return list(whole[len(first) :])
