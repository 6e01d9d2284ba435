"""Move a size budget along the frontier, and watch the best preset for it take shape."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, Static

from mqtui.errors import InputError, MqtuiError, from_os_error, require_no_errors
from mqtui.events import Event, Note, Progress, Stage
from mqtui.fit.fitter import Fitter, Point
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import parse_size
from mqtui.fit.prediction import predict
from mqtui.fit.serving import Fitted, fit_target, has_target
from mqtui.jobs.measure import FinalistsRequest, MeasureRequest
from mqtui.jobs.queue import JobQueue
from mqtui.plan.plan import Plan
from mqtui.text import counted, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread, while_open
from mqtui.tui.dialogs.base import Ask, Confirm
from mqtui.tui.panes.frontier_plot import FrontierPlot
from mqtui.tui.panes.layer_map import LayerMap
from mqtui.tui.panes.module_tree import ModuleTree
from mqtui.tui.panes.workbench import TALL_ROWS, WIDE_COLUMNS
from mqtui.tui.state.measures import SENSITIVITY, Measure, sensitivity
from mqtui.tui.widgets.memory_bar import memory_bar
from mqtui.tui.widgets.meters import Meters

_STEPS = 80


class FitScreen(Screen[Plan | None]):
    HELP = (
        "The curve is the least KL that each size allows, as predicted from the measurement; lower is "
        "closer to the original. The tree's last column is each row's share of the damage that 4 bits "
        "would do. What you accept is an ordinary preset, to edit as you like."
    )
    AUTO_FOCUS = "FrontierPlot"
    BINDINGS: ClassVar = [
        Binding("left,h", "step(-1)", "Budget", key_display="←→", tooltip="Move the budget"),
        Binding("right,l", "step(1)", show=False),
        Binding("shift+left,H", "step(-8)", "Budget in strides", False, tooltip="Move it in strides"),
        Binding("shift+right,L", "step(8)", show=False),
        Binding("b", "type_budget", "Type a size", tooltip="Type a size, or bits per weight"),
        Binding("v", "swap", "Tree or map", tooltip="Show the layer map in place of the tree"),
        Binding("enter", "accept", "Accept", priority=True, tooltip="Make this the preset"),
        Binding("escape", "leave", "Back", tooltip="Leave the preset as it was"),
    ]

    def __init__(
        self, plan: Plan, request: MeasureRequest, queue: JobQueue, on_measured: Callable[[Measure], None]
    ) -> None:
        super().__init__()
        self._current, self._request, self._on_measured = plan, request, on_measured
        self._queue = queue
        self._base = plan.preset.model_copy(update={"groups": request.recipe.preset.groups})
        self._fitter: Fitter | None = None
        self._frontier: list[Point] = []
        self._measures: dict[str, Measure] = {}
        self._marked: Point | None = None
        self._at = 0
        self._wanted: Callable[[], Plan] | None = None
        self.fitted: Plan | None = None
        self._measuring = self._accepting = self._moves = False
        self._meters, self._log = Meters(), list[Content]()

    def compose(self) -> ComposeResult:
        yield Static(looks.plain("Fit a size", "bold $text-primary"), id="summary")
        yield Static(id="measuring", classes="pane")
        with Container(id="fitting"):
            yield ModuleTree(self._current, "Modules").add_class("pane")
            yield FrontierPlot(classes="pane")
            yield LayerMap(self._current).add_class("pane")
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.query_one("#measuring").border_title = "Measuring"
        self.query_one(LayerMap).border_title = "Layers"
        self._prepare()

    def on_resize(self) -> None:
        self.set_class(self.size.width >= WIDE_COLUMNS and self.size.height >= TALL_ROWS, "-roomy")

    @work
    async def _prepare(self) -> None:
        checkpoint, options = self._current.checkpoint, self._request.options
        try:
            self._measurement = measurement = await self._measure()
            self._measures = {SENSITIVITY: await in_thread(sensitivity, checkpoint, measurement)}
            self._on_measured(self._measures[SENSITIVITY])
            best = await self._for_target(measurement)
            fitter = (
                best.fitter if best else await in_thread(Fitter, checkpoint, measurement, self._base, options)
            )
            self._frontier = await in_thread(fitter.frontier, _STEPS)
        except (MqtuiError, OSError) as error:
            failure = from_os_error(error) if isinstance(error, OSError) else error
            self._say(looks.problem_lines(failure.problems))
            return
        self._fitter, self._at = fitter, len(self._frontier) // 8
        if any(entry.action == "quantize" for entry in self._current.entries):
            self._marked = await in_thread(self._point, self._current)
            self._at = self._nearest(self._marked.size_bytes)
        if measurement.caveat:
            self.notify(measurement.caveat, severity="warning")
        if best:
            self._solve(lambda: best.plan, moves=True)
        elif (marked := self._marked) and marked.size_bytes >= self._frontier[0].size_bytes:
            self._solve(lambda: fitter.within_size(marked.size_bytes))
        else:
            self.action_step(0)

    async def _for_target(self, measurement: Measurement) -> Fitted | None:
        """Where nothing fits the GPU, the frontier still shows by how much."""
        if not has_target(self._base):
            return None
        try:
            return await in_thread(
                fit_target, self._current.checkpoint, measurement, self._base, self._request.options
            )
        except InputError as error:
            self.notify(looks.error_text(error), severity="warning", timeout=20)
            return None

    async def _measure(self) -> Measurement:
        self._say(looks.muted("Preparing…"))
        if measurement := await in_thread(self._request.cached):
            return measurement
        # The worker would find the same, but only after the jobs ahead of it.
        require_no_errors(await in_thread(self._request.preflight))
        self._measuring = True
        try:
            return Measurement.model_validate(
                await self._queue.run(self._request, while_open(self, self._hear))
            )
        finally:
            self._measuring = False

    def _hear(self, event: Event) -> None:
        if isinstance(event, Stage | Note):
            self._log.append(
                looks.problem_line(event) if isinstance(event, Note) else looks.marked("note", event.message)
            )
        self._say(self._meters.draw(event, self.size.width - 5) if isinstance(event, Progress) else Content())

    def _say(self, last: Content) -> None:
        self.query_one("#measuring", Static).update(looks.lines([*self._log, last]))

    def _point(self, plan: Plan) -> Point:
        return Point(plan.size_bytes, predict(plan, self._measurement).cost)

    def _nearest(self, size_bytes: int) -> int:
        sizes = [point.size_bytes for point in self._frontier]
        return min(bisect_left(sizes, size_bytes), len(sizes) - 1)

    def action_step(self, step: int) -> None:
        if fitter := self._fitter:
            at = self._at = max(0, min(self._at + step, len(self._frontier) - 1))
            # A point's size leaves out some header bytes, so the budget lies halfway to the next.
            sizes = [point.size_bytes for point in self._frontier[at : at + 2]]
            budget = sum(sizes) // 2 if len(sizes) == 2 else 2 * sizes[0]
            self._solve(lambda: fitter.within_size(budget) if at else fitter.smallest)

    @work(group="ask")
    async def action_type_budget(self) -> None:
        question = Ask("Budget", "A size such as 5GB or 4.5GiB, or bits per weight such as 5.5 bits:")
        if (fitter := self._fitter) and (typed := await self.app.push_screen_wait(question)):
            self._solve(lambda: _within(fitter, typed), moves=True)

    def _solve(self, wanted: Callable[[], Plan], moves: bool = False) -> None:
        """Budgets that are passed while another is being solved are skipped."""
        is_idle, self._wanted, self._moves = self._wanted is None, wanted, moves
        if is_idle:
            self._keep_solving()

    @work(group="solve")
    async def _keep_solving(self) -> None:
        while wanted := self._wanted:
            try:
                self.fitted = plan = await in_thread(wanted)
                point = await in_thread(self._point, plan)
                if self._moves and wanted is self._wanted:
                    self._at = self._nearest(point.size_bytes)
                self._show(plan, point)
            except InputError as error:
                self._accepting = False
                self.notify(looks.error_text(error), severity="error")
            if wanted is self._wanted:
                self._wanted = None
        if self._accepting:
            self.action_accept()

    def _show(self, plan: Plan, point: Point) -> None:
        plot = self.query_one(FrontierPlot)
        if not self.has_class("-ready"):
            self.add_class("-ready").set_focus(plot)
            self.refresh_bindings()
        self.query_one(ModuleTree).show(plan, self._measures)
        self.query_one(LayerMap).show(plan, self._measures)
        cost = "predicted KL" if self._measurement.predicts_kl else "weight error"
        plot.draw(self._frontier, point, self._marked)
        plot.border_title = f"Size against {cost}"
        marks = [looks.plain(f"● this fit {point.cost:.3g}", "$accent")]
        if marked := self._marked:
            rough = "~" if predict(self._current, self._measurement).rough else ""
            marks.append(
                looks.plain(
                    f"◆ your preset {rough}{marked.cost:.3g} at {size_text(self._current.tensor_bytes)}",
                    "$secondary",
                )
            )
        plot.border_subtitle = Content("  ").join(marks)
        figures = [looks.totals(plan), looks.plain(f"{cost} {point.cost:.3g}", "bold")]
        figures.append(looks.plain(counted(len(plan.preset.groups), "group")))
        lines = [looks.dotted([looks.plain("Fit", "bold $text-primary"), *figures])]
        lines += [memory_bar(plan.serving, self.size.width - 2)] if plan.serving else []
        summary = self.query_one("#summary", Static)
        summary.styles.height = len(lines)
        summary.update(looks.lines(lines))

    def action_swap(self) -> None:
        self.toggle_class("-map").set_focus(self.query_one(FrontierPlot))

    def action_accept(self) -> None:
        """A budget that is still being solved is the one meant."""
        self._accepting = self._wanted is not None
        if not (self._accepting or self._measuring) and self.is_active:
            self._accept_the_best()

    @work(group="accept", exclusive=True)
    async def _accept_the_best(self) -> None:
        """Plans of this size that are too close to call are run first."""
        if not (plan := self.fitted) or not self._fitter:
            self.dismiss(plan)
            return
        finalists = await in_thread(self._fitter.finalists, plan, plan.size_bytes)
        if len(finalists) > 1:
            self._measuring = True
            try:
                if untried := self._measurement.untried(finalists):
                    self.remove_class("-ready")
                    request = FinalistsRequest.of(self._request, untried)
                    self._measurement = Measurement.model_validate(
                        await self._queue.run(request, while_open(self, self._hear))
                    )
                plan = min(finalists, key=self._measurement.kl_of)
            except MqtuiError as error:  # the estimate's favourite still stands
                self.notify(looks.error_text(error), severity="warning")
            finally:
                self._measuring = False
        if self.is_active:
            self.dismiss(plan)
        else:
            self.add_class("-ready")

    @work(group="ask")
    async def action_leave(self) -> None:
        question = Confirm("Stop measuring?", "What has been measured so far is lost.", ["Go on", "Stop"])
        if not self._measuring or await self.app.push_screen_wait(question) == "Stop":
            self.dismiss(None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "swap" and self.has_class("-roomy"):
            return False
        return self.fitted is not None or action not in ("step", "type_budget", "swap", "accept")


def _within(fitter: Fitter, typed: str) -> Plan:
    number, is_bits, _ = typed.lower().partition("bit")
    if not is_bits:
        return fitter.within_size(parse_size(typed))
    try:
        bits = float(number)
    except ValueError:
        bits = math.nan
    if not 0 < bits < math.inf:
        raise InputError(
            f"{typed!r} is no budget.", "Write a positive number, such as 5.5 bits.", code="bad-budget"
        )
    return fitter.within_bits(bits)
