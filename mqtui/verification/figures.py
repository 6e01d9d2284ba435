"""How far a checkpoint's outputs are from its original's, and what a smoke test reports and records."""

import math
from typing import Self

from pydantic import AliasChoices, BaseModel, Field

from mqtui.checkpoint.local_paths import cut_paths_in
from mqtui.errors import JobError
from mqtui.preset.model import Smoke


class Figures(BaseModel, frozen=True):
    """A figure that was not measured, or that this type of model does not have, is `None`."""

    kl: float | None = None
    kl_low: float | None = None
    kl_high: float | None = None
    """With `kl_low`, a 95% interval."""
    top1_agreement: float | None = Field(
        default=None, validation_alias=AliasChoices("top1_agreement", "top1")
    )
    """`compare` also calls it `top1`."""
    cosine: float | None = None
    rank_agreement: float | None = None
    label_agreement: float | None = None
    perplexity: float | None = None
    original_perplexity: float | None = None


class _SmokeSummary(Figures, frozen=True):
    tokens: int | None = None
    sequences: int | None = None
    text_id: str | None = None
    """A digest of the scored tokens."""
    loader: str | None = None
    skipped: str | None = None
    """The reason, if there was no test."""


class Generation(BaseModel, frozen=True):
    prompt: str
    original: str | None
    quantized: str
    first_difference: int | None
    """The position of the first token in which the two answers differ."""


class SmokeResult(_SmokeSummary, frozen=True):
    """What `mqtui smoke --json` prints."""

    generations: list[Generation] = []
    loader_reason: str | None = None

    def require_within(self, max_kl: float) -> None:
        if self.kl is not None and not self.kl <= max_kl:
            answer = f" It answered {self.generations[0].quantized!r}." if self.generations else ""
            raise JobError(
                f"The smoke test failed: KL against the original is {self.kl:.3g}, above max_kl = "
                f"{max_kl:g}.{answer}",
                "Use more bits or a calibrated method, or raise max_kl.",
                code="kl-too-high",
                where="smoke.max_kl",
                result=self.model_dump(),
            )


class SmokeRecord(_SmokeSummary, frozen=True):
    """What a manifest keeps of a smoke test."""

    status: str
    """passed, failed, not compared, skipped or off."""
    max_kl: float | None
    """None for no limit."""
    prompts: tuple[str, ...]
    max_new_tokens: int

    @classmethod
    def of(cls, status: str, settings: Smoke, result: SmokeResult) -> Self:
        max_kl = settings.max_kl if math.isfinite(settings.max_kl) else None
        fields = result.model_dump() | settings.model_dump(mode="json") | {"status": status, "max_kl": max_kl}
        return cls.model_validate(cut_paths_in(fields))


def requires_kl(settings: Smoke) -> bool:
    """A max_kl that the user gave must be checked. The default one applies only where there is a KL."""
    return "max_kl" in settings.model_fields_set and math.isfinite(settings.max_kl)
