"""The last look before a job: what it writes and where, and its time and memory on this machine."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import Static

from mqtui.errors import Problem, errors_in, worst_first
from mqtui.jobs.measure import MeasureRequest
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.recommend import Recommendation
from mqtui.locations import short_path
from mqtui.plan import destination
from mqtui.plan.cost import cost_of, method_times
from mqtui.plan.machine import this_machine
from mqtui.plan.plan import Plan
from mqtui.text import duration_text, one_line, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.widgets.controls import Choice, Field, row, switch_row

FindDevices = Callable[[], Awaitable[dict[str, str]]]

_SWITCHES = {
    "smoke": ("Smoke test", "measure its quality against the original"),
    "force": ("Replace", "replace an earlier output in that folder"),
    "drop_source": ("Drop source", "delete each downloaded shard once it is used"),
    "trust_remote_code": ("Model's code", "run the Python code that comes with the model"),
}
_UNFINISHED = "There is an unfinished job here. It is resumed if it had this plan, and otherwise discarded."
_FACTS = ("recipe", "size", "bits", "time", "memory", "disk")


class RunDialog(Form[QuantizeRequest]):
    AUTO_FOCUS = "#output"

    def __init__(self, chosen: Recommendation, taken: set[Path], find_devices: FindDevices) -> None:
        """`taken` holds the outputs of the jobs that are queued or running."""
        super().__init__()
        self._plan, self._reason, self._fit = chosen.plan, chosen.reason, chosen.fit
        self._notes = chosen.notes
        self._taken, self._find_devices = taken, find_devices
        self._missing = destination.missing_shards(chosen.plan)
        self._devices: dict[str, str] = {}
        self.problems: tuple[Problem, ...] = ()

    def compose(self) -> ComposeResult:
        with self.form("Run", "start"):
            if self._reason:
                yield Static(looks.plain(self._reason, "bold"))
            for key in _FACTS:
                yield row("Free disk" if key == "disk" else key.capitalize(), Static(id=key))
            default = short_path(destination.output_path(self._plan))
            yield row("Output", Field(short_path(self._free_output()), default, id="output"), id="output-row")
            if self._plan.auto and not self._fit:
                yield row("Method", Choice(id="method"))
                yield row("", Static(id="why"))
            device = Choice({"auto": "auto"}, "auto", id="device").add_class("-short")
            yield row("Device", device, Static(id="device-name"))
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
        request = self._request(self.field("output").text, self.choices())
        if errors_in(self._problems(request)):
            self.app.bell()
        else:
            self.answer(request)

    def _request(self, output: str, choices: dict[str, Any]) -> QuantizeRequest:
        method = choices.pop("method", None)
        plan = self._plan.with_method(method) if method else self._plan
        return QuantizeRequest.of(plan, output or None, **choices)

    def _problems(self, request: QuantizeRequest) -> tuple[Problem, ...]:
        """A job that waits in the queue holds no lock yet."""
        if request.output in self._taken:
            return (destination.output_taken(request.output),)
        return worst_first((*request.preflight(), *self._notes))

    def _facts(self, request: QuantizeRequest) -> dict[str, Content]:
        plan, machine = request.recipe.plan, this_machine(request.device, request.trust_remote_code)
        cost = cost_of(plan, machine, smoke=request.smoke)
        download = f", after a download of {size_text(sum(self._missing.values()))}" * bool(self._missing)
        on_gpu = f", and {size_text(cost.device_bytes)} on the GPU" * bool(cost.device_bytes)
        free = size_text(destination.free_bytes(request.output))
        time = looks.plain(duration_text(cost.elapsed_s), "bold") + download
        recipe = one_line(looks.recipe_text(plan.pinned))
        if self._fit:
            measuring = duration_text(measuring_for(self._fit, request).measuring_s)
            time, recipe = looks.plain(f"{measuring} to measure, then ") + time, f"near {recipe}"
        return {
            "recipe": looks.plain(recipe) + looks.muted(_recipe_meaning(plan)),
            "size": looks.dotted([looks.plain(looks.total_change(plan), "bold"), _fit_text(plan)]),
            "bits": looks.plain(_bits_text(plan)),
            "time": time,
            "memory": looks.plain(size_text(cost.host_bytes) + on_gpu),
            "disk": looks.plain(f"{free}, of which it needs {size_text(cost.disk_bytes)}"),
        }

    def _methods(self, request: QuantizeRequest) -> tuple[dict[str | None, str], str]:
        """What `auto` becomes on the request's device, under `None`, and the quicker choice; then why."""
        machine = this_machine(request.device, request.trust_remote_code)
        plan, labels = self._plan.on(machine), dict[str | None, str]()
        for method, elapsed_s in method_times(plan, machine, smoke=request.smoke).items():
            labels[method if labels else None] = f"{method}, {duration_text(elapsed_s)}"
        advice = "The first is more accurate, at the same size." * (len(labels) > 1)
        return labels, (plan.auto and plan.auto.reason) or advice

    @work(exclusive=True, group="review")
    async def review(self) -> None:
        device = self._devices.get(self.choices()["device"], "a GPU if there is one; looking…")
        self.show("device-name", looks.muted(device))
        request = await in_thread(self._request, self.field("output").text, self.choices())
        for key, fact in (await in_thread(self._facts, request)).items():
            self.show(key, fact)
        for choice in self.query("#method").results(Choice):
            labels, why = await in_thread(self._methods, request)
            choice.offer(labels, choice.value if choice.value in labels else None)
            self.show("why", looks.muted(why))
        self.problems = await in_thread(self._problems, request)
        shown = (own for own in self.problems if own.severity != "note" or own.code == "files-left-out")
        lines = list(map(looks.problem_line, shown))
        if not errors_in(self.problems) and destination.work_path(request.output).exists():
            lines.append(looks.marked("note", _UNFINISHED))
        self.show("outcome", looks.lines(lines))


def measuring_for(fit: MeasureRequest, request: QuantizeRequest) -> MeasureRequest:
    """The measurement, on the device that was chosen for the job."""
    machine = request.model_dump(include={"device", "trust_remote_code"})
    return MeasureRequest.model_validate(fit.model_dump() | machine)


def _recipe_meaning(plan: Plan) -> str:
    """A second line, for a recipe of one group."""
    group, *others = plan.pinned.groups or [None]
    if others or not (group and (scheme := group.target())):
        return ""
    scales = f" in groups of {scheme.group_size}" if scheme.group_size else ""
    return f"\n{scheme.bits}-bit weights{scales}, rounded by the method {group.method}"


def _bits_text(plan: Plan) -> str:
    overall, quantized = f"{plan.bits_per_weight:.2f}", plan.quantized_bits_per_weight
    if quantized is None or f"{quantized:.2f}" == overall:
        return f"{overall} per weight"
    return f"{quantized:.2f} per quantized weight; {overall} with the unquantized"


def _fit_text(plan: Plan) -> Content:
    fits = plan.serving and plan.serving.fits
    return looks.plain(f"fits {plan.serving.where}" if plan.serving and fits else "", "$text-success")
