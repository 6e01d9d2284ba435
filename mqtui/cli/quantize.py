"""Build a preset from flags, and run it.

It does not calibrate unless it is asked to: --method auto gives the best result.

Mixed form, where each --select is a group with its own settings and the last match wins:
  --select moe=int4 activation-bits=16 strategy=group group-size=32
  --select attention=int8 activation-bits=8 strategy=channel scale-dtype=fp32

Homogeneous form, where all the selections share the flags:
  --select moe --select attention --bits 4 --activation-bits 16 --strategy group --group-size 32
"""

import argparse
import os
from pathlib import Path
from typing import Any

from mqtui.cli.console import say
from mqtui.cli.plan import add_job_arguments, make_plan, show_plan
from mqtui.cli.run import run_plan
from mqtui.cli.serving import add_runtimes_argument, add_target_arguments, targeted
from mqtui.errors import InputError, errors_in, require_no_errors
from mqtui.formats.ggml import GGUF
from mqtui.formats.registry import FORMATS
from mqtui.formats.schemes import SHORTHANDS
from mqtui.jobs.recommend import Recommendation
from mqtui.plan.destination import check_spelling
from mqtui.preset.fields import respelled
from mqtui.preset.files import build_preset, load_preset, preset_text, rebased, save_preset
from mqtui.preset.methods import UNCALIBRATED
from mqtui.preset.model import UNQUANTIZED, Preset, expand

ADVICE = "`mqtui run MODEL` needs no other flag, and takes the recommended preset."
_SCHEME_FLAGS = ("bits", "format", "scheme", "activation_bits", "strategy", "group_size", "scale_dtype")
_GGML_BY_BITS = {4: "Q4_K", 8: "Q8_0"}
_TUNING_FLAGS = ("transform", "method", "n_candidates")
"""These change no scheme, so in the mixed form they are every clause's defaults."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input", dest="model", required=True, metavar="SOURCE", help="a Hub id or URL, a folder or a file"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument(
        "--select", required=True, action="append", nargs="+", metavar=("SELECTOR[=FORMAT]", "KEY=VALUE")
    )
    parser.add_argument("--exclude", action="extend", nargs="+", default=[], metavar="SELECTOR")
    parser.add_argument(
        "--bits", type=int, choices=(4, 8), help="short for --format int4 or int8; in gguf, Q4_K or Q8_0"
    )
    for key in (*_SCHEME_FLAGS[1:], *_TUNING_FLAGS):
        parser.add_argument(_flag(key), help=f"as {key} in a preset's group")
    parser.add_argument("--chunk-size", help="has no effect")
    parser.add_argument("--kv-cache", metavar="fp8")
    parser.add_argument("--adapter", metavar="SOURCE", help="a PEFT adapter to merge on the way")
    add_preset_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the plan and stop")
    parser.add_argument("--save", metavar="PRESET", help="write the preset to this TOML file")
    add_job_arguments(parser)
    add_target_arguments(parser)


def add_preset_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of both commands that make a preset."""
    add_runtimes_argument(parser)
    parser.add_argument(
        "--calibration-data", dest="data", metavar="DATA", help="self, a file or a Hub data set"
    )
    parser.add_argument(
        "--keep-quantized",
        action=argparse.BooleanOptionalAction,
        help="repack the unselected modules that another tool quantized (default), or decode them to BF16",
    )


def execute(arguments: argparse.Namespace) -> int:
    for path in filter(None, (arguments.model, arguments.output)):
        require_no_errors(check_spelling(path))  # a preset could not name it
    if arguments.chunk_size:
        say("warning", "--chunk-size has no effect: the engine chooses how much to process at a time.")
    preset = preset_from_flags(arguments)
    plan = make_plan(preset)
    if arguments.save and not errors_in(plan.problems):
        save_new_preset(preset, expand(arguments.save), arguments.force)
    if arguments.dry_run:
        return show_plan(Recommendation(plan, ""), arguments, runs_here=False)
    return run_plan(plan, arguments)


def save_new_preset(preset: Preset, path: Path, force: bool, text: str | None = None) -> None:
    content = (text or preset_text(rebased(preset, Path(os.path.realpath(path)).parent))).encode()
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content):
        if not (path.is_file() and _is_preset(path)):
            cause = f"{path} exists and is not a preset, so it is never replaced."
            raise InputError(cause, "Choose another name.", code="file-in-the-way", where=str(path))
        if not force:
            cause, remedy = f"{path} exists and holds another preset.", "Choose another name, or add --force."
            raise InputError(cause, remedy, code="preset-exists", where=str(path))
    save_preset(preset, path, text)
    say("note", f"Saved the preset as {path}.")


def _is_preset(path: Path) -> bool:
    try:
        load_preset(path)
    except InputError:
        return path.suffix.lower() == ".toml"
    return True


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def preset_from_flags(arguments: argparse.Namespace) -> Preset:
    def given(keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}

    scheme, tuning = given(_SCHEME_FLAGS), {"method": UNCALIBRATED} | given(_TUNING_FLAGS)
    clauses = [words for words in arguments.select if _is_clause(words[0])]
    if clauses and (scheme or len(clauses) < len(arguments.select)):
        plain = [f"--select {words[0]}" for words in arguments.select if words not in clauses]
        raise InputError(
            f"--select {clauses[0][0]} is the mixed form, which cannot be combined with "
            f"{', '.join([*plain, *map(_flag, scheme)])}.",
            "Give each --select its own settings, or none.",
            code="usage",
        )
    container = targeted(Preset(), arguments).container
    groups = [_clause(words) for words in clauses] or [_homogeneous(arguments.select, scheme, container)]
    groups = [own if str(own.get("format")).lower() in UNQUANTIZED else tuning | own for own in groups]
    table = given(("model", "revision", "adapter", "output", "kv_cache", "exclude"))
    table |= {"decode_foreign": arguments.keep_quantized is False, "group": groups}
    if arguments.data:
        table["calibration"] = {"data": arguments.data}
    return targeted(build_preset(table, "--select"), arguments)


def _is_clause(word: str) -> bool:
    """`re:(?=x)y` holds an equals sign too, but no format after it."""
    _, equals, value = word.rpartition("=")
    return bool(equals) and (not word.startswith("re:") or value.replace("_", "").isalnum())


def _clause(words: list[str]) -> dict[str, Any]:
    selector, _, format = words[0].rpartition("=")
    group: dict[str, Any] = {
        "select": [selector],
        "scheme" if _is_shorthand(format, words) else "format": format,
    }
    for word in words[1:]:
        key, equals, value = word.partition("=")
        key = respelled(key)
        if not equals or key in group:
            fault = "is given twice" if equals else "is not KEY=VALUE"
            raise InputError(
                f"In --select {words[0]}, {word!r} {fault}.",
                "Each selector takes its own --select.",
                code="usage",
            )
        group[key] = value
    return group


def _is_shorthand(format: str, words: list[str]) -> bool:
    """FP8, NVFP4 and MXFP4 name both a format and a scheme; a scheme is in capitals and alone."""
    spelled_out = any(word.lower().startswith("activation") for word in words[1:])
    ambiguous = format.lower() in FORMATS
    return format.upper() in SHORTHANDS and not (ambiguous and (spelled_out or not format.isupper()))


def _homogeneous(selections: list[list[str]], flags: dict[str, Any], container: str) -> dict[str, Any]:
    selectors = [word for words in selections for word in words]
    if stray := next(filter(_is_clause, selectors), None):
        raise InputError(
            f"{stray} needs the mixed form.", f"Write --select {selectors[0]}=FORMAT {stray}.", code="usage"
        )
    if "bits" in flags and flags.keys() & {"format", "scheme"}:
        raise InputError(
            "--bits is short for --format int4 or int8.",
            "Give only one of --bits, --format and --scheme.",
            code="usage",
        )
    if flags.keys() & {"format", "scheme"}:
        return {"select": selectors} | flags
    bits = flags.pop("bits", 4)
    return {"select": selectors, "format": _GGML_BY_BITS[bits] if container == GGUF else f"int{bits}"} | flags
