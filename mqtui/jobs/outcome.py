"""The figures that the history and the library keep of a checkpoint."""

from mqtui.text import size_text
from mqtui.verification.figures import Assessed, Generation


class Outcome(Assessed, frozen=True):
    """The size and the time come from the job. The other figures come from its smoke test."""

    size_bytes: int
    bits_per_weight: float | None = None
    elapsed_s: float | None = None
    """These two are unknown for a checkpoint that was added to the library afterwards."""
    tokens: int | None = None
    text_id: str | None = None
    """Figures can be ranked together only where this is the same."""
    generations: tuple[Generation, ...] = ()
    command: str | None = None
    ollama_command: str | None = None
    """The commands that serve it. Only the history keeps these three."""

    @property
    def loss(self) -> float | None:
        """The value that `figure` shows, converted so that less is better."""
        agreements = (self.rank_agreement, self.label_agreement, self.cosine)
        losses = (self.kl, *(1 - agreement for agreement in agreements if agreement is not None))
        return next((loss for loss in losses if loss is not None), None)

    @property
    def brief(self) -> str:
        return " · ".join(filter(None, (size_text(self.size_bytes), self.quality_brief)))

    def updated(self, newer: "Outcome") -> "Outcome":
        """With all that `newer` knows."""
        return self.model_copy(update={key: own for key, own in newer if own not in (None, ())})
