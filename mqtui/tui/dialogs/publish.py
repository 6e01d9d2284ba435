"""The last look before a result leaves the machine: what goes, where to, and who may see it."""

import re
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.widgets import Static

from mqtui.checkpoint.side_files import files_text
from mqtui.errors import errors_in
from mqtui.jobs.publish import PublishRequest
from mqtui.locations import short_path
from mqtui.text import counted, one_line, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.widgets.controls import Field, row, switch_row

_SWITCHES = {
    "public": ("Public", "let anyone see and download it"),
    "replace": ("Replace", "replace another model in that repository"),
    "dry_run": ("Dry run", "check it all, and send no weights"),
    "expose_all": ("Expose all", "make its other files and history public too"),
}


class PublishDialog(Form[PublishRequest]):
    """It asks nothing of the Hub: the job does, once it has verified the folder."""

    AUTO_FOCUS = "#repo"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def compose(self) -> ComposeResult:
        name = re.sub(r"(?:[^\w]|_){2,}|[^\w.-]", "-", self._folder.name, flags=re.ASCII).strip("-.")
        with self.form("Publish to the Hub", "publish"):
            yield row("Folder", Static(looks.plain(one_line(short_path(self._folder)))))
            yield row("Upload", Static(id="amount"))
            yield row("Repository", Field(name, "OWNER/NAME", id="repo"))
            yield row("", Static(looks.muted("OWNER/NAME, or NAME in your own account")))
            for key, (caption, meaning) in _SWITCHES.items():
                yield switch_row(caption, meaning, id=key)
            yield Static(id="files")
            yield Static(id="outcome")

    def action_accept(self) -> None:
        self.review(accepting=True)

    @work(exclusive=True, group="review")
    async def review(self, accepting: bool = False) -> None:
        request = PublishRequest(folder=self._folder, repo=self.field("repo").text, **self.choices())
        problems = await in_thread(request.preflight)
        self.show("outcome", looks.problem_lines(problems))
        if release := vars(request).get("release"):  # unless the folder could not be opened
            files = counted(len(release.files), "file")
            self.show("amount", f"{size_text(release.size_bytes)} in {files}, once verified")
            self.show("files", looks.muted(f"Files: {files_text(release.files)}"))
        if accepting and errors_in(problems):
            self.app.bell()
        elif accepting:
            self.answer(request)
