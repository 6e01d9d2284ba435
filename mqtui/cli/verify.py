"""Check a checkpoint's config against its tensors, and give a verdict per runtime."""

import argparse

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_json, print_line, print_problems, print_verdicts
from mqtui.errors import errors_in
from mqtui.text import counted
from mqtui.verification.checks import verify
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


def execute(arguments: argparse.Namespace) -> int:
    checkpoint = open_checkpoint(arguments.source, arguments.revision)
    verification = verify(checkpoint, values=arguments.values)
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
