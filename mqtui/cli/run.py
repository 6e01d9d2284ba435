"""Run a preset: plan, quantize, verify and smoke-test."""

import argparse

from mqtui.cli import plan as plan_command
from mqtui.cli.console import print_json, print_line, print_verdicts, progress_display
from mqtui.cli.serving import print_serving, print_usage
from mqtui.cli.smoke import add_device_arguments, print_smoke
from mqtui.plan.plan import Plan
from mqtui.plan.reports import serve_json
from mqtui.plan.usage import planned_usage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    plan_command.add_arguments(parser)
    add_job_arguments(parser)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FOLDER", help="default: the preset's output, or NAME-PRESET here"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier output of mqtui's")
    parser.add_argument("--no-smoke", dest="smoke", action="store_false", help="skip the smoke test")
    parser.add_argument(
        "--drop-source", action="store_true", help="delete each downloaded shard once it is used"
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    return run_plan(plan_command.chosen_plan(arguments), arguments)


def run_plan(plan: Plan, arguments: argparse.Namespace) -> int:
    from mqtui.jobs.quantize import QuantizeRequest  # a tenth of a second, which a dry run is spared
    from mqtui.jobs.request import is_leader

    with progress_display() as emit:
        result = QuantizeRequest.of(plan, **vars(arguments)).run(emit)
    if not is_leader():
        return 0
    path = result.output.path
    if arguments.json:
        print_json(result.model_dump() | {"serve": serve_json(plan.serving, path)})
        return 0
    if result.smoke:
        print_smoke(result.smoke)
    if result.status == "already done":
        print_line(f"{path} is already the finished, up-to-date output of this plan. Nothing to do.")
    else:
        print_verdicts(plan.verdicts, with_reasons=False)
        checked = "" if result.backend == "reference" else ", which passed their spot check"
        print_line(
            f"Wrote {path} in {result.elapsed_s:.1f} s, with the {result.backend} kernels{checked}", "bold"
        )
        print_line(plan_command.summary(plan))
    print_serving(plan.serving)
    print_usage(planned_usage(plan, path))
    return 0
