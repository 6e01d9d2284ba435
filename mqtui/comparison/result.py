"""What `mqtui compare --json` prints. Every front end and report reads it through these classes."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, computed_field

from mqtui.verification.figures import Assessed, Figures

TaskType = Literal["generator", "classifier", "embedder", "reranker"]


class FigureNames(NamedTuple):
    """The names of the figures by which one type of model is compared."""

    error: str
    agreement: str | None
    item: str
    """The things that get one error each, in the plural."""


_FIGURE_NAMES: dict[TaskType, FigureNames] = {
    "generator": FigureNames("KL", "Top-1", "tokens"),
    "classifier": FigureNames("KL", "Same label", "predictions"),
    "embedder": FigureNames("Cosine distance", None, "texts"),
    "reranker": FigureNames("Pairs out of order", "Same best", "queries"),
}


class RankedFigures(Figures, frozen=True):
    """One candidate's figures on some text, with the error by which it is ranked."""

    items: int
    sequences: int
    error: float
    """The mean KL, cosine distance or share of pairs out of order."""
    error_low: float | None
    error_high: float | None
    error_p99: float
    kl_p99: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1(self) -> float | None:
        return self.top1_agreement


class Piece(BaseModel, frozen=True):
    """A token, or the whole text where a model has one output for it."""

    text: str
    error: float | None
    """None for context that is not scored."""


class Passage(BaseModel, frozen=True):
    kind: str
    where: str
    error: float
    """The error of its worst piece."""
    pieces: list[Piece]
    original_choice: str | None = None
    candidate_choice: str | None = None
    """What each model puts first at the worst piece."""


class LayerError(BaseModel, frozen=True):
    name: str
    """A block's number, `embedding` or `lm_head`."""
    error: float
    """The relative error of its output when it is given the original's input."""
    share: float
    """Its share of the squared errors of all the layers."""
    schemes: list[str]


class Repair(BaseModel, frozen=True):
    """A group that gives a layer more bits, if it is put last in the candidate's preset."""

    layers: list[str]
    group: dict[str, Any]
    share: float
    added_bytes: int


class TaskScore(BaseModel, frozen=True):
    task: str
    metric: str
    questions: int | None
    score: float
    stderr: float | None
    original: float
    original_stderr: float | None
    recovery: float | None
    """The score over the original's; the inverse where lower is better."""
    recovery_stderr: float | None


class Candidate(RankedFigures, Assessed, frozen=True):
    source: str
    name: str
    preset: str | None = None
    """The name of the preset that made it, if it is in the library."""
    size_bytes: int
    kinds: dict[str, RankedFigures]
    passages: list[Passage]
    layers: list[LayerError]
    repairs: list[Repair]
    """The first is for the worst few layers together; then one for each layer that more bits could help."""
    answers: list[str]
    tasks: list[TaskScore]
    seen_in_calibration: float | None
    """The share of sequences found in its calibration text, where that text is known and at hand."""


class Original(BaseModel, frozen=True):
    source: str
    name: str
    size_bytes: int
    perplexity: float | None
    answers: list[str]
    cached: bool
    """Whether all of its results came from the cache."""


class PairVerdict(BaseModel, frozen=True):
    """Two candidates by name; `first` has the lower error on this text."""

    first: str
    second: str
    verdict: Literal["better", "cannot tell", "same"]
    difference: float
    low: float | None
    high: float | None
    more_tokens: int | None


class Comparison(BaseModel, frozen=True):
    purpose: TaskType
    data: list[str]
    text_id: str
    """Figures can be set side by side only where this is the same."""
    tokens: int
    sequences: int
    dtype: str
    prompts: list[str]
    original: Original
    candidates: list[Candidate]
    """In the order given."""
    pairs: list[PairVerdict]
    problems: list[dict[str, Any]]
    reports: list[str] = []

    @property
    def measure(self) -> FigureNames:
        return _FIGURE_NAMES[self.purpose]

    @property
    def ranked(self) -> list[Candidate]:
        return sorted(self.candidates, key=lambda candidate: (candidate.error, candidate.size_bytes))
