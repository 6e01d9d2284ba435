"""What this machine can do, as text for a bug report."""

from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from mqtui.errors import MqtuiError
from mqtui.events import Event, Progress, Stage
from mqtui.jobs.doctor import DoctorRequest, report_text
from mqtui.jobs.queue import JobQueue
from mqtui.tui import looks
from mqtui.tui.widgets.controls import Page
from mqtui.tui.widgets.key_bar import KeyBar
from mqtui.tui.widgets.meters import Meters

_LOADING = "Loading the kernels. The first time, compiling them may take minutes."


class DoctorScreen(Screen[None]):
    HELP = "Every format is tried on every device. The report holds no token; `mqtui doctor` prints the same."
    AUTO_FOCUS = "Page"
    BINDINGS: ClassVar = [
        Binding("y", "copy", "Copy", tooltip="Copy the report, for a bug report"),
        Binding("escape", "dismiss", "Back", tooltip="Stop the checks and go back"),
    ]

    def __init__(self, queue: JobQueue) -> None:
        super().__init__()
        self._queue, self._meters, self._report = queue, Meters(), ""
        self._page = Page(classes="pane")
        self._page.border_title = "Doctor"

    def compose(self) -> ComposeResult:
        yield self._page
        yield KeyBar()

    @work
    async def on_mount(self) -> None:
        self._page.update(looks.muted(_LOADING))
        request = DoctorRequest()
        try:
            result = await self._queue.run(request, self._show_event)
        except MqtuiError as error:
            self._report = str(error)
            self._page.update(looks.problem_lines(error.problems))
        else:
            self._report = report_text(result)
            self._page.update(looks.plain(self._report))
            style = "$text-success" if result.ok else "$text-error"
            self._page.border_subtitle = looks.plain(request.summary(result), style)
        self.refresh_bindings()

    def _show_event(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._page.update(self._meters.draw(event, self.size.width - 5))
        elif isinstance(event, Stage):
            self._page.update(looks.muted(f"{event.message}…"))

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self._report)
        self.notify("If your terminal has no clipboard, `mqtui doctor` prints the same.", title="Copied")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "copy" or bool(self._report)
