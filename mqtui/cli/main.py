"""Choose the command, and turn expected failures into a message and an exit code."""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from mqtui.cli import fit, inspect, plan, quantize, run, smoke, verify
from mqtui.cli.console import print_json, say
from mqtui.errors import InputError, MqtuiError
from mqtui.text import did_you_mean

COMMANDS = {
    "run": run,
    "plan": plan,
    "quantize": quantize,
    "inspect": inspect,
    "verify": verify,
    "smoke": smoke,
    "fit": fit,
}
INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mqtui",
        usage="mqtui [SOURCE | PRESET]\n       mqtui COMMAND ...",
        description="A quantization manager for the terminal. Without a command, it opens the terminal app.",
        epilog="Exit codes: 0 done, 1 a job or a verification failed, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"mqtui {version('mqtui')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", prog="mqtui", required=True)
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(
            name,
            help=summary,
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(execute=command.execute)
    return parser


def _skip_last_collections() -> None:
    """They spend a second on torch's objects. Triton needs them, or it prints its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        gc.set_threshold(100_000)  # rescanning 100,000 tensors' records would take a third of a plan's time
        atexit.register(_skip_last_collections)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    try:
        if not words or (len(words) == 1 and words[0] not in COMMANDS and not words[0].startswith("-")):
            return _open_app(*words)
        arguments = build_parser().parse_args(words)
        code: int = arguments.execute(arguments)
        sys.stdout.flush()
        return code
    except MqtuiError as error:
        say("error", str(error))
        if "--json" in words:
            print_json({"status": "failed", "problems": [{"severity": "error", "message": str(error)}]})
        return error.exit_code
    except KeyboardInterrupt:
        say("warning", "Interrupted. A job carries on from here when the same command is run again.")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _open_app(target: str | None = None) -> int:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        hint = did_you_mean(target or "", COMMANDS)
        raise InputError(f"The app needs a terminal.{hint} `mqtui --help` lists the headless commands.")
    from mqtui.tui.app import run_app

    return run_app(target)
