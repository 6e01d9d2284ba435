"""The part of a vision model's smoke test that shows it a picture. Text alone never runs its tower."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from mqtui.data.documents import DESCRIBE, Document
from mqtui.data.drawing import smoke_chat
from mqtui.engine.evaluation.corpus import Chunker, Sample
from mqtui.engine.evaluation.scoring import answer, running, score_outputs
from mqtui.engine.model.processor import Processor
from mqtui.engine.model.runner import generate_greedily
from mqtui.errors import MqtuiError
from mqtui.events import Emit, Note, Side
from mqtui.verification.figures import PictureCheck

PROMPT = f"[A red circle, a blue square and the word HELLO] {DESCRIBE}"
_TOKENS = 512


class PictureTest:
    """Both models are scored on a true description. One that is loaded whole also answers for itself."""

    def __init__(self, processor: Processor, max_new_tokens: int, emit: Emit) -> None:
        self._processor, self._max_new_tokens, self._emit = processor, max_new_tokens, emit
        self._logits: dict[Side, Tensor] = {}
        self.answers: dict[Side, list[int]] = {}
        self._sample: Sample | None = None
        self._skipped: str | None = None
        try:
            with running(processor.checkpoint):
                processor.check(Document("", smoke_chat()))
                self._sample = Chunker(processor, "generator", lambda _: None).chat_sample(
                    smoke_chat(), _TOKENS
                )
        except MqtuiError as error:
            self._skip(error)

    def run(
        self,
        side: Side,
        logits: Callable[[Sequence[Sample]], list[Tensor]],
        model: PreTrainedModel | None = None,
    ) -> None:
        """If the original cannot take the picture either, the output is not at fault."""
        if not (sample := self._sample):
            return
        try:
            with running(self._processor.checkpoint):
                (self._logits[side],) = logits([sample])
                if model:
                    inputs = self._processor.inputs(smoke_chat(answered=False), to_answer=True)
                    asked = inputs.pop("input_ids")[0].tolist()
                    images = {key: own.to(model.device) for key, own in inputs.items()}
                    generate = partial(generate_greedily, model, **images)
                    self.answers[side] = answer(generate, asked, self._max_new_tokens)
        except MqtuiError as error:
            if side != "original":
                raise
            self._skip(error)

    def _skip(self, error: MqtuiError) -> None:
        problem, self._sample = error.problems[0], None
        self._skipped = problem.cause.removesuffix(".")
        message = f"The smoke test shows no picture. {problem.cause} {problem.remedy}"
        self._emit(Note(message=message.strip(), severity="warning"))

    def result(self) -> PictureCheck:
        if not self._sample:
            return PictureCheck(skipped=self._skipped or "the picture does not fit the model's context")
        if "original" not in self._logits:
            return PictureCheck()
        scores = score_outputs("generator", self._sample, self._logits["original"], self._logits["quantized"])
        return PictureCheck(kl=float(scores.errors.mean()), tokens=self._sample.tokens)
