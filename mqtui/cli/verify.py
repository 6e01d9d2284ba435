"""Check a checkpoint's config against its tensors, and give a verdict per runtime."""

import argparse
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.cli.console import print_json, print_line, print_problems, print_verdicts, say
from mqtui.cli.smoke import SOURCE_HELP
from mqtui.errors import errors_in
from mqtui.runtimes.gpus import GENERATIONS, gpu_name
from mqtui.text import counted
from mqtui.verification.checks import Verification, verify
from mqtui.verification.installed import (
    COMPUTING_GPUS,
    USUAL_GPUS,
    ask_installed,
    find_python,
    require_computable,
)
from mqtui.verification.reports import verification_json


def add_source_arguments(parser: argparse.ArgumentParser, help: str = SOURCE_HELP) -> None:
    parser.add_argument("source", metavar="SOURCE", help=help)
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
        help="ask the vLLM or transformers installed in this interpreter; needs no GPU",
    )
    parser.add_argument(
        "--capability",
        type=float,
        choices=GENERATIONS,
        action="append",
        help="a GPU to ask vLLM about (default: 8.0, 9.0 and, without --compute, 10.0)",
    )
    parser.add_argument(
        "--compute",
        action="store_true",
        help="also run that vLLM on the CPU, and compare its logits with those of the decoded weights",
    )


def _announce(runtime: str, gpu: float | None) -> None:
    say("note", f"Asking {runtime}" + (f" about {gpu_name(gpu)}." if gpu else "."))


def _ask(
    arguments: argparse.Namespace, checkpoint: Checkpoint, verification: Verification, python: Path
) -> Verification:
    gpus = sorted(set(arguments.capability or (COMPUTING_GPUS if arguments.compute else USUAL_GPUS)))
    if not (arguments.compute and verification.ok):  # damaged weights cannot be decoded
        return ask_installed(checkpoint, verification, python, gpus, _announce)
    require_computable(checkpoint)
    from mqtui.engine.evaluation.decoded import expected_logits  # imports torch

    with ExitStack() as stack:
        expected = cache(lambda: stack.enter_context(expected_logits(checkpoint)))
        return ask_installed(checkpoint, verification, python, gpus, _announce, expected)


def execute(arguments: argparse.Namespace) -> int:
    if (arguments.capability or arguments.compute) and arguments.python is None:
        arguments.parser.error(f"{'--compute' if arguments.compute else '--capability'} needs --with")
    python = None if arguments.python is None else find_python(arguments.python)
    checkpoint = open_checkpoint(arguments.source, arguments.revision)
    verification = verify(checkpoint, values=arguments.values)
    if python:
        verification = _ask(arguments, checkpoint, verification, python)
    if arguments.json:
        print_json(verification_json(checkpoint, verification))
    else:
        print_verdicts(verification.verdicts, with_reasons=True)
        if (vllm := verification.verdicts.get("vllm")) and (error := vllm.logit_error) is not None:
            print_line(f"vLLM's logits differ from those of the decoded weights by {error:.1%}.")
        print_problems(verification.problems)
        outcome = "no fault" if verification.ok else counted(len(errors_in(verification.problems)), "fault")
        depth = (
            "headers and scales" if verification.values_checked else "headers only; --deep reads the scales"
        )
        print_line(
            f"{checkpoint.name}: {outcome} in {counted(len(checkpoint.stored_tensors), 'tensor')} ({depth})",
            "bold",
        )
    return 0 if verification.ok else 1
