"""The bands that say whether a result is good. `benchmarks/bands.py` has the measurements behind them."""

from itertools import chain
from typing import Literal, NamedTuple

from mqtui.preset.model import BROKEN_KL

Quality = Literal["near-lossless", "good", "degraded", "broken"]

MEANINGS: dict[Quality, str] = {
    "near-lossless": "It can hardly be told from the original",
    "good": "It stays close to the original",
    "degraded": "It works, but is noticeably worse than the original",
    "broken": "It has lost much of what the original can do",
}
BANDS = tuple(MEANINGS)
"""The best comes first."""
POOR = BANDS[2:]


class Scale(NamedTuple):
    """The limits of one figure, for every band but the last."""

    name: str
    limits: tuple[float, float, float]
    value_format: str
    limit_format: str

    @property
    def _is_loss(self) -> bool:
        return self.limits[0] < self.limits[1]

    def band(self, value: float) -> Quality:
        """NaN is within no limit."""
        within = (value <= limit if self._is_loss else value >= limit for limit in self.limits)
        return next((band for band, is_within in zip(BANDS, within, strict=False) if is_within), BANDS[-1])

    def reason(self, value: float) -> str:
        """The figure beside the limit that it keeps or, if it is poor, the one that it misses."""
        band = self.band(value)
        if band in POOR:
            relation, limit = "above" if self._is_loss else "below", self.limits[BANDS.index(band) - 1]
        else:
            relation, limit = "at most" if self._is_loss else "at least", self.limits[BANDS.index(band)]
        return f"{self.name} {value:{self.value_format}} is {relation} {limit:{self.limit_format}}"


KL = Scale("KL", (0.01, 0.1, BROKEN_KL), ".3g", "g")
COSINE = Scale("Mean cosine", (0.999, 0.97, 0.9), ".4f", "g")
RANK_AGREEMENT = Scale("Rank agreement", (0.99, 0.95, 0.9), ".1%", ".0%")
LABEL_AGREEMENT = RANK_AGREEMENT._replace(name="Label agreement")

KL_MEANING = "KL is how far its predictions are from the original's; 0 is identical."
KL_BANDS = "A result is {} up to KL {:g}, {} up to {:g}, {} up to {:g}, and {} above that.".format(
    *chain(*zip(BANDS, KL.limits, strict=False)), BANDS[-1]
)
