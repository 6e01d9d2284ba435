"""The panes that only read a plan: its groups, its problems, one branch in detail, and its TOML."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.content import Content

from mqtui.errors import Problem
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan
from mqtui.preset.files import preset_text
from mqtui.preset.model import Preset
from mqtui.text import counted, names_text, one_line, printable, size_text
from mqtui.tui import looks
from mqtui.tui.state.draft import is_blank, shown_problems
from mqtui.tui.state.measures import ERROR, SENSITIVITY, ModuleMetric, percent
from mqtui.tui.state.outline import Branch, Share, kinds, shares, telling
from mqtui.tui.state.welcome import welcome
from mqtui.tui.widgets.controls import Listing, Page

_MEANINGS = {
    ERROR: "rounding error in the last job's weights; about 10% is usual at 4 bits",
    SENSITIVITY: "of the loss (KL) if every matrix were in 4 bits, the embedding and the head too",
}


class GroupList(Listing):
    HELP = "A group gives its modules one scheme. Where groups overlap the last wins, and exclude beats all."
    BINDINGS: ClassVar = [
        Binding("enter", "select", "Edit", tooltip="Edit the group"),
        Binding("d,delete", "screen.delete_group", "Delete", tooltip="Delete the group"),
        Binding("K,shift+up", "screen.move_group(-1)", "Earlier", show=False, tooltip="Move the group up"),
        Binding("J,shift+down", "screen.move_group(1)", "Later", show=False, tooltip="Move the group down"),
    ]

    def __init__(self, plan: Plan) -> None:
        super().__init__(id="groups")
        self._plan = plan

    def on_resize(self) -> None:
        self.show(self._plan)

    def show(self, plan: Plan) -> None:
        """After the groups come the excludes, a row each."""
        self._plan, preset = plan, plan.preset
        counts, sizes = Counter[int | str | None](), Counter[int | str | None]()
        for entry in plan.entries:
            counts[entry.choice.excluded_by or entry.choice.group] += len(entry.modules)
            sizes[entry.choice.excluded_by or entry.choice.group] += entry.size_bytes
        rows: list[tuple[int | str, str, str, str, str]] = []
        for index, group in enumerate(plan.groups):
            named = f"{group.name}: " if group.name and (group.name,) != group.select else ""
            colour = looks.scheme_colour(group.target(), self.app.current_theme.dark).hex
            selection = named + looks.selection_label(group)
            rows.append((index, str(index + 1), selection, looks.target_label(group), colour))
        rows += [
            (selector, "−", selector, "excluded", "$foreground-muted italic") for selector in preset.exclude
        ]

        target_width = max((len(row[3]) for row in rows), default=0)
        tallies = [f"{size_text(sizes[row[0]]):>9}" for row in rows]
        if self.size.width - target_width - max((len(row[2]) for row in rows), default=0) > 32:
            tallies = [
                f"{counted(counts[row[0]], 'module')} {size}" for row, size in zip(rows, tallies, strict=True)
            ]
        tally_width = max(map(len, tallies), default=0)
        room = max(8, self.size.width - target_width - tally_width - 8)
        options = [
            Content(" ").join(
                [
                    looks.plain(f"{number:>2}", "bold"),
                    looks.cell(selection, room),
                    looks.cell(target, target_width + 1, style),
                    looks.muted(tally.rjust(tally_width)),
                ]
            )
            for (_, number, selection, target, style), tally in zip(rows, tallies, strict=True)
        ]
        self.replace(options, empty=welcome(plan))
        extras = ["FP8 KV cache"] if preset.kv_cache else []
        extras += [f"auto chose {plan.auto.method}"] if plan.auto else []
        if plan.needs_calibration:
            data = preset.calibration.data
            extras.append(f"calibrates on {'its own text' if data == 'self' else one_line(data)}")
        self.border_subtitle = looks.muted(" · ".join(extras))


class ProblemList(Listing):
    HELP = (
        "✗ stops a job and ! is a warning. Last comes the verdict of each runtime chosen in Settings (s): "
        "✓ was tested in that runtime, ~ comes only from reading its source, and ? is untested."
    )
    BINDINGS: ClassVar = [Binding("enter", "select", "Show", tooltip="Show the module in the tree")]

    def __init__(self) -> None:
        super().__init__(id="problems")
        self.problems: Sequence[Problem] = ()

    def show(self, plan: Plan) -> None:
        self.problems = shown_problems(plan)
        options = list(map(looks.problem_line, self.problems))
        options += map(looks.verdict_line, [] if is_blank(plan) else looks.chosen_verdicts(plan))
        self.replace(options, empty=looks.muted("No problems."))


class PresetView(Page):
    HELP = "The preset as it would be saved."

    def show(self, preset: Preset) -> None:
        theme = "ansi_dark" if self.app.current_theme.dark else "ansi_light"
        text = Syntax("", "toml", theme=theme).highlight(printable(preset_text(preset)))
        text.rstrip()
        self.update(text)


class Details(Page):
    HELP = "The highlighted row in full: shapes, tensors, its fused set, and which group won over which."

    def show(self, plan: Plan, branch: Branch | None, measures: Mapping[str, ModuleMetric]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column(overflow="fold")
        for label, value in _facts(plan, branch, measures) if branch else ():
            table.add_row(label, Text(printable(value)))
        self.update(table)


def _facts(plan: Plan, branch: Branch, measures: Mapping[str, ModuleMetric]) -> Iterator[tuple[str, str]]:
    found = shares(plan, branch.module_sets)
    yield "Name", branch.pattern
    roles = dict.fromkeys(share.module.role or share.module.kind for share in telling(found))
    shapes = dict.fromkeys("×".join(map(str, share.module.shape)) or "scalar" for share in found)
    yield "Role", ", ".join(roles) + (f", shape {' or '.join(list(shapes)[:4])}" if branch.is_leaf else "")

    for name, measure in measures.items():
        if figure := measure.of(branch.module_sets):
            yield name.capitalize(), f"{percent(figure)} {_MEANINGS[name]}"

    fates: dict[tuple[str, str, str], list[Share]] = {}
    for own in sorted(kinds(telling(found)), key=lambda own: own[0].entry.choice.group or 0):
        first = own[0]
        fates.setdefault((first.module.label, _fate(first.entry), plan.why(first.entry)), []).extend(own)
    for (stored, fate, why), own in fates.items():
        change = looks.size_change(sum(one.source_bytes for one in own), sum(one.size_bytes for one in own))
        yield "Plan", stored + fate
        yield "", f"{counted(sum(one.count for one in own), 'module')}, {change}"
        if not is_blank(plan):
            yield "", why
    if branch.is_leaf:
        yield from _module_facts(plan, found[0])
        for entry in {share.entry.label: share.entry for share in found if share.entry.outputs}.values():
            yield "Written", _written_lines(entry)


def _fate(entry: ModulePlan) -> str:
    if entry.action == "keep" and entry.label != entry.module.label:
        return f" → {entry.label}"
    if entry.action == "keep":
        return ", repacked without loss" if entry.repacked else ", kept"
    how = entry.how or ("repacked without loss" if entry.transcoded else "decoded")
    signed = ", signed scales" if entry.rounding and entry.group and entry.group.signed_scales else ""
    return f" → {entry.label} ({how}{signed})"


def _module_facts(plan: Plan, share: Share) -> Iterator[tuple[str, str]]:
    module, checkpoint = share.module, plan.checkpoint
    if len(fused := checkpoint.fused_set(module)) > 1:
        leaves = ", ".join(sibling.name.rpartition(".")[2] for sibling in fused)
        yield "Fused set", f"{leaves}: servers join these, so they need one scheme"
    if checkpoint.declared.groups and module.name in checkpoint.modules and module.kind != "other":
        yield "Stored by", checkpoint.matching.explain(module.name)
    if module.slice:
        yield "Stacked in", module.slice.stacked.name
    if smoothed := [name for name in plan.transformed_tensors if name.startswith(f"{module.name}.")]:
        yield "AWQ scales", names_text(smoothed)
    stored = [(name, tensor.dtype, tensor.shape) for name, tensor in module.tensors.items()]
    yield "Tensors", "the embedding's (tied)" if module.tied else _tensor_lines(stored)


def _written_lines(entry: ModulePlan) -> str:
    computed = [(name, *spec) for name, spec in entry.outputs.items()]
    tensors = entry.module.tensors
    carried = [(name, tensors[name].dtype, tensors[name].shape) for name in entry.carried]
    return f"as {entry.label}\n{_tensor_lines([*computed, *carried])}"


def _tensor_lines(tensors: Sequence[tuple[str, str, tuple[int, ...]]]) -> str:
    width = max((len(name) for name, _, _ in tensors), default=0)
    return "\n".join(f"{name:<{width}}  {dtype:<7} {list(shape)}" for name, dtype, shape in tensors)
