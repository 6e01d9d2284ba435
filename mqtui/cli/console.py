"""Results go to stdout; progress and messages to stderr. Foreign text is never read as markup."""

import argparse
import json
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, ProgressColumn, Task, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Column, Table
from rich.text import Text

from mqtui.errors import Problem, Severity, pointing_to
from mqtui.events import Emit, Event, Note, Progress, Stage
from mqtui.runtimes.verdicts import Verdict
from mqtui.text import one_line, printable, size_text

LOG_INTERVAL_S = 10
_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}
_TONE_STYLES = {"success": "green", "warning": "yellow", "error": "red"}

_flags: dict[str, str] = {}
"""The running command's flag for each option that a problem may name."""
_is_quiet = False


def begin_command(parser: argparse.ArgumentParser, is_quiet: bool) -> None:
    """A flag's `dest` is the name of the option that it sets. When quiet, only errors go to stderr."""
    global _flags, _is_quiet
    _flags = {action.dest: action.option_strings[-1] for action in parser._actions if action.option_strings}
    _is_quiet = is_quiet


def results() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def messages() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_json(content: dict[str, Any]) -> None:
    problems = [
        problem | {"message": pointing_to(_flags, problem["message"], problem["options"])}
        for problem in content.get("problems", ())
    ]
    content = content | {"problems": problems}
    try:
        print(json.dumps(content, allow_nan=False))
    except ValueError:  # JSON has no NaN and no infinity
        print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)))


def print_file(text: str) -> None:
    """Print in UTF-8 whatever the locale, since the text is meant to be saved as a file."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def print_line(text: str, style: str = "") -> None:
    results().print(Text(one_line(text), style), soft_wrap=True)


def _labelled(notice: Problem | Note) -> Text:
    message = pointing_to(_flags, notice.message, notice.options).replace("\n", "\n  | ")
    return Text.assemble((f"{notice.severity}: ", _SEVERITY_STYLES[notice.severity]), printable(message))


def say(severity: Severity, message: str) -> None:
    report([Note(severity=severity, message=message)])


def report(notices: Iterable[Problem | Note]) -> None:
    for notice in notices:
        if notice.severity == "error" or not _is_quiet:
            messages().print(_labelled(notice), soft_wrap=True)


def print_problems(problems: Iterable[Problem]) -> None:
    for problem in problems:
        results().print(_labelled(problem), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that starts with `>` is aligned right."""
    columns = [
        Column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
        for heading in headings
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    results().print(table)
    print()


def print_verdicts(verdicts: dict[str, Verdict], with_reasons: bool) -> None:
    rows: list[tuple[str | Text, ...]] = []
    for runtime, verdict in verdicts.items():
        needs = (verdict.min_version, verdict.least_gpu, verdict.native_gpu)
        cells = (need if need and verdict.may_load else "" for need in needs)
        rows.append((f"{runtime} {verdict.version}", Text(verdict.text, _TONE_STYLES[verdict.tone]), *cells))
        if draft := verdict.draft:  # the model serves without it, so a failure is no error
            style = _TONE_STYLES["success" if draft.status == "loads" else "warning"]
            rows.append(("  MTP draft (optional)", Text(draft.text, style), "", "", ""))
    headings = "Runtime", "Verdict", "Minimum version", "Minimum GPU", "Native speed"
    shown = len(headings) if any(verdict.gpus for verdict in verdicts.values()) else 3
    print_table(headings[:shown], (row[:shown] for row in rows))
    if with_reasons:
        print_problems(
            problem for verdict in verdicts.values() for problem in verdict.problems(required=False)
        )


class _Amount(ProgressColumn):
    def render(self, task: Task) -> Text:
        if task.fields["unit"] != "bytes":
            return Text(f"{task.completed:,.0f}/{task.total:,.0f} {task.fields['unit']}")
        speed = task.finished_speed or task.speed
        rate = f"  {size_text(int(speed))}/s" if speed else ""
        return Text(f"{size_text(int(task.completed))} of {size_text(int(task.total or 0))}{rate}")


@contextmanager
def progress_display() -> Iterator[Emit]:
    """Bars on a terminal; in a log, a line now and then."""
    # Bound to today's stderr, since the smoke test redirects it to silence other libraries.
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, quiet=_is_quiet)
    amount, time_left = _Amount(), TimeRemainingColumn()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), amount, time_left
    bars = Bars(
        *columns,
        console=console,
        disable=not console.is_terminal,
        redirect_stdout=False,
        speed_estimate_period=math.inf,  # one block of a large model outlasts the usual 30 seconds
    )
    tasks: dict[str, TaskID] = {}
    logged: dict[str, float] = {}
    lock = threading.Lock()

    def show(event: Event) -> None:
        if isinstance(event, Stage):
            console.print(Text(one_line(event.message)), soft_wrap=True)
        elif isinstance(event, Note):
            console.print(_labelled(event), soft_wrap=True)
        elif isinstance(event, Progress):
            with lock:
                advance(event)

    def advance(event: Progress) -> None:
        if event.label not in tasks:
            tasks[event.label] = bars.add_task(
                one_line(event.title), completed=event.done, total=event.total, unit=event.unit
            )
            logged[event.label] = time.monotonic()
        task = bars.tasks[tasks[event.label]]
        just_finished = event.done == event.total and task.completed < event.total
        bars.update(task.id, completed=event.done, total=event.total)
        if bars.disable and (just_finished or time.monotonic() - logged[event.label] > LOG_INTERVAL_S):
            logged[event.label] = time.monotonic()
            console.print(
                f"{one_line(event.title)}: {amount.render(task)}, {time_left.render(task)} left",
                soft_wrap=True,
            )

    with bars, redirect_stdout(sys.stderr):  # what a library or a model's code prints is not a result
        yield show
