"""Check for layouts and settings of a source that the output cannot keep."""

from collections.abc import Iterator, Sequence

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.errors import Problem
from mqtui.formats.compressed_tensors import CACHE_PARAMETERS
from mqtui.plan.entries import ModulePlan
from mqtui.text import names_text


def check_source(checkpoint: Checkpoint, entries: Sequence[ModulePlan]) -> Iterator[Problem]:
    declared = checkpoint.declared
    yield from declared.decoding_problems
    if _is_in_mistral_layout(checkpoint):
        yield Problem(
            "error",
            "The source is in Mistral's or Meta's own layout (params.json and consolidated weights), "
            "whose names and rotary order are not those that loaders expect beside a config.json.",
            "Use the model's transformers release, with config.json and model*.safetensors.",
            code="mistral-layout",
            where="params.json",
        )
    groups = [group.name for group in declared.groups if group.activations_only]
    is_own_format = declared.is_compressed and not declared.is_foreign
    if groups and is_own_format and any(entry.scheme for entry in entries):
        yield Problem(
            "error",
            f"The source's {names_text(groups)} quantizes activations alone, which mqtui cannot write.",
            "Use the unquantized release, or decode all of this one first.",
            code="activations-only",
            where="config.json",
        )
    if declared.sparse_targets:
        cause = "The source's sparsity_config is dropped: runtimes will treat its zeros as any other weight."
        yield Problem("note", cause, code="sparsity-dropped", where="config.json")
    if not declared.is_compressed and not any(entry.module.scheme for entry in entries):
        cause = (
            "The source holds float weights beside scales that were never applied. The scales are dropped."
        )
        yield Problem("note", cause, code="scales-dropped", where="config.json")
    if declared.is_foreign and any(CACHE_PARAMETERS & entry.module.tensors.keys() for entry in entries):
        cause = "The source's KV-cache scales are in another tool's form, and are dropped."
        remedy = 'For a quantized cache, set kv_cache = "fp8".'
        yield Problem("note", cause, remedy, code="cache-scales-dropped", where="kv_cache")


def _is_in_mistral_layout(checkpoint: Checkpoint) -> bool:
    is_consolidated = all(file.startswith("consolidated") for file in checkpoint.shards)
    has_own_names = is_consolidated and any(name.endswith("tok_embeddings") for name in checkpoint.modules)
    return has_own_names or ("params.json" in checkpoint.source.files and not checkpoint.config)
