"""The job that generates with a checkpoint, and compares it with its original."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.errors import JobError, Problem
from mqtui.events import Emit
from mqtui.jobs.compare import loading_faults
from mqtui.jobs.request import Request
from mqtui.plan.destination import check_spelling
from mqtui.preset.files import build_preset
from mqtui.preset.model import Smoke
from mqtui.verification.figures import SmokeResult
from mqtui.verification.original import chosen_original


class SmokeReport(SmokeResult, frozen=True):
    problems: list[dict[str, Any]]
    """What is wrong with the original."""


class SmokeRequest(Request[SmokeReport], frozen=True):
    """A setting that is `None` takes the default of a preset's `[smoke]`."""

    kind: Literal["smoke"] = "smoke"
    model: str
    revision: str | None = None
    against: str | None = None
    """The original; by default the manifest's, if it needs no download."""
    prompts: tuple[str, ...] | None = None
    max_new_tokens: int | None = None
    max_kl: float | None = None
    text: Path | None = None
    text_tokens: int = 4096
    device: str = "auto"
    backend: str = "auto"
    trust_remote_code: bool = False

    @property
    def title(self) -> str:
        return f"Smoke test of {Path(self.model).name}"

    @property
    def places(self) -> tuple[str, ...]:
        return (self.model,)

    def summary(self, result: SmokeReport) -> str:
        if result.skipped:
            return "skipped"
        return result.quality_brief or "no original"

    @cached_property
    def _opened(self) -> tuple[Checkpoint, Checkpoint | None, Problem | None]:
        """The checkpoint, its original, and any problem with that original."""
        checkpoint = open_checkpoint(self.model, self.revision)
        return checkpoint, *chosen_original(checkpoint, self.against)

    def _settings(self) -> Smoke:
        given = self.model_dump(include={"prompts", "max_new_tokens", "max_kl"}, exclude_none=True)
        return build_preset({"smoke": given}, "The smoke test").smoke

    def _check(self) -> Iterator[Problem]:
        self._settings()
        if self.text_tokens < 2:
            cause = "Fewer than two tokens of the text leave nothing to predict."
            yield Problem("error", cause, "Give 2 or more.", code="text-too-short", options=("text_tokens",))
        if self.text and not self.text.exists():
            cause, remedy = f"{self.text} does not exist.", "Name a file or a folder of text or chats."
            yield Problem(
                "error", cause, remedy, code="text-missing", where=str(self.text), options=("text",)
            )
        for checkpoint in filter(None, self._opened[:2]):
            yield from check_spelling(checkpoint.name)
        yield from filter(None, self._opened[2:])

    def _perform(self, emit: Emit) -> SmokeReport:
        checkpoint, original, problem = self._opened
        for model in filter(None, (checkpoint, original)):
            if faults := list(loading_faults(model)):
                raise JobError.of(faults)

        from mqtui.engine.context import RunContext
        from mqtui.engine.evaluation.smoke import UserText, smoke_test
        from mqtui.engine.hardware.devices import choose_hardware

        text = UserText(self.text, self.text_tokens) if self.text else None
        hardware = choose_hardware(self.device, self.backend, emit)
        context = RunContext(hardware, emit, trust_remote_code=self.trust_remote_code)
        result = smoke_test(checkpoint, original, self._settings(), context, text)
        return SmokeReport(**vars(result), problems=[problem.json()] if problem else [])
