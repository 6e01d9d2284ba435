"""Predictions can be compared only where the same numbers stand for the same text."""

from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.engine.evaluation.documents import Warn
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.errors import InputError, Problem

_PROBE = "The Quick brown fox, naïvely, jumped 12345 times.\n\n    if x_1 >= 0: return '東京'"


def require_same_tokens(
    original: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    candidate: Checkpoint,
    trust_remote_code: bool,
    warn: Warn,
) -> None:
    """A candidate may add tokens of its own, as many add one for padding."""
    size, own_size = (
        text_config(checkpoint.config).get("vocab_size") for checkpoint in (original, candidate)
    )
    try:
        own = load_tokenizer(candidate, trust_remote_code)
    except InputError as error:
        if error.code != "no-tokenizer":
            raise
        if size != own_size:
            raise _different(
                original, candidate, f"its vocabulary has {own_size} tokens, not {size}"
            ) from None
        cause = f"{candidate.name} has no tokenizer, so it is taken to have the original's."
        warn(Problem("warning", cause, code="no-tokenizer", where=candidate.name))
        return
    vocabulary, own_vocabulary = tokenizer.get_vocab(), own.get_vocab()
    if moved := [token for token, number in vocabulary.items() if own_vocabulary.get(token) != number]:
        example = min(moved, key=vocabulary.__getitem__)
        fault = (
            f"{len(moved):,} of {len(vocabulary):,} tokens, such as {example!r}, are missing or renumbered"
        )
        raise _different(original, candidate, fault)
    if size and own_size and own_size < min(size, len(vocabulary)):
        raise _different(original, candidate, f"its vocabulary has {own_size:,} tokens, not {size:,}")
    if own.encode(_PROBE, add_special_tokens=False) != tokenizer.encode(_PROBE, add_special_tokens=False):
        raise _different(original, candidate, "it splits the same text differently")
    if own.chat_template != tokenizer.chat_template:
        cause = f"{candidate.name} has another chat template than the original, whose own is used for all."
        warn(Problem("warning", cause, code="chat-templates-differ", where=candidate.name))


def _different(original: Checkpoint, candidate: Checkpoint, fault: str) -> InputError:
    return InputError(
        f"{candidate.name} has a different tokenizer from {original.name}: {fault}.",
        "Compare it with the model that it was made from.",
        code="tokenizers-differ",
        where=candidate.name,
        options=("against",),
    )
