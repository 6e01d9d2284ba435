"""Choose the GPUs that will serve the model, seeing at once whether it fits."""

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.suggester import SuggestFromList
from textual.widgets import Static

from mqtui.errors import InputError, require_no_errors
from mqtui.plan.options import OPTION_HEADINGS, Option, what_fits
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import CARDS, memory_text
from mqtui.text import counted
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.target import remember_target
from mqtui.tui.widgets.controls import Field, row
from mqtui.tui.widgets.memory_bar import memory_bar

_FIELDS = {
    "gpu": ("GPU", "4090, H100, 24GB or auto; empty for none"),
    "gpus": ("How many", "1"),
    "context": ("Context", "such as 2k; empty for the longest that fits"),
    "sequences": ("Sequences", "1, each at the full context"),
}
_INVITATION = "Name a GPU to see what fits it. It is remembered for other models."
_NEXT_STEP = looks.invitation("Next, [b]p[/b] picks a preset. Without one, [b]r[/b] runs the best that fits.")


class TargetDialog(Form[Plan]):
    AUTO_FOCUS = "#gpu"
    DEFAULT_CSS = "TargetDialog #outcome { min-height: 4; } TargetDialog #options { min-height: 9; }"

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def compose(self) -> ComposeResult:
        given = self._plan.preset.serve.model_dump(exclude_defaults=True) if self._plan.preset.serve else {}
        names = SuggestFromList(["auto", *(card.name for card in CARDS)], case_sensitive=False)
        with self.form("What fits your GPU?", "apply"):
            for key, (caption, placeholder) in _FIELDS.items():
                suggester = names if key == "gpu" else None
                yield row(caption, Field(given.get(key), placeholder, id=key, suggester=suggester))
            yield Static(id="outcome")
            yield Static(id="options")

    def _target(self) -> Serve | None:
        table = {key: text for key in Serve.model_fields if (text := self.field(key).text)}
        return build_preset({"serve": table}, "").serve if "gpu" in table else None

    def _planned(self, target: Serve | None) -> Plan:
        """Raises for a fault of the target itself. Those of a group are for the main screen."""
        plan = resolve(self._plan.checkpoint, self._plan.preset.model_copy(update={"serve": target}))
        require_no_errors(
            problem for problem in (plan.serving.problems if plan.serving else ()) if not problem.module
        )
        return plan

    @work(exclusive=True)
    async def review(self) -> None:
        self.show("options", "")
        try:
            plan = await in_thread(self._planned, self._target())
        except InputError as error:
            mistakes = (problem.message.removeprefix("serve.") for problem in error.problems)
            self.show("outcome", looks.lines(looks.marked("error", mistake) for mistake in mistakes))
            return
        self.show("outcome", _answer(plan, self.query_one("#outcome").size.width))
        if plan.preset.serve:
            self.show("options", _table(await in_thread(what_fits, plan.checkpoint, plan.preset)))

    def action_accept(self) -> None:
        try:
            plan = self._planned(self._target())
        except InputError:
            self.app.bell()
        else:
            remember_target(plan.preset.serve)
            self.answer(plan)


def _answer(plan: Plan, width: int) -> Content:
    if not ((serving := plan.serving) and serving.gpu):
        return looks.muted(_INVITATION)
    context = f"Up to {counted(serving.max_context, 'token')} fit. " if serving.max_context else ""
    reserve = f"Of each GPU's {serving.gpu.size_text}, {memory_text(serving.reserve_bytes or 0)} is reserved."
    serious = (problem for problem in serving.problems if problem.severity != "note")
    lines = [memory_bar(serving, width), looks.muted(context + reserve), *map(looks.problem_line, serious)]
    return looks.lines(lines)


def _table(options: list[Option]) -> Content:
    row = "{:<12} {:>9}   {:<7} {:>15}".format
    styles = {True: "$text-success", False: "$foreground-muted", None: ""}
    rows = (looks.plain(row(*option.cells), styles[option.fits]) for option in options)
    return looks.lines([looks.plain(f"\n{row(*OPTION_HEADINGS)}", "bold"), *rows, _NEXT_STEP])
