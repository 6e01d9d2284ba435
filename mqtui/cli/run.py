"""Quantize a model, then verify and test the result.

mqtui run org/name                  the recommended 4-bit preset
mqtui run org/name --gpu 4090       the best that fits that card; also --size 5GB
mqtui run org/name --container gguf a GGUF file, for llama.cpp, Ollama and LM Studio
mqtui run org/name --memory 16GB    the best GGUF that fits a laptop with that much RAM
mqtui run fp8 --model org/name      a preset, by its name or its file; `mqtui presets` lists them
"""

import argparse

from mqtui.checkpoint.tasks import has_chat_template
from mqtui.cli import plan as plan_command
from mqtui.cli.console import print_json, print_line, print_verdicts, progress_display, report
from mqtui.cli.serving import print_serving, print_usage
from mqtui.cli.smoke import print_smoke
from mqtui.errors import errors_in, require_no_errors
from mqtui.events import Note
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.request import is_leader
from mqtui.plan.cost import method_text
from mqtui.plan.plan import Plan
from mqtui.plan.reports import planned_serve_json
from mqtui.plan.usage import planned_usage
from mqtui.text import shell_text

add_arguments, ADVICE = plan_command.add_arguments, plan_command.ADVICE


def execute(arguments: argparse.Namespace) -> int:
    chosen = plan_command.chosen_plan(arguments)
    if not chosen.is_needed:
        return plan_command.show_not_needed(chosen, arguments) if is_leader() else 0
    if chosen.reason and is_leader():
        report([Note(message=chosen.reason), *chosen.notes])
    if not chosen.flow:
        return run_plan(chosen.plan, arguments)
    # An output that cannot be written is refused before the measuring, and not after it.
    require_no_errors(QuantizeRequest.of(chosen.plan, **vars(arguments)).preflight())
    with progress_display() as emit:
        chosen.flow.run(emit)
    report(chosen.flow.notes())
    return run_plan(chosen.flow.best, arguments)


def _announce(plan: Plan, smoke: bool) -> None:
    """Say the size and the time before anything is downloaded."""
    options = ("method",) if plan.auto and plan.needs_calibration else ()
    time = Note(message=method_text(plan, smoke=smoke), options=options)
    report([Note(message=f"{plan_command.summary(plan)}."), time])


def run_plan(plan: Plan, arguments: argparse.Namespace) -> int:
    request = QuantizeRequest.of(plan, **vars(arguments))
    plan = request.recipe.plan
    if is_leader() and not errors_in(plan.problems) and not request.is_done:
        _announce(plan, request.smoke)
    with progress_display() as emit:
        result = request.run(emit)
    if not is_leader():
        return 0
    path = result.output.path
    if arguments.json:
        print_json(result.model_dump() | {"serve": planned_serve_json(plan, path)})
        return 0
    if result.smoke:
        print_smoke(result.smoke)
    if result.status == "already done":
        print_line(f"{path} is already the finished, up-to-date output of this plan. Nothing to do.")
    else:
        print_verdicts(plan.named_verdicts, with_reasons=False)
        checked = "" if result.backend == "reference" else ", which passed their spot check"
        print_line(
            f"Wrote {path} in {result.elapsed_s:.1f} s, with the {result.backend} kernels{checked}", "bold"
        )
        print_line(plan_command.summary(plan))
    print_serving(plan.serving)
    if has_chat_template(plan.checkpoint) and result.smoke and result.smoke.generations:
        print_line(f"To talk to it: {shell_text(['mqtui', 'chat', path])}")
    print_usage(planned_usage(plan, path))
    return 0
