"""What has been made, and what is being made."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import MqtuiError
from mqtui.jobs.history import Job
from mqtui.jobs.library import LibraryEntry, load_entries
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.results import Removal, delete_result, plan_removal, rename_result
from mqtui.locations import short_path
from mqtui.plan.usage import Usage, stored_usage
from mqtui.text import counted, names_text, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, confirmed
from mqtui.tui.dialogs.clean import clean
from mqtui.tui.messages import Chat, Compare, Open, Publish
from mqtui.tui.panes.jobs import JobPane
from mqtui.tui.panes.results import ResultPane
from mqtui.tui.state.target import remembered_target
from mqtui.tui.widgets.controls import Listing
from mqtui.tui.widgets.key_bar import KeyBar

_MOST_NAMED = 6


class LibraryScreen(Screen[None]):
    HELP = "The library: your results (1) and jobs (2), whichever mqtui made them."
    AUTO_FOCUS = ""
    BINDINGS: ClassVar = [
        Binding("1", "tab('results')", "Results", False, tooltip="Show the results"),
        Binding("2", "tab('jobs')", "Jobs", False, tooltip="Show the jobs"),
        Binding("tab,shift+tab,left_square_bracket,right_square_bracket", "other_tab", show=False),
        Binding("X", "clean", "Free disk", tooltip="Free unfinished work and mqtui's caches"),
        Binding("escape", "back", "Back", tooltip="Clear the filter, or go back"),
    ]

    def __init__(self, queue: JobQueue, job: Job | None = None, marked: Sequence[Path] = ()) -> None:
        """It starts at the job if one is given."""
        super().__init__()
        self._queue, self._first_job = queue, job
        self.results, self.jobs = ResultPane(), JobPane(queue)
        self.results.marked = set(marked)

    def compose(self) -> ComposeResult:
        yield self.results.add_class("pane")
        yield self.jobs.add_class("pane")
        yield Input(
            placeholder="Filter by path, model or preset; enter keeps, esc clears", id="filter", compact=True
        )
        yield KeyBar()

    def on_mount(self) -> None:
        self.results.show(self._entries())
        self.show_job(self._first_job) if self._first_job else self.action_tab("results")

    def job_changed(self, job: Job) -> None:
        self.show_progress()
        if job.outcome:
            self._reload()

    def show_job(self, job: Job) -> None:
        self.action_tab("jobs")
        self.jobs.show(job)

    def show_progress(self) -> None:
        if self.jobs.display:
            self.jobs.show()
        heading = looks.plain("Library ", "bold $text-accent")
        busy = looks.plain(f" {'●' * min(len(self._queue.active), 3)}".rstrip(), "bold $text-primary")
        for pane in (self.results, self.jobs):
            results = looks.tab_title("results", "¹Results", pane is self.results)
            jobs = looks.tab_title("jobs", "²Jobs", pane is self.jobs) + busy
            pane.border_title = Content(" ").join([heading, results, jobs])

    @work(exclusive=True, group="load")
    async def _reload(self, cursor: Path | None = None) -> None:
        self.results.show(await in_thread(self._entries), cursor)

    def _entries(self) -> list[LibraryEntry]:
        with looks.notifying_errors(self):
            return load_entries()
        return []

    # Moving about

    def action_tab(self, tab: str) -> None:
        for pane in (self.results, self.jobs):
            pane.display = pane.id == tab
        self.set_focus(self.query_one(f"#{tab}").query_one(Listing))
        self.show_progress()

    def action_other_tab(self) -> None:
        self.action_tab("results" if self.jobs.display else "jobs")

    def action_filter(self) -> None:
        self.set_focus(self.query_one(Input).add_class("-shown"))

    @on(Input.Changed)
    def _filter(self, event: Input.Changed) -> None:
        self.results.words = event.input.value
        self.results.show()

    @on(Input.Submitted)
    def _keep_filter(self, event: Input.Submitted) -> None:
        self.action_tab("results")
        event.input.set_class(bool(event.value.strip()), "-shown")

    def action_back(self) -> None:
        if (field := self.query_one(Input)).has_class("-shown"):
            field.remove_class("-shown").value = ""
            self.action_tab("results")
        else:
            self.dismiss()

    # Results

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        entry = self.results.entry
        if action in ("open", "chat", "publish", "copy_command", "rename"):
            return bool(entry and entry.exists)
        if action == "compare":
            return any(entry.exists for entry in self.results.chosen)
        return bool(entry) or action not in ("run_again", "edit_preset", "delete")

    def action_open(self) -> None:
        if entry := self.results.entry:
            self.post_message(Open(str(entry.path)))

    def action_chat(self) -> None:
        if entry := self.results.entry:
            self.post_message(Chat(str(entry.path)))

    def action_publish(self) -> None:
        if entry := self.results.entry:
            self.post_message(Publish(entry.path))

    @work(group="copy")
    async def action_copy_command(self) -> None:
        if entry := self.results.entry:
            with looks.notifying_errors(self):
                usage = await in_thread(_usage, entry)
                if text := usage.command or usage.python:
                    self.app.copy_to_clipboard(text)
                    note = "" if usage.command else usage.python_note or ""
                    self.notify(f"Copied: {text}\n{note}".strip())
                for problem in usage.problems:
                    self.notify(looks.worded(problem), severity="warning")

    def action_compare(self) -> None:
        chosen = [entry for entry in self.results.chosen if entry.exists]
        if len(models := {entry.model for entry in chosen}) > 1:
            names = names_text(sorted(map(short_path, models)), _MOST_NAMED)
            self.notify(f"These come from different models: {names}. Mark those of one.", severity="warning")
        else:
            self.post_message(Compare([str(entry.path) for entry in chosen]))

    def action_edit_preset(self, then_run: bool = False) -> None:
        """A result that is gone is made again in its place. One that is there is offered a new name."""
        if entry := self.results.entry:
            with looks.notifying_errors(self):
                output = str(entry.path) if then_run and not entry.path.exists() else None
                self.post_message(Open(entry.recipe.preset.model_copy(update={"output": output}), then_run))

    def action_run_again(self) -> None:
        self.action_edit_preset(then_run=True)

    @work(group="ask")
    async def action_rename(self) -> None:
        if not (entry := self.results.entry):
            return
        question, name = f"The new name of {short_path(entry.path)}:", entry.path.name
        while typed := await self.app.push_screen_wait(Ask("Rename", question, name)):
            try:
                renamed = await in_thread(rename_result, entry, typed)
            except MqtuiError as error:
                question, name = looks.error_text(error), typed
            else:
                self._reload(renamed.path)
                return

    @work(group="ask")
    async def action_delete(self) -> None:
        chosen = self.results.chosen
        with looks.notifying_errors(self):
            removals = [await in_thread(plan_removal, entry) for entry in chosen]
            if await confirmed(self.app, "Delete?", _deletion_text(chosen, removals), "Keep", "Delete"):
                await self._delete(chosen, removals)

    async def _delete(self, chosen: list[LibraryEntry], removals: list[Removal]) -> None:
        freed_bytes = 0
        for entry, removal in zip(chosen, removals, strict=True):
            with looks.notifying_errors(self, title="Not deleted"):
                if removal.files or not entry.exists:
                    freed_bytes += (await in_thread(delete_result, entry)).size_bytes
                    self.results.marked.discard(entry.path)
        if freed_bytes:
            self.notify(f"Freed {size_text(freed_bytes)}.", timeout=3)
        self._reload()

    def action_clean(self) -> None:
        self.run_worker(clean(self.app), group="ask")


def _usage(entry: LibraryEntry) -> Usage:
    """On the preset's GPU, or else the one last chosen."""
    checkpoint, preset = open_checkpoint(entry.path), entry.recipe.preset
    target = preset.serve or remembered_target(checkpoint, checkpoint.container)
    return stored_usage(checkpoint, preset.model_copy(update={"serve": target}))


def _deletion_text(chosen: list[LibraryEntry], removals: list[Removal]) -> str:
    there = [entry for entry, removal in zip(chosen, removals, strict=True) if removal.files]
    lines = []
    if there:
        names = names_text((short_path(entry.path) for entry in there), _MOST_NAMED)
        size = size_text(sum(removal.size_bytes for removal in removals))
        lines.append(f"This deletes {counted(len(there), 'checkpoint')} ({size}) for good: {names}.")
    if kept := [file for removal in removals for file in removal.kept]:
        lines.append(f"What you added or changed stays: {names_text(dict.fromkeys(kept), _MOST_NAMED)}.")
    if gone := len(chosen) - len(there):
        lines.append(f"This takes {counted(gone, 'result')} off the list, with no files left to delete.")
    return "\n\n".join(lines)
