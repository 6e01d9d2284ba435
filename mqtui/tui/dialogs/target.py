"""Choose the runtime and the GPUs or RAM that will serve the model, seeing at once whether it fits."""

from textual import on, work
from textual.app import ComposeResult
from textual.content import Content
from textual.suggester import SuggestFromList
from textual.widgets import Input, Static

from mqtui.errors import InputError, errors_in, require_no_errors
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF
from mqtui.plan.options import OPTION_HEADINGS, Option, what_fits
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.gpus import CARDS, memory_text, names_ram
from mqtui.text import counted
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.draft import is_blank, shown_problems
from mqtui.tui.state.target import remember_target
from mqtui.tui.widgets.controls import Choice, Field, row
from mqtui.tui.widgets.memory_bar import memory_bar

_FIELDS = {
    "gpu": ("GPU or RAM", "4090, H100, 24GB, auto; for a laptop, 16GB RAM"),
    "gpus": ("How many", "1"),
    "context": ("Context", "such as 2k; empty for the default"),
    "sequences": ("Sequences", "1, each at the full context"),
}
_CONTAINERS = {COMPRESSED_TENSORS: "vLLM", GGUF: "GGUF: llama.cpp, Ollama, LM Studio"}
_GROUPS_GO = "Your groups were for the other runtime, so they go. u brings them back."
_INVITATION = "Name a GPU, or RAM, to see what fits it. It is remembered for other models."
_NEXT_STEP = looks.invitation("Next, [b]p[/b] picks a preset. Without one, [b]r[/b] runs the best that fits.")


class TargetDialog(Form[Plan]):
    AUTO_FOCUS = "#gpu"
    DEFAULT_CSS = "TargetDialog #outcome { min-height: 3; } TargetDialog #options { min-height: 9; }"

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def compose(self) -> ComposeResult:
        given = self._plan.preset.serve.model_dump(exclude_defaults=True) if self._plan.preset.serve else {}
        names = SuggestFromList(["auto", *(card.name for card in CARDS)], case_sensitive=False)
        with self.form("What fits your GPU or laptop?", "apply"):
            if not self._plan.checkpoint.gguf:
                yield row("Runs in", Choice(_CONTAINERS, self._plan.preset.container, id="container"))
            for key, (caption, placeholder) in _FIELDS.items():
                suggester = names if key == "gpu" else None
                yield row(caption, Field(given.get(key), placeholder, id=key, suggester=suggester))
            yield Static(id="outcome")
            yield Static(id="options")

    @on(Input.Changed, "#gpu")
    def _follow_ram(self, event: Input.Changed) -> None:
        for choice in self.query(Choice) if names_ram(event.value) else ():
            choice.offer(_CONTAINERS, GGUF)

    def _preset(self) -> Preset:
        table = {key: text for key in Serve.model_fields if (text := self.field(key).text)}
        target = build_preset({"serve": table}, "").serve if "gpu" in table else None
        preset = self._plan.preset.model_copy(update={"serve": target})
        if (container := self.choices().get("container", preset.container)) == preset.container:
            return preset
        return preset.in_container(container).model_copy(update={"groups": (), "kv_cache": None})

    def _planned(self, preset: Preset) -> Plan:
        """Raises for a fault of the target itself. Those of a group are for the main screen."""
        plan = resolve(self._plan.checkpoint, preset)
        require_no_errors(
            problem for problem in (plan.serving.problems if plan.serving else ()) if not problem.module
        )
        return plan

    @work(exclusive=True)
    async def review(self) -> None:
        self.show("options", "")
        try:
            plan = await in_thread(self._planned, self._preset())
        except InputError as error:
            mistakes = (problem.message.removeprefix("serve.") for problem in error.problems)
            self.show("outcome", looks.lines(looks.marked("error", mistake) for mistake in mistakes))
            return
        lost = [looks.marked("warning", _GROUPS_GO)] * (plan.preset.groups != self._plan.preset.groups)
        self.show("outcome", looks.lines([*_answer(plan, self.query_one("#outcome").size.width), *lost]))
        if plan.preset.serve:
            self.show("options", _table(await in_thread(what_fits, plan.checkpoint, plan.preset)))

    def action_accept(self) -> None:
        try:
            plan = self._planned(self._preset())
        except InputError:
            self.app.bell()
        else:
            remember_target(plan.preset.serve, plan.preset.container)
            self.answer(plan)


def _answer(plan: Plan, width: int) -> list[Content]:
    if not ((serving := plan.serving) and serving.gpu):
        return [looks.muted(_INVITATION)]
    if is_blank(plan) and plan.preset.container != plan.checkpoint.container:  # it never runs there as it is
        return list(map(looks.problem_line, errors_in(shown_problems(plan))[:1]))
    context = f"Up to {counted(serving.max_context, 'token')} fit. " if serving.max_context else ""
    reserve = f"Of {serving.memory_name}, {memory_text(serving.reserve_bytes or 0)} is reserved."
    serious = (problem for problem in serving.problems if problem.severity != "note")
    return [memory_bar(serving, width), looks.muted(context + reserve), *map(looks.problem_line, serious)]


def _table(options: list[Option]) -> Content:
    row = "{:<12} {:>9}   {:<7} {:>15}".format
    styles = {True: "$text-success", False: "$foreground-muted", None: ""}
    rows = (looks.plain(row(*option.cells), styles[option.fits]) for option in options)
    return looks.lines([looks.plain(f"\n{row(*OPTION_HEADINGS)}", "bold"), *rows, _NEXT_STEP])
