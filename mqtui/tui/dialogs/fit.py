"""What a fit may choose from, asked before the minutes of measuring."""

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import Static

from mqtui.errors import InputError
from mqtui.fit.options import EFFORTS, FitOptions
from mqtui.formats.ggml import GGUF
from mqtui.jobs.measure import MeasureRequest
from mqtui.jobs.recipe import Recipe
from mqtui.plan.destination import missing_shards
from mqtui.plan.plan import Plan
from mqtui.preset.methods import METHODS, TRANSFORMS
from mqtui.text import size_text
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import Form
from mqtui.tui.widgets.controls import Choice, Field, row, trust_row

_PURPOSE = (
    "Fit measures how sensitive each module is. Then, for any size that you choose, it gives more bits "
    "to the modules that need them most."
)


class FitDialog(Form[MeasureRequest]):
    AUTO_FOCUS = "#weights_only"

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def compose(self) -> ComposeResult:
        serving = self._plan.serving
        estimates = {False: "by running the model", True: "by weight error (less reliable)"}
        methods = {None: "the effort's"} | {name: name for name in METHODS | TRANSFORMS}
        examples = "Q4_K Q6_K" if self._plan.preset.container == GGUF else "W4A16:32 FP8_DYNAMIC"
        with self.form(f"Fit {serving.where}" if serving and serving.gpu else "Fit a size", "continue"):
            yield Static(_PURPOSE, classes="explanation")
            yield row("Measure", Choice(estimates, False, id="weights_only"))
            yield row("Effort", Choice({name: name for name in EFFORTS}, FitOptions().effort, id="effort"))
            yield row("Method", Choice(methods, id="method"))
            yield row("Schemes", Field(None, f"the effort's; or type {examples}", id="schemes"))
            if self._plan.preset.groups:
                yield row("My groups", Choice({False: "replace them", True: "keep them"}, False, id="pinned"))
            if "auto_map" in self._plan.config:
                yield trust_row()
            yield Static(id="outcome")

    def action_accept(self) -> None:
        request = self._request()
        try:
            request.options.choices()
        except InputError:
            self.app.bell()
        else:
            self.answer(request)

    def _request(self) -> MeasureRequest:
        chosen = self.choices()
        schemes = tuple(self.field("schemes").text.replace(",", " ").split())
        options = FitOptions(
            schemes=schemes,
            method=chosen["method"],
            weights_only=chosen["weights_only"],
            effort=chosen["effort"],
        )
        preset = self._plan.preset
        base = preset if chosen.get("pinned") else preset.model_copy(update={"groups": ()})
        recipe = Recipe.pinning(self._plan.checkpoint, base)
        return MeasureRequest(recipe=recipe, options=options, trust_remote_code=chosen.get("trusted", False))

    @work(exclusive=True)
    async def review(self) -> None:
        try:
            self.show("outcome", await in_thread(self._outlook, self._request()))
        except (InputError, OSError) as error:
            self.show("outcome", looks.marked("error", str(error)))

    def _outlook(self, request: MeasureRequest) -> Content:
        from mqtui.jobs.fitting import FitFlow  # imports NumPy

        if request.cached():
            cost = looks.plain("This has been measured already.", "$text-success")
        else:
            download_bytes = sum(missing_shards(self._plan).values())
            cost = looks.plain(
                request.time_text + f" It downloads {size_text(download_bytes)}." * bool(download_bytes)
            )
        offered = " ".join(request.options.schemes) or EFFORTS[request.options.effort].summary
        lines = [looks.muted(offered), cost]
        try:
            FitFlow.of(self._plan.checkpoint, request.recipe.preset, request.options, request.budget)
        except InputError as error:  # nothing fits the GPU, but the curve can still show by how much
            lines.append(looks.marked("warning", error.problems[0].cause))
        return looks.lines(lines)
