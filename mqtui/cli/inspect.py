"""Show a checkpoint's modules and their stored schemes, from headers alone."""

import argparse
from collections import defaultdict
from dataclasses import replace

from mqtui.checkpoint.checkpoint import Checkpoint, ModuleSet, open_checkpoint
from mqtui.checkpoint.module import Module
from mqtui.cli.console import print_json, print_line, print_problems, print_table, print_verdicts
from mqtui.cli.serving import add_target_arguments, print_serving, print_usage, targeted
from mqtui.cli.verify import add_source_arguments
from mqtui.errors import InputError, errors_in, require_no_errors, worst_first
from mqtui.plan.options import OPTION_HEADINGS, Option, what_fits
from mqtui.plan.plan import resolve
from mqtui.plan.reports import stored_serve_json
from mqtui.plan.usage import stored_usage
from mqtui.preset.files import bundled_presets, load_preset, usual_presets
from mqtui.preset.model import Preset, Serve
from mqtui.preset.selectors import clean_selector
from mqtui.runtimes.verdicts import judge_stored
from mqtui.text import counted, did_you_mean, fold, natural_key, shell_text, size_text, template
from mqtui.verification.checks import verify
from mqtui.verification.reports import module_json, verification_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--module", metavar="NAME", help="a name, glob or re:REGEX: show its tensors and why its scheme"
    )
    add_target_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    base = targeted(Preset(), arguments)
    checkpoint = open_checkpoint(arguments.source, arguments.revision)
    if not (checkpoint.modules or arguments.json):  # nothing could be read, so there is nothing to show
        require_no_errors(checkpoint.file_problems)
    names = _named(checkpoint, arguments.module) if arguments.module else checkpoint.modules
    is_listed = arguments.json or arguments.module
    modules = [checkpoint.modules[name] for name in sorted(names, key=natural_key)] if is_listed else []
    verification, serving, options = verify(checkpoint, values=False), None, []
    needs_converting = not checkpoint.gguf and base.container != checkpoint.container
    if needs_converting:
        options = _conversions(checkpoint, base)
    elif base.serve:
        serving, verdicts = judge_stored(checkpoint, base.serve)
        if serving.gpu and not errors_in(serving.problems) and (arguments.json or not arguments.module):
            options = what_fits(checkpoint, base)
        problems = worst_first((*verification.problems, *serving.problems))
        verification = replace(verification, verdicts=verdicts, problems=problems)
    source = checkpoint.source
    revision = source.revision if arguments.revision or arguments.source.strip() != source.name else None
    if arguments.json:
        described = [module_json(checkpoint, module) for module in modules]
        fitting = {
            "serve": stored_serve_json(checkpoint, serving, revision),
            "options": [own._asdict() for own in options],
        }
        print_json(verification_json(checkpoint, verification) | {"modules": described} | fitting)
    elif arguments.module:
        for module in modules:
            _print_module(checkpoint, module)
        print_problems(serving.problems if serving else ())
    else:
        _print_tree(checkpoint)
        if not needs_converting:  # or else these are not the runtimes that were asked about
            print_verdicts(verification.verdicts, with_reasons=True)
        print_problems(verification.problems)
        print_serving(serving)
        if any(option.preset for option in options):
            _print_options(options, arguments)
        if (serving or checkpoint.gguf) and verification.ok and not checkpoint.adapter:
            print_usage(stored_usage(checkpoint, base, revision))
    return 0 if checkpoint.modules and not (serving and errors_in(serving.problems)) else InputError.exit_code


def _conversions(checkpoint: Checkpoint, base: Preset) -> list[Option]:
    """If no preset can be planned, the reason for that is raised."""
    if options := what_fits(checkpoint, base.model_copy(update={"serve": base.serve or Serve()})):
        return options
    usual = load_preset(bundled_presets()[usual_presets(base.container).recommended])
    resolve(checkpoint, usual.model_copy(update={"serve": base.serve})).require_sound()
    return []


def _print_options(options: list[Option], arguments: argparse.Namespace) -> None:
    print()
    preset, size, fits, context = OPTION_HEADINGS
    columns = 4 if arguments.gpu or arguments.memory else 2
    headings = (preset, f">{size}", fits, f">{context}")
    print_table(headings[:columns], (option.cells[:columns] for option in options))
    if options[0].fits is False or options[0].preset:
        words = ["mqtui", "run", arguments.source]
        for key in ("revision", "container", "memory", *Serve.model_fields):
            words += [f"--{key}", value] if (value := getattr(arguments, key)) else []
        if not (arguments.gpu or arguments.memory):
            print_line("To quantize it with the recommended preset:", "dim")
        elif any(option.fits is not False for option in options):
            print_line("To quantize it to the best that fits:", "dim")
        else:
            print_line("None of these fits. To look for a smaller mix of schemes that does:", "dim")
        print(shell_text(words))


def _named(checkpoint: Checkpoint, selector: str) -> set[str]:
    try:
        names = checkpoint.named_by(clean_selector(selector)) & checkpoint.modules.keys()
    except ValueError as error:
        raise InputError(
            f"--module: {error}.", "Give a name, a glob or re:REGEX.", code="bad-selector"
        ) from None
    if not names:
        hint = did_you_mean(selector, (module_set[0].name for module_set in checkpoint.module_sets))
        remedy = f"{hint} Without --module, all are listed.".lstrip()
        raise InputError(f"No module matches {selector!r}.", remedy, code="no-such-module")
    return names


def _print_module(checkpoint: Checkpoint, module: Module) -> None:
    print_line(module.name, "bold")
    print_line(f"{module.label}, {list(module.shape)}, role {module.role or 'none'}, layout {module.layout}")
    if checkpoint.gguf:
        names = (checkpoint.gguf.holders[tensor.name].name for tensor in module.tensors.values())
        print_line(f"In the file: {', '.join(names)}")
    if checkpoint.declared.method:
        print_line(f"Declared: {checkpoint.matching.explain(module.name)}")
    rows = [
        (tensor.name, tensor.dtype, str(list(tensor.shape)), tensor.file)
        for tensor in module.tensors.values()
    ]
    print_table(("Tensor", "Dtype", "Shape", "File"), rows)


def _print_tree(checkpoint: Checkpoint) -> None:
    tensors, shards = (
        counted(len(checkpoint.stored_tensors), "tensor"),
        counted(len(checkpoint.shards), "shard"),
    )
    form = "GGUF" if checkpoint.gguf else checkpoint.declared.method
    facts = (checkpoint.model_type, form, size_text(checkpoint.size_bytes))
    print_line(checkpoint.name, "bold")
    print_line(f"{', '.join(filter(None, facts))}, {tensors} in {shards}")
    print()
    folded: dict[tuple[str, ...], list[ModuleSet]] = defaultdict(list)
    by_label: dict[str, list[ModuleSet]] = defaultdict(list)
    for module_set in sorted(checkpoint.stored_sets, key=lambda module_set: natural_key(module_set[0].name)):
        module = module_set[0]
        role = module.role or ("" if module.kind == "other" else f"({module.kind})")
        folded[template(module.name), role, "×".join(map(str, module.shape)), module.label].append(module_set)
        by_label[module.label].append(module_set)
    rows = [
        (fold(module.name for module_set in own for module in module_set)[0], *labels, *_totals(own))
        for (_, *labels), own in folded.items()
    ]
    print_table(("Modules", "Role", "Shape", "Stored", ">Count", ">Size"), rows)
    print_table(("Stored", ">Modules", ">Size"), [(label, *_totals(own)) for label, own in by_label.items()])


def _totals(module_sets: list[ModuleSet]) -> tuple[str, str]:
    size_bytes = sum(module_set[0].size_bytes * len(module_set) for module_set in module_sets)
    return f"{sum(map(len, module_sets)):,}", size_text(size_bytes)
