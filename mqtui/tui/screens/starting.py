"""The questions between a key and a job: running the preset or the recommended one, and fitting."""

from functools import partial
from typing import TYPE_CHECKING, Any

from textual.app import App

from mqtui.errors import errors_in
from mqtui.fit.budget import Budget
from mqtui.jobs.measure import MeasureRequest
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.recommend import Recommendation, recommend
from mqtui.plan.plan import Plan, resolve
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import confirmed
from mqtui.tui.dialogs.fit import FitDialog
from mqtui.tui.dialogs.run import FindDevices, RunDialog, measuring_for
from mqtui.tui.state.draft import Draft, is_blank
from mqtui.tui.state.measures import SENSITIVITY, ModuleMetric

if TYPE_CHECKING:
    from mqtui.tui.screens.fit import Goal

_NOT_NEEDED = "No need to quantize"


class Starter:
    def __init__(
        self,
        app: App[Any],
        draft: Draft,
        queue: JobQueue,
        find_devices: FindDevices,
        measures: dict[str, ModuleMetric],
    ) -> None:
        """A fit adds its sensitivities to `measures`."""
        self._app, self._draft, self._queue, self._find_devices = app, draft, queue, find_devices
        self._keep_sensitivity = partial(measures.__setitem__, SENSITIVITY)

    async def run(self) -> QuantizeRequest | None:
        """The job to queue. A blank draft takes the recommended preset, once the user has agreed to it.

        There is no job if the plan has errors. The draft then holds that plan, so that they can be shown.
        """
        draft = self._draft
        chosen = await self._recommendation() if is_blank(draft.plan) else Recommendation(draft.plan, "")
        if not chosen:
            return None
        plan = chosen.plan
        if errors_in(plan.problems):
            if plan is not draft.plan:
                draft.replace(plan)
            return None
        dialog = RunDialog(chosen, self._queue.taken_outputs, self._find_devices)
        if not (request := await self._app.push_screen_wait(dialog)):
            return None
        if chosen.fit:
            if not (fitted := await self._fitted(plan, measuring_for(chosen.fit, request), "best")):
                return None
            options = request.model_dump(exclude={"kind", "recipe", "output"})
            plan, request = fitted, QuantizeRequest.of(fitted, request.output, **options)
        if is_blank(draft.plan):
            draft.replace(plan)
        draft.mark_recoverable()
        return request

    async def _recommendation(self) -> Recommendation | None:
        checkpoint, base = self._draft.checkpoint, self._draft.preset
        if base.serve:  # on a large model this takes seconds
            self._app.notify("Finding the best that fits…", timeout=60)
        try:
            chosen = await in_thread(recommend, checkpoint, base)
        finally:
            self._app.clear_notifications()
        if chosen.is_needed:
            return chosen
        usual = await in_thread(recommend, checkpoint, base.model_copy(update={"serve": None}))
        if not usual.is_needed:
            self._app.notify(f"{chosen.reason} To change it anyway, pick a preset (p).")
        elif await confirmed(self._app, _NOT_NEEDED, chosen.reason, "Leave it", "Quantize anyway"):
            preset = usual.plan.preset.model_copy(update={"serve": base.serve})
            return usual._replace(plan=await in_thread(resolve, checkpoint, preset))
        return None

    async def fit(self) -> None:
        from mqtui.fit.serving import fits_as_it_is  # imports NumPy

        draft = self._draft
        base = draft.preset.model_copy(update={"groups": ()})
        reason = await in_thread(fits_as_it_is, draft.checkpoint, base, Budget())
        if reason and not await confirmed(self._app, _NOT_NEEDED, reason, "Leave it", "Fit a size anyway"):
            return
        request = await self._app.push_screen_wait(FitDialog(draft.plan))
        if not (
            request and (fitted := await self._fitted(draft.plan, request, "size" if reason else "target"))
        ):
            return
        if draft.file and not is_blank(draft.plan):  # the file keeps its own groups
            named = {"label": f"{fitted.preset.label}-fit", "output": None}
            draft.replace(resolve(fitted.checkpoint, fitted.preset.model_copy(update=named)))
        else:
            draft.apply(fitted)

    async def _fitted(self, plan: Plan, request: MeasureRequest, goal: "Goal") -> Plan | None:
        from mqtui.tui.screens.fit import FitScreen  # imports NumPy and plotext

        screen = FitScreen(plan, request, self._queue, self._keep_sensitivity, goal)
        return await self._app.push_screen_wait(screen)
