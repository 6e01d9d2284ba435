"""Choose the command, and turn every failure into a message, an exit code and, if asked, one JSON object."""

import argparse
import atexit
import gc
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from mqtui.cli.console import begin_command, print_json, report, say
from mqtui.cli.streams import guard_streams
from mqtui.errors import InputError, JobError, MqtuiError, from_os_error
from mqtui.jobs.redaction import without_secrets
from mqtui.text import did_you_mean

COMMANDS = (
    *("run", "plan", "quantize", "inspect", "verify", "smoke", "chat", "compare", "fit", "publish"),
    *("list", "clean", "presets", "doctor", "completion"),
)
"""Each is a module of this package."""


class _Interrupted(MqtuiError):
    exit_code = 130


class _Parser(argparse.ArgumentParser):
    advice = ""
    """The command's `ADVICE`, for someone who guessed at its arguments."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        cause = message if message.endswith("?") else f"{message}."
        advice = self.advice * message.startswith(("unrecognized arguments", "the following arguments"))
        raise InputError(cause, f"{advice} `{self.prog} --help` explains the usage.".lstrip(), code="usage")


def build_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mqtui",
        usage="mqtui run MODEL\n       mqtui COMMAND ...\n       mqtui [MODEL | PRESET]",
        description="A quantization manager for the terminal. To begin, try `mqtui run org/name`, and "
        "add `--container gguf` for llama.cpp, Ollama or LM Studio. "
        "Without a command, it opens the terminal app.",
        epilog="Exit codes: 0 done, 1 a job or a verification failed, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"mqtui {version('mqtui')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", prog="mqtui", required=True)
    for name in names:
        command = import_module(f"mqtui.cli.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(
            name,
            help=summary,
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.advice = getattr(command, "ADVICE", "")
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.add_argument("-q", "--quiet", action="store_true", help="print only the result and errors")
        subparser.set_defaults(execute=command.execute, parser=subparser)
    parser.set_defaults(root=parser, commands=commands.choices)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` it is the whole program, and sets the process up as its own."""
    if argv is not None:
        return _answer(list(argv))
    gc.set_threshold(100_000, 50)  # rescanning 100,000 tensors' records would take a third of a plan's time
    atexit.register(_skip_last_collections)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    if sys.argv[1:2] in (["plan"], ["inspect"]) or "--dry-run" in sys.argv:
        gc.disable()  # they end before garbage could matter
    stdout = guard_streams()
    code = _answer(sys.argv[1:])
    sys.stdout.flush()
    # A broken pipe is a reader, such as `head`, that has seen enough.
    if stdout.failure and not isinstance(stdout.failure, BrokenPipeError):
        say("error", f"Standard output could not be written: {stdout.failure.strerror}. Send it elsewhere.")
        return code or JobError.exit_code
    return code


def _skip_last_collections() -> None:
    """Garbage collection at exit takes a second with torch. Without it, Triton would report leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _answer(words: list[str]) -> int:
    try:
        return _execute(words)
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    except (Exception, KeyboardInterrupt) as error:
        failure = _explained(error)
    from mqtui.jobs.request import is_leader  # with the history and the library, which a plan is spared

    report(failure.problems)
    # The words are searched as they are, since they may not parse. argparse takes `--js` for `--json`.
    if is_leader() and any(len(word) > 2 and "--json".startswith(word) for word in words):
        print_json(failure.json())
    return failure.exit_code


def _execute(words: list[str]) -> int:
    if not words or (len(words) == 1 and words[0] not in COMMANDS and not words[0].startswith("-")):
        return _open_app(*words)
    is_known = words[0] in COMMANDS and words[0] != "completion"  # which alone needs all the others imported
    arguments, unknown = build_parser(words[:1] if is_known else COMMANDS).parse_known_args(words)
    if unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    begin_command(arguments.parser, arguments.quiet)
    code: int = arguments.execute(arguments)
    return code


def _explained(error: BaseException) -> MqtuiError:
    if isinstance(error, MqtuiError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    if isinstance(error, KeyboardInterrupt):
        remedy = "A job carries on from here when the same command is run again."
        return _Interrupted("Interrupted.", remedy, code="interrupted")
    if isinstance(error, MemoryError):
        return JobError("The machine ran out of memory.", "Close other programs.", code="out-of-memory")
    sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))
    cause = without_secrets(f"mqtui failed unexpectedly, with {error!r}.")
    return JobError(cause, "Please report this, with what `mqtui doctor` prints.", code="internal-error")


def _open_app(target: str | None = None) -> int:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        hint = did_you_mean(target or "", COMMANDS)
        remedy = f"{hint} `mqtui --help` lists the headless commands.".lstrip()
        raise InputError("The app needs a terminal.", remedy, code="no-terminal")
    from mqtui.tui.app import run_app

    return run_app(target)
