"""Presets as TOML files: find, read, explain mistakes, write."""

import os
import re
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mqtui.atomic import write_atomically
from mqtui.errors import InputError, Problem
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.formats.ggml import GGUF
from mqtui.locations import presets_folder
from mqtui.preset.migration import migrated
from mqtui.preset.model import PRESET_VERSION, Preset, expand
from mqtui.text import did_you_mean, excerpt, one_line


class UsualPresets(NamedTuple):
    """The bundled presets that are offered, in one container, for a model that is given alone."""

    recommended: str
    lossless: str
    narrower: tuple[str, ...]
    """Those below the lossless one, largest first."""


USUAL = {
    COMPRESSED_TENSORS: UsualPresets("int4", "w8a16", ("int6", "int5", "int4", "int3")),
    GGUF: UsualPresets(
        "gguf-q4", "gguf-q8", ("gguf-q6", "gguf-q5", "gguf-q4", "gguf-iq4", "gguf-q3", "gguf-q2")
    ),
}
GOALS = {
    "Save memory": ("int4", "w4a16", "int5", "int6", "w8a16", "int3", "nvfp4a16", "mxfp4a16"),
    "GGUF, for a laptop: llama.cpp, Ollama, LM Studio": (
        "gguf-q4",
        "gguf-iq4",
        "gguf-q5",
        "gguf-q6",
        "gguf-q8",
        "gguf-q3",
        "gguf-q2",
    ),
    "Serve faster": ("fp8", "w8a8", "nvfp4", "fp8-block", "fp8-dynamic"),
    "Name the method": ("gptq", "awq", "w4a16-gptq", "w4a16-imatrix"),
    "Mix schemes": (
        "mlp-int4-attention-w8a8",
        "moe-int4-attention-w8a8",
        "awq-fp8",
        "nvfp4-fp8",
        "smollm2-mixed",
    ),
    "Convert": ("bf16", "repack"),
}
"""Every bundled preset, in the order that lists show them."""
MAX_PRESET_BYTES = 4_000_000
MAX_MISTAKES = 20
_NO_BREAK_SPACES = dict.fromkeys((0xA0, 0x2007, 0x202F), " ")
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z][a-z]+ )")
_MODEL_SUFFIXES = (".safetensors", ".json", ".gguf", ".bin")
_ADVICE = {
    "missing": "this key is required. Add it to the table",
    "tuple_type": "a list is needed here. For groups, write [[group]] with double brackets",
    "model_type": "a table of keys is needed here. Write them under a [heading]",
    "int_parsing": "this is not a whole number. Write digits only",
    "too_short": "the list is empty. Add an entry or remove the key",
}


def bundled_presets() -> dict[str, Path]:
    folder = Path(str(files("mqtui_presets")))
    return {name: folder / f"{name}.toml" for names in GOALS.values() for name in names}


def usual_presets(container: str) -> UsualPresets:
    """A plan refuses an unknown container, which gets the default one's until then."""
    return USUAL.get(container, USUAL[COMPRESSED_TENSORS])


def user_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(presets_folder().glob("*.toml"))}


def names_model(text: str) -> bool:
    """Whether the text names a model rather than a preset. A preset's name wins over a folder's."""
    path = expand(text)
    if text.lower().endswith(".toml") or {text, text.lower()} & (bundled_presets() | user_presets()).keys():
        return False
    if os.path.isfile(path):  # noqa: PTH113
        return path.suffix.lower() in _MODEL_SUFFIXES
    return "/" in text or os.path.isdir(path)  # noqa: PTH112


def find_preset(name: str | Path) -> Path:
    """A preset file, or one of the user's or the bundled presets by its name."""
    path = expand(name)
    if os.path.isfile(path):  # noqa: PTH113  (unlike pathlib, it takes a name too long for a file)
        return path
    named = bundled_presets() | user_presets()
    if found := named.get(str(name)) or named.get(str(name).lower()):
        return found
    raise InputError(
        f"{name} is not a preset's file or name.",
        _gguf_advice(str(name))
        or f"{did_you_mean(path.stem, named)} A model is given as org/name, or as a folder. "
        f"The presets are: {', '.join(named)}.".lstrip(),
        code="preset-not-found",
        where=str(name),
    )


def _gguf_advice(name: str) -> str:
    """For `gguf`, and for llama-quantize's names such as Q4_K_M."""
    if not (found := re.fullmatch(r"gguf|(?:gguf-|ud-)?(i?)q(\d)[\w-]*", name.lower())):
        return ""
    usual = USUAL[GGUF]
    known = (usual.lossless, *usual.narrower)
    near = (f"gguf-{found[1]}q{found[2]}", f"gguf-q{found[2]}", "gguf-q2" if found[2] == "1" else "")
    nearest = next((own for own in near if own in known), usual.recommended)
    return f"The nearest is {nearest}. The GGUF presets are: {', '.join(known)}."


def preset_description(path: Path) -> str:
    """A preset describes itself in a comment on its first line."""
    first = ""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as stream:
        first = stream.readline(300)
    return first.lstrip("#").strip() if first.startswith("#") else ""


def load_preset(name: str | Path) -> Preset:
    path = find_preset(name)
    unreadable = partial(InputError, code="preset-unreadable", where=str(path))
    try:
        if path.stat().st_size > MAX_PRESET_BYTES:
            raise unreadable(f"{path} is over the {MAX_PRESET_BYTES:,}-byte limit.", "Is it a preset?")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise unreadable(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        raise unreadable(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from None
    return parse_preset(text, str(path)).model_copy(update={"label": path.stem, "folder": path.parent})


def parse_preset(text: str, origin: str = "preset") -> Preset:
    return build_preset(parse_toml(text, origin), origin)


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    not_toml = partial(InputError, code="preset-not-toml", where=origin)
    try:
        table = tomli.loads(text)  # unlike tomllib, it limits the parts of a key, which take quadratic time
        repr(table)  # refuses an integer that is too long to print, as tomli does for decimal ones
    except RecursionError:
        raise not_toml(
            f"{origin} nests keys or lists too deeply.", "A preset has two levels. Is it one?"
        ) from None
    except ValueError as error:
        if (spaced := text.translate(_NO_BREAK_SPACES)) != text:  # it was pasted from a web page
            return parse_toml(spaced, origin)
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip(" \t\r")[:200] if found else ""
        remedy = (
            "Text needs straight quotes, text with backslashes 'single quotes', and each group [[group]]."
        )
        if line.startswith("```"):
            remedy = "Remove the Markdown fences around it."
        if hidden := next(
            (character for character in line if not character.isprintable() and character != "\t"), None
        ):
            remedy = f"Retype that line: it holds the invisible character U+{ord(hidden):04X}."
        fault = str(error).partition("; use sys.")[0]
        raise not_toml(f"{origin} is not valid TOML: {fault}.\n  {one_line(line)}\n", remedy) from None
    return table


def build_preset(table: dict[str, Any], origin: str = "preset") -> Preset:
    """Migrate and validate a table shaped like the TOML file. Its mistakes are reported together."""
    try:
        return Preset.model_validate(migrated(table, origin))
    except ValidationError as error:
        # A list whose only entry is faulty is also reported as too short, which would mislead.
        mistakes = [found for found in error.errors() if found["type"] != "too_short" or not found["input"]]
        raise InputError.of(_problem(mistake, origin) for mistake in mistakes[:MAX_MISTAKES]) from None


def _place(mistake: ErrorDetails) -> str:
    """`group 2: key`, or as much of it as the mistake has."""
    location = list(mistake["loc"])
    group = ""
    if len(location) > 1 and location[0] == "group":
        group, location = f"group {int(location[1]) + 1}", location[2:]
    key = ".".join(part for part in location if isinstance(part, str))
    return ": ".join(filter(None, (group, key)))


def _problem(mistake: ErrorDetails, origin: str) -> Problem:
    """`origin: group 2: key = value: what is wrong. What to do.`"""
    where = _place(mistake)
    if mistake["loc"] and mistake["loc"][:-1] != ("group",) and not isinstance(mistake["input"], dict):
        where += f" = {excerpt(mistake['input'])}"
    advice = _ADVICE.get(mistake["type"], mistake["msg"].removeprefix("Value error, "))
    fault, *remedy = _SENTENCE_END.split(advice if advice.endswith("?") else f"{advice}.", maxsplit=1)
    return Problem(
        "error",
        ": ".join(filter(None, (origin, where, fault))),
        remedy[0] if remedy else "Correct that value.",
        code="preset-invalid",
        where=_place(mistake) or origin,
    )


def preset_table(preset: Preset) -> dict[str, Any]:
    """The preset as `build_preset` takes it, without the keys that are at their defaults."""
    table = preset.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    if preset.has_default_runtimes:
        table.pop("runtimes", None)
    else:
        table["runtimes"] = list(preset.runtimes)
    return {"version": PRESET_VERSION} | table


def preset_text(preset: Preset) -> str:
    table = preset_table(preset)
    groups = table.pop("group", [])
    tables = {key: table.pop(key) for key in ("calibration", "smoke", "serve") if key in table}
    sections = [tomli_w.dumps(table), *(f"[[group]]\n{tomli_w.dumps(group)}" for group in groups)]
    sections += [tomli_w.dumps({key: value}) for key, value in tables.items() if value]
    return re.sub(r"= \[\n((?:    .*,\n)+)\]", _on_one_line, "\n".join(sections))


def _on_one_line(found: re.Match[str]) -> str:
    """tomli-w spreads every list over several lines, however short."""
    line = " ".join(entry.strip() for entry in found[1].split("\n")).strip().removesuffix(",")
    return f"= [{line}]" if len(line) < 90 else found[0]


def rebased(preset: Preset, folder: Path) -> Preset:
    """The same preset for a file in another folder: its relative paths become absolute."""
    if expand(folder) == expand(preset.folder):
        return preset
    update: dict[str, Any] = {"folder": folder}
    for key, source in (("model", preset.model), ("adapter", preset.adapter)):
        if source and preset.locate(source).exists():
            update[key] = str(preset.locate(source))
    if preset.output:
        update["output"] = str(preset.locate(preset.output))
    if data := preset.calibration_file:
        update["calibration"] = preset.calibration.model_copy(update={"data": str(data)})
    return preset.model_copy(update=update)


def save_preset(preset: Preset, path: Path, text: str | None = None) -> None:
    """Write the file in one step, so that a failure leaves any earlier one whole. `text` is its own TOML."""
    path = path.resolve()
    try:
        write_atomically(path, text or preset_text(rebased(preset, path.parent)))
    except OSError as error:
        cause = f"{path} cannot be written: {error.strerror}."
        raise InputError(cause, "Choose another path.", code="preset-not-saved", where=str(path)) from None
