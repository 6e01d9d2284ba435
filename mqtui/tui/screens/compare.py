"""Follow a comparison as it runs, then choose among its candidates, or go and repair one."""

from pathlib import Path
from typing import ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.screen import Screen
from textual.widgets import OptionList, Static

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.comparison import wording
from mqtui.comparison.repair import preset_of
from mqtui.comparison.report import check_report_path, write_report
from mqtui.comparison.result import Candidate, Comparison, LayerError, Repair
from mqtui.errors import InputError, MqtuiError, require_no_errors
from mqtui.events import Event, Note, Progress, Stage
from mqtui.jobs.history import Job
from mqtui.jobs.queue import JobQueue
from mqtui.locations import short_path
from mqtui.preset.model import Group, Preset, expand
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, confirmed
from mqtui.tui.messages import Chat, Publish
from mqtui.tui.panes import comparison as views
from mqtui.tui.widgets.controls import Listing, Page
from mqtui.tui.widgets.key_bar import KeyBar
from mqtui.tui.widgets.meters import Meters

_VIEWS = ("plot", "passages", "layers", "answers", "details")
_LEAVE_HINT = looks.invitation("[b]esc[/b] leaves it running.")
_REPAIR_HINT = looks.invitation(" [b]r[/b] adds that group to its preset; [b]tab[/b] picks layers singly.")


class CompareScreen(Screen[Preset | None]):
    """Dismissed with a preset that the user wants to go on from."""

    HELP = (
        "Every candidate was run on the same text as the original. KL is how far its predictions stray: 0 is "
        "identical. Layers gives the error that each layer adds by itself, and its share of the whole."
    )
    AUTO_FOCUS = None
    BINDINGS: ClassVar = [
        Binding("right,l", "step(1)", "View", key_display="←→", priority=True, tooltip="Show another view"),
        Binding("left,h", "step(-1)", show=False, priority=True),
        *(Binding(str(key), f"view('{view}')", show=False) for key, view in enumerate(_VIEWS, 1)),
        Binding("r", "repair", "Repair", tooltip="Open its preset, with more bits for its worst layers"),
        Binding("e", "edit", "Its preset", False, tooltip="Open its preset as it is"),
        Binding("t", "chat", "Chat", tooltip="Chat with it"),
        Binding("P", "publish", "Publish", tooltip="Publish it to the Hub"),
        Binding("s", "save", "Report", tooltip="Save the comparison as HTML or Markdown"),
        Binding("c", "cancel", "Cancel", tooltip="Stop the comparison, keeping what it has found"),
        Binding("escape", "dismiss", "Back", tooltip="Go back; a comparison that is running goes on"),
    ]
    CSS = """
    CompareScreen {
        #basis, #headings, #layer-headings { padding: 0 1; }
        #progress { height: 1fr; }
        #ranking.pane { height: auto; }
        #view.pane { height: 1fr; }
        #ranking, #view { display: none; }
        &.-ready #ranking, &.-ready #view { display: block; }
        &.-ready #progress { display: none; }
        Listing, Listing:focus { border: none; padding: 0 1; text-wrap: nowrap; text-overflow: clip; }
        #candidates { height: auto; max-height: 25vh; }
        #layers, #text, ComparisonPlot { height: 1fr; max-height: 100%; }
        ComparisonPlot { background: $surface; }
        #remark { padding: 0 1; max-height: 50%; }
    }
    """

    def __init__(self, job: Job, queue: JobQueue) -> None:
        super().__init__()
        self._job, self._queue, self._view = job, queue, _VIEWS[0]
        self._comparison: Comparison | None = None
        self._meters, self._log, self._bars = Meters(), list[Content](), dict[str, Progress]()

    def compose(self) -> ComposeResult:
        yield Static(looks.plain(one_line(self._job.request.title), "bold $text-primary"), id="basis")
        yield Page(id="progress", classes="pane")
        with Vertical(id="ranking", classes="pane"):
            yield Static(id="headings")
            yield Listing(id="candidates")
        with Vertical(id="view", classes="pane"):
            yield views.ComparisonPlot()
            yield Page(id="text")
            yield Static(id="layer-headings")
            yield Listing(id="layers")
            yield Static(id="remark")
        yield KeyBar()

    @work
    async def on_mount(self) -> None:
        self._say(_LEAVE_HINT)
        try:
            result = await self._queue.follow(self._job, self._show_event)
        except MqtuiError as error:
            self._bars.clear()
            self._say(looks.problem_lines(error.problems))
        else:
            self._comparison = Comparison.model_validate(result)
            self.add_class("-ready").set_focus(self.query_one("#candidates"))
            self._show_ranking()
        self.refresh_bindings()

    def _show_event(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._bars[event.label] = event
        elif isinstance(event, Stage | Note):
            self._log.append(looks.log_line(event))
        self._say(_LEAVE_HINT)

    def _say(self, last: Content) -> None:
        bars = (self._meters.draw(bar, self.size.width - 5) for bar in self._bars.values())
        page = self.query_one("#progress", Page)
        page.update(looks.lines([*self._log, *bars, last]))
        page.scroll_end(animate=False)

    @property
    def _candidate(self) -> Candidate | None:
        at = self.query_one("#candidates", Listing).highlighted
        return self._comparison.ranked[at or 0] if self._comparison else None

    @property
    def _layers(self) -> list[LayerError]:
        """The worst first."""
        return sorted(self._candidate.layers, key=lambda layer: -layer.error) if self._candidate else []

    @property
    def _repair(self) -> Repair | None:
        """The repair of the layer under the cursor if that list has the focus, or else of the worst few."""
        repairs = self._candidate.repairs if self._candidate else []
        listing = self.query_one("#layers", Listing)
        if listing.has_focus and (layer := listing.under_cursor(self._layers)):
            repairs = [repair for repair in repairs if repair.layers == [layer.name]]
        return repairs[0] if repairs else None

    @on(events.Resize)
    def _show_ranking(self) -> None:
        if not (comparison := self._comparison):
            return
        basis = one_line(wording.basis(comparison))
        self.query_one("#basis", Static).update(looks.plain(basis, "$text-primary"))
        table = wording.overview(comparison)
        for number, cells in enumerate(table.rows):
            cells[0] = f"{number} {cells[0]}" if number else "  original"
        headings, original, *rows = views.table_lines(table, self.size.width - 5)
        lines = [headings.stylize("bold"), original.stylize("$foreground-muted")]
        self.query_one("#headings", Static).update(looks.lines(lines))
        self.query_one("#candidates", Listing).replace(rows)
        self._show_view()

    @on(OptionList.OptionHighlighted, "#candidates")
    def _show_view(self) -> None:
        if not ((comparison := self._comparison) and (candidate := self._candidate)):
            return
        view, width = self._view, self.size.width - 5
        plot, page = self.query_one(views.ComparisonPlot), self.query_one("#text", Page)
        layers = self.query_one("#layers", Listing)
        plot.display, layers.display = view == "plot", view == "layers"
        page.display = not (plot.display or layers.display)
        headings = self.query_one("#layer-headings", Static)
        headings.display = layers.display
        self.query_one("#view").border_title = Content("  ").join(
            looks.plain(
                f"{key} {name.capitalize()}", "bold $text-accent" if name == view else "$foreground-muted"
            )
            for key, name in enumerate(_VIEWS, 1)
        )
        if plot.display:
            plot.draw(comparison, candidate)
        elif layers.display:
            worst_first = self._layers
            headings.update(views.layer_headings(width))
            layers.replace([views.layer_line(layer, worst_first[0].error, width) for layer in worst_first], 0)
        else:
            texts = {
                "passages": views.passages(comparison, candidate),
                "answers": views.answers(comparison, candidate),
                "details": views.details(comparison, candidate, width),
            }
            page.update(looks.lines(texts[view]))
            page.scroll_home(animate=False)
        self._show_remark()

    @on(events.DescendantFocus)
    @on(OptionList.OptionHighlighted, "#layers")
    def _show_remark(self) -> None:
        lines = []
        if self._view == "plot" and (comparison := self._comparison):
            lines = [looks.marked("warning", problem["message"]) for problem in comparison.problems[:1]]
            lines += map(looks.plain, wording.verdicts(comparison))
        elif self._view == "layers" and (repair := self._repair):
            lines = [looks.plain(wording.repair_text(repair)) + _REPAIR_HINT]
        elif self._view == "layers":
            reason = "Nothing here is quantized." if self._layers else "The layers do not correspond."
            lines = [looks.muted(reason)]
        remark = self.query_one("#remark", Static)
        remark.display = bool(lines)
        remark.update(looks.lines(lines))
        self.refresh_bindings()

    def action_step(self, step: int) -> None:
        self.action_view(_VIEWS[(_VIEWS.index(self._view) + step) % len(_VIEWS)])

    def action_view(self, view: str) -> None:
        self._view = view
        self.set_focus(self.query_one("#candidates"))
        self._show_view()

    @on(OptionList.OptionSelected, "#candidates")
    def _show_passages(self) -> None:
        self.action_view("passages")

    @on(OptionList.OptionSelected, "#layers")
    def action_repair(self) -> None:
        if repair := self._repair:
            self._go_on_from_preset(repair)

    def action_edit(self) -> None:
        self._go_on_from_preset(None)

    @work(exclusive=True, group="preset")
    async def _go_on_from_preset(self, repair: Repair | None) -> None:
        if candidate := self._candidate:
            with looks.notifying_errors(self):
                self.dismiss(await in_thread(_preset, candidate, repair))

    @work(group="report")
    async def action_save(self) -> None:
        question = Ask("Report", "A file that ends in .html or .md:", "comparison.html")
        if not (self._comparison and (typed := await self.app.push_screen_wait(question))):
            return
        path = expand(typed)
        with looks.notifying_errors(self):
            require_no_errors(check_report_path(path))
            taken = f"{short_path(path)} exists."
            if not path.exists() or await confirmed(self.app, "Replace it?", taken, "Keep", "Replace"):
                write_report(self._comparison, path)
                self.notify(f"Saved {short_path(path)}.")

    def action_chat(self) -> None:
        if candidate := self._candidate:
            self.post_message(Chat(candidate.source))

    def action_publish(self) -> None:
        if candidate := self._candidate:
            self.post_message(Publish(Path(candidate.source)))

    def action_cancel(self) -> None:
        self._queue.cancel(self._job)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "cancel":
            return self._job.is_active
        if action == "publish":
            return self._candidate is not None and Path(self._candidate.source).is_absolute()
        if action == "repair":
            return self._repair is not None
        return self._comparison is not None or action not in ("step", "view", "edit", "save", "chat")


def _preset(candidate: Candidate, repair: Repair | None) -> Preset:
    if (preset := preset_of(open_checkpoint(candidate.source))) is None:
        raise InputError(
            f"{candidate.name} carries no preset that this mqtui can read.",
            "Open the original, and take the candidate's recipe from Presets.",
            code="no-preset",
            where=candidate.source,
        )
    added = [Group.model_validate(repair.group | {"name": "repair"})] if repair else []
    label = "repaired" if repair else Preset().label
    return preset.model_copy(update={"groups": (*preset.groups, *added), "label": label, "folder": Path()})
