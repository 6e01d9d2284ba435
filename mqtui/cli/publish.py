"""Verify a checkpoint and upload it to the Hub, as a private repository by default.

The token is that of `hf auth login`, or HF_TOKEN. After an interruption, run the same command again.
"""

import argparse

from mqtui.cli.console import print_json, print_line, print_table, progress_display
from mqtui.jobs.publish import PublishRequest
from mqtui.preset.model import expand
from mqtui.text import counted, printable, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=expand, metavar="FOLDER", help="a finished checkpoint")
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME, or NAME in your own account")
    parser.add_argument("--public", action="store_true", help="let anyone see and download it")
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, show the model card, and upload no weights"
    )
    parser.add_argument("--replace", action="store_true", help="replace another model in the repository")
    parser.add_argument(
        "--expose-all",
        action="store_true",
        help="with --public, also make the repository's other files and history public",
    )


def execute(arguments: argparse.Namespace) -> int:
    with progress_display() as emit:
        result = PublishRequest.model_validate(vars(arguments)).run(emit)
    if arguments.json:
        print_json(result.model_dump())
        return 0
    if arguments.dry_run and result.card:
        print(printable(result.card.replace("\r\n", "\n")))
    rows = [(file.file, size_text(file.size_bytes)) for file in result.files]
    print_table(("File", ">Size"), [*rows, *((file, "deleted") for file in result.deleted)])
    verb = "Would publish" if arguments.dry_run else result.status.capitalize()
    amount = f"{counted(len(result.files), 'file')}, {size_text(result.size_bytes)}"
    audience = "private" if result.private else "public"
    print_line(f"{verb} {amount}, as a {audience} repository: {result.url}", "bold")
    return 0
