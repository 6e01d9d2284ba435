"""List every checkpoint that mqtui has written for you, and the jobs.

Bits are those of the quantized weights, with their scales. The quality is the smoke test's; `mqtui compare`
measures it on more text.
"""

import argparse
from typing import Any

from rich.text import Text

from mqtui.cli.console import print_json, print_line, print_problems, print_table, results
from mqtui.cli.smoke import QUALITY_STYLES
from mqtui.errors import InputError, Problem
from mqtui.events import Note
from mqtui.jobs.history import Job, load_jobs
from mqtui.jobs.library import ORDERS, LibraryEntry, adopt, load_entries, matching
from mqtui.locations import short_path
from mqtui.preset.model import expand
from mqtui.text import counted, moment_text, size_text

_RECENT_JOBS = 5
_WIDE_COLUMNS = 140
_ID_CHARACTERS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="list only what matches every word, such as a name, `good` or `gone`",
    )
    parser.add_argument("--sort", choices=ORDERS, default="date", help="default: date")
    parser.add_argument(
        "--add",
        action="extend",
        nargs="+",
        default=[],
        metavar="FOLDER",
        help="add outputs that were moved, or made elsewhere, to the library",
    )
    parser.add_argument("--jobs", action="store_true", help="show every job, not only the latest")
    parser.add_argument("--log", metavar="JOB", help="show one job's log; the start of its id is enough")


def execute(arguments: argparse.Namespace) -> int:
    jobs = load_jobs()
    if arguments.log is not None:
        return _show_log(_job_named(arguments.log, jobs), arguments.json)
    for folder in arguments.add:
        adopt(expand(folder))
    entries = sorted(matching(load_entries(), arguments.words), key=ORDERS[arguments.sort])
    jobs = [job for job in jobs if all(word.casefold() in _words_of(job) for word in arguments.words)]
    if arguments.json:
        print_json({"results": [entry.described() for entry in entries], "jobs": list(map(_described, jobs))})
        return 0
    _print_results(entries, is_filtered=bool(arguments.words))
    shown = jobs if arguments.jobs else jobs[: sum(job.is_active for job in jobs) + _RECENT_JOBS]
    if shown:
        print()
        print_table(("Job", "Id", "Submitted", "State"), map(_job_row, shown))
    if len(shown) < len(jobs):
        print_line(f"--jobs shows {counted(len(jobs) - len(shown), 'earlier job')} too.", "dim")
    return 0


def _print_results(entries: list[LibraryEntry], is_filtered: bool) -> None:
    if not entries:
        print_line(
            "No result matches." if is_filtered else "No results yet. `mqtui run` or the app makes one."
        )
        return
    rows = list(map(_result_row, entries))
    headings = list(rows[0])
    if results().width < _WIDE_COLUMNS:  # or the names would be folded to make room
        is_in_names = all(entry.model_name in entry.path.name for entry in entries)
        spared = {"Preset", "Measured", "Made", *["Model"] * is_in_names}
        headings = [heading for heading in headings if heading not in spared]
    print_table(headings, ([row[heading] for heading in headings] for row in rows))
    there = [entry for entry in entries if entry.exists]
    size = size_text(sum(entry.outcome.size_bytes for entry in there))
    gone = f"; {len(entries) - len(there):,} gone" if len(there) < len(entries) else ""
    print_line(f"{counted(len(there), 'result')}, {size}{gone}", "bold")


def _result_row(entry: LibraryEntry) -> dict[str, str | Text]:
    outcome = entry.outcome
    return {
        "Result": short_path(entry.path),
        "Model": entry.model_name,
        "Preset": entry.recipe.label,
        "Schemes": outcome.schemes_text,
        ">Bits": outcome.bits_text,
        ">Size": size_text(outcome.size_bytes) if entry.exists else "gone",
        "Quality": Text(outcome.quality, QUALITY_STYLES[outcome.quality]) if outcome.quality else "",
        "Measured": outcome.figure,
        "Made": moment_text(entry.created_at),
    }


def _job_row(job: Job) -> tuple[str, ...]:
    state = job.state if job.brief == job.state else f"{job.state}: {job.brief}"
    return job.request.title, job.id[:_ID_CHARACTERS], moment_text(job.submitted_at), state


def _words_of(job: Job) -> str:
    return " ".join((job.request.title, job.state, *job.request.places)).casefold()


def _described(job: Job) -> dict[str, Any]:
    request = job.request
    named = {"id": job.id, "kind": request.kind, "title": request.title, "places": request.places}
    progress = [bar.model_dump(exclude={"kind"}) for bar in job.unfinished]
    kept = job.model_dump(include={"state", "submitted_at", "host", "summary", "cause"})
    return named | kept | {"progress": progress}


def _job_named(start: str, jobs: list[Job]) -> Job:
    found = [job for job in jobs if job.id.startswith(start.lower())]
    if len(found) != 1:
        cause = f"{counted(len(found), 'job')} have an id that starts with {start!r}."
        raise InputError(cause, "`mqtui list --jobs` shows the ids.", code="job-not-found", options=("log",))
    return found[0]


def _show_log(job: Job, as_json: bool) -> int:
    if as_json:
        print_json(_described(job) | {"log": [event.model_dump() for event in job.log]})
        return 0
    for event in job.log:
        print_line(f"{event.severity}: {event.message}" if isinstance(event, Note) else event.message)
    print_problems(job.problems or ([Problem("error", job.cause, code="other")] if job.cause else []))
    title, *_, state = _job_row(job)
    print_line(f"{title}: {state}", "bold")
    return 0
