"""What every dialog shares, and the two plain ones: choose an answer, or type one."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from textual import events, on
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, Static

from mqtui.tui.looks import invitation, plain
from mqtui.tui.widgets.controls import Choice, Field, Page

Answer = TypeVar("Answer")


class Dialog(ModalScreen[Answer | None]):
    """Dismissed with its answer, or with `None` by Esc."""

    BINDINGS: ClassVar = [
        Binding("escape", "close", "Close", show=False),
        Binding("down", "app.focus_next", show=False),
        Binding("up", "app.focus_previous", show=False),
    ]

    def frame(self, title: str, keys: str = "[b]esc[/b] close") -> Widget:
        frame = VerticalScroll(classes="dialog", can_focus=False)
        frame.border_title, frame.border_subtitle = plain(title), invitation(keys)
        return frame

    def show(self, id: str, text: Content | str) -> None:
        self.query_one(f"#{id}", Static).update(text)

    def answer(self, answer: Answer | None) -> None:
        if self.is_active:  # a second Enter may already be on its way
            self.dismiss(answer)

    def action_close(self) -> None:
        self.answer(None)


class Form(Dialog[Answer]):
    """A dialog of rows, accepted by Enter from any of them."""

    BINDINGS: ClassVar = [
        Binding("enter", "accept", "Accept", show=False, priority=True),
        Binding("down", "app.focus_next", show=False, priority=True),
        Binding("up", "app.focus_previous", show=False, priority=True),
    ]

    def form(self, title: str, verb: str) -> Widget:
        keys = f"[b]↑↓[/b] row  [b]←→[/b] choose  [@click=screen.accept][b]enter[/b] {verb}[/]"
        return self.frame(title, f"{keys}  [@click=screen.close][b]esc[/b] cancel[/]")

    @on(events.Mount)
    @on(Input.Changed)
    @on(Choice.Changed)
    def _values_changed(self) -> None:
        if self in self.app.screen_stack:  # a change may arrive after the form has been closed
            self.review()

    def review(self) -> object:
        """Show what the form's values would do. It is called at the start and after every change."""

    def action_accept(self) -> None:
        raise NotImplementedError

    def field(self, id: str) -> Field:
        return self.query_one(f"#{id}", Field)

    def choices(self) -> dict[str, Any]:
        """The value of each `Choice`, by its id."""
        return {str(choice.id): choice.value for choice in self.query(Choice)}


class Confirm(Dialog[str]):
    """Answers with a button's label. The first has the focus, so it should be the harmless one."""

    AUTO_FOCUS = "Button"
    BINDINGS: ClassVar = [
        Binding("left,h", "app.focus_previous", show=False),
        Binding("right,l", "app.focus_next", show=False),
    ]

    def __init__(self, heading: str, question: str, answers: Sequence[str]) -> None:
        super().__init__()
        self._heading, self._question, self._answers = heading, question, answers

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "[b]←→[/b] choose  [b]enter[/b] confirm  [b]esc[/b] go back"):
            yield Static(plain(self._question))
            with HorizontalGroup(classes="buttons"):
                yield from (Button(answer, name=answer, compact=True) for answer in self._answers)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.answer(event.button.name)


async def confirmed(app: App[Any], heading: str, question: str, no: str, yes: str) -> bool:
    return await app.push_screen_wait(Confirm(heading, question, [no, yes])) == yes


class Ask(Dialog[str]):
    AUTO_FOCUS = "Field"

    def __init__(self, heading: str, question: str, value: str = "") -> None:
        super().__init__()
        self._heading, self._question, self._value = heading, question, value

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "[b]enter[/b] accept  [b]esc[/b] cancel"):
            yield Static(plain(self._question))
            yield Field(self._value, id="answer")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if text := self.query_one(Field).text:
            self.answer(text)


class TextDialog(Dialog[None]):
    """A long text. A log is shown from its end."""

    AUTO_FOCUS = "Page"
    BINDINGS: ClassVar = [Binding("y", "copy", show=False), Binding("q", "close", show=False)]

    def __init__(self, heading: str, text: Content, from_end: bool = True) -> None:
        super().__init__()
        self._heading, self._text, self._from_end = heading, text, from_end

    def compose(self) -> ComposeResult:
        with self.frame(self._heading, "[b]↑↓[/b] scroll  [b]y[/b] copy  [b]esc[/b] close"):
            yield Page(Static(self._text))

    def on_mount(self) -> None:
        if self._from_end:
            self.query_one(Page).scroll_end(animate=False)

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self._text.plain)
        self.notify("Copied.", timeout=2)
