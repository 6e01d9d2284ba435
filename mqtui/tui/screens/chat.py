"""A conversation with a checkpoint, which stays loaded. Its original can answer beside it."""

import asyncio
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import HorizontalGroup
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from mqtui.errors import MqtuiError
from mqtui.events import Event, Message, Note, Progress, Ready, Stage, Token
from mqtui.jobs.chat import ChatRequest
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.process import run_worker
from mqtui.text import one_line
from mqtui.tui import looks
from mqtui.tui.background import in_thread
from mqtui.tui.dialogs.base import confirmed
from mqtui.tui.widgets.controls import Field, Page
from mqtui.tui.widgets.key_bar import KeyBar
from mqtui.tui.widgets.meters import Meters


class ChatScreen(Screen[None]):
    HELP = "The model is loaded once and remembers the conversation. Leaving this screen unloads it."
    AUTO_FOCUS = "#prompt"
    BINDINGS: ClassVar = [
        Binding("enter", "send", "Send", priority=True, tooltip="Send the message"),
        Binding("escape", "stop", "Stop", tooltip="Stop the answer"),
        Binding("escape", "dismiss", "Back", tooltip="Unload the model and go back"),
        Binding("ctrl+o", "original(True)", "Beside the original", tooltip="Let the original answer too"),
        Binding("ctrl+o", "original(False)", "Without the original", tooltip="Unload the original"),
        Binding("ctrl+n", "clear", "New chat", tooltip="Forget the conversation"),
        Binding("up", "scroll(-1)", "Scroll", key_display="↑↓", tooltip="Scroll the conversation"),
        Binding("down", "scroll(1)", show=False),
        Binding("pageup", "scroll(-10)", show=False),
        Binding("pagedown", "scroll(10)", show=False),
    ]

    def __init__(self, request: ChatRequest, outcome: Outcome | None = None) -> None:
        """`outcome` holds the library's figures for the checkpoint, if it is there."""
        super().__init__()
        self._request, self._outcome = request, outcome
        self._page = Page(classes="pane", can_focus=False)
        self._messages: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: dict[str, Static] = {}
        """Where each side's answer to the last message goes."""
        self._answered: set[str] = set()
        self._unanswered = 0
        """How many `Ready` events are due: one for loading, and one for each message."""
        self._meters = Meters()
        self._has_original = self._is_loaded = False

    def compose(self) -> ComposeResult:
        yield self._page
        yield Static(id="status")
        prompt = Field(None, "Type a message, and press enter", id="prompt")
        prompt.compact = False
        yield prompt
        yield KeyBar()

    async def on_mount(self) -> None:
        self._page.border_title = looks.plain(one_line(f"Chat with {Path(self._request.model).name}"), "bold")
        self._page.border_subtitle = looks.quality_text(self._outcome) if self._outcome else ""
        self._page.update(looks.muted(self.HELP))
        await self._page.mount(HorizontalGroup(Static("Quantized"), Static("Original"), id="sides"))
        self._converse()

    @work(exclusive=True)
    async def _converse(self) -> None:
        self._messages, self._unanswered, self._is_loaded = asyncio.Queue(), 1, False
        self.query_one("#sides").display = self._request.with_original
        self._say(looks.muted("Loading the model. You can type meanwhile."))
        try:
            self._has_original = await in_thread(lambda: self._request.has_original)
            self.refresh_bindings()
            await run_worker(self._request, self._show_event, self._messages)
        except MqtuiError as error:
            self._add(looks.problem_lines(error.problems))
        self._unanswered, self._is_loaded = 0, False
        self._say(looks.invitation("No model is loaded. [b]esc[/b] goes back."))

    def _show_event(self, event: Event) -> None:
        if isinstance(event, Token) and event.side in self._answers:
            self._answers[event.side].update(looks.plain(event.text.strip()))
            if event.side == "original" and event.side not in self._answered:
                self._show_waiting(False)
                self._page.scroll_to_widget(self._answers[event.side], animate=False, top=True)
            elif self._page.is_vertical_scroll_end:  # else the user has scrolled back to read
                self._page.scroll_end(animate=False)
            self._answered.add(event.side)
        elif isinstance(event, Ready):
            self._unanswered, self._is_loaded = self._unanswered - 1, True
            self._say(Content())
            if not self._unanswered:
                self._show_waiting(False)
                for side in self._answers.keys() - self._answered:
                    self._answers[side].update(looks.muted("No answer."))
        elif isinstance(event, Note):
            self._add(looks.marked(event.severity, event.message))
        elif isinstance(event, Progress):
            self._say(self._meters.draw(event, self.size.width - 2))
        elif isinstance(event, Stage):
            self._say(looks.muted(f"{event.message}…"))

    def _show_waiting(self, is_waiting: bool) -> None:
        heading = self.query("#sides > Static").last(Static)
        heading.update(looks.plain("Original") + looks.muted(" waits for its turn" * is_waiting))

    def _add(self, text: Content) -> None:
        self._page.mount(Static(text, classes="turn"))
        self._page.scroll_end(animate=False)

    def _say(self, status: Content) -> None:
        if self._page.is_vertical_scroll_end:  # the line takes one of the page's rows
            self._page.scroll_end(animate=False)
        line = self.query_one("#status", Static)
        line.display = bool(status)
        line.update(status)
        self.refresh_bindings()

    def action_send(self) -> None:
        prompt = self.query_one(Field)
        if not prompt.text or self._unanswered != (0 if self._is_loaded else 1):
            if prompt.text and self._unanswered:
                self._say(looks.muted("Not sent yet. Press enter again when the answer has ended."))
            self.app.bell()
            return
        self._answers, self._answered = {"quantized": Static(looks.muted("…"))}, set()
        if self._request.with_original:
            self._answers["original"] = Static(looks.muted("…"))
            self._show_waiting(True)
        self._add(looks.plain(f"› {prompt.text}", "bold $text-accent"))
        self._page.mount(HorizontalGroup(*self._answers.values(), classes="answers"))
        self._ask(Message(kind="say", text=prompt.text))
        prompt.clear()

    def _ask(self, message: Message) -> None:
        self._messages.put_nowait(message)
        self._unanswered += 1
        self.refresh_bindings()

    def action_stop(self) -> None:
        self._messages.put_nowait(Message(kind="stop"))

    def action_clear(self) -> None:
        self._ask(Message(kind="clear"))
        self._forget()

    def _forget(self) -> None:
        self._answers = {}
        self._add(looks.muted("A new conversation starts here."))

    @work(group="ask")
    async def action_original(self, with_original: bool) -> None:
        if self._answers:
            question = "The model is loaded again, and forgets this conversation."
            if not await confirmed(self.app, "Start a new chat?", question, "Stay", "New chat"):
                return
            self._forget()
        self._request = self._request.model_copy(update={"with_original": with_original})
        self._converse()

    def action_scroll(self, rows: int) -> None:
        self._page.scroll_relative(y=rows, animate=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "original":
            return self._has_original and parameters != (self._request.with_original,)
        if action in ("stop", "clear"):
            return self._is_loaded and bool(self._unanswered) == (action == "stop")
        return True
