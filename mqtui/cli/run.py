"""Run a preset: plan, quantize, verify and smoke-test."""

import argparse
import os

from mqtui.cli import plan as plan_command
from mqtui.cli.console import print_json, print_line, print_verdicts, progress_display, say
from mqtui.cli.smoke import add_device_arguments, print_smoke
from mqtui.plan.plan import Plan
from mqtui.preset.files import load_preset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    plan_command.add_arguments(parser)
    add_job_arguments(parser)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FOLDER", help="default: the preset's output, or NAME-PRESET here"
    )
    parser.add_argument("--force", action="store_true", help="replace a checkpoint in the output folder")
    parser.add_argument("--no-smoke", action="store_true", help="skip the smoke test")
    parser.add_argument(
        "--drop-source", action="store_true", help="delete each downloaded shard once it is used"
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    preset = load_preset(arguments.preset)
    return run_plan(plan_command.make_plan(preset, arguments.model, arguments.revision), arguments)


def run_plan(plan: Plan, arguments: argparse.Namespace) -> int:
    plan.require_sound()
    reports = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
    for problem in plan.problems if reports else ():
        about_another_runtime = problem.severity == "note" and problem.message.startswith(
            tuple(plan.verdicts)
        )
        if not about_another_runtime:
            say(problem.severity, problem.message)

    from mqtui.engine.job import Options, run_job

    options = Options(
        output=arguments.output,
        device=arguments.device,
        backend=arguments.backend,
        force=arguments.force,
        smoke=not arguments.no_smoke,
        drop_source=arguments.drop_source,
        trust_remote_code=arguments.trust_remote_code,
    )
    with progress_display() as emit:
        result = run_job(plan, options, emit)
    if not reports:
        return 0
    path = result["output"]["path"]
    if arguments.json:
        print_json(result)
    elif result["status"] == "already done":
        print_line(f"{path} is already the finished, up-to-date output of this plan. Nothing to do.")
    else:
        if result["smoke"]:
            print_smoke(result["smoke"])
        print_verdicts(plan.verdicts, with_reasons=False)
        print_line(
            f"Wrote {path} in {result['elapsed_s']:.1f} s, with the {result['backend']} kernels", "bold"
        )
        print_line(plan_command.summary(plan))
    return 0
