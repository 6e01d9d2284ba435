"""The preset that gives each module the scheme that an llm-compressor recipe gives it."""

import re
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from mqtui.checkpoint.checkpoint import Checkpoint, module_sets_text
from mqtui.checkpoint.declared import Arguments, ConfigGroup
from mqtui.errors import InputError, Problem
from mqtui.formats.schemes import SHORTHANDS, Activations, Scheme, make_scheme
from mqtui.plan.derive import derive_preset, nearest_writable, scheme_keys
from mqtui.plan.selection import choose
from mqtui.preset.files import build_preset
from mqtui.preset.llm_compressor import RECIPE_FILE, Modifier, read_modifiers
from mqtui.preset.model import PRESET_VERSION, Preset
from mqtui.preset.selectors import REGEX_PREFIX, TARGET_PREFIX, regex_fault
from mqtui.text import did_you_mean, excerpt, names_text, one_line

_TUNING = {
    "QuantizationModifier": "",
    "GPTQModifier": "block_size dampening_frac actorder batched_quantization offload_hessians "
    "sequential_update sequential_targets quantize",
    "AWQModifier": "mappings duo_scaling n_grid offload_device sequential_targets max_chunk_memory",
    "IMatrixGatherer": "",
}
"""The modifiers that have an equal, with the settings that only tune their search or its use of memory."""
_BOOKKEEPING = {"group", "index", "start", "end", "update", "requires_calibration_data"}
_BOOKKEEPING |= {"bypass_divisibility_checks"}
_NO_EQUAL = {
    r"SmoothQuant|LogarithmicEqualization": "It moves the range of activations into the weights. AWQModifier "
    "is the nearest that mqtui has.",
    r"SparseGPT|Wanda|Pruning": "It prunes weights, which mqtui does not do.",
    r"SpinQuant|QuIP": "It rotates weights and activations, which mqtui does not do.",
    r"AutoRound|QAD|Distillation": 'It trains. Write GPTQModifier, then set method = "guided" in the preset.',
}
_METHODS = {
    **dict.fromkeys(("minmax", "memoryless_minmax", "static_minmax"), "rtn"),
    **dict.fromkeys(("mse", "memoryless_mse", "nvfp4_expanded_mse", "fouroversix"), "mse"),
    **dict.fromkeys(("imatrix_mse", "nvfp4_expanded_imatrix"), "imatrix"),
}
"""By the observer of the weights."""
_CLASS = re.compile(r"[A-Z]\w*[a-z]\w*")
_TAKEN_CLASS = re.compile(r"Linear|Embedding|\w+Router")
_FP8_CACHE = Activations(8, "float", "tensor", dynamic=False)
_REORDERING = ("group", "dynamic", True)

Keys = dict[str, Any]
Targets = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Settings(BaseModel):
    """What every modifier that quantizes takes, with llm-compressor's defaults."""

    targets: Targets = ["Linear"]
    ignore: Targets = []
    scheme: str | dict[str, Targets] | None = None
    config_groups: dict[str, ConfigGroup | list[str]] = {}
    kv_cache_scheme: Arguments | None = None
    observer: dict[str, str] = {}
    weight_observer: str | None = None
    input_observer: str | None = None
    output_observer: str | None = None


def import_recipe(path: Path, origin: str) -> tuple[Preset, list[Problem]]:
    """Refuses all that has no equal at once. The problems that it returns are notes."""
    importer, errors = _Importer(origin), list[Problem]()
    for modifier in read_modifiers(path, origin):
        try:
            importer.add(modifier)
        except InputError as error:
            errors += error.problems
    if errors:
        raise InputError.of(errors)
    return importer.finish()


def preset_of(checkpoint: Checkpoint) -> tuple[Preset, list[Problem]]:
    """From a quantized checkpoint's recipe if that accounts for its schemes, or else from its headers.

    llm-compressor saves only the last of several modifiers of one kind, so a saved recipe may fall short.
    """
    if RECIPE_FILE not in checkpoint.source.files:
        return derive_preset(checkpoint)
    try:
        preset, problems = import_recipe(checkpoint.source.fetch(RECIPE_FILE), RECIPE_FILE)
        schemes = {None: None} | {index: group.target() for index, group in enumerate(preset.groups)}
        choices, _ = choose(checkpoint, preset)
    except InputError as error:
        cause = " ".join(problem.cause for problem in error.problems)
    else:
        unlike = [own for own, choice in choices if own[0].scheme != schemes[choice.group]]
        if not unlike or not checkpoint.declared.groups:
            return preset, problems
        cause = f"{RECIPE_FILE} does not give {module_sets_text(unlike)} the scheme that is stored."
    preset, problems = derive_preset(checkpoint)
    cause += " So the preset has only the stored schemes, and nothing from the recipe."
    return preset, [Problem("warning", cause, code="recipe-not-used", where=RECIPE_FILE), *problems]


class _Importer:
    def __init__(self, origin: str) -> None:
        self._origin, self._modifier = origin, ""
        self._groups: list[Keys] = []
        self._has_cache = self._awq_precedes = False
        self._dropped: list[str] = []
        self._notes: list[Problem] = []

    def add(self, modifier: Modifier) -> None:
        name = self._modifier = modifier.name
        settings = self._validated(modifier)
        if settings.scheme and settings.config_groups:
            raise self._refusal("has both scheme and config_groups", "Remove one of them.")
        if name == "IMatrixGatherer":  # it only measures for a later modifier's observer
            return
        if cache := settings.kv_cache_scheme:
            self._require_known(cache, "kv_cache_scheme")
            if cache.activations() != _FP8_CACHE:
                raise self._no_equal(
                    f"kv_cache_scheme {_described(cache)}", "mqtui has static per-tensor FP8."
                )
            self._has_cache = True
        if settings.scheme or settings.config_groups:
            self._add_groups(settings)
        elif name == "AWQModifier":
            self._awq_precedes = True
        elif name == "GPTQModifier" and self._groups:  # it rounds what an earlier modifier has chosen
            self._groups = [own | {"method": "gptq"} if "method" in own else own for own in self._groups]
        elif not cache:
            raise self._refusal("names no scheme", "Give it scheme or config_groups.")
        elif self._groups:
            cause = f"The earlier schemes are kept, though llm-compressor clears those that {name} targets."
            self._note("schemes-kept", cause)

    def finish(self) -> tuple[Preset, list[Problem]]:
        if not (self._groups or self._has_cache):
            cause, remedy = f"{self._origin} quantizes nothing.", "Add a QuantizationModifier with a scheme."
            raise InputError(cause, remedy, code="recipe-unsupported", where=self._origin)
        # One modifier's ignore does not bind the others, so only what all ignore is excluded for good.
        first = self._groups[0]["exclude"] if self._groups else []
        common = [own for own in first if all(own in group["exclude"] for group in self._groups)]
        for group in self._groups:
            group["exclude"] = [own for own in group["exclude"] if own not in common]
        table = {"version": PRESET_VERSION, "exclude": common, "group": self._groups}
        preset = build_preset(table | ({"kv_cache": "fp8"} if self._has_cache else {}), self._origin)
        if self._dropped:
            names = names_text(dict.fromkeys(self._dropped), 30)
            self._note("settings-dropped", f"Left out, as they only tune llm-compressor's search: {names}.")
        if any(group.method == "rtn" and (own := group.target()) and own.bits < 8 for group in preset.groups):
            remedy = 'With method = "auto" and without signed_scales, the same schemes lose less.'
            self._note("rounds-plainly", "The recipe rounds to nearest, and so does the preset.", remedy)
        if preset.kv_cache or any(group.runs_the_model for group in preset.groups):
            cause = "A recipe does not name its calibration data, so the model's own text is used."
            self._note("has-no-data", cause, "For other data, add a [calibration] table.")
        return preset, self._notes

    def _validated(self, modifier: Modifier) -> _Settings:
        name, given = modifier
        if name not in _TUNING:
            reason = next((why for kind, why in _NO_EQUAL.items() if re.search(kind, name)), None)
            unknown = f"{did_you_mean(name, _TUNING)} It knows {', '.join(_TUNING)}.".lstrip()
            raise self._refusal("has no equal in mqtui", reason or unknown)
        tuning = _TUNING[name].split()
        known = {*_Settings.model_fields, *tuning, *_BOOKKEEPING}
        if unknown_keys := [key for key in given if key not in known]:
            remedy = did_you_mean(unknown_keys[0], known).lstrip() or "Remove it."
            raise self._refusal(f"has the unknown key {names_text(unknown_keys)}", remedy)
        self._check_order(given.get("actorder"))
        self._dropped += [key for key in given if key in tuning]
        try:
            return _Settings.model_validate(given)
        except ValidationError as error:
            mistake = max(error.errors(), key=lambda own: len(own["loc"]))
            parts = (str(part) for part in mistake["loc"])
            place = ".".join(part for part in parts if part != "ConfigGroup" and "[" not in part)
            raise self._refusal(f"has {place} = {excerpt(mistake['input'])}", f"{mistake['msg']}.") from None

    def _add_groups(self, settings: _Settings) -> None:
        """llm-compressor takes a name before a regex before a class, and among these the first as text."""
        named = {settings.scheme: settings.targets} if isinstance(settings.scheme, str) else settings.scheme
        by_target: dict[str, Keys] = {}
        for name, group in (named or settings.config_groups).items():
            keys = self._group_keys(name, group, settings)
            by_target |= dict.fromkeys(group if isinstance(group, list) else group.targets, keys)
        if classes := [own for own in by_target if _CLASS.fullmatch(own) and not _TAKEN_CLASS.fullmatch(own)]:
            raise self._no_equal(
                f"the target {names_text(classes)}", "Give Linear, Embedding, names or regexes."
            )
        ignored = []
        for entry in settings.ignore:
            if _TAKEN_CLASS.fullmatch(entry) or not _CLASS.fullmatch(entry):
                ignored.append(self._selector(entry))
            elif re.search("Linear|Embed|Head", entry):
                raise self._no_equal(f"the class {entry} in ignore", "Give the names of its modules.")
            else:
                cause = f"{entry} in ignore is left out: in llm-compressor too, it spares none of its layers."
                self._note("class-ignored", cause, "To keep them unquantized, exclude them by name.")
        winner_last = sorted(
            by_target.items(),
            key=lambda own: (bool(_CLASS.fullmatch(own[0])), REGEX_PREFIX in own[0], own[0]),
            reverse=True,
        )
        for keys, run in groupby(winner_last, itemgetter(1)):
            selectors = [self._selector(target) for target, _ in run]
            self._groups.append({"select": selectors[::-1], "exclude": ignored} | keys)

    def _group_keys(self, name: str, group: ConfigGroup | list[str], settings: _Settings) -> Keys:
        weights = None if isinstance(group, list) else group.weights
        scheme = self._named_scheme(name) if isinstance(group, list) else self._scheme(name, group)
        if not scheme:
            return {"format": "keep"}
        observer = (
            settings.observer.get("weights") or settings.weight_observer or (weights and weights.observer)
        )
        if str(observer or "minmax") not in _METHODS:
            raise self._no_equal(f"the observer {excerpt(observer)}", f"mqtui knows {', '.join(_METHODS)}.")
        keys = scheme_keys(scheme)
        if scheme.is_integer and scheme.group_size:  # or the plan would take another where it does not divide
            keys["group_size"] = scheme.group_size
        if scheme.admits_signed_scales:
            keys["signed_scales"] = False
        if weights and weights.scale_dtype and not scheme.scale_type:
            keys["scale_dtype"] = weights.scale_dtype.removeprefix("torch.")
        if self._awq_precedes or self._modifier == "AWQModifier":
            keys["transform"] = "awq"
        return keys | {
            "method": "gptq" if self._modifier == "GPTQModifier" else _METHODS[observer or "minmax"]
        }

    def _named_scheme(self, name: str) -> Scheme | None:
        shorthand = SHORTHANDS.get("W8A8" if name.upper() == "INT8" else name.upper())
        if not shorthand and name.upper() != "UNQUANTIZED":
            raise self._no_equal(f"the scheme {excerpt(name)}", f"mqtui has {', '.join(SHORTHANDS)}.")
        return shorthand and make_scheme(*shorthand)

    def _scheme(self, name: str, group: ConfigGroup) -> Scheme | None:
        self._require_known(group, name)
        weights, inputs = group.weights, group.input_activations
        activations = inputs.activations() if inputs else None
        if group.output_activations or (activations and not weights):
            part = "output_activations" if group.output_activations else "input_activations without weights"
            raise self._no_equal(f"{part} in {name}", "mqtui quantizes weights, and their inputs.")
        if not weights:
            return None
        self._check_order(weights.actorder)
        self._dropped += [key for key in ("actorder", "observer_kwargs") if getattr(weights, key)]
        scheme = weights.weights(activations)
        has_global_scale = weights.strategy == "tensor_group"
        is_written = (
            scheme and nearest_writable(scheme) == scheme and scheme.has_global_scale == has_global_scale
        )
        if not is_written or weights.dynamic:
            both = _described(weights) + (f" with inputs {_described(inputs)}" if inputs else "")
            raise self._no_equal(f"{name}'s weights {both}", "The manual's page on schemes lists mqtui's.")
        return scheme

    def _require_known(self, table: Arguments | ConfigGroup, place: str) -> None:
        if unknown := [key for key, _ in table.unknown(f"{place}.")]:
            raise self._refusal(f"has the unknown key {names_text(unknown)}", "Correct or remove it.")

    def _check_order(self, actorder: object) -> None:
        if actorder in _REORDERING:
            reason = 'It stores an order of columns, which mqtui does not write. Use "static".'
            raise self._no_equal(f"actorder = {excerpt(actorder)}", reason)

    def _selector(self, entry: str) -> str:
        if entry.startswith(REGEX_PREFIX) and (fault := regex_fault(entry)):
            raise self._refusal(f"has {excerpt(entry)}, which is not a regex ({fault})", "Correct it.")
        return TARGET_PREFIX + entry

    def _note(self, code: str, cause: str, remedy: str = "") -> None:
        self._notes.append(
            Problem("note", one_line(cause), remedy, code=f"recipe-{code}", where=self._origin)
        )

    def _no_equal(self, setting: str, remedy: str) -> InputError:
        return self._refusal(f"has {setting}, which has no equal in mqtui", remedy)

    def _refusal(self, fault: str, remedy: str) -> InputError:
        cause = one_line(f"In {self._origin}, {self._modifier[:100]} {fault[:600]}.")
        return InputError(cause, remedy, code="recipe-unsupported", where=self._origin)


def _described(arguments: Arguments) -> str:
    shown = ("num_bits", "type", "strategy", "group_size", "block_structure", "symmetric", "dynamic")
    pairs = ((key, getattr(arguments, key)) for key in shown)
    return f"({', '.join(f'{key}: {value}' for key, value in pairs if value is not None)})"
