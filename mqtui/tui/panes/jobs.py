"""The queue and the history, with the highlighted job's progress and log."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList

from mqtui.jobs.history import Job
from mqtui.jobs.queue import JobQueue
from mqtui.locations import short_path
from mqtui.text import moment_text, one_line
from mqtui.tui import looks
from mqtui.tui.dialogs.base import TextDialog, confirmed
from mqtui.tui.messages import Compare, Open
from mqtui.tui.widgets.controls import Listing, Page
from mqtui.tui.widgets.meters import Meters

_MOST_LISTED = 200
_MOST_LOG_LINES = 60
"""The rows and the report are drawn four times a second while a job runs. The log's own window has all."""
_STATES = {
    "queued": ("○", "$foreground-muted"),
    "running": ("●", "$text-primary"),
    "done": ("✓", "$text-success"),
    "failed": ("✗", "$text-error"),
    "cancelled": ("■", "$foreground-muted"),
    "interrupted": ("!", "$text-warning"),
}


def _report_lines(job: Job) -> Iterator[Content]:
    """The job's paths, log and result as lines, without its progress bars."""
    if job.request.places:
        yield looks.muted(" → ".join(map(short_path, job.request.places)))
    if not job.is_queued_by_app:
        yield looks.muted("Started by a command or a script")
    if not job.is_on_this_host:
        yield looks.muted(f"On {job.host}")
    yield from map(looks.log_line, job.log)
    if job.cause:
        yield looks.problem_lines(job.problems) or looks.marked("error", job.cause)
    if job.outcome:
        elapsed = f"Done in {job.outcome.elapsed_s or 0:.0f} s"
        yield looks.plain(f"{elapsed} · {looks.outcome_text(job.outcome)}", "$text-success")
    elif job.summary:
        yield looks.plain(f"Done: {job.summary}", "$text-success")


class JobPane(Vertical):
    ALLOW_MAXIMIZE = True
    HELP = (
        "Jobs run one at a time, and go on when you quit or your connection drops. Every mqtui of yours "
        "shows the same ones. One that stopped resumes where it left off."
    )
    BINDINGS: ClassVar = [
        Binding("o", "open", "Open", tooltip="Open the checkpoint or the comparison that the job made"),
        Binding("c", "cancel", "Cancel", tooltip="Stop the job, keeping its finished work"),
        Binding("r", "retry", "Retry", tooltip="Try a job that stopped again, from its finished work"),
        Binding("l", "log", "Log", show=False, tooltip="Read the job's whole log"),
        Binding("K,shift+up", "move(-1)", "Sooner", show=False, tooltip="Run a waiting job sooner"),
        Binding("J,shift+down", "move(1)", "Later", show=False, tooltip="Run a waiting job later"),
        Binding("d,delete", "forget", "Forget", show=False, tooltip="Remove the job from the history"),
    ]

    def __init__(self, queue: JobQueue, when_done: str = "") -> None:
        """`when_done` names the screen's own keys for a finished checkpoint."""
        super().__init__(id="jobs")
        self._queue = queue
        self._when_done = when_done or "[b]t[/b] try a prompt  [b]C[/b] compare  [b]P[/b] publish"
        self._listed: list[Job] = []
        self._rows: list[Content] | None = None
        self._meters: dict[tuple[str, int], Meters] = defaultdict(Meters)
        self._report = Content()

    def compose(self) -> ComposeResult:
        yield Listing()
        yield Page(can_focus=False)

    def on_resize(self) -> None:
        self.show()
        self.query_one(Page).scroll_end(animate=False)

    @property
    def job(self) -> Job | None:
        return self.query_one(Listing).under_cursor(self._listed)

    def show(self, job: Job | None = None) -> None:
        """The cursor goes to the given job, or stays with its own."""
        job, self._listed = job or self.job, self._queue.jobs[: len(self._queue.active) + _MOST_LISTED]
        rows, listing = [self._row(listed) for listed in self._listed], self.query_one(Listing)
        index = next(
            (at for at, listed in enumerate(self._listed) if listed is job), listing.highlighted or 0
        )
        if rows != self._rows or (rows and index != listing.highlighted):
            self._rows = rows
            listing.replace(rows, index, looks.invitation(" No jobs yet. [b]^r[/b] runs an open preset."))
        self._show_report()

    def _row(self, job: Job) -> Content:
        mark, style = _STATES[job.state]
        when = f"  {moment_text(job.submitted_at)}" if self.size.width > 70 else ""
        room = max(20, self.size.width - len(job.request.title) - len(when) - 5)
        status = looks.plain(f" {one_line(job.brief)}", style).truncate(room, ellipsis=True)
        name = looks.cell(job.request.title, max(8, self.size.width - len(status) - len(when) - 5))
        return Content.assemble((f" {mark} ", style), name, status, looks.muted(when))

    def _show_report(self) -> None:
        report = looks.lines(self._lines(self.job)) if self.job else Content()
        if report != self._report:
            self._report = report
            self.query_one(Page).update(report)
            self.query_one(Page).scroll_end(animate=False)

    def _lines(self, job: Job) -> Iterator[Content]:
        yield from list(_report_lines(job))[-_MOST_LOG_LINES:]
        for progress in job.unfinished:
            yield self._meters[job.id, job.attempt].draw(progress, self.size.width - 3)
        if keys := self._keys(job):
            yield looks.invitation(keys)

    def _keys(self, job: Job) -> str:
        if job.outcome:
            return f"[b]o[/b] open the result  {self._when_done}"
        if job.can_retry:
            again = "resumes it, keeping the work that was finished" if job.can_resume else "tries it again"
            return f"[b]r[/b] {again}  [b]l[/b] log"
        if job.state == "queued" and len(self._queue.active) > 1:
            return "It waits its turn.  [b]K[/b] sooner  [b]J[/b] later"
        keys = ["[b]o[/b] shows it."] * self._can_open(job)
        return "  ".join(keys + ["It goes on if you quit."] * job.is_active)

    def _can_open(self, job: Job) -> bool:
        return bool(job.outcome) or (
            job.request.keeps_result and (job.is_active or self._queue.has_result(job))
        )

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        event.stop()
        self._show_report()
        self.refresh_bindings()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        job = self.job
        applies = {
            "open": job and self._can_open(job),
            "cancel": job and job.is_active,
            "retry": job and job.can_retry,
            "log": job,
            "move": job and job.state == "queued",
            "forget": job and not job.is_active,
        }
        return bool(applies.get(action, True))

    def action_open(self) -> None:
        if job := self.job:
            self.post_message(Open(job.request.places[-1]) if job.outcome else Compare(job))

    def action_log(self) -> None:
        if job := self.job:
            self.app.push_screen(TextDialog(job.request.title, looks.lines(_report_lines(job))))

    def action_retry(self) -> None:
        self._change(self._queue.retry, self.job)

    def action_move(self, step: int) -> None:
        self._change(lambda job: self._queue.move(job, step), self.job)

    @work(group="ask")
    async def action_cancel(self) -> None:
        job = self.job
        if job and job.state == "running" and not (job.request.resumable and job.is_queued_by_app):
            loss = (
                "A command or a script waits for it." if job.request.resumable else "Its work so far is lost."
            )
            question = f"{job.request.title} is running. {loss}"
            if not await confirmed(self.app, "Cancel the job?", question, "Go on", "Stop"):
                return
        self._change(self._queue.cancel, job)

    @work(group="ask")
    async def action_forget(self) -> None:
        if job := self.job:
            loss = "Its log and its result are lost." if self._queue.has_result(job) else "Its log is lost."
            rest = " What it wrote stays on the disk." if job.request.resumable else ""
            text = f"{job.request.title} leaves the history. {loss}{rest}"
            if await confirmed(self.app, "Forget the job?", text, "Keep", "Forget"):
                self._change(self._queue.forget, job)

    def _change(self, change: Callable[[Job], None], job: Job | None) -> None:
        if job:
            with looks.notifying_errors(self):
                change(job)
            self.show()
