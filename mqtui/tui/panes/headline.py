"""The top line: what is open, and what the plan comes to. With a GPU to serve it, its memory follows."""

from textual.content import Content
from textual.widget import Widget

from mqtui.errors import errors_in
from mqtui.locations import short_path
from mqtui.plan.plan import Plan
from mqtui.text import counted, one_line
from mqtui.tui import looks
from mqtui.tui.state.draft import Draft, is_blank, shown_problems
from mqtui.tui.widgets.memory_bar import memory_bar

_COLUMNS_FOR_BOTH_BITS = 100


class Headline(Widget):
    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft
        self._plan = draft.plan

    def show(self, plan: Plan) -> None:
        self._plan = plan
        self.styles.height = 2 if plan.serving else 1
        self.refresh()

    def render(self) -> Content:
        bar = [memory_bar(self._plan.serving, self.size.width)] if self._plan.serving else []
        return looks.lines([self._title(), *bar])

    def _marks(self) -> Content:
        plan, verdicts = self._plan, looks.chosen_verdicts(self._plan)
        if errors := errors_in(shown_problems(plan)):
            return looks.plain(f"✗ {counted(len(errors), 'error')}", "bold $text-error")
        if is_blank(plan):
            return Content()
        if len(verdicts) > 2:
            worst = max(verdicts, key=lambda verdict: verdict.tone != "success")
            return looks.plain(f"{len(verdicts)} runtimes {worst.mark}", f"$text-{worst.tone}")
        return looks.verdict_marks(plan)

    def _title(self) -> Content:
        draft, totals = self._draft, looks.totals(self._plan, self.size.width >= _COLUMNS_FOR_BOTH_BITS)
        right = looks.dotted([totals, self._marks()])
        room = max(0, self.size.width - right.cell_length - 1)
        is_named = draft.is_dirty and not is_blank(draft.plan)
        unnamed = "unsaved" if draft.has_work_to_lose else draft.preset.label if is_named else ""
        file = draft.file.path.name if draft.file else unnamed
        file = one_line(f" · {file}" if file else "")
        star = looks.plain("*" if draft.has_work_to_lose else "", "bold $text-accent")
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
