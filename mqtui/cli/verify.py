"""Check a checkpoint's config against its tensors, and give a verdict per runtime."""

import argparse

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_json, print_line, print_problems, print_verdicts, say
from mqtui.errors import errors_in
from mqtui.runtimes.gpus import GENERATIONS, gpu_name
from mqtui.text import counted
from mqtui.verification.checks import verify
from mqtui.verification.installed import USUAL_GPUS, ask_installed, find_python
from mqtui.verification.reports import verification_json


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a Hub id or URL, a folder or a .safetensors file")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument(
        "--deep",
        dest="values",
        action="store_true",
        default=None,
        help="download a Hub model to read its scales",
    )
    depth.add_argument(
        "--headers-only",
        dest="values",
        action="store_false",
        default=None,
        help="read no scale and no checksum",
    )
    parser.add_argument(
        "--with",
        dest="python",
        metavar="PYTHON",
        help="ask the vLLM or transformers installed in this interpreter; needs no GPU and reads no weights",
    )
    parser.add_argument(
        "--capability",
        type=float,
        choices=GENERATIONS,
        action="append",
        help="a GPU to ask vLLM about (default: 8.0, 9.0 and 10.0)",
    )


def _announce(runtime: str, gpu: float | None) -> None:
    say("note", f"Asking {runtime}" + (f" about {gpu_name(gpu)}." if gpu else "."))


def execute(arguments: argparse.Namespace) -> int:
    if arguments.capability and arguments.python is None:
        arguments.parser.error("--capability needs --with")
    python = None if arguments.python is None else find_python(arguments.python)
    checkpoint = open_checkpoint(arguments.source, arguments.revision)
    verification = verify(checkpoint, values=arguments.values)
    if python:
        gpus = sorted(set(arguments.capability or USUAL_GPUS))
        verification = ask_installed(checkpoint, verification, python, gpus, _announce)
    if arguments.json:
        print_json(verification_json(checkpoint, verification))
    else:
        print_verdicts(verification.verdicts, with_reasons=True)
        print_problems(verification.problems)
        outcome = "no fault" if verification.ok else counted(len(errors_in(verification.problems)), "fault")
        depth = (
            "headers and scales" if verification.values_checked else "headers only; --deep reads the scales"
        )
        print_line(
            f"{checkpoint.name}: {outcome} in {counted(len(checkpoint.tensors), 'tensor')} ({depth})", "bold"
        )
    return 0 if verification.ok else 1
