"""The last look before a job: what it downloads and writes, where, and on which device."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.widgets import Static

from mqtui.errors import Problem, errors_in
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.locations import short_path
from mqtui.plan import destination
from mqtui.plan.cost import Cost, cost_of
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.text import counted, one_line, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.widgets.controls import Choice, Field, row, switch_row

_SWITCHES = {
    "smoke": ("Smoke test", "compare its answers with the original's"),
    "force": ("Replace", "replace an earlier output in that folder"),
    "drop_source": ("Drop source", "delete each downloaded shard once it is used"),
    "trust_remote_code": ("Model's code", "run the Python code that comes with the model"),
}
_UNFINISHED = "An unfinished job lies here. It is resumed if it had this plan, and otherwise discarded."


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
        self.problems: tuple[Problem, ...] = ()

    def compose(self) -> ComposeResult:
        plan, default_output = self._plan, destination.output_path(self._plan)
        download = "nothing: the weights are on this machine"
        if self._missing:
            download = f"{size_text(sum(self._missing.values()))} in {counted(len(self._missing), 'shard')}"
        with self.form("Run", "start"):
            yield row("Recipe", Static(looks.plain(one_line(looks.recipe_text(plan.preset)))))
            yield row("Download", Static(download))
            yield row("Output size", Static(looks.totals(plan)))
            yield row("Estimate", Static(id="cost"))
            yield row("Free disk", Static(id="free"))
            if plan.needs_calibration:
                yield row("Calibration", Static(id="calibration"))
            output = Field(short_path(self._free_output()), short_path(default_output), id="output")
            yield row("Output", output, id="output-row")
            yield row("Device", Choice({"auto": "auto"}, "auto", id="device"), Static(id="device-name"))
            for key, (caption, meaning) in _SWITCHES.items():
                if self._applies(key):
                    yield switch_row(caption, meaning, id=key, value=key == "smoke")
            yield Static(id="outcome")

    def _applies(self, key: str) -> bool:
        needs = {"drop_source": self._missing, "trust_remote_code": "auto_map" in self._plan.config}
        return bool(needs.get(key, True))

    def _free_output(self) -> Path:
        """The preset's own output, or else the default name, numbered if that is in use."""
        first = path = destination.output_path(self._plan)
        number = 1
        while not self._plan.preset.output and (os.path.lexists(path) or path in self._taken):
            number += 1
            path = first.with_name(f"{first.name}-{number}")
        return path

    @work
    async def on_mount(self) -> None:
        self._devices = await self._find_devices()
        if names := {name: name for name in self._devices}:
            self.query_one("#device", Choice).offer(names, next(iter(names)))
        self.review()

    def action_accept(self) -> None:
        request = self._request()
        if errors_in(self._problems(request)):
            self.app.bell()
        else:
            self.answer(request)

    def _request(self) -> QuantizeRequest:
        return QuantizeRequest.of(self._plan, self.field("output").text or None, **self.choices())

    def _problems(self, request: QuantizeRequest) -> tuple[Problem, ...]:
        """A job that waits in the queue holds no lock yet."""
        if request.output in self._taken:
            return (destination.output_taken(request.output),)
        return request.preflight()

    def _cost(self, request: QuantizeRequest) -> Cost:
        return cost_of(self._plan, this_machine(request.device), smoke=request.smoke)

    def _calibration_text(self) -> str:
        settings = self._plan.preset.calibration
        if settings.is_builtin or any(problem.code == "no-memory-to-sample" for problem in self.problems):
            return "on the built-in text"
        return "on its own text" if settings.is_sampled else settings.data

    @work(exclusive=True, group="review")
    async def review(self) -> None:
        device = self._devices.get(self.choices()["device"], "a GPU if there is one; looking…")
        self.show("device-name", looks.muted(device))
        request = self._request()
        self.problems = await in_thread(self._problems, request)
        shown = (own for own in self.problems if own.severity != "note" or own.code == "files-left-out")
        lines = list(map(looks.problem_line, shown))
        if not errors_in(self.problems) and destination.work_path(request.output).exists():
            lines.append(looks.marked("note", _UNFINISHED))
        self.show("outcome", looks.lines(lines))
        cost = await in_thread(self._cost, request)
        self.show("cost", cost.text)
        if self._plan.needs_calibration:
            self.show("calibration", looks.plain(self._calibration_text()))
        self.show("free", size_text(destination.free_bytes(request.output)))
