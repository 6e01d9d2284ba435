"""The figures that the history and the library keep of a checkpoint."""

from mqtui.text import size_text
from mqtui.verification.figures import Figures


class Outcome(Figures, frozen=True):
    """The size and the time come from the job. The other figures come from its smoke test."""

    size_bytes: int
    bits_per_weight: float | None = None
    elapsed_s: float | None = None
    """These two are unknown for a checkpoint that was added to the library afterwards."""
    tokens: int | None = None
    text_id: str | None = None
    """Figures can be ranked together only where this is the same."""

    @property
    def quality(self) -> str:
        """The main quality figure as text, or nothing if none was measured."""
        figures = {
            "KL {:.4f}": self.kl,
            "rank {:.3f}": self.rank_agreement,
            "label {:.0%}": self.label_agreement,
            "cos {:.4f}": self.cosine,
        }
        return next((form.format(value) for form, value in figures.items() if value is not None), "")

    @property
    def loss(self) -> float | None:
        """The figure that `quality` shows, converted so that less is better."""
        agreements = (self.rank_agreement, self.label_agreement, self.cosine)
        losses = (self.kl, *(1 - agreement for agreement in agreements if agreement is not None))
        return next((loss for loss in losses if loss is not None), None)

    @property
    def brief(self) -> str:
        return " · ".join(filter(None, (size_text(self.size_bytes), self.quality)))
