"""Modules as transformers has them once the model is loaded, which is what llm-compressor's targets name."""

import re
from functools import lru_cache
from typing import Any

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.module import Module
from mqtui.checkpoint.renames import part_alias
from mqtui.preset.selectors import REGEX_PREFIX, match_regex

_MULTIMODAL_PREFIXES = [
    (re.compile(stored), loaded)
    for stored, loaded in (
        (r"^language_model\.lm_head", "lm_head"),
        (r"^(language_model\.model|model(?=\.(layers|embed_tokens)\b))", "model.language_model"),
        (r"^vision_tower(\.vision_model)?", "model.vision_tower"),
        (r"^(?=visual|vision_model|multi_modal_projector)", "model."),
    )
]
_PREFIXES = {
    "deepseek_v4": [(re.compile(r"^(?=layers|embed_tokens)"), "model.")],
    "llama4": [],
    "nemotron_h": [(re.compile(r"^backbone"), "model")],
    "phimoe": [(re.compile(r"\.gate$"), ".router")],
}
# Most routers are a bare weight in a class of their own. These are linear layers.
_LINEAR_ROUTER = re.compile(r"\.(gate\.wg|router\.(proj|classifier))$")
_FAMILIES_WITH_LINEAR_ROUTERS = {"afmoe", "dbrx", "jamba", "jetmoe", "llama4", "llama4_text", "phimoe"}


def loaded_name(name: str, config: dict[str, Any]) -> str:
    """llm-compressor gives each expert modules of its own, named as in most checkpoints."""
    model_type = str(config.get("model_type"))
    is_expert = ".experts." in name
    parts = name.split(".")
    name = ".".join(
        part if re.fullmatch(r"w[123]", part) and not is_expert else part_alias(part, model_type) or part
        for part in parts
    )
    for pattern, loaded in _PREFIXES.get(model_type, _MULTIMODAL_PREFIXES * ("vision_config" in config)):
        name = pattern.sub(loaded, name)
    return name


def _class_of(module: Module, model_type: str) -> str | None:
    if module.kind in ("other", "conv1d") or (module.kind == "unknown" and _is_parameter(module)):
        return None
    if module.kind == "router":
        is_linear = model_type in _FAMILIES_WITH_LINEAR_ROUTERS or _LINEAR_ROUTER.search(module.name)
        return "Linear" if is_linear else None
    return "Embedding" if module.kind == "embedding" else "Linear"


def _is_parameter(module: Module) -> bool:
    return not module.scheme and "weight" not in module.tensors


@lru_cache(maxsize=2)
def _by_loaded_name(checkpoint: Checkpoint) -> dict[str, str]:
    return {loaded_name(name, checkpoint.config): name for name in checkpoint.selectable}


def targeted(checkpoint: Checkpoint, target: str, excluding: bool = False) -> set[str]:
    """The names of the modules that a class, a name or a regex takes in llm-compressor.

    It quantizes only linear layers and embeddings, and loads no MTP block unless it is told to.
    """
    modules, model_type = checkpoint.selectable, checkpoint.model_type
    if target in ("Linear", "Embedding"):
        found = {name for name, module in modules.items() if _class_of(module, model_type) == target}
    elif re.fullmatch(r"[A-Z]\w*Router", target):
        found = {name for name, module in modules.items() if module.kind == "router"}
    else:
        # A recipe from before transformers renamed the family's modules has the stored names.
        loaded = _by_loaded_name(checkpoint)
        found = {loaded[name] for name in _matched(target, frozenset(loaded))}
        found = found or set(_matched(target, frozenset(modules)))
    if excluding:
        return found
    reached = (modules[name] for name in found if "mtp" in target or not modules[name].place.mtp)
    return {module.name for module in reached if _class_of(module, model_type)}


def _matched(target: str, names: frozenset[str]) -> frozenset[str]:
    return match_regex(target, names) if target.startswith(REGEX_PREFIX) else names & {target}
