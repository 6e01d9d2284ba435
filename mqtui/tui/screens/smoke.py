"""Ask the original and the quantized model the same thing, and watch where their answers differ."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

from mqtui.comparison.wording import smoke_phrases
from mqtui.errors import InputError, MqtuiError
from mqtui.events import Event, Note, Stage, Token
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.smoke import SmokeRequest
from mqtui.locations import short_path
from mqtui.plan.destination import missing_shards
from mqtui.plan.plan import Plan
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.widgets.controls import Field, Page
from mqtui.verification.figures import SmokeResult
from mqtui.verification.manifest import read_manifest

SIDES = ("original", "quantized")


def first_difference(one: list[Token], other: list[Token]) -> int | None:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, pair in pairs if pair[0].token_id != pair[1].token_id), None)


def answer_text(tokens: list[Token], differing: int | None) -> Content:
    """Each token carries the whole answer so far, so a token's own text is what it added."""
    whole = looks.plain(tokens[-1].text if tokens else "")
    if differing is None:
        return whole
    start = len(looks.plain(tokens[differing - 1].text)) if differing else 0
    end = len(looks.plain(tokens[differing].text))
    mark = "bold reverse $text-accent"
    if not whole.plain[start:end].strip():  # a line break or the end of the answer would not show
        return Content.assemble(whole[:start], ("¶", mark), whole[start:])
    return whole.stylize(mark, start, end)


def smoke_request(plan: Plan, finished: Sequence[QuantizeRequest]) -> tuple[SmokeRequest, str | None]:
    """For the newest result that is still there, or else the open checkpoint; and its original's name."""
    smoke, checkpoint = plan.preset.smoke, plan.checkpoint
    request = partial(
        SmokeRequest,
        max_new_tokens=max(smoke.max_new_tokens, 64),
        checks_kl=False,
        answers_only=True,
        prompts=smoke.prompts[:1],
    )
    for made in finished:
        if made.output.exists():
            options = made.model_dump(include={"device", "trust_remote_code"})
            return request(model=str(made.output), **options), made.recipe.model
    if missing_shards(plan):
        cause = "The weights are not on this machine yet."
        raise InputError(cause, "Run a job first (^r).", code="weights-not-downloaded")
    manifest = read_manifest(Path(checkpoint.name))
    original = manifest.source.address if manifest else None
    return request(model=checkpoint.name, revision=checkpoint.source.revision), original


class SmokeScreen(Screen[None]):
    HELP = (
        "Both models answer greedily, one after the other, so that memory holds only one. KL is how far "
        "the quantized model's predictions stray along the original's answer: 0 is identical."
    )
    AUTO_FOCUS = "#prompt"
    BINDINGS: ClassVar = [Binding("escape", "dismiss", "Back", tooltip="Stop generating and go back")]

    def __init__(self, request: SmokeRequest, original: str | None, queue: JobQueue) -> None:
        """`request` holds the first prompt to offer; `original` is for the heading."""
        super().__init__()
        self._request, self._original, self._queue = request, original, queue
        self._tokens: dict[str, list[Token]] = {side: [] for side in SIDES}
        self._notes: list[Content] = []

    def compose(self) -> ComposeResult:
        prompt = Field("".join(self._request.prompts or ()), "Type a prompt", id="prompt")
        prompt.compact, prompt.border_title = False, "Smoke test"
        yield prompt
        with Horizontal(id="answers"):
            for side, name in zip(SIDES, (self._original, self._request.model), strict=True):
                if name:
                    page = Page(id=side, classes="pane")
                    page.border_title = side.capitalize() if self._original else "Answer"
                    page.border_subtitle = looks.muted(one_line(name.rpartition("/")[2]))
                    yield page
        yield Static(looks.invitation("[b]enter[/b] asks."), id="status")
        yield Footer(compact=True, show_command_palette=False)

    @work(exclusive=True)
    async def on_input_submitted(self, event: Input.Submitted) -> None:
        if not (prompt := self.query_one(Field).text):
            return
        self._tokens, self._notes = {side: [] for side in SIDES}, []
        self._show_answers()
        self._say(looks.muted(f"Loading {short_path(self._request.model)}…"))
        try:
            result = await self._queue.run(
                self._request.model_copy(update={"prompts": (prompt,)}), self._show_event
            )
        except MqtuiError as error:
            self._say(looks.problem_lines(error.problems))
        else:
            self._say(_verdict(result))

    def _show_event(self, event: Event) -> None:
        if isinstance(event, Token):
            self._tokens[event.side].append(event)
            self._show_answers()
        elif isinstance(event, Stage):
            self._say(looks.muted(f"{event.message}…"))
        elif isinstance(event, Note):
            self._notes.append(looks.problem_line(event))

    def _say(self, status: Content) -> None:
        self.query_one("#status", Static).update(looks.lines([status, *self._notes]))

    def _show_answers(self) -> None:
        differing = first_difference(*self._tokens.values())
        for page in self.query(Page):
            page.update(answer_text(self._tokens[str(page.id)], differing))
            page.scroll_end(animate=False)


def _verdict(result: SmokeResult) -> Content:
    if result.skipped:
        return looks.muted("Nothing was generated.")
    if not result.generations and (phrases := smoke_phrases(result)):
        return looks.plain(
            f"It generates nothing. On {result.tokens:,} tokens of text: {', '.join(phrases)}."
        )
    if result.kl is None:
        return looks.muted("There is no original on this machine to compare with.")
    differing = result.generations[0].first_difference
    parting = "the same answer" if differing is None else f"first difference at token {differing + 1}"
    return looks.dotted(
        [
            looks.plain(f"KL {result.kl:.4f}", "bold"),
            looks.plain(f"top-1 agreement {result.top1_agreement:.0%} of {result.tokens} tokens"),
            looks.plain(parting, "$text-success" if differing is None else "$text-accent"),
        ]
    )
