"""Show what a preset would do, from headers alone."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mqtui.checkpoint.checkpoint import module_set_name, open_checkpoint
from mqtui.checkpoint.side_files import SideFiles
from mqtui.cli.console import print_json, print_line, print_problems, print_table, print_verdicts
from mqtui.cli.serving import add_target_arguments, chosen_target, print_serving, print_usage
from mqtui.errors import InputError, errors_in, worst_first
from mqtui.plan.cost import check_machine, cost_of
from mqtui.plan.destination import output_path
from mqtui.plan.entries import ModulePlan
from mqtui.plan.plan import Plan, resolve
from mqtui.plan.reports import plan_json
from mqtui.plan.usage import planned_usage
from mqtui.preset.files import load_preset
from mqtui.preset.model import Preset, Serve
from mqtui.preset.overrides import key_of, overridden
from mqtui.text import counted, fold, size_text, template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", metavar="PRESET", help="a TOML file, or the name of a bundled preset")
    parser.add_argument("--model", metavar="SOURCE", help="a Hub id or URL, a folder or a .safetensors file")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one key of the preset: calibration.samples=64, group.2.method=gptq; KEY= removes it",
    )
    parser.add_argument(
        "--exclude", action="extend", nargs="+", default=[], metavar="SELECTOR", help="leave these alone too"
    )
    add_target_arguments(parser)


def _chosen_preset(arguments: argparse.Namespace) -> Preset:
    keys = set(map(key_of, arguments.set))
    for key in keys & {"model", "revision", "output", *(f"serve.{key}" for key in Serve.model_fields)}:
        if getattr(arguments, flag := key.removeprefix("serve."), None) is not None:
            raise InputError(f"Both --set {key} and --{flag} are given.", "Leave one out.", code="usage")
    preset = load_preset(arguments.preset)
    if arguments.model not in (None, preset.model):
        preset = preset.model_copy(update={"revision": None})  # it belongs to the preset's own model
    preset = overridden(preset, arguments.set, arguments.exclude)
    return preset.model_copy(update={"serve": chosen_target(arguments, preset.serve)})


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


def chosen_plan(arguments: argparse.Namespace) -> Plan:
    return make_plan(_chosen_preset(arguments), arguments.model, arguments.revision)


def execute(arguments: argparse.Namespace) -> int:
    return show_plan(chosen_plan(arguments), arguments.json)


def summary(plan: Plan) -> str:
    sizes = f"{size_text(plan.checkpoint.size_bytes)} → {size_text(plan.size_bytes)}"
    tensors = counted(sum(len(shard.listed) for shard in plan.shards), "tensor")
    shards = counted(len(plan.shards), "shard")
    return f"{sizes}, {plan.bits_per_weight:.2f} bits per weight, {tensors} in {shards}"


def show_plan(plan: Plan, as_json: bool) -> int:
    files = SideFiles(plan.checkpoint, plan.preset.extra_files)
    problems = worst_first([*plan.problems, *files.problems(), *check_machine(plan)])
    if as_json:
        print_json(plan_json(plan, problems))
    else:
        print_line(plan.checkpoint.name, "bold")
        print_line(summary(plan))
        if not errors_in(plan.problems):
            print_line(f"On this machine: {cost_of(plan).text}")
        print()
        print_table(("Modules", ">Count", "Stored", "Planned", "Group", ">Before", ">After"), _rows(plan))
        print_table(("Planned", ">Modules", ">Size"), _totals(plan))
        print_verdicts(plan.verdicts, with_reasons=False)
        print_problems(problems)
        print_serving(plan.serving)
        if not errors_in(problems):
            print_usage(planned_usage(plan, str(output_path(plan))))
    return InputError.exit_code if errors_in(problems) else 0


def _planned(entry: ModulePlan) -> str:
    if entry.repacked:
        return f"{entry.label} (repack)"
    if entry.action == "keep":
        return "keep" if entry.tensor_count else "tied"
    how = " + ".join(filter(None, (entry.transform, entry.rounding))) or entry.action
    return f"{entry.label} ({'transcode' if entry.transcoded else how})"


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
            by_label[entry.label if entry.scheme else "unquantized"].append(entry)
    return [(label, *count_and_size(entries)) for label, entries in by_label.items()]


def count_and_size(entries: list[ModulePlan]) -> tuple[str, str]:
    count = sum(len(entry.modules) for entry in entries)
    return f"{count:,}", size_text(sum(entry.size_bytes for entry in entries))
