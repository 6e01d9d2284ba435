"""Choose the GPUs that will serve the model, seeing at once whether it fits."""

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.suggester import SuggestFromList
from textual.widgets import Static

from mqtui.errors import InputError, require_no_errors
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import CARDS
from mqtui.text import counted, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.target import remember_target
from mqtui.tui.widgets.controls import Field, row
from mqtui.tui.widgets.memory_bar import memory_bar

_FIELDS = {
    "gpu": ("GPU", "4090, H100, 24GB or auto; empty for none"),
    "gpus": ("How many", "1"),
    "context": ("Context", "such as 32k; empty for the longest that fits"),
    "sequences": ("Sequences", "1, each at the full context"),
}
_INVITATION = "Name a GPU to see whether the model fits it. It is remembered for other models."


class TargetDialog(Form[Plan]):
    AUTO_FOCUS = "#gpu"
    DEFAULT_CSS = "TargetDialog #outcome { height: 9; }"

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def compose(self) -> ComposeResult:
        given = self._plan.preset.serve.model_dump(exclude_defaults=True) if self._plan.preset.serve else {}
        names = SuggestFromList(["auto", *(card.name for card in CARDS)], case_sensitive=False)
        with self.form("Where it will be served", "apply"):
            for key, (caption, placeholder) in _FIELDS.items():
                suggester = names if key == "gpu" else None
                yield row(caption, Field(given.get(key), placeholder, id=key, suggester=suggester))
            yield Static(id="outcome")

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
        try:
            text = _answer(await in_thread(self._planned, self._target()), min(self.app.size.width, 80) - 4)
        except InputError as error:
            text = looks.lines(
                looks.marked("error", problem.message.removeprefix("serve.")) for problem in error.problems
            )
        self.show("outcome", text, layout=False)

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
    reserve = size_text(serving.reserve_bytes or 0)
    facts = [f"{size_text(serving.gpu.memory_bytes)} each, less a reserve of {reserve}."]
    if serving.max_context:
        facts.append(f"Up to {counted(serving.max_context, 'token')} fit.")
    return looks.lines(
        [memory_bar(serving, width), looks.muted(" ".join(facts)), looks.problem_lines(serving.problems)]
    )
