"""Talk to a checkpoint, optionally beside its original.

Ctrl-C stops an answer, /clear starts a new conversation, and /exit or Ctrl-D leaves. From a pipe, each line
is one turn.

mqtui chat name-int4 --original
printf 'Name a city.\\nWhich country is it in?\\n' | mqtui chat name-int4
"""

import argparse
import io
import signal
import sys
from contextlib import ExitStack, suppress

from mqtui.cli.console import print_json, print_line, progress_display, report, say
from mqtui.cli.smoke import SOURCE_HELP, add_device_arguments
from mqtui.errors import InputError
from mqtui.events import Event, Message, Note, Ready, Token
from mqtui.jobs.chat import MAX_NEW_TOKENS, ChatRequest
from mqtui.text import printable

_COMMANDS = {"/clear": Message(kind="clear"), "/exit": Message(kind="end"), "/quit": Message(kind="end")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="SOURCE", help=SOURCE_HELP)
    add(
        "--original",
        dest="with_original",
        action="store_true",
        help="the model that it was made from answers too",
    )
    add("--against", metavar="SOURCE", help="the same, with the original that you name")
    add("--system", metavar="TEXT", help="a system prompt")
    add(
        "--max-new-tokens",
        type=int,
        default=MAX_NEW_TOKENS,
        metavar="N",
        help=f"the longest answer; default: {MAX_NEW_TOKENS}",
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    request = ChatRequest.model_validate(vars(arguments))
    with ExitStack() as stack:
        session = _Session(request, arguments.json, stack)
        result = request.run_unrecorded(session.on_event)
    if arguments.json:
        print_json(result.model_dump())
    return InputError.exit_code if result.problems and not session.is_interactive else 0


class _Session:
    """Prints the answers as they grow, and reads the next line whenever the chat is ready for it."""

    def __init__(self, request: ChatRequest, as_json: bool, stack: ExitStack) -> None:
        self._request, self._as_json, self._stack = request, as_json, stack
        self.is_interactive = bool(sys.stdin and sys.stdin.isatty())
        self._loading = stack.enter_context(ExitStack())
        self._show_progress = self._loading.enter_context(progress_display())
        self._sides: tuple[str, ...] = ()
        self._shown: Token | None = None
        self._is_reading = False

    def on_event(self, event: Event) -> None:
        if isinstance(event, Token):
            self._show(event)
        elif isinstance(event, Ready):
            self._end_answer()
            if not self._sides:
                self._begin(event)
            self._request.tell(self._next_message())
        elif not self._sides:
            self._show_progress(event)
        elif isinstance(event, Note):
            self._end_answer()
            report([event])

    def _begin(self, ready: Ready) -> None:
        self._sides = ready.sides
        if not self._as_json:  # for which stdout stays closed to all else
            self._loading.close()
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        if self.is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (it gives `input` line editing and a history)
            self._stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_ctrl_c))
            say("note", "Ctrl-C stops an answer, /clear starts a new conversation, and Ctrl-D leaves.")

    def _on_ctrl_c(self, *_: object) -> None:
        if self._is_reading:
            raise EOFError
        self._request.tell(Message(kind="stop"))

    def _next_message(self) -> Message:
        try:
            self._is_reading = True
            while sys.stdin:
                if line := input("> " if self.is_interactive else "").strip():
                    return _COMMANDS.get(line, Message(kind="say", text=line))
        except EOFError:
            if self.is_interactive:
                print()
        finally:
            self._is_reading = False
        return Message(kind="end")

    def _show(self, token: Token) -> None:
        if self._as_json:
            return
        if self._shown and self._shown.side != token.side:
            self._end_answer()
        if not self._shown and len(self._sides) > 1:
            print_line(f"{token.side}:", "bold")
        print(printable(token.text[len(self._shown.text) if self._shown else 0 :]), end="", flush=True)
        self._shown = token

    def _end_answer(self) -> None:
        if self._shown:
            print("\n", flush=True)
        self._shown = None
