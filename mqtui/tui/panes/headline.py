"""The top line: what is open, and what the plan comes to. With a GPU to serve it, its memory follows."""

from textual.content import Content
from textual.widget import Widget

from mqtui.errors import errors_in
from mqtui.locations import short_path
from mqtui.plan.plan import Plan
from mqtui.runtimes.serving.assessment import Serving
from mqtui.text import counted, one_line
from mqtui.tui import looks
from mqtui.tui.state.draft import Draft, is_blank, shown_problems
from mqtui.tui.widgets.memory_bar import memory_bar


class Headline(Widget):
    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft
        self._figures = Content()
        self._serving: Serving | None = None

    def show(self, plan: Plan) -> None:
        marks = (
            [] if is_blank(plan) else [looks.verdict_mark(plan, runtime) for runtime in plan.preset.runtimes]
        )
        if errors := errors_in(shown_problems(plan)):
            marks = [looks.plain(f"✗ {counted(len(errors), 'error')}", "bold $text-error")]
        elif len(marks) > 2:
            unknown = any(plan.verdicts[runtime].status != "loads" for runtime in plan.preset.runtimes)
            mark, style = ("?", "$text-warning") if unknown else ("✓", "$text-success")
            marks = [looks.plain(f"{len(marks)} runtimes {mark}", style)]
        self._figures = looks.dotted([looks.totals(plan), *marks])
        self._serving = plan.serving
        self.styles.height = 2 if plan.serving else 1
        self.refresh()

    def render(self) -> Content:
        bar = [memory_bar(self._serving, self.size.width)] if self._serving else []
        return looks.lines([self._title(), *bar])

    def _title(self) -> Content:
        draft, right = self._draft, self._figures
        room = max(0, self.size.width - right.cell_length - 1)
        file = draft.file.path.name if draft.file else "unsaved" if draft.is_dirty else ""
        file = one_line(f" · {file}" if file else "")
        star = looks.plain("*" if draft.is_dirty else "", "bold $text-accent")
        name = one_line(short_path(draft.checkpoint.name))
        if len(name + file) + len(star) > room:
            name = name.rpartition("/")[2]
        file = file[: max(0, room - len(star) - min(len(name), 12))]
        model = looks.plain(name, "bold $text-primary").truncate(
            max(1, room - len(file) - len(star)), ellipsis=True
        )
        return Content.assemble(
            Content.assemble(model, Content(file), star).truncate(room, pad=True), " ", right
        )
