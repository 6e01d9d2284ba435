"""Find the best preset for a GPU, or within a size budget.

The model is measured once, and the measurement is cached for other budgets.
  mqtui fit org/name --gpu 4090 --context 32k --save fitted.toml
  mqtui fit org/name --size 5GB --save fitted.toml
  mqtui fit org/name --container gguf --size 5GB --save fitted.toml
  mqtui fit org/name --bits 5.5 --schemes W4A16:32 W8A16:channel --base pinned.toml
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_file, print_json, print_line, print_table, progress_display, report, say
from mqtui.cli.plan import count_and_size, summary
from mqtui.cli.quantize import add_preset_arguments, save_new_preset
from mqtui.cli.serving import add_target_arguments, comma_separated, print_serving, serving_lines, targeted
from mqtui.cli.smoke import add_device_arguments
from mqtui.cli.verify import add_source_arguments
from mqtui.errors import Problem, errors_in, require_no_errors, worst_first
from mqtui.fit.budget import Budget, parse_size
from mqtui.fit.options import EFFORTS, FitOptions
from mqtui.fit.prediction import predict
from mqtui.plan.cost import check_machine
from mqtui.plan.destination import check_spelling
from mqtui.plan.plan import Plan
from mqtui.plan.reports import plan_json
from mqtui.preset.files import (
    build_preset,
    load_preset,
    preset_table,
    preset_text,
    rebased,
)
from mqtui.preset.model import Preset, expand, typed_data

if TYPE_CHECKING:
    from mqtui.jobs.fitting import FitFlow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "a Hub id or URL, a folder, or a .safetensors file")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--size",
        dest="size_bytes",
        type=parse_size,
        metavar="BYTES",
        help="the maximum size of the weight files: 5GB, 4.5GiB, 128200000",
    )
    budget.add_argument("--bits", type=float, metavar="N", help="the maximum average bits per weight")
    parser.add_argument("--save", metavar="PRESET", help="write the preset here; by default it is printed")
    parser.add_argument("--force", action="store_true", help="replace an existing preset file")
    parser.add_argument(
        "--base", metavar="PRESET", help="a preset whose groups and settings stay as they are"
    )
    parser.add_argument(
        "--schemes",
        action="extend",
        nargs="+",
        default=[],
        metavar="SCHEME[:SIZE]",
        help="the schemes to choose from, such as W4A16:64, FP8_DYNAMIC or Q4_K; default: set by --effort",
    )
    parser.add_argument(
        "--effort",
        type=str.lower,
        choices=EFFORTS,
        default="auto",
        help="; ".join(f"{name}: {effort.summary}" for name, effort in EFFORTS.items()) + "; default: auto",
    )
    parser.add_argument("--method", help="the rounding method, such as gptq; default: set by --effort")
    texts = {"samples": "number of samples", "sequence-length": "tokens per sample", "seed": "random seed"}
    for key, text in texts.items():
        parser.add_argument(f"--{key}", type=int, metavar="N", help=f"calibration's {text}")
    parser.add_argument(
        "--weights-only",
        action="store_true",
        help="go by weight error without running the model; less accurate",
    )
    parser.add_argument("--remeasure", action="store_true", help="replace the cached measurement")
    add_preset_arguments(parser)
    add_target_arguments(parser)
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from mqtui.fit.serving import has_target  # imports NumPy, which no other command needs
    from mqtui.jobs.fitting import FitFlow

    budget = Budget(arguments.size_bytes, arguments.bits)
    options = FitOptions(
        schemes=comma_separated(arguments.schemes),
        method=arguments.method,
        weights_only=arguments.weights_only,
        effort=arguments.effort,
    )
    base = _base(arguments)
    if budget == Budget() and not has_target(base):
        arguments.parser.error("one of the arguments --gpu --memory --size --bits is required")
    revision = arguments.revision or (base.revision if base.model == arguments.source else None)
    checkpoint = open_checkpoint(arguments.source, revision).adapted(base.adapter, base.folder)
    require_no_errors(check_spelling(checkpoint.name))  # a preset could not name it
    keys = {key: getattr(arguments, key) for key in ("device", "backend", "trust_remote_code", "remeasure")}
    with progress_display() as emit:
        flow = FitFlow.of(checkpoint, base, options, budget, **keys).run(emit)
    plan, problems = flow.best, _problems(flow)
    report(problems)
    if plan is flow.unfitted and errors_in(plan.problems) and not arguments.json:  # already quantized
        print_serving(plan.serving)
        return 0
    if flow.shortlist[1:]:
        figures = ", ".join(f"{flow.measurement.kl_of(own):.3g}" for own in flow.shortlist)
        say("note", f"This preset had the lowest KL among those that were run: {figures}.")
    if arguments.save is not None and not errors_in(plan.problems):
        save_new_preset(plan.preset, expand(arguments.save), arguments.force)
    if arguments.json:
        print_json(plan_json(plan, problems) | _fit_json(flow))
    elif arguments.save is None:
        for line in (_outcome(flow), *serving_lines(plan.serving)):
            say("note", line)
        print_file(preset_text(plan.preset))
    else:
        print_table(("Select", "Layers", "Scheme", ">Modules", ">Size"), _group_rows(plan))
        print_line(_outcome(flow), "bold")
        print_serving(plan.serving)
    return 0


def _base(arguments: argparse.Namespace) -> Preset:
    """The base preset with the flags applied, and its paths made absolute."""
    base = rebased(load_preset(arguments.base), expand(".")) if arguments.base else Preset()
    table = preset_table(base)
    if arguments.keep_quantized is not None:
        table["decode_foreign"] = not arguments.keep_quantized
    flags = {key: getattr(arguments, key) for key in ("data", "samples", "sequence_length", "seed")}
    calibration = table.get("calibration", {}) | {
        key: value for key, value in flags.items() if value is not None
    }
    if arguments.data:
        calibration["data"] = typed_data(arguments.data)
    base = build_preset(table | {"calibration": calibration}, "mqtui fit")
    return targeted(base, arguments, comma_separated(arguments.schemes))


def _problems(flow: "FitFlow") -> tuple[Problem, ...]:
    plan = flow.best
    problems = [problem for problem in plan.problems if problem.severity == "warning"]
    if flow.shortlist and flow.measurement.predicts_kl:  # which has read the text
        problems = [problem for problem in problems if problem.code != "calibration-unused"]
    # The preset may be meant for another machine.
    problems += [replace(problem, severity="warning") for problem in check_machine(plan)]
    return worst_first([*problems, *flow.notes()])


def _group_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for index, group in enumerate(plan.preset.groups):
        entries = [entry for entry in plan.entries if entry.choice.group == index]
        scheme = group.target()
        label = scheme.label if scheme else str(group.format)
        yield ", ".join(group.select), group.layers or "all", label, *count_and_size(entries)


def _outcome(flow: "FitFlow") -> str:
    if not flow.shortlist:
        return f"Nothing was measured. This preset changes the model least: {summary(flow.best)}"
    if not flow.measurement.predicts_kl:
        return summary(flow.best)
    cost, rough = predict(flow.best, flow.measurement)
    return f"{summary(flow.best)}; predicted KL {'roughly ' if rough else ''}{cost:.3g}"


def _fit_json(flow: "FitFlow") -> dict[str, Any]:
    keys = {"preset": preset_table(flow.best.preset), "fits_as_is": bool(flow.fits_as_is)}
    if not flow.shortlist:
        return keys | {
            "estimate": None,
            "predicted_kl": None,
            "rough": False,
            "frontier": [],
            "finalists": [],
        }
    measurement, reranked = flow.measurement, flow.shortlist if flow.shortlist[1:] else []
    cost, rough = predict(flow.best, measurement)
    return keys | {
        "estimate": "gradients" if measurement.predicts_kl else "weight error",
        "predicted_kl": cost if measurement.predicts_kl else None,
        "rough": rough,
        "frontier": [point._asdict() for point in flow.fitter.frontier()],
        "finalists": [{"size_bytes": own.size_bytes, "kl": measurement.kl_of(own)} for own in reranked],
    }
