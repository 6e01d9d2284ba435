"""The finished jobs of one model, side by side."""

from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import DataTable, Static

from mqtui.errors import InputError
from mqtui.jobs.queue import Written
from mqtui.jobs.recipe import Recipe
from mqtui.text import one_line, size_text
from mqtui.tui import looks
from mqtui.tui.dialogs.base import Dialog
from mqtui.tui.state.places import short_path


class Comparison(Dialog[Recipe]):
    """Answers with the recipe that is wanted back."""

    AUTO_FOCUS = "DataTable"

    def __init__(self, jobs: Sequence[Written]) -> None:
        super().__init__()
        self._jobs = sorted(jobs, key=lambda job: job.outcome.size_bytes)

    def compose(self) -> ComposeResult:
        table = DataTable[Text](cursor_type="row")
        table.add_columns("Size", "Bits", "KL", "Top-1", "Recipe")
        for job in self._jobs:
            outcome = job.outcome
            figures = (
                size_text(outcome.size_bytes),
                f"{outcome.bits_per_weight:.2f}",
                "–" if outcome.kl is None else f"{outcome.kl:.4f}",
                "–" if outcome.top1_agreement is None else f"{outcome.top1_agreement:.0%}",
            )
            table.add_row(*(Text(figure, justify="right") for figure in figures), Text(_recipe(job)))
        with self.frame("Finished jobs of this model", "[b]enter[/b] use its preset  [b]esc[/b] close"):
            yield table
            yield Static(id="outcome")

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        job = self._jobs[event.cursor_row]
        tokens = job.outcome.tokens
        basis = (
            f"KL is the smoke test's, on {tokens} tokens: a rough guide." if tokens else "No smoke test ran."
        )
        lines = [
            looks.plain(short_path(job.request.output), "bold"),
            looks.muted(basis),
            looks.plain(_recipe(job)),
        ]
        self.query_one("#outcome", Static).update(looks.lines(lines))

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.answer(self._jobs[event.cursor_row].request.recipe)


def _recipe(job: Written) -> str:
    try:
        return one_line(looks.recipe_text(job.request.recipe.preset))
    except InputError:
        return "(a preset that this mqtui cannot read)"
