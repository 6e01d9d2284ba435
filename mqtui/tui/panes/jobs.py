"""The queue and the history, with the highlighted job's progress and log."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList

from mqtui.events import Note
from mqtui.jobs.history import Job
from mqtui.jobs.queue import JobQueue
from mqtui.locations import short_path
from mqtui.text import moment_text, one_line
from mqtui.tui import looks
from mqtui.tui.dialogs.base import TextDialog, confirmed
from mqtui.tui.messages import Chat, Compare, Open, Publish
from mqtui.tui.widgets.controls import Listing, Page
from mqtui.tui.widgets.meters import Meters
from mqtui.verification.quality import KL_BANDS, KL_MEANING

_MOST_LISTED = 200
_MOST_LOG_LINES = 60
"""The rows and the report are drawn four times a second while a job runs. The log's own window has all."""
_RESULT_KEYS = "[b]t[/b] chat with it  [b]C[/b] compare  [b]P[/b] publish  [b]o[/b] open  [b]l[/b] log"
_STATES = {
    "queued": ("○", "$foreground-muted"),
    "running": ("●", "$text-primary"),
    "done": ("✓", "$text-success"),
    "failed": ("✗", "$text-error"),
    "cancelled": ("■", "$foreground-muted"),
    "interrupted": ("!", "$text-warning"),
}


def _log_lines(job: Job) -> Iterator[Content]:
    """The job's paths, its log and how it ended."""
    if job.request.places:
        yield looks.muted(" → ".join(map(short_path, job.request.places)))
    if not job.is_queued_by_app:
        yield looks.muted("Started by a command or a script")
    if not job.is_on_this_host:
        yield looks.muted(f"On {job.host}")
    yield from map(looks.log_line, job.log)
    if job.cause:
        yield looks.problem_lines(job.problems) or looks.marked("error", job.cause)
    if job.summary and not job.outcome:
        yield looks.plain(f"Done: {job.summary}", "$text-success")


def _result_lines(job: Job) -> Iterator[Content]:
    """The checkpoint that the job wrote: whether it is good, how to use it, and its answers."""
    if not (outcome := job.outcome):
        return
    elapsed = timedelta(seconds=round(outcome.elapsed_s or 0))
    folder = job.request.places[-1]
    yield looks.plain(f"Done in {elapsed}: {short_path(folder)}", "bold")
    yield from looks.outcome_lines(outcome)
    yield from (looks.log_line(own) for own in job.log if isinstance(own, Note) and own.severity != "note")
    for purpose, command in (("To serve it: ", outcome.command), ("In Ollama: ", outcome.ollama_command)):
        if command:
            words = (short_path(word) if word.startswith(folder) else word for word in command.split(" "))
            yield looks.muted(purpose) + looks.plain(" ".join(words))
    yield looks.invitation(_RESULT_KEYS)
    for generation in outcome.generations:
        yield looks.plain(f"\n› {generation.prompt}", "$text-accent")
        answers: dict[str, str] = dict(reversed(generation.answers.items()))
        if generation.quantized == generation.original:
            answers = {"both": answers["quantized"]}
        for side, answer in answers.items():
            yield looks.muted(f"{side}: ") + looks.plain(" ".join(answer.split()))


class JobPane(Vertical):
    ALLOW_MAXIMIZE = True
    HELP = (
        "Jobs run one at a time, and go on when you quit or your connection drops. Every mqtui of yours "
        "shows the same ones. One that stopped resumes where it left off. A percentage and the time left "
        f"are those of one step. {KL_BANDS} {KL_MEANING}"
    )
    BINDINGS: ClassVar = [
        Binding("t", "chat", "Chat", tooltip="Chat with the job's result"),
        Binding("C", "compare", "Compare", tooltip="Compare the job's result with its original"),
        Binding("P", "publish", "Publish", tooltip="Publish the job's result to the Hub"),
        Binding("y", "copy", "Copy command", tooltip="Copy the command that serves the result"),
        Binding("o", "open", "Open", tooltip="Open the job's checkpoint, comparison or model card"),
        Binding("c", "cancel", "Cancel", tooltip="Stop the job, keeping its finished work"),
        Binding("r", "retry", "Retry", tooltip="Try a job that stopped again, from its finished work"),
        Binding("l", "log", "Log", tooltip="Read the job's whole log"),
        Binding("pagedown", "scroll(1)", "Scroll", False, priority=True, tooltip="Scroll the job's report"),
        Binding("pageup", "scroll(-1)", show=False, priority=True),
        Binding("K,shift+up", "move(-1)", "Sooner", show=False, tooltip="Run a waiting job sooner"),
        Binding("J,shift+down", "move(1)", "Later", show=False, tooltip="Run a waiting job later"),
        Binding("d,delete", "forget", "Forget", show=False, tooltip="Remove the job from the history"),
    ]

    def __init__(self, queue: JobQueue) -> None:
        super().__init__(id="jobs")
        self._queue = queue
        self._listed: list[Job] = []
        self._rows: list[Content] | None = None
        self._meters: dict[tuple[str, int], Meters] = defaultdict(Meters)
        self._report = Content()

    def compose(self) -> ComposeResult:
        yield Listing()
        yield Page(can_focus=False)

    def on_resize(self) -> None:
        self._report = Content()
        self.show()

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
            listing.replace(rows, index, looks.invitation(" No jobs yet. [b]r[/b] runs an open preset."))
        self._show_report()

    def _row(self, job: Job) -> Content:
        mark, style = _STATES[job.state]
        if job.outcome and (style := looks.quality_style(job.outcome)) != _STATES["done"][1]:
            mark = "!" if job.outcome.quality else "·"
        when = f"  {moment_text(job.submitted_at)}" if self.size.width > 70 and job.state != "running" else ""
        room = max(20, self.size.width - len(job.request.title) - len(when) - 5)
        status = looks.plain(f" {one_line(job.brief)}", style).truncate(room, ellipsis=True)
        name = looks.cell(job.request.title, max(8, self.size.width - len(status) - len(when) - 5))
        return Content.assemble((f" {mark} ", style), name, status, looks.muted(when))

    def _show_report(self) -> None:
        """A result is read from its top, and a log at its end."""
        job, page = self.job, self.query_one(Page)
        report = looks.lines((_result_lines if job.outcome else self._lines)(job)) if job else Content()
        if report != self._report:
            self._report = report
            page.update(report)
            (page.scroll_home if job and job.outcome else page.scroll_end)(animate=False)

    def _lines(self, job: Job) -> Iterator[Content]:
        yield from list(_log_lines(job))[-_MOST_LOG_LINES:]
        for progress in job.unfinished:
            yield self._meters[job.id, job.attempt].draw(progress, self.size.width - 3)
        if keys := self._keys(job):
            yield looks.invitation(keys)

    def _keys(self, job: Job) -> str:
        if job.can_retry:
            again = "resumes it, keeping the work that was finished" if job.can_resume else "tries it again"
            return f"[b]r[/b] {again}  [b]l[/b] log"
        if job.state == "queued" and len(self._queue.active) > 1:
            return "It waits its turn.  [b]K[/b] sooner  [b]J[/b] later"
        made = "its model card" if job.request.kind == "publish" else "it"
        keys = [f"[b]o[/b] shows {made}."] * self._can_open(job)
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
            **dict.fromkeys(("chat", "compare", "publish"), job and job.outcome),
            "copy": job and job.outcome and job.outcome.command,
            "open": job and self._can_open(job),
            "cancel": job and job.is_active,
            "retry": job and job.can_retry,
            "log": job,
            "move": job and job.state == "queued",
            "forget": job and not job.is_active,
        }
        return bool(applies.get(action, True))

    @work(group="open")
    async def action_open(self) -> None:
        if (job := self.job) and job.request.kind == "publish":
            with looks.notifying_errors(self):
                card = (await self._queue.follow(job)).get("card") or "It has no model card."
                self.app.push_screen(TextDialog("Model card", looks.plain(card), from_end=False))
        elif job:
            self.post_message(Open(job.request.places[-1]) if job.outcome else Compare(job))

    def action_chat(self) -> None:
        if job := self.job:
            self.post_message(Chat(job.request.places[-1]))

    def action_compare(self) -> None:
        if job := self.job:
            self.post_message(Compare([job.request.places[-1]]))

    def action_publish(self) -> None:
        if job := self.job:
            self.post_message(Publish(Path(job.request.places[-1])))

    def action_copy(self) -> None:
        if self.job and self.job.outcome and (command := self.job.outcome.command):
            self.app.copy_to_clipboard(command)
            self.notify(f"Copied: {command}")

    def action_scroll(self, pages: int) -> None:
        page = self.query_one(Page)
        page.scroll_relative(y=pages * (page.size.height - 1), animate=False)

    def action_log(self) -> None:
        if job := self.job:
            self.app.push_screen(TextDialog(job.request.title, looks.lines(_log_lines(job))))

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
            if not await confirmed(self.app, "Cancel the job?", question, "Continue", "Stop"):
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
