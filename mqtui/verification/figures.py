"""How far a checkpoint's outputs are from its original's, and what a smoke test reports and records."""

import math
from typing import Self

from pydantic import AliasChoices, BaseModel, Field, computed_field

from mqtui.checkpoint.local_paths import cut_paths_in
from mqtui.errors import JobError
from mqtui.events import Side
from mqtui.preset.methods import METHODS
from mqtui.preset.model import BROKEN_KL, Smoke
from mqtui.verification.quality import (
    BANDS,
    COSINE,
    KL,
    LABEL_AGREEMENT,
    MEANINGS,
    POOR,
    RANK_AGREEMENT,
    Quality,
    Scale,
)

_SCHEMES_NAMED = 3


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

    @property
    def _graded(self) -> tuple[Scale, float] | None:
        """The figure that is in the worst band."""
        figures = (
            (KL, self.kl),
            (COSINE, self.cosine),
            (RANK_AGREEMENT, self.rank_agreement),
            (LABEL_AGREEMENT, self.label_agreement),
        )
        measured = [(scale, value) for scale, value in figures if value is not None]
        return max(measured, key=lambda own: BANDS.index(own[0].band(own[1])), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quality(self) -> Quality | None:
        return self._graded[0].band(self._graded[1]) if self._graded else None

    @property
    def is_poor(self) -> bool:
        return self.quality in POOR

    @property
    def figure(self) -> str:
        """The main figure in a few characters, or nothing if none was measured."""
        figures = {
            "KL {:.4f}": self.kl,
            "rank {:.3f}": self.rank_agreement,
            "label {:.0%}": self.label_agreement,
            "cos {:.4f}": self.cosine,
        }
        return next((form.format(value) for form, value in figures.items() if value is not None), "")

    @property
    def quality_brief(self) -> str:
        return f"{self.quality} · {self.figure}" if self.quality else ""

    @property
    def assessment(self) -> str:
        """The band, what it means and why it was given; or nothing."""
        if not (self._graded and (quality := self.quality)):
            return ""
        scale, value = self._graded
        text = f"Quality: {quality}. {MEANINGS[quality]} ({scale.reason(value)})."
        ends = [KL.band(end) for end in (self.kl_low, self.kl_high) if end is not None and scale is KL]
        if others := [band for band in ends if band != quality]:
            text += f" That is near the limit: on other text it may be {others[-1]}."
        return text


class UsedScheme(BaseModel, frozen=True):
    scheme: str
    method: str | None
    """With any transform, as in `awq+imatrix`. None if mqtui did not round these weights."""

    @property
    def text(self) -> str:
        return f"{self.scheme} {self.method or ''}".strip()

    @property
    def is_uncalibrated(self) -> bool:
        return self.method in METHODS and not METHODS[self.method].solver


class QuantizedWeights(BaseModel, frozen=True):
    schemes: tuple[UsedScheme, ...] = ()
    """The one that holds the most weights comes first."""
    quantized_bits_per_weight: float | None = None
    """With their scales, and without the weights that stay unquantized."""

    @property
    def bits_text(self) -> str:
        return f"{self.quantized_bits_per_weight:.2f}" if self.quantized_bits_per_weight else ""

    @property
    def schemes_text(self) -> str:
        rest = len(self.schemes) - _SCHEMES_NAMED
        return ", ".join(own.text for own in self.schemes[:_SCHEMES_NAMED]) + f" and {rest} more" * (rest > 0)


class Assessed(QuantizedWeights, Figures, frozen=True):
    """Figures, with how the weights were made."""

    @property
    def next_step(self) -> str | None:
        """What to do about a poor result."""
        if not self.is_poor:
            return None
        more_bits = "more bits; `mqtui fit` spends them where they help most"
        generates = self.kl is not None and self.label_agreement is None
        if not (generates and self.schemes and self.schemes[0].is_uncalibrated):
            return f"Quantize it again with {more_bits}."
        also = "or" if self.quality == "degraded" else "and"
        return f'Quantize it again with method "guided", which adds no size, {also} with {more_bits}.'


class PictureCheck(BaseModel, frozen=True):
    """What a vision model made of the picture that the smoke test draws."""

    kl: float | None = None
    """On a description of it. That is too few tokens for more than telling a broken tower."""
    tokens: int | None = None
    skipped: str | None = None
    """The reason, if it was shown none."""

    def is_broken(self, max_kl: float) -> bool:
        return self.kl is not None and not self.kl <= max(max_kl, BROKEN_KL)


class _SmokeSummary(Figures, frozen=True):
    tokens: int | None = None
    sequences: int | None = None
    text_id: str | None = None
    """A digest of the scored tokens."""
    loader: str | None = None
    skipped: str | None = None
    """The reason, if there was no test."""
    picture: PictureCheck | None = None


class Generation(BaseModel, frozen=True):
    prompt: str
    original: str | None
    quantized: str
    first_difference: int | None
    """The position of the first token in which the two answers differ."""
    cut: tuple[Side, ...] = ()
    """The answers of a smoke test that stopped at its limit of tokens."""

    @property
    def answers(self) -> dict[Side, str]:
        """As they are shown: one that was cut ends in an ellipsis."""
        texts: dict[Side, str | None] = {"original": self.original, "quantized": self.quantized}
        return {
            side: own.strip() + "…" * (side in self.cut) for side, own in texts.items() if own is not None
        }


class SmokeResult(_SmokeSummary, Assessed, frozen=True):
    """What `mqtui smoke --json` prints."""

    generations: list[Generation] = []
    loader_reason: str | None = None

    def require_within(self, max_kl: float) -> None:
        if self.kl is not None and not self.kl <= max_kl:
            answer = f" It answered {self.generations[0].quantized!r}." if self.generations else ""
            raise JobError(
                f"The smoke test failed: KL against the original is {self.kl:.3g}, above max_kl = "
                f"{max_kl:g}.{answer}",
                f"{self.next_step or 'Quantize it again with more bits.'} Or raise max_kl.",
                code="kl-too-high",
                where="smoke.max_kl",
                result=self.model_dump(),
            )
        if self.picture and self.picture.is_broken(max_kl):
            raise JobError(
                f"The smoke test failed: KL on a picture is {self.picture.kl:.3g}, which counts as broken.",
                "Give the vision tower more bits, or leave it unquantized. Or raise max_kl above that.",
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
        max_kl = settings.kl_limit if math.isfinite(settings.kl_limit) else None
        fields = result.model_dump() | settings.model_dump(mode="json") | {"status": status, "max_kl": max_kl}
        return cls.model_validate(cut_paths_in(fields))


def requires_kl(settings: Smoke) -> bool:
    """A max_kl that the user gave must be checked. The default one applies only where there is a KL."""
    return settings.max_kl is not None and math.isfinite(settings.max_kl)
