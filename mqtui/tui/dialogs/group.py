"""Compose one group, and see what it does to the plan with every key."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from textual import events, on, work
from textual.app import ComposeResult
from textual.content import Content
from textual.suggester import SuggestFromList
from textual.widgets import Static

from mqtui.checkpoint.background import BackgroundPool
from mqtui.checkpoint.checkpoint import module_sets_text
from mqtui.errors import InputError
from mqtui.formats.registry import FORMATS
from mqtui.formats.schemes import SHORTHANDS
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import build_preset
from mqtui.preset.model import Group, Preset
from mqtui.preset.selectors import ROLES
from mqtui.text import counted, one_line, template
from mqtui.tui import looks
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state import group_form
from mqtui.tui.state.draft import with_group
from mqtui.tui.state.group_form import CHOICE_KEYS, Settled, Values, settle
from mqtui.tui.widgets.controls import Choice, Field, row

_BESIDE_TREE_COLUMNS = 140
_PAUSE_S = 0.05
_NOTHING_SELECTED = "Type what to select: a role such as mlp, a name or a glob."
_CAPTIONS = {
    "format": "Format",
    "activation_bits": "Activations",
    "strategy": "Strategy",
    "group_size": "Group size",
    "symmetric": "Zero point",
    "dynamic": "Input scale",
    "signed_scales": "Scale sign",
    "method": "Method",
    "transform": "Transform",
    "scale_dtype": "Scale type",
}
_SPELLINGS: dict[str, dict[Any, str]] = {
    "activation_bits": {16: "16 bits", 8: "8 bits", 4: "4 bits"},
    "symmetric": {True: "none", False: "asymmetric"},
    "signed_scales": {False: "positive", True: "either"},
    "dynamic": {True: "dynamic", False: "static"},
    "transform": {None: "none"},
    "scale_dtype": {None: "model's"},
}
_FIELD_HINTS = {
    "select": "roles (attention, mlp, moe, linear…), names, globs or re:REGEX, with commas between",
    "layers": "only these layers, such as 0-3, 8 or last 4",
    "name": "a label for your own use",
    "n_candidates": "how many scales are tried for each group of weights",
}


class GroupPreview(NamedTuple):
    widths: frozenset[int]
    plan: Plan | None
    mistake: str = ""


class GroupEditor(Form[Plan]):
    AUTO_FOCUS = "#format"

    def __init__(self, plan: Plan, index: int, group: Group, on_trial: Callable[[Plan], None]) -> None:
        """`index` is past the last group for a new one. `on_trial` gets each plan that is tried."""
        super().__init__()
        self._base, self._index, self._group, self._on_trial = plan, index, group, on_trial
        self._wanted = group_form.group_values(group)
        self._widths = group_form.input_widths(plan.checkpoint, with_group(plan.preset, index, group), index)
        self._settled = settle(self._wanted, self._widths)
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
            yield row("Layers", Field(group.layers, "all", id="layers"), "Name", Field(group.name, id="name"))
            yield row("Scheme", Choice(id="scheme"), id="scheme-row")
            for key in CHOICE_KEYS:
                yield row(_CAPTIONS[key], Choice(id=key), id=f"{key}-row")
            yield row("Scales tried", Field(group.n_candidates, id="n_candidates"), id="tuning-row")
            yield Static(id="hint")
            yield Static(id="outcome")

    def on_resize(self) -> None:
        self.set_class(self.size.width >= _BESIDE_TREE_COLUMNS, "-beside")

    def on_choice_changed(self, event: Choice.Changed) -> None:
        key, value = str(event.choice.id), event.choice.value
        if key == "scheme":
            self._wanted |= group_form.shorthand_values(value)
        else:
            self._wanted[key] = value
            if key == "format":  # the other choices were made for the previous format
                self._wanted |= {"strategy": None, "group_size": None, "activation_bits": None}
        self._show_choices()

    def action_accept(self) -> None:
        inputs = self._inputs()
        trial = self._tried[1] if self._tried and self._tried[0] == inputs else self._trial(*inputs)
        if trial.plan:
            self.answer(trial.plan)
        else:
            self._show_outcome(trial)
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
        self._show_outcome(trial)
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
            return GroupPreview(self._widths, None, _NOTHING_SELECTED)
        checkpoint, chosen = self._base.checkpoint, {key: fields[key] for key in ("select", "layers", "name")}
        try:
            widths = group_form.input_widths(
                checkpoint, self._preset(chosen | {"format": "keep"}), self._index
            )
            settled = settle(wanted, widths)
            table = (fields if settled.scheme else chosen) | settled.table
            try:
                preset = self._preset(table | group_form.unshown_values(self._group))
            except InputError:  # they may not go with the new scheme
                preset = self._preset(table)
            return GroupPreview(widths, resolve(checkpoint, preset))
        except InputError as error:
            return GroupPreview(self._widths, None, str(error).replace("preset: group 1: ", ""))

    def _preset(self, table: Values) -> Preset:
        given = {key: value for key, value in table.items() if value is not None}
        return with_group(self._base.preset, self._index, build_preset({"group": [given]}).groups[0])

    @on(events.Mount)
    def _show_choices(self) -> None:
        self._settled = settled = settle(self._wanted, self._widths)
        names = group_form.shorthands_for(self._widths)
        self.query_one("#scheme", Choice).offer(
            {name: name for name in names}, group_form.shorthand_of(settled.scheme)
        )
        for key in CHOICE_KEYS:
            self.query_one(f"#{key}-row").display = key in settled.offers
            labels = {
                value: _SPELLINGS.get(key, {}).get(value, str(value)) for value in settled.offers.get(key, ())
            }
            self.query_one(f"#{key}", Choice).offer(labels, settled.values.get(key))
        self.query_one("#tuning-row").display = settled.scheme is not None
        self._show_hint()

    @on(events.DescendantFocus)
    def _show_hint(self) -> None:
        key = self.focused.id if self.focused and self.focused.id else "format"
        hint = _FIELD_HINTS.get(key) or _choice_hint(key, self._settled)
        self.show("hint", looks.plain(hint), layout=False)

    def _show_outcome(self, trial: GroupPreview) -> None:
        outcome = _outcome(trial.plan, self._index) if trial.plan else looks.marked("error", trial.mistake)
        self.show("outcome", outcome, layout=False)


def _choice_hint(key: str, settled: Settled) -> str:
    value = settled.values.get(key)
    if key == "scheme":
        if not (name := group_form.shorthand_of(settled.scheme)):
            return "compressed-tensors' named schemes; choosing one sets the rows below"
        bits = SHORTHANDS[name].activation_bits
        return FORMATS[SHORTHANDS[name].format].summary + ("" if bits == 16 else f"; {bits}-bit inputs")
    return group_form.meaning(key, value)


def _outcome(plan: Plan, index: int) -> Content:
    own = [entry for entry in plan.entries if entry.choice.group == index]
    count = counted(sum(len(entry.modules) for entry in own), "module")
    lines = [
        looks.dotted([looks.plain(count, "bold"), looks.totals(plan)]),
        looks.dotted(looks.verdict_mark(plan, runtime) for runtime in plan.verdicts),
    ]
    if serious := [problem for problem in plan.problems if problem.severity != "note"]:
        lines.append(looks.problem_lines(serious))
    else:
        lines.append(looks.muted(module_sets_text(entry.modules for entry in own)))
    return looks.lines(lines)
