"""The application: its screens, its job queue, and the questions before anything is lost."""

import asyncio
import gc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from textual import on, work
from textual.app import SystemCommand
from textual.binding import Binding
from textual.notifications import SeverityLevel
from textual.screen import Screen

from mqtui.errors import MqtuiError
from mqtui.jobs.devices import DevicesRequest
from mqtui.jobs.history import Job
from mqtui.jobs.library import read_entry
from mqtui.jobs.process import run_worker
from mqtui.jobs.queue import JobQueue
from mqtui.text import counted, printable
from mqtui.tui import looks
from mqtui.tui.messages import Chat, Compare, Open, Publish, ShowJob
from mqtui.tui.screens.open import OpenScreen
from mqtui.tui.state.draft import Draft, is_blank
from mqtui.tui.state.places import AppSettings
from mqtui.tui.state.target import reduction_text
from mqtui.tui.type_ahead import TypeAheadApp

if TYPE_CHECKING:
    from mqtui.tui.screens.main import MainScreen

_PROGRESS_INTERVAL_S = 0.25
_CHAT_OPTIONS = ("device", "trust_remote_code")

# The first paint waits for every import above, so the other screens are imported where they are used.


@runtime_checkable
class ListsJobs(Protocol):
    """A screen that the app tells about the queue."""

    def show_progress(self) -> None: ...

    def job_changed(self, job: Job) -> None: ...


class MqtuiApp(TypeAheadApp):
    TITLE = "mqtui"
    HELP = "Anywhere. Tab moves between panes, j k g G move within one, and the mouse works too."
    CSS_PATH = "mqtui.tcss"
    ALLOW_IN_MAXIMIZED_VIEW = "KeyBar"
    HORIZONTAL_BREAKPOINTS = [(110, "-broad")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("ctrl+o", "open", "Open", False, tooltip="Open another checkpoint or preset"),
        Binding("ctrl+l", "library", "Library", tooltip="Your results and jobs; free the disk"),
        Binding("ctrl+p", "command_palette", "Commands", False, priority=True, tooltip="Search all commands"),
        Binding("ctrl+t", "toggle_theme", "Light or dark", False, tooltip="Switch between light and dark"),
        Binding("question_mark,f1", "help", "Help", tooltip="Explain the focused pane, and list all keys"),
        Binding("ctrl+q", "quit", "Quit", priority=True, tooltip="Quit"),
    ]

    def __init__(self, target: str | None = None) -> None:
        super().__init__()
        self._target = target
        self.queue = JobQueue(self._job_changed)
        self.main: MainScreen | None = None
        self._devices: asyncio.Task[dict[str, str]] | None = None
        self._quitting = self._runs_once_open = False
        for theme in (looks.DARK, looks.LIGHT):
            self.register_theme(theme)
        chosen = AppSettings.load().theme
        self.theme = chosen if chosen and chosen in self.available_themes else looks.DARK.name

    def on_mount(self) -> None:
        self.run_worker(self.queue.serve())
        self.set_interval(_PROGRESS_INTERVAL_S, self._show_progress)
        self.push_screen(OpenScreen(self.queue, self._target), self._show_draft)
        self.theme_changed_signal.subscribe(self, self._remember_theme)
        self.screen_change_signal.subscribe(self, self._cancel_closed_screens_workers, immediate=True)

    def _cancel_closed_screens_workers(self, _: object) -> None:
        """Textual cancels them only after the widgets are gone, when looking one up crashes the app."""
        open_nodes = {self, *self.screen_stack}
        for worker in self.workers:
            owners = (node for node in worker.node.ancestors_with_self if isinstance(node, Screen))
            if next(owners, self) not in open_nodes:
                worker.cancel()

    def _remember_theme(self, _: object) -> None:
        AppSettings.load().model_copy(update={"theme": self.theme}).store()

    async def _show_draft(self, draft: Draft | None) -> None:
        from mqtui.tui.screens.main import MainScreen

        then_run, self._runs_once_open = self._runs_once_open, False
        if draft is None:
            return
        is_first, self.main = self.main is None, MainScreen(draft, self.queue, self._find_devices)
        await (self.push_screen(self.main) if is_first else self.switch_screen(self.main))
        if not self.is_headless:  # else the process is someone else's
            self.main.call_after_refresh(_freeze_checkpoint_objects)
        if reduction := reduction_text(draft.borrowed_target):
            self.notify(reduction, timeout=10)
        if then_run and not is_blank(draft.plan):
            self.main.action_run()
        elif is_first and (stopped := self.queue.interrupted):
            self.notify(f"{counted(len(stopped), 'job')} did not finish. In Jobs (7), r resumes one.")

    async def _find_devices(self) -> dict[str, str]:
        """Search for devices once. That takes a few seconds, so it goes on if the dialog closes."""
        self._devices = self._devices or asyncio.create_task(_devices())
        return await asyncio.shield(self._devices)

    def _job_lists(self) -> list[ListsJobs]:
        """A screen has no widgets until it is mounted, or once the app is closing."""
        stack = self.screen_stack if self.is_running else []
        return [screen for screen in stack if screen.is_mounted and isinstance(screen, ListsJobs)]

    def _show_progress(self) -> None:
        if self.queue.active:
            for screen in self._job_lists():
                screen.show_progress()

    def _job_changed(self, job: Job) -> None:
        if not (screens := self._job_lists()):
            return
        for screen in screens:
            screen.job_changed(job)
        is_in_view = any(pane.display for pane in self.screen.query("JobPane"))
        is_forgotten = all(listed is not job for listed in self.queue.jobs)
        if is_in_view or is_forgotten or self.queue.is_awaited(job):
            return
        if job.state == "done" and not job.is_awaited:
            self.notify(f"{job.request.title}: {job.brief}. The library (^l) has it.", title="Job done")
        elif job.state == "failed" and job.cause:
            cause = job.cause.partition("\n")[0]
            self.notify(f"{job.request.title}: {cause}", title="Job failed", severity="error")

    @on(ShowJob)
    def _show_job(self, message: ShowJob) -> None:
        from mqtui.tui.screens.library import LibraryScreen
        from mqtui.tui.screens.main import MainScreen

        if isinstance(self.screen, MainScreen | LibraryScreen):
            self.screen.show_job(message.job)
        else:
            self.push_screen(LibraryScreen(self.queue, message.job))

    @on(Chat)
    def _chat(self, message: Chat) -> None:
        """A result is loaded as its job was run: on that device, and with the model's code if allowed."""
        from mqtui.jobs.chat import ChatRequest
        from mqtui.tui.screens.chat import ChatScreen

        entry = read_entry(Path(message.model))
        options = {key: own for key, own in entry.options.items() if key in _CHAT_OPTIONS} if entry else {}
        request = ChatRequest(model=message.model, revision=message.revision, **options)
        self.push_screen(ChatScreen(request, entry.outcome if entry else None))

    @on(Publish)
    @work(group="publish")
    async def _publish(self, message: Publish) -> None:
        from mqtui.tui.dialogs.publish import PublishDialog

        if request := await self.push_screen_wait(PublishDialog(message.folder)):
            self.post_message(ShowJob(self.queue.submit(request)))

    @on(Compare)
    @work(group="compare")
    async def _compare(self, message: Compare) -> None:
        from mqtui.tui.dialogs.compare import CompareDialog
        from mqtui.tui.screens.compare import CompareScreen

        if isinstance(message.subject, Job):
            job = message.subject
        elif request := await self.push_screen_wait(CompareDialog(message.subject)):
            job = self.queue.submit(request)
        else:
            return
        if preset := await self.push_screen_wait(CompareScreen(job, self.queue)):
            self.post_message(Open(preset))

    @on(Open)
    @work(group="open")
    async def _open(self, message: Open) -> None:
        """Open a target from the main screen, or from the library, which may lie over the opening screen."""
        if await self._may_drop_edits():
            while not (self.screen is self.main or isinstance(self.screen, OpenScreen)):
                await self.pop_screen()
            self._runs_once_open = message.then_run
            if isinstance(self.screen, OpenScreen):
                self.screen.open(message.target)
            else:
                self.push_screen(OpenScreen(self.queue, message.target, can_go_back=True), self._show_draft)

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Messages quote names and paths, so none is ever read as markup."""
        super().notify(printable(message), title=title, severity=severity, timeout=timeout, markup=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "library":
            return self.screen is self.main or isinstance(self.screen, OpenScreen)
        return self.screen is self.main if action == "open" else True

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Whatever a key would do here and now."""
        listed = {"command_palette"}  # an action with several keys is listed once
        for node, binding, enabled, _ in screen.active_bindings.values():
            is_own = binding.tooltip or binding.action.startswith("tab(")
            if enabled and is_own and binding.action not in listed:
                help = f"{binding.tooltip or 'Go to this pane'} ({self.get_key_display(binding)})"
                yield SystemCommand(binding.description, help, partial(self.run_action, binding.action, node))
            listed.add(binding.action)
        yield SystemCommand("Theme", "Choose among all themes", self.action_change_theme)
        yield SystemCommand("Doctor", "Check this machine's devices and kernels", self.action_doctor)

    def action_doctor(self) -> None:
        from mqtui.tui.screens.doctor import DoctorScreen

        self.push_screen(DoctorScreen(self.queue))

    def action_toggle_theme(self) -> None:
        self.theme = (looks.LIGHT if self.current_theme.dark else looks.DARK).name

    def action_help(self) -> None:
        from mqtui.tui.dialogs.help import HelpDialog

        self.push_screen(HelpDialog(self.screen))

    def action_library(self) -> None:
        from mqtui.tui.screens.library import LibraryScreen

        self.push_screen(LibraryScreen(self.queue))

    def action_open(self) -> None:
        self.post_message(Open(""))

    def action_help_quit(self) -> None:
        """Ctrl-C, where nothing is selected to copy."""
        self.notify(
            "Press ctrl+q to quit." + (" Jobs go on without the app." if self.queue.active else ""), timeout=3
        )

    async def action_quit(self) -> None:
        if not self._quitting:
            self._quitting = True
            self._quit()

    @work(group="quit")
    async def _quit(self) -> None:
        try:
            if await self._may_drop_edits():
                self.queue.detach()
                going = len(self.queue.active)
                farewell = f"{counted(going, 'job')} will go on. `mqtui` or `mqtui list` shows how far."
                self.exit(message=farewell if going else None)
        finally:
            self._quitting = False

    async def _may_drop_edits(self) -> bool:
        if not (self.main and self.main.draft.has_work_to_lose):
            return True
        from mqtui.tui.dialogs.base import Confirm
        from mqtui.tui.dialogs.preset_files import save

        question = Confirm("Unsaved edits", "The preset has changes that are not saved.", ["Save", "Discard"])
        answer = await self.push_screen_wait(question)
        return answer == "Discard" or (answer == "Save" and await save(self, self.main.draft))

    async def on_unmount(self) -> None:
        self.queue.detach()
        self.workers.cancel_all()
        if self._devices:
            self._devices.cancel()
            await asyncio.wait([self._devices])


def _freeze_checkpoint_objects() -> None:
    """A garbage collection over a large checkpoint's records would delay a key by a fifth of a second."""
    gc.unfreeze()  # the checkpoint before
    gc.collect()
    gc.freeze()
    gc.set_threshold(2_000, 10, 200)  # many short passes, and seldom a long one


async def _devices() -> dict[str, str]:
    try:
        return (await run_worker(DevicesRequest())).root
    except MqtuiError:  # a job will meet the same fault, and report it
        return {"auto": "a GPU if there is one"}


def run_app(target: str | None) -> int:
    app = MqtuiApp(target)
    app.run()
    return app.return_code or 0
