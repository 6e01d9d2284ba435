"""The views of a comparison: its plot, and its tables, passages, layers and answers as text."""

from collections.abc import Iterator

from rich.cells import cell_len
from textual.color import Color
from textual.content import Content
from textual_plotext import PlotextPlot

from mqtui.comparison import wording
from mqtui.comparison.plot import Axis
from mqtui.comparison.result import Candidate, Comparison, LayerError, Passage
from mqtui.text import one_line
from mqtui.tui import looks

_HEAT_STYLES = ("", "$text-warning", "bold $text-error", "bold reverse $text-error")
_DISPENSABLE = (">p99", ">Perplexity", ">Original", ">95% interval")
_NARROWEST_NAME, _GAP = 14, 2


class ComparisonPlot(PlotextPlot):
    """Each candidate is its number in the table, on a line that spans its interval."""

    def draw(self, comparison: Comparison, chosen: Candidate) -> None:
        sizes, errors, plot = Axis.of_sizes(comparison), Axis.of_errors(comparison), self.plt
        plot.clear_data()
        plot.frame(False)
        for number, candidate in sorted(enumerate(comparison.ranked, 1), key=lambda pair: pair[1] is chosen):
            colour = Color.parse(self.app.theme_variables["accent" if candidate is chosen else "primary"]).rgb
            across = sizes.place(candidate.size_bytes)
            ends = [
                errors.place(end or candidate.error) for end in (candidate.error_low, candidate.error_high)
            ]
            plot.plot([across] * 2, ends, marker="│", color=colour)
            plot.scatter([across], [errors.place(candidate.error)], marker="●", color=colour)
            plot.text(str(number), across + 0.025, errors.place(candidate.error), color=colour)
        plot.xlim(0, 1)
        plot.ylim(0, 1)
        plot.xticks([*map(sizes.place, sizes.ticks)], [*sizes.ticks.values()])
        plot.yticks([*map(errors.place, errors.ticks)], [f"{label} " for label in errors.ticks.values()])
        self.refresh()


def table_lines(table: wording.Table, width: int) -> list[Content]:
    """The headings, then the rows. Where they are too wide, names are cut, and then lesser columns go."""
    rows = [[heading.removeprefix(">") for heading in table.headings], *table.rows]
    columns = {
        heading: [one_line(cell) for cell in cells]
        for heading, *cells in zip(table.headings, *rows, strict=True)
    }
    widths = {heading: max(map(cell_len, cells)) for heading, cells in columns.items()}
    names = [heading for heading in columns if not heading.startswith(">")]

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - width

    for dispensable in (*_DISPENSABLE, None):
        if excess() <= sum(max(0, widths[name] - _NARROWEST_NAME) for name in names):
            break
        widths.pop(dispensable or "", None)
    while excess() > 0 and widths[widest := max(names, key=widths.__getitem__)] > 4:
        widths[widest] -= 1
    return [
        Content(" " * _GAP).join(
            _fitted(columns[heading][row], room, heading in names) for heading, room in widths.items()
        )
        for row in range(len(rows))
    ]


def details(comparison: Comparison, chosen: Candidate, width: int) -> Iterator[Content]:
    """It starts with the figures that a narrow table leaves out."""
    interval = wording.interval_text(chosen.error_low, chosen.error_high)
    figures = f"{chosen.name}: " + f"95% interval {interval}, " * bool(interval)
    figures += f"99th percentile {wording.error_text(chosen.error_p99)}"
    if chosen.perplexity and chosen.original_perplexity:
        figures += f", perplexity {chosen.perplexity:.4g} (original {chosen.original_perplexity:.4g})"
    yield looks.plain(one_line(figures), "$text-accent")
    for table in filter(
        None, (wording.recipes(comparison), wording.task_scores(comparison), wording.by_kind(comparison))
    ):
        headings, *rows = table_lines(table, width)
        yield from (headings.stylize("bold"), *rows, Content())
    yield from map(looks.plain, [*wording.assessments(comparison), *wording.verdicts(comparison)])
    yield from (looks.marked("warning", problem["message"]) for problem in comparison.problems)
    yield looks.muted(f"{wording.basis(comparison)} Text id {comparison.text_id}, in {comparison.dtype}.")


def passages(comparison: Comparison, candidate: Candidate) -> Iterator[Content]:
    for passage in candidate.passages:
        yield from (looks.muted(wording.passage_caption(comparison, passage)), _marked(passage), Content())
    if not candidate.passages:
        yield looks.muted("It differs from the original nowhere.")


def answers(comparison: Comparison, chosen: Candidate) -> Iterator[Content]:
    """The original's, the chosen candidate's, then the others'."""
    given = wording.answers(
        comparison, sorted(comparison.ranked, key=lambda candidate: candidate is not chosen)
    )
    for prompt, pairs in given.items():
        yield looks.plain(prompt, "bold")
        for name, answer in pairs:
            label = looks.plain(f"{name}: ", "$text-accent" if name == chosen.name else "$foreground-muted")
            yield label + looks.plain(answer.replace("\n", "↵"))
        yield Content()
    if not given:
        yield looks.muted("No answers were generated.")


def layer_headings(width: int) -> Content:
    return _layer_row(
        "Layer", looks.plain("Relative error of its output"), "Error", "Share", "Schemes", width
    )


def layer_line(layer: LayerError, largest: float, width: int) -> Content:
    level = layer.error / largest if largest else 0.0
    bar = looks.plain("━" * round(level * _bar_width(width)), looks.HEAT.get_color(level).hex)
    figures = f"{layer.error:.2%}", f"{layer.share:.0%}"
    return _layer_row(layer.name, bar, *figures, ", ".join(layer.schemes), width)


def _bar_width(width: int) -> int:
    return max(4, width * 3 // 8)


def _layer_row(name: str, bar: Content, error: str, share: str, schemes: str, width: int) -> Content:
    facts = looks.plain(one_line(f" {error:>7} {share:>5}  {schemes}"))
    row = Content.assemble(looks.cell(name.rjust(9), 10), bar.truncate(_bar_width(width), pad=True), facts)
    return row.truncate(width, ellipsis=True)


def _fitted(cell: str, width: int, is_name: bool) -> Content:
    """A name loses its middle, since like names differ at their ends."""
    if is_name and len(cell) > width:
        cell = f"{cell[: width // 4]}…{cell[width // 4 + 1 - width :]}"
    return looks.cell(cell if is_name else cell.rjust(width), width)


def _marked(passage: Passage) -> Content:
    return Content("").join(
        looks.plain(
            piece.text.replace("\n", "↵").expandtabs(2),
            "$foreground-muted" if piece.error is None else _HEAT_STYLES[wording.heat(passage, piece.error)],
        )
        for piece in passage.pieces
    )
