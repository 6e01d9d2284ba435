"""The queue and the history, with the highlighted job's progress and log."""

import time
from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from mqtui.events import Note, Progress
from mqtui.jobs.history import Job
from mqtui.jobs.queue import JobQueue
from mqtui.tui import looks
from mqtui.tui.state.places import short_path
from mqtui.tui.widgets.controls import Listing, Page
from mqtui.tui.widgets.meters import Meters

_STATES = {
    "queued": ("○", "$foreground-muted"),
    "running": ("●", "$text-primary"),
    "done": ("✓", "$text-success"),
    "failed": ("✗", "$text-error"),
    "cancelled": ("■", "$foreground-muted"),
    "interrupted": ("!", "$text-warning"),
}


def unfinished(job: Job) -> list[Progress]:
    bars = job.progress.values() if job.state == "running" else ()
    return [bar for bar in bars if bar.done < bar.total]


def _brief(job: Job) -> str:
    """Where a job stands, in a few words."""
    if job.summary:
        return job.summary
    if job.outcome:  # a record of the first release
        return job.outcome.brief
    if bars := unfinished(job):
        return f"{bars[-1].label} {bars[-1].done / bars[-1].total:.0%}"
    return job.state


class JobPane(Vertical):
    ALLOW_MAXIMIZE = True
    HELP = "Jobs run one at a time, in a process of their own. One that stopped resumes where it left off."
    BINDINGS: ClassVar = [
        Binding("o", "open", "Open", tooltip="Open the checkpoint that the job wrote"),
        Binding("c", "cancel", "Cancel", tooltip="Stop the job, keeping its finished work"),
        Binding("r", "resume", "Resume", tooltip="Carry on with a job that stopped"),
        Binding("d,delete", "forget", "Forget", show=False, tooltip="Remove the job from the history"),
    ]

    def __init__(self, queue: JobQueue) -> None:
        super().__init__(id="jobs")
        self._queue = queue
        self._listed: list[Job] = []
        self._rows: list[Content] | None = None
        self._meters: tuple[object, Meters] = (None, Meters())
        self._report = Content()

    def compose(self) -> ComposeResult:
        yield Listing()
        yield Page(can_focus=False)

    def on_resize(self) -> None:
        self.show()
        self.query_one(Page).scroll_end(animate=False)

    @property
    def job(self) -> Job | None:
        index = self.query_one(Listing).highlighted
        return None if index is None or index >= len(self._listed) else self._listed[index]

    def show(self, job: Job | None = None) -> None:
        """The cursor goes to the given job, or stays with its own."""
        job, self._listed = job or self.job, list(self._queue.jobs)
        rows, listing = [self._row(listed) for listed in self._listed], self.query_one(Listing)
        index = next((at for at, listed in enumerate(self._listed) if listed is job), 0)
        if rows != self._rows or (rows and index != listing.highlighted):
            self._rows = rows
            empty = Option(looks.invitation(" No jobs yet. [b]^r[/b] runs the preset."), disabled=True)
            listing.replace(rows or [empty], index)
        self._show_report()

    def _row(self, job: Job) -> Content:
        mark, style = _STATES[job.state]
        when = time.strftime(" %b %d %H:%M", time.localtime(job.submitted_at)) if self.size.width > 90 else ""
        status = f" {_brief(job)}{when}"
        name = looks.cell(job.request.title, max(8, self.size.width - len(status) - 5))
        return Content.assemble((f" {mark} ", style), name, looks.plain(status, style))

    def _show_report(self) -> None:
        report = looks.lines(self._lines(self.job)) if self.job else Content()
        if report != self._report:
            self._report = report
            self.query_one(Page).query_one(Static).update(report)
            self.query_one(Page).scroll_end(animate=False)

    def _lines(self, job: Job) -> Iterator[Content]:
        if job.request.places:
            yield looks.muted(" → ".join(map(short_path, job.request.places)))
        for event in job.log:
            yield (looks.problem_line(event) if isinstance(event, Note) else looks.muted(event.message))
        for progress in unfinished(job):
            if self._meters[0] != (run := (job.id, job.submitted_at)):
                self._meters = run, Meters()
            yield self._meters[1].draw(progress, self.size.width - 3)
        if job.cause:
            yield looks.problem_lines(job.problems) or looks.marked("error", job.cause)
        if outcome := job.outcome:
            facts = [f"Done in {outcome.elapsed_s:.0f} s", f"{outcome.bits_per_weight:.2f} bits"]
            if outcome.kl is not None:
                facts += [
                    f"KL {outcome.kl:.3f}",
                    f"top-1 {outcome.top1_agreement:.0%} of {outcome.tokens} tokens",
                ]
            yield looks.plain(" · ".join(facts), "$text-success")
            yield looks.invitation("[b]t[/b] try a prompt  [b]o[/b] open the result  [b]C[/b] compare jobs")
        elif job.summary:
            yield looks.plain(f"Done: {job.summary}", "$text-success")
        elif job.can_resume:
            yield looks.invitation("[b]r[/b] resumes it, keeping the work that was finished")

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        event.stop()
        self._show_report()
        self.refresh_bindings()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        job = self.job
        applies = {
            "open": job and job.outcome,
            "cancel": job and job.is_active,
            "resume": job and job.can_resume,
            "forget": job and not job.is_active,
        }
        return bool(applies.get(action, True))

    async def action_open(self) -> None:
        if self.job:
            await self.app.run_action(f"open({self.job.request.places[-1]!r})")

    def action_cancel(self) -> None:
        if self.job:
            self._queue.cancel(self.job)

    def action_resume(self) -> None:
        if self.job:
            self._queue.retry(self.job)

    def action_forget(self) -> None:
        if self.job:
            self._queue.forget(self.job)
            self.show()
