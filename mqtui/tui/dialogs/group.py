"""Compose one group, and see what it does to the plan with every key."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from textual import events, on, work
from textual.app import ComposeResult
from textual.content import Content
from textual.suggester import SuggestFromList
from textual.widgets import Static

from mqtui.checkpoint.background import BackgroundPool
from mqtui.errors import InputError
from mqtui.formats.ggml import GGUF
from mqtui.plan.cost import method_text
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import counted, one_line, template
from mqtui.tui import looks
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state import group_form
from mqtui.tui.state.draft import with_group
from mqtui.tui.state.group_form import Values, settle
from mqtui.tui.widgets.controls import Choice, Field, row, switch_row

_PAUSE_S = 0.05
_NOTHING_SELECTED = "Type what to select: a role such as mlp, a name or a glob."
_MAIN_CHOICES = {"format": "Format", "activation_bits": "Activations", "method": "Method"}
_FOLDED_CHOICES = {
    "strategy": "Strategy",
    "group_size": "Group size",
    "symmetric": "Zero point",
    "dynamic": "Input scale",
    "signed_scales": "Signed scales",
    "transform": "Transform",
    "scale_dtype": "Scale type",
}
_SPELLINGS: dict[str, dict[Any, str]] = {
    "activation_bits": {16: "16 bits", 8: "8 bits", 4: "4 bits"},
    "symmetric": {True: "none", False: "asymmetric"},
    "group_size": {None: "auto"},
    "signed_scales": {None: "auto", False: "no", True: "yes"},
    "dynamic": {True: "dynamic", False: "static"},
    "transform": {None: "none"},
    "scale_dtype": {None: "model's"},
}
_FIELD_HINTS = {
    "select": "roles (attention, mlp, moe, linear…), names, globs or re:REGEX, with commas between",
    "layers": "only these layers, such as 0-3, 8 or last 4",
    "more": "→ shows the settings that mqtui otherwise chooses for you",
    "name": "a label for your own use",
    "n_candidates": "how many scales are tried for each group of weights",
}


class GroupPreview(NamedTuple):
    widths: frozenset[int]
    plan: Plan | None
    outcome: Content


class GroupEditor(Form[Plan]):
    AUTO_FOCUS = "#format"

    def __init__(self, plan: Plan, index: int, group: Group, on_trial: Callable[[Plan], None]) -> None:
        """`index` is past the last group for a new one. `on_trial` gets each plan that is tried."""
        super().__init__()
        self._base, self._index, self._group, self._on_trial = plan, index, group, on_trial
        self._wanted = group_form.group_values(group)
        fields = {key: getattr(group, key) for key in ("select", "layers", "name", "n_candidates")}
        self._untouched = fields, dict(self._wanted)
        self._widths = group_form.input_widths(plan.checkpoint, with_group(plan.preset, index, group), index)
        self._settle = partial(settle, container=plan.preset.container)
        self._settled = self._settle(self._wanted, self._widths)
        self._tried: tuple[tuple[Values, Values], GroupPreview] | None = None
        # One thread, so that trials which were overtaken by the next key are dropped unstarted.
        self._thread = BackgroundPool(1)

    def compose(self) -> ComposeResult:
        group, is_new = self._group, self._index == len(self._base.preset.groups)
        modules = (module_set[0] for module_set in self._base.checkpoint.module_sets)
        names = dict.fromkeys(template(module.name) for module in modules if module.role)
        suggester = SuggestFromList([*ROLES, *map(one_line, names)])
        title, verb = ("New group", "add") if is_new else ("Group", "apply")
        with self.form(f"{title} {self._index + 1}", verb):
            yield row("Select", Field(", ".join(group.select), id="select", suggester=suggester))
            for key, caption in _MAIN_CHOICES.items():
                yield row(caption, Choice(id=key), id=f"{key}-row")
            scales = ", group size, zero point" * (self._base.preset.container != GGUF)
            yield switch_row("More", f"layers{scales} and the rest", id="more")
            yield row("Layers", Field(group.layers, "all", id="layers"), id="layers-row")
            for key, caption in _FOLDED_CHOICES.items():
                yield row(caption, Choice(id=key), id=f"{key}-row")
            yield row("Scale trials", Field(group.n_candidates, id="n_candidates"), id="n_candidates-row")
            yield row("Name", Field(group.name, id="name"), id="name-row")
            yield Static(id="hint")
            yield Static(id="outcome")

    def on_choice_changed(self, event: Choice.Changed) -> None:
        key = str(event.choice.id)
        if key != "more":
            self._wanted[key] = event.choice.value
        if key == "format":  # the other choices were made for the previous format
            self._wanted |= {"strategy": None, "group_size": None, "activation_bits": None}
        self._show_choices()

    def action_accept(self) -> None:
        inputs = self._inputs()
        trial = self._tried[1] if self._tried and self._tried[0] == inputs else self._trial(*inputs)
        if trial.plan:
            self.answer(trial.plan)
        else:
            self.show("outcome", trial.outcome)
            self.app.bell()

    def _inputs(self) -> tuple[Values, Values]:
        typed = self.field("select").text
        unchanged = typed == ", ".join(self._group.select)
        fields: Values = {"select": self._group.select if unchanged else group_form.split_selectors(typed)}
        fields |= {key: self.field(key).text or None for key in ("layers", "name")}
        fields["n_candidates"] = self.field("n_candidates").number
        return fields, dict(self._wanted)

    @work(exclusive=True)
    async def review(self) -> None:
        inputs = self._inputs()
        if self._tried and self._tried[0] == inputs:
            return
        trial = await asyncio.wrap_future(self._thread.submit(self._trial, *inputs))
        self._tried = inputs, trial
        if trial.widths != self._widths:
            self._widths = trial.widths
            self._show_choices()
        self.show("outcome", trial.outcome)
        if trial.plan:
            self._show_behind(trial.plan)

    @work(exclusive=True, group="behind")
    async def _show_behind(self, plan: Plan) -> None:
        """Repainting the screen behind takes longer than planning, so it waits for a pause in the keys."""
        await asyncio.sleep(_PAUSE_S)
        if self.is_active:
            self._on_trial(plan)

    def _trial(self, fields: Values, wanted: Values) -> GroupPreview:
        if not fields["select"]:
            return GroupPreview(self._widths, None, looks.marked("error", _NOTHING_SELECTED))
        checkpoint, chosen = self._base.checkpoint, {key: fields[key] for key in ("select", "layers", "name")}
        try:
            widths = group_form.input_widths(
                checkpoint, self._preset(chosen | {"format": "keep"}), self._index
            )
            settled = self._settle(wanted, widths)
            if (fields, wanted) == self._untouched:  # the group keeps its own spelling
                plan = resolve(checkpoint, with_group(self._base.preset, self._index, self._group))
                return GroupPreview(widths, plan, _outcome(plan, self._index))
            table = (fields if settled.scheme else chosen) | settled.table
            try:
                preset = self._preset(table | group_form.unshown_values(self._group))
            except InputError:  # they may not go with the new scheme
                preset = self._preset(table)
            plan = resolve(checkpoint, preset)
            return GroupPreview(widths, plan, _outcome(plan, self._index))
        except InputError as error:
            mistake = str(error).replace("preset: group 1: ", "")
            return GroupPreview(self._widths, None, looks.marked("error", mistake))

    def _preset(self, table: Values) -> Preset:
        given = {key: value for key, value in table.items() if value is not None}
        return with_group(self._base.preset, self._index, build_preset({"group": [given]}).groups[0])

    @on(events.Mount)
    def _show_choices(self) -> None:
        self._settled = settled = self._settle(self._wanted, self._widths)
        is_unfolded = self.choices()["more"]
        for key in _MAIN_CHOICES | _FOLDED_CHOICES:
            self.query_one(f"#{key}-row").display = key in settled.offers and (
                is_unfolded or key in _MAIN_CHOICES
            )
            labels = {
                value: _SPELLINGS.get(key, {}).get(value, str(value)) for value in settled.offers.get(key, ())
            }
            self.query_one(f"#{key}", Choice).offer(labels, settled.values.get(key))
        self.query_one("#layers-row").display = is_unfolded or bool(self.field("layers").text)
        self.query_one("#n_candidates-row").display = is_unfolded and settled.scheme is not None
        self.query_one("#name-row").display = is_unfolded
        self._show_hint()

    @on(events.DescendantFocus)
    def _show_hint(self) -> None:
        key = self.focused.id if self.focused and self.focused.id else "format"
        hint = _FIELD_HINTS.get(key) or group_form.meaning(key, self._settled.values.get(key))
        self.show("hint", looks.plain(hint))


def _outcome(plan: Plan, index: int) -> Content:
    count = sum(len(entry.modules) for entry in plan.entries if entry.choice.group == index)
    own = looks.plain(f"{counted(count, 'module')}: {looks.target_label(plan.groups[index])}", "bold")
    serious = [problem for problem in plan.problems if problem.severity != "note"]
    last = looks.first_problem(serious) if serious else [looks.muted(method_text(plan))]
    return looks.lines([own, looks.dotted([looks.totals(plan), looks.verdict_marks(plan)]), *last])
