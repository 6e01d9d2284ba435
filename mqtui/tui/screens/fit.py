"""Move a size budget along the frontier, and watch the best preset for it take shape."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from mqtui.errors import InputError, MqtuiError, from_os_error, require_no_errors
from mqtui.events import Event, Note, Progress, Stage
from mqtui.fit.budget import Budget
from mqtui.fit.fitter import Point
from mqtui.fit.prediction import predict
from mqtui.fit.serving import has_target
from mqtui.jobs.fitting import FitFlow
from mqtui.jobs.measure import MeasureRequest, RerankRequest
from mqtui.jobs.queue import JobQueue
from mqtui.plan.plan import Plan
from mqtui.text import counted, size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Ask, confirmed
from mqtui.tui.panes.frontier_plot import FrontierPlot
from mqtui.tui.panes.layer_map import LayerMap
from mqtui.tui.panes.module_tree import ModuleTree
from mqtui.tui.panes.workbench import TALL_ROWS, WIDE_COLUMNS
from mqtui.tui.state.measures import SENSITIVITY, ModuleMetric, sensitivity
from mqtui.tui.widgets.key_bar import KeyBar
from mqtui.tui.widgets.memory_bar import memory_bar
from mqtui.tui.widgets.meters import Meters

_STEPS = 80

Goal = Literal["size", "target", "best"]
"""The user chooses a size, perhaps starting at what the target GPU holds; or that is taken without asking."""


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
        Binding("shift+left,H", "step(-8)", "Faster", False, tooltip="Move it in strides"),
        Binding("shift+right,L", "step(8)", show=False),
        Binding("b", "type_budget", "Type a size", tooltip="Type a size, or bits per weight"),
        Binding("v", "swap", "Tree or map", tooltip="Show the layer map in place of the tree"),
        Binding("enter", "accept", "Accept", priority=True, tooltip="Make this the preset"),
        Binding("escape", "leave", "Back", tooltip="Leave the preset as it was"),
    ]

    def __init__(
        self,
        plan: Plan,
        request: MeasureRequest,
        queue: JobQueue,
        on_measured: Callable[[ModuleMetric], None],
        goal: Goal,
    ) -> None:
        super().__init__()
        self._goal = goal
        self._current, self._queue, self._on_measured = plan, queue, on_measured
        base = plan.preset.model_copy(update={"groups": request.recipe.preset.groups})
        self._flow = FitFlow(request, request.recipe.preset if goal == "best" else base)
        self._frontier: list[Point] = []
        self._measures: dict[str, ModuleMetric] = {}
        self._marked: Point | None = None
        self._at = 0
        self._wanted: Budget | None = None
        self._budget = Budget()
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
        yield KeyBar()

    def on_mount(self) -> None:
        self.query_one("#measuring").border_title = "Measuring"
        self.query_one(LayerMap).border_title = "Layers"
        self._prepare()

    def on_resize(self) -> None:
        self.set_class(self.size.width >= WIDE_COLUMNS and self.size.height >= TALL_ROWS, "-roomy")

    @work
    async def _prepare(self) -> None:
        flow = self._flow
        self._say(looks.muted("Preparing…"))
        try:
            if measuring := await in_thread(flow.measuring):
                # The worker would find the same errors, but only after the jobs ahead of it.
                require_no_errors(await in_thread(measuring.preflight))
                await self._run(measuring)
            measure = await in_thread(sensitivity, self._current.checkpoint, flow.measurement)
            self._measures = {SENSITIVITY: measure}
            self._on_measured(measure)
            if self._goal == "best":
                await in_thread(flow.solve, self._budget)
                self.fitted = flow.within(self._budget)
                self._accept_the_best()
                return
            fits_target = await self._allocate()
            self._frontier = await in_thread(flow.fitter.frontier, _STEPS)
        except (MqtuiError, OSError) as error:
            failure = from_os_error(error) if isinstance(error, OSError) else error
            self._say(looks.problem_lines(failure.problems))
            return
        self._at = len(self._frontier) // 8
        if any(entry.action == "quantize" for entry in self._current.entries):
            self._marked = await in_thread(self._point, self._current)
            self._at = self._nearest(self._marked.size_bytes)
        if flow.measurement.caveat:
            self.notify(flow.measurement.caveat, severity="warning")
        if fits_target:
            self._solve(Budget(), moves=True)
        elif (marked := self._marked) and marked.size_bytes >= self._frontier[0].size_bytes:
            self._solve(Budget(marked.size_bytes))
        else:
            self.action_step(0)

    async def _allocate(self) -> bool:
        """Returns whether a plan fits the target GPU. If none does, the frontier still shows by how much."""
        if self._goal == "target" and has_target(self._current.preset):
            try:
                await in_thread(self._flow.solve, Budget())
                return True
            except InputError as error:
                self.notify(looks.error_text(error), severity="warning", timeout=20)
        await in_thread(partial(self._flow.solve, Budget(), on_target=False))
        return False

    async def _run(self, request: MeasureRequest | RerankRequest) -> None:
        self._measuring = True
        self.remove_class("-ready")
        try:
            self._flow.measurement = await self._queue.run(request, self._show_event)
        finally:
            self._measuring = False

    def _show_event(self, event: Event) -> None:
        if isinstance(event, Stage | Note):
            self._log.append(
                looks.problem_line(event) if isinstance(event, Note) else looks.marked("note", event.message)
            )
        self._say(self._meters.draw(event, self.size.width - 5) if isinstance(event, Progress) else Content())

    def _say(self, last: Content) -> None:
        self.query_one("#measuring", Static).update(looks.lines([*self._log, last]))

    def _point(self, plan: Plan) -> Point:
        return Point(plan.size_bytes, predict(plan, self._flow.measurement).cost)

    def _nearest(self, size_bytes: int) -> int:
        sizes = [point.size_bytes for point in self._frontier]
        return min(bisect_left(sizes, size_bytes), len(sizes) - 1)

    def action_step(self, step: int) -> None:
        at = self._at = max(0, min(self._at + step, len(self._frontier) - 1))
        # A point's size leaves out some header bytes, so the budget lies halfway to the next.
        sizes = [point.size_bytes for point in self._frontier[at : at + 2]]
        halfway = sum(sizes) // 2 if len(sizes) == 2 else 2 * sizes[0]
        self._solve(Budget(halfway if at else sizes[0]))

    @work(group="ask")
    async def action_type_budget(self) -> None:
        question = Ask("Budget", "A size such as 5GB or 4.5GiB, or bits per weight such as 5.5 bits:")
        if typed := await self.app.push_screen_wait(question):
            with looks.notifying_errors(self):
                self._solve(Budget.parse(typed), moves=True)

    def _solve(self, wanted: Budget, moves: bool = False) -> None:
        """Budgets that are passed while another is being solved are skipped."""
        is_idle, self._wanted, self._moves = self._wanted is None, wanted, moves
        if is_idle:
            self._keep_solving()

    @work(group="solve")
    async def _keep_solving(self) -> None:
        while wanted := self._wanted:
            try:
                plan = await in_thread(self._flow.within, wanted)
                self.fitted, self._budget = plan, wanted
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
        cost = "predicted KL" if self._flow.measurement.predicts_kl else "weight error"
        plot.draw(self._frontier, point, self._marked)
        plot.border_title = f"Size against {cost}"
        marks = [looks.plain(f"● this fit {point.cost:.3g}", "$accent")]
        if marked := self._marked:
            rough = "~" if predict(self._current, self._flow.measurement).rough else ""
            yours = f"◆ your preset {rough}{marked.cost:.3g} at {size_text(marked.size_bytes)}"
            marks.append(looks.plain(yours, "$secondary"))
        plot.border_subtitle = Content("  ").join(marks)
        figures = [looks.totals(plan, in_full=False), looks.plain(f"{cost} {point.cost:.3g}", "bold")]
        figures.append(looks.plain(counted(len(plan.preset.groups), "group")))
        lines = [looks.dotted([looks.plain("Fit", "bold $text-primary"), *figures])]
        lines += [memory_bar(plan.serving, self.size.width - 2)] if plan.serving else []
        self.query_one("#summary", Static).update(looks.lines(lines))

    def action_swap(self) -> None:
        self.toggle_class("-map").set_focus(self.query_one(FrontierPlot))

    def action_accept(self) -> None:
        """A budget that is still being solved is the one meant."""
        self._accepting = self._wanted is not None
        if not (self._accepting or self._measuring) and self.is_active:
            self._accept_the_best()

    @work(group="accept", exclusive=True)
    async def _accept_the_best(self) -> None:
        """Plans within the budget that the prediction cannot tell apart are measured first."""
        plan = self.fitted
        try:
            if reranking := await in_thread(self._flow.reranking, plan, self._budget):
                await self._run(reranking)
            plan = self._flow.best
            for note in await in_thread(self._flow.notes):
                if self._goal == "best" or note.severity == "note":  # else it was shown with the curve
                    self.app.notify(looks.worded(note), timeout=15)
        except MqtuiError as error:  # the predicted best plan still stands
            self.notify(looks.error_text(error), severity="warning")
        while not self.is_active:  # a dialog lies over it
            await asyncio.sleep(0.1)
        self.dismiss(plan)

    @work(group="ask")
    async def action_leave(self) -> None:
        loss = "What has been measured so far is lost."
        if not self._measuring or await confirmed(self.app, "Stop measuring?", loss, "Go on", "Stop"):
            self.dismiss(None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "swap" and self.has_class("-roomy"):
            return False
        return self.has_class("-ready") or action not in ("step", "type_budget", "swap", "accept")
