"""What to compare the marked results with, and on which text."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from textual import work
from textual.app import ComposeResult
from textual.widgets import Static

from mqtui.comparison.options import DEFAULT_TOKENS, data_file, task_file
from mqtui.errors import errors_in
from mqtui.jobs.compare import CompareRequest
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.widgets.controls import Choice, Field, row, trust_row

_FIELDS = {
    "data": ("Text", "prose, code and chat; or a file, folder or Hub data set"),
    "tokens": ("Tokens", f"up to {DEFAULT_TOKENS}"),
    "prompt": ("Prompt", "two short questions; or one of your own"),
    "tasks": ("Tasks", "none; or lm-eval tasks, such as arc_easy, piqa"),
    "against": ("Original", "the model that they were made from"),
    "others": ("Also", "other folders or Hub ids to compare, with commas"),
}
_NOT_A_NUMBER = "The number of tokens is not a whole number. Type one, such as 20000."
_OUTLOOK = "It runs in the background. Results of earlier comparisons are reused."


class CompareDialog(Form[CompareRequest]):
    AUTO_FOCUS = "#data"

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__()
        self._sources = tuple(sources)

    def compose(self) -> ComposeResult:
        names = ", ".join(Path(source).name for source in self._sources)
        with self.form("Compare", "compare"):
            yield row("Candidates", Static(looks.plain(one_line(names), "bold")))
            for key, (caption, placeholder) in _FIELDS.items():
                yield row(caption, Field(None, placeholder, id=key))
            yield trust_row()
            yield Static(looks.muted(_OUTLOOK), id="outcome")

    def action_accept(self) -> None:
        self._check()

    @work(exclusive=True)
    async def _check(self) -> None:
        try:
            request = self._request()
        except ValidationError:
            self.show("outcome", looks.marked("error", _NOT_A_NUMBER))
            return
        self.show("outcome", looks.muted("Checking…"))
        if errors := errors_in(await in_thread(request.preflight)):
            self.show("outcome", looks.lines(looks.marked("error", problem.message) for problem in errors))
        else:
            self.answer(request)

    def _request(self) -> CompareRequest:
        typed = {key: self.field(key).text for key in _FIELDS}
        others, tasks = (filter(None, map(str.strip, typed[key].split(","))) for key in ("others", "tasks"))
        data, prompt = typed["data"], typed["prompt"]
        return CompareRequest.model_validate(
            {
                "candidates": (*self._sources, *others),
                "against": typed["against"] or None,
                "data": [str(data_file(data) or data)] if data else [],
                "tokens": typed["tokens"].replace(",", "") or None,
                "prompts": [prompt] if prompt else None,
                "tasks": [str(task_file(name) or name) for name in tasks],
                "trust_remote_code": self.query_one(Choice).value,
            }
        )
