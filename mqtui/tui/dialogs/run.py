"""The last look before a job: what it downloads and writes, where, and on which device."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.widgets import Static

from mqtui.errors import Problem, errors_in, worst_first
from mqtui.jobs.messages import QuantizeRequest, Recipe
from mqtui.plan import destination, memory
from mqtui.plan.plan import Plan
from mqtui.text import counted, size_text
from mqtui.tui import looks
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.places import short_path
from mqtui.tui.widgets.controls import Choice, Field, row

_SWITCHES = {
    "smoke": ("Smoke test", "compare its answers with the original's"),
    "force": ("Replace", "overwrite a checkpoint in that folder"),
    "drop_source": ("Drop source", "delete each downloaded shard once it is used"),
    "trust_remote_code": ("Model's code", "run the Python code that comes with the model"),
}


class RunDialog(Form[QuantizeRequest]):
    AUTO_FOCUS = "#output"

    def __init__(
        self, plan: Plan, taken: set[Path], find_devices: Callable[[], Awaitable[dict[str, str]]]
    ) -> None:
        """`taken` holds the outputs of the jobs that are queued or running."""
        super().__init__()
        self._plan, self._taken, self._find_devices = plan, taken, find_devices
        self._missing = destination.missing_shards(plan)
        self._devices: dict[str, str] = {}

    def compose(self) -> ComposeResult:
        plan = self._plan
        download = "nothing: the weights are on this machine"
        if self._missing:
            download = f"{size_text(sum(self._missing.values()))} in {counted(len(self._missing), 'shard')}"
        with self.form("Run", "start"):
            yield row("Recipe", Static(looks.plain(looks.one_line(looks.recipe_text(plan.preset)))))
            yield row("Download", Static(download))
            yield row("Output size", Static(looks.totals(plan)))
            yield row("Free disk", Static(id="free"))
            if plan.needs_calibration:
                data = plan.preset.calibration.data
                yield row("Calibration", Static(looks.plain("on its own text" if data == "self" else data)))
            yield row("Output", Field(short_path(self._free_output()), id="output"), id="output-row")
            yield row("Device", Choice({"auto": "auto"}, "auto", id="device"), Static(id="device-name"))
            for key, (caption, meaning) in _SWITCHES.items():
                if self._applies(key):
                    yield row(caption, Choice.yes_no(key == "smoke", id=key), Static(looks.muted(meaning)))
            yield Static(id="outcome")

    def _applies(self, key: str) -> bool:
        needs = {"drop_source": self._missing, "trust_remote_code": "auto_map" in self._plan.config}
        return bool(needs.get(key, True))

    def _free_output(self) -> Path:
        """The preset's own output, or else the default name, numbered if that is in use."""
        first = path = destination.output_path(self._plan)
        number = 1
        while not self._plan.preset.output and (path.exists() or path in self._taken):
            number += 1
            path = first.with_name(f"{first.name}-{number}")
        return path

    @work
    async def on_mount(self) -> None:
        self._review()
        self._devices = await self._find_devices()
        if self._devices:
            self.query_one("#device", Choice).offer(
                {each: each for each in self._devices}, next(iter(self._devices))
            )
        self._review()

    def on_input_changed(self) -> None:
        self._review()

    def on_choice_changed(self) -> None:
        self._review()

    def action_accept(self) -> None:
        if errors_in(self._review()):
            self.app.bell()
        else:
            self.answer(self._request())

    def _request(self) -> QuantizeRequest:
        return QuantizeRequest(
            recipe=Recipe.of(self._plan),
            output=destination.output_path(self._plan, self.field("output").text),
            **{str(choice.id): choice.value for choice in self.query(Choice)},
        )

    def _review(self) -> tuple[Problem, ...]:
        device = self._devices.get(self.query_one("#device", Choice).value, "a GPU if there is one; looking…")
        self.query_one("#device-name", Static).update(looks.muted(device))
        try:
            problems = self._check(self._request())
        except (OSError, ValueError, RuntimeError) as error:
            problems = [Problem("error", f"That output cannot be used: {error}. Type another path.")]
        found = worst_first([*problems, *(each for each in self._plan.problems if each.severity != "note")])
        self.query_one("#outcome", Static).update(looks.problem_lines(found))
        return found

    def _check(self, request: QuantizeRequest) -> list[Problem]:
        output = request.output
        if not self.field("output").text:
            return [Problem("error", "Type the folder to write.")]
        self.query_one("#free", Static).update(size_text(destination.free_bytes(output)))
        problems = memory.check_machine(self._plan)
        if output in self._taken:
            problems.append(Problem("error", "A job in the queue writes this folder. Choose another."))
        if output.exists() and not request.force and any(output.iterdir()):
            problems.append(Problem("error", "This folder is not empty. Choose another, or turn on Replace."))
        if destination.work_path(output).exists():
            message = (
                "An unfinished job lies here. It is resumed if it had this plan, and otherwise discarded."
            )
            return [*problems, Problem("note", message)]
        return problems + destination.check_disk(self._plan, output, drop_source=request.drop_source)
