"""Show and free unfinished work and mqtui's caches.

Results, downloaded models and whatever a job is using stay. At a terminal it asks first; in a script it
deletes only with --yes.
"""

import argparse
import sys

from rich.prompt import Confirm

from mqtui.cli.console import messages, print_json, print_line, print_table, report, say
from mqtui.errors import InputError, JobError
from mqtui.jobs.cleaning import Leftover, find_leftovers, free
from mqtui.jobs.record import current_folder
from mqtui.locations import short_path
from mqtui.preset.model import expand
from mqtui.text import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        type=expand,
        nargs="*",
        metavar="FOLDER",
        help="look here too, not only beside known outputs",
    )
    parser.add_argument("--dry-run", action="store_true", help="only show it")
    parser.add_argument("--yes", action="store_true", help="do not ask")
    parser.add_argument("--only", choices=("unfinished", "cache"), help="leave the other kind alone")


def execute(arguments: argparse.Namespace) -> int:
    for folder in arguments.folders:
        if not folder.is_dir():
            raise InputError(
                f"{folder} is not a folder.", "Check the path.", code="path-unusable", where=str(folder)
            )
    found = find_leftovers(filter(None, [current_folder(), *arguments.folders]))
    found = [leftover for leftover in found if arguments.only in (None, leftover.kind)]
    spare = [leftover for leftover in found if not leftover.in_use]
    if found and not arguments.json:
        print_table(("Path", "Holds", ">Size", ""), map(_row, found))
    goes_ahead = spare and not arguments.dry_run and (arguments.yes or _agrees(spare))
    freed, problems = free(spare if goes_ahead else [])
    report(problems)
    if arguments.json:
        print_json(
            {
                "leftovers": [leftover.json() | {"freed": leftover in freed} for leftover in found],
                "freeable_bytes": _total(spare),
                "freed_bytes": _total(freed),
                "problems": [problem.json() for problem in problems],
            }
        )
    elif not spare:
        print_line("There is nothing to free.")
    elif goes_ahead:
        print_line(f"Freed {size_text(_total(freed))}.", "bold")
    else:
        print_line(f"{size_text(_total(spare))} could be freed. Nothing was deleted.", "bold")
    return JobError.exit_code if problems else 0


def _total(leftovers: list[Leftover]) -> int:
    return sum(leftover.size_bytes for leftover in leftovers)


def _row(leftover: Leftover) -> tuple[str, ...]:
    remark = "in use, so it stays" if leftover.in_use else ""
    return short_path(leftover.path), leftover.description, size_text(leftover.size_bytes), remark


def _agrees(spare: list[Leftover]) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        say("warning", "There is no terminal to ask at, so nothing is deleted. Add --yes.")
        return False
    loss = (
        " Stopped jobs then start afresh." if any(leftover.kind == "unfinished" for leftover in spare) else ""
    )
    try:
        return Confirm.ask(f"Delete {size_text(_total(spare))}?{loss}", console=messages(), default=False)
    except EOFError:
        return False
