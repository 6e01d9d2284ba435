"""Show what this machine can do, proven by running it.

Every format is tried on every device against the reference kernels. The report holds no token, so it can
be pasted into a bug report. The exit code is 1 if a check fails.
"""

import argparse

from mqtui.cli.console import print_json, progress_display
from mqtui.errors import JobError
from mqtui.jobs.doctor import DoctorRequest, report_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def execute(arguments: argparse.Namespace) -> int:
    with progress_display() as emit:
        result = DoctorRequest().run(emit)
    if arguments.json:
        print_json(result.model_dump())
    else:
        print(report_text(result))
    return 0 if result.ok else JobError.exit_code
