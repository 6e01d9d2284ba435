"""Find the best preset for a GPU, or within a size budget.

The model is measured once, and the measurement is cached for other budgets.
  mqtui fit org/name --gpu 4090 --context 32k --save fitted.toml
  mqtui fit org/name --size 5GB --save fitted.toml
  mqtui fit org/name --bits 5.5 --schemes W4A16:32 W8A16:channel --base pinned.toml
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_file, print_json, print_line, print_table, progress_display, report, say
from mqtui.cli.plan import count_and_size, summary
from mqtui.cli.quantize import add_preset_arguments, save_new_preset
from mqtui.cli.serving import add_target_arguments, chosen_target, print_serving, serving_lines
from mqtui.cli.smoke import add_device_arguments
from mqtui.cli.verify import add_source_arguments
from mqtui.errors import Problem, require_no_errors, worst_first
from mqtui.fit.budget import Budget, parse_size
from mqtui.fit.measurement import Measurement
from mqtui.fit.options import EFFORTS, FitOptions
from mqtui.fit.prediction import predict
from mqtui.plan.cost import check_machine
from mqtui.plan.destination import check_spelling
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.reports import plan_json
from mqtui.preset.files import (
    CALIBRATION_SUFFIXES,
    build_preset,
    load_preset,
    preset_table,
    preset_text,
    rebased,
)
from mqtui.preset.model import Preset, expand
from mqtui.text import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--size",
        dest="size_bytes",
        type=parse_size,
        metavar="BYTES",
        help="of all the safetensors files: 5GB, 4.5GiB, 128200000",
    )
    budget.add_argument("--bits", type=float, metavar="N", help="per weight, over the whole checkpoint")
    parser.add_argument("--save", metavar="PRESET", help="write the preset here; by default it is printed")
    parser.add_argument("--force", action="store_true", help="replace that file")
    parser.add_argument(
        "--base", metavar="PRESET", help="a preset whose groups and settings stay as they are"
    )
    parser.add_argument(
        "--schemes",
        action="extend",
        nargs="+",
        default=[],
        metavar="SCHEME[:SIZE]",
        help="to choose from, such as W4A16:64 or FP8_DYNAMIC; default: the effort's",
    )
    parser.add_argument(
        "--effort",
        type=str.lower,
        choices=EFFORTS,
        default="quick",
        help="; ".join(f"{name}: {effort.summary}" for name, effort in EFFORTS.items()) + "; default: quick",
    )
    parser.add_argument("--method", help="as in a preset's group; default: the effort's")
    for key in ("samples", "sequence-length", "seed"):
        parser.add_argument(f"--{key}", type=int, metavar="N", help="as in a preset's [calibration]")
    parser.add_argument(
        "--weights-only", action="store_true", help="do not run the model: the weaker estimate"
    )
    parser.add_argument("--remeasure", action="store_true", help="replace the cached measurement")
    add_preset_arguments(parser)
    add_target_arguments(parser)
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from mqtui.fit.serving import has_target  # imports NumPy, which no other command needs
    from mqtui.jobs.fitting import run_fit

    budget = Budget(arguments.size_bytes, arguments.bits)
    options = FitOptions(
        schemes=_split(arguments.schemes),
        method=arguments.method,
        weights_only=arguments.weights_only,
        effort=arguments.effort,
    )
    base = _base(arguments)
    if budget == Budget() and not has_target(base):
        arguments.parser.error("one of the arguments --gpu --size --bits is required")
    revision = arguments.revision or (base.revision if base.model == arguments.source else None)
    checkpoint = open_checkpoint(arguments.source, revision).adapted(base.adapter, base.folder)
    require_no_errors(check_spelling(checkpoint.name))  # a preset could not name it
    machine = {key: getattr(arguments, key) for key in ("device", "backend", "trust_remote_code")}
    with progress_display() as emit:
        flow = run_fit(checkpoint, base, options, budget, emit, arguments.remeasure, **machine)
    plan, measurement = flow.best, flow.measurement
    reranked = flow.shortlist if len(flow.shortlist) > 1 else []
    problems = _problems(plan, measurement, budget.size_bytes)
    report(problems)
    if reranked:
        figures = ", ".join(f"{measurement.kl_of(own):.3g}" for own in reranked)
        say("note", f"{len(reranked)} plans were too close to call. This one had the least KL of {figures}.")
    if arguments.save is not None:
        save_new_preset(plan.preset, expand(arguments.save), arguments.force)
    if arguments.json:
        points = [point._asdict() for point in flow.fitter.frontier()]
        runs = [{"size_bytes": own.size_bytes, "kl": measurement.kl_of(own)} for own in reranked]
        print_json(
            plan_json(plan, problems) | _fit_json(plan, measurement) | {"frontier": points, "finalists": runs}
        )
    elif arguments.save is None:
        say("note", _outcome(plan, measurement))
        for line in serving_lines(plan.serving):
            say("note", line)
        print_file(preset_text(plan.preset))
    else:
        print_table(("Select", "Layers", "Scheme", ">Modules", ">Size"), _group_rows(plan))
        print_line(_outcome(plan, measurement), "bold")
        print_serving(plan.serving)
    return 0


def _split(words: list[str]) -> tuple[str, ...]:
    return tuple(part for word in words for part in word.split(",") if part.strip())


def _base(arguments: argparse.Namespace) -> Preset:
    """The base preset with the flags applied, and its paths made absolute."""
    base = rebased(load_preset(arguments.base), expand(".")) if arguments.base else Preset()
    table = preset_table(base)
    if arguments.keep_quantized is not None:
        table["decode_foreign"] = not arguments.keep_quantized
    if arguments.runtimes:
        table["runtimes"] = _split(arguments.runtimes)
    flags = {key: getattr(arguments, key) for key in ("data", "samples", "sequence_length", "seed")}
    calibration = table.get("calibration", {}) | {
        key: value for key, value in flags.items() if value is not None
    }
    if calibration.get("data", "").lower().endswith(CALIBRATION_SUFFIXES):
        calibration["data"] = str(expand(calibration["data"]))
    base = build_preset(table | {"calibration": calibration}, "mqtui fit")
    return base.model_copy(update={"serve": chosen_target(arguments, base.serve)})


def _problems(plan: Plan, measurement: Measurement, size_bytes: int | None) -> tuple[Problem, ...]:
    problems = [problem for problem in plan.problems if problem.severity != "note"]
    if measurement.predicts_kl:  # which has read the text
        problems = [problem for problem in problems if problem.code != "calibration-unused"]
    # The preset may be meant for another machine.
    problems += [replace(problem, severity="warning") for problem in check_machine(plan)]
    if measurement.caveat:
        problems.append(Problem("warning", measurement.caveat, code="weaker-estimate"))
    unmeasured = (entry for entry in plan.entries if entry.module.role == "vision" or entry.module.place.mtp)
    if spare_bytes := sum(entry.size_bytes for entry in unmeasured if not entry.scheme):
        message = (
            f"Vision towers and MTP blocks are not measured, and take {size_text(spare_bytes)} unquantized."
        )
        remedy = "To quantize them, give them a group in a base preset."
        problems.append(Problem("note", message, remedy, code="modules-not-measured", options=("base",)))
    if size_bytes and size_bytes >= plan.checkpoint.size_bytes:
        source = size_text(plan.checkpoint.size_bytes)
        message = f"The source, at {source}, already fits the budget as it is."
        problems.append(Problem("note", message, code="source-already-fits"))
    if plan.serving and plan.serving.gpu and not size_bytes:
        unquantized = resolve(plan.checkpoint, Preset(serve=plan.preset.serve))
        if unquantized.serving and unquantized.serving.fits:
            message = f"The source already fits {plan.serving.where} as it is."
            problems.append(Problem("note", message, code="source-already-fits"))
    return worst_first(problems)


def _group_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for index, group in enumerate(plan.preset.groups):
        entries = [entry for entry in plan.entries if entry.choice.group == index]
        scheme = group.target()
        label = scheme.label if scheme else str(group.format)
        yield ", ".join(group.select), group.layers or "all", label, *count_and_size(entries)


def _outcome(plan: Plan, measurement: Measurement) -> str:
    if not measurement.predicts_kl:
        return summary(plan)
    cost, rough = predict(plan, measurement)
    return f"{summary(plan)}; predicted KL {'roughly ' if rough else ''}{cost:.3g}"


def _fit_json(plan: Plan, measurement: Measurement) -> dict[str, Any]:
    cost, rough = predict(plan, measurement)
    return {
        "preset": preset_table(plan.preset),
        "estimate": "gradients" if measurement.predicts_kl else "weight error",
        "predicted_kl": cost if measurement.predicts_kl else None,
        "rough": rough,
    }
