"""Show what run would do with a model or a preset, from headers alone.

It takes the flags of run, and exits with 2 if run would refuse them, or with 1 if the result would not fit
the GPU or the memory.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mqtui.checkpoint.checkpoint import module_set_name, open_checkpoint
from mqtui.checkpoint.gguf.families import has_family
from mqtui.cli.console import print_json, print_line, print_problems, print_table, print_verdicts
from mqtui.cli.serving import (
    add_runtimes_argument,
    add_target_arguments,
    print_serving,
    print_usage,
    targeted,
)
from mqtui.cli.smoke import add_device_arguments
from mqtui.errors import InputError, JobError, Problem, errors_in, worst_first
from mqtui.fit.budget import Budget, parse_size
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.recommend import Recommendation, recommend
from mqtui.plan.container_checks import check_container
from mqtui.plan.cost import check_machine, cost_of, method_text
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.reports import plan_json, source_json, stored_serve_json
from mqtui.plan.usage import planned_usage, stored_usage
from mqtui.preset.files import bundled_presets, load_preset, names_model, preset_table, usual_presets
from mqtui.preset.model import UNNAMED, Preset, Serve
from mqtui.preset.overrides import key_of, overridden
from mqtui.runtimes.verdicts import judge_stored
from mqtui.text import fold, shell_text, size_text, template

ADVICE = "Give MODEL, with --container gguf for a GGUF file, or else PRESET --model MODEL."
_FOR_A_LAPTOP = "For a file that runs in llama.cpp, Ollama or LM Studio, add --container gguf."
_KEYS_WITH_FLAGS = ("model", "revision", "output", "container", "runtimes")
_RECIPE_KEYS = ("group", "exclude", "kv_cache", "calibration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "preset",
        metavar="MODEL|PRESET",
        help="a model (a Hub id or URL, a folder, a .safetensors file) or a preset (a name, a TOML file)",
    )
    parser.add_argument("--model", metavar="SOURCE", help="the model for a preset")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument(
        "--size",
        dest="size_bytes",
        type=parse_size,
        metavar="BYTES",
        help="for a model: the best that fits in this size, such as 5GB",
    )
    parser.add_argument("--method", help="auto (default), guided, gptq, awq, imatrix, or mse: the quickest")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one key of the preset: calibration.samples=64, group.2.method=gptq; KEY= removes it",
    )
    parser.add_argument(
        "--exclude", action="extend", nargs="+", default=[], metavar="SELECTOR", help="do not quantize these"
    )
    add_runtimes_argument(parser)
    add_job_arguments(parser)
    add_target_arguments(parser)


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


def chosen_plan(arguments: argparse.Namespace) -> Recommendation:
    """The plan of the preset that is named, or else the one that is recommended for the model."""
    keys = set(map(key_of, arguments.set))
    for key in keys & {*_KEYS_WITH_FLAGS, *(f"serve.{key}" for key in Serve.model_fields)}:
        if getattr(arguments, flag := key.removeprefix("serve."), None) not in (None, []):
            raise InputError(f"Both --set {key} and --{flag} are given.", "Leave one out.", code="usage")
    if arguments.model is not None or not names_model(arguments.preset):
        return _from_preset(load_preset(arguments.preset), arguments.model, arguments)
    tables = {key.partition(".")[0] for key in keys}
    if "model" in keys:
        raise InputError("Both a model and --set model are given.", "Leave one out.", code="usage")
    settings = [setting for setting in arguments.set if key_of(setting).partition(".")[0] != "group"]
    base = targeted(overridden(Preset(), settings, arguments.exclude), arguments)
    if "group" in tables:
        usual = load_preset(bundled_presets()[usual_presets(base.container).recommended])
        usual = usual.model_copy(update={"label": UNNAMED, "folder": Path()})
        return _from_preset(usual, arguments.preset, arguments)
    checkpoint = open_checkpoint(arguments.preset, arguments.revision or base.revision)
    machine = {key: getattr(arguments, key) for key in ("device", "backend", "trust_remote_code")}
    chosen = recommend(checkpoint, base, Budget(arguments.size_bytes), arguments.method, **machine)
    is_aimed = arguments.container or base.serve or arguments.runtimes or base.container != Preset().container
    if chosen.is_needed and not (is_aimed or chosen.plan.machine.gpu) and has_family(checkpoint.config):
        chosen = chosen._replace(reason=f"{chosen.reason} {_FOR_A_LAPTOP}")
    if chosen.is_fitted or not (arguments.exclude or tables.intersection(_RECIPE_KEYS)):
        return chosen
    changed = chosen.plan.preset.model_copy(update={"label": UNNAMED})
    return chosen._replace(plan=replace(chosen.plan, preset=changed))


def _from_preset(preset: Preset, model: str | None, arguments: argparse.Namespace) -> Recommendation:
    if arguments.size_bytes:
        remedy = "Give the model alone, or keep the preset's groups with `mqtui fit MODEL --base PRESET`."
        raise InputError("--size chooses the groups, so it takes no preset's.", remedy, code="usage")
    if model not in (None, preset.model):
        preset = preset.model_copy(update={"revision": None})  # it belongs to the preset's own model
    method = [f"group.method={arguments.method}"] if arguments.method else []
    preset = overridden(preset, [*method, *arguments.set], arguments.exclude)
    if method and preset.label != UNNAMED:
        preset = preset.model_copy(update={"label": f"{preset.label}-{arguments.method.strip().lower()}"})
    return Recommendation(make_plan(targeted(preset, arguments), model, arguments.revision), "")


def make_plan(preset: Preset, model: str | None = None, revision: str | None = None) -> Plan:
    """A model from the command line starts at the current folder."""
    if (source := preset.model if model is None else model) is None:
        raise InputError(
            "The preset names no model.",
            'Add --model SOURCE, or model = "org/name" at its top.',
            code="no-model",
        )
    folder = preset.folder if model is None else Path()
    checkpoint = open_checkpoint(source, revision or preset.revision, folder=folder)
    return resolve(checkpoint.adapted(preset.adapter, preset.folder), preset)


def execute(arguments: argparse.Namespace) -> int:
    chosen = chosen_plan(arguments)
    return show_plan(chosen, arguments) if chosen.is_needed else show_not_needed(chosen, arguments)


def summary(plan: Plan) -> str:
    sizes = f"{size_text(plan.checkpoint.size_bytes)} → {size_text(plan.size_bytes)}"
    overall, quantized = f"{plan.bits_per_weight:.2f}", plan.quantized_bits_per_weight
    if quantized is None or f"{quantized:.2f}" == overall:
        return f"{sizes}, {overall} bits per weight"
    return f"{sizes}, {quantized:.2f} bits per quantized weight ({overall} overall)"


def show_not_needed(chosen: Recommendation, arguments: argparse.Namespace) -> int:
    checkpoint, preset = chosen.plan.checkpoint, chosen.plan.preset
    serving = judge_stored(checkpoint, preset.serve)[0] if preset.serve else None
    if arguments.json:
        serve = stored_serve_json(checkpoint, serving, arguments.revision)
        facts = {"status": "not needed", "reason": chosen.reason, "source": source_json(checkpoint)}
        print_json(facts | {"serve": serve})
        return 0
    print_line(f"{chosen.reason} Nothing is written.", "bold")
    is_foreign = checkpoint.declared.is_foreign and not serving
    anyway = "repack" if is_foreign else usual_presets(preset.container).recommended
    command = shell_text(["mqtui", "run", anyway, "--model", arguments.preset])
    print_line(f"To {'convert it' if is_foreign else 'quantize it anyway'}: {command}")
    print_serving(serving)
    print_usage(stored_usage(checkpoint, preset, arguments.revision))
    return 0


def show_plan(chosen: Recommendation, arguments: argparse.Namespace, *, runs_here: bool = True) -> int:
    """It has the job's own problems. Unless it `runs_here`, the device, disk and output folder only warn."""
    request = QuantizeRequest.of(chosen.plan, **vars(arguments))
    plan = request.recipe.plan
    fitting = chosen.fit.preflight() if chosen.fit else chosen.notes
    problems = worst_first([*request.preflight(), *fitting, *_check_device(request)])
    if not runs_here:
        own = (*plan.problems, *check_machine(plan))
        problems = worst_first(
            replace(found, severity="warning") if found.severity == "error" and found not in own else found
            for found in problems
        )
    if arguments.json:
        facts = plan_json(plan, problems, str(request.output), request.smoke)
        print_json(facts | {"preset": preset_table(plan.pinned), "measures_first": bool(chosen.fit)})
    else:
        _print_plan(chosen._replace(plan=plan), problems, request)
    if errors_in(problems):
        return InputError.exit_code
    return JobError.exit_code if plan.serving and plan.serving.fits is False else 0


def _check_device(request: QuantizeRequest) -> tuple[Problem, ...]:
    """Only torch knows the devices. It takes seconds to import, so it is asked only about an unusual one."""
    if {request.device, request.backend} <= {"auto", "cpu"}:
        return ()
    from mqtui.engine.hardware.devices import usable_devices

    try:
        usable_devices(request.device, request.backend)
    except InputError as error:
        return error.problems
    return ()


def _print_plan(chosen: Recommendation, problems: tuple[Problem, ...], request: QuantizeRequest) -> None:
    plan = chosen.plan
    print_line(plan.checkpoint.name, "bold")
    unheld = check_container(plan.checkpoint, plan.preset, plan.container, plan.entries)
    if plan.checkpoint.source_problems or errors_in(unheld):  # the tables would describe no possible file
        print_problems(errors_in(problems))
        return
    if chosen.reason:
        print_line(chosen.reason + " This plan is the nearest without measuring." * bool(chosen.fit))
    print_line(summary(plan))
    if not errors_in(plan.problems):
        print_line(method_text(plan, smoke=request.smoke))
        print_line(f"On this machine: {cost_of(plan, smoke=request.smoke).text}")
    print()
    print_table(("Modules", ">Count", "Stored", "Planned", "Group", ">Before", ">After"), _rows(plan))
    print_table(("Planned", ">Modules", ">Size"), _totals(plan))
    print_verdicts(plan.named_verdicts, with_reasons=False)
    print_problems(problems)
    print_serving(plan.serving)
    if not (errors_in(problems) or chosen.fit):  # the fitted plan may load in other runtimes
        print_usage(planned_usage(plan, str(request.output)))


def _planned(entry: ModulePlan) -> str:
    if entry.repacked:
        return f"{entry.label} (repack)"
    if entry.action == "keep":
        if entry.is_left_out or (entry.tensors and entry.label != entry.module.label):
            return entry.label
        return "keep" if entry.tensors else f"{entry.label} (tied)" if entry.scheme else "tied"
    return f"{entry.label} ({'transcode' if entry.transcoded else entry.how or entry.action})"


def _rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    folded: dict[tuple[str, ...], list[ModulePlan]] = defaultdict(list)
    for entry in plan.entries:
        group = entry.choice.group
        decided = "excluded" if entry.choice.excluded_by else ""
        if group is not None:
            decided = f"{group + 1} {plan.preset.groups[group].name or ''}"
        if entry.module.kind == "other" and not entry.scheme:
            folded["", "", "keep", ""].append(entry)
        else:
            folded[template(entry.module.name), entry.module.label, _planned(entry), decided].append(entry)
    for (name, *labels), entries in sorted(folded.items(), key=lambda row: not row[0][0]):
        names = (module_set_name(entry.modules) for entry in entries)
        count, after = count_and_size(entries)
        before = size_text(sum(entry.source_bytes for entry in entries))
        yield fold(names)[0] if name else "(norms and other tensors)", count, *labels, before, after


def _totals(plan: Plan) -> list[tuple[str, ...]]:
    by_label: dict[str, list[ModulePlan]] = defaultdict(list)
    for entry in plan.entries:
        if entry.tensor_count:
            by_label[f"{entry.label} {entry.how}".rstrip() if entry.scheme else "unquantized"].append(entry)
    return [(label, *count_and_size(entries)) for label, entries in by_label.items()]


def count_and_size(entries: list[ModulePlan]) -> tuple[str, str]:
    count = sum(len(entry.modules) for entry in entries)
    return f"{count:,}", size_text(sum(entry.size_bytes for entry in entries))
