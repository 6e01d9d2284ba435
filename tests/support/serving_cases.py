"""The cases in which the benchmark and the tests check predictions about serving against vLLM."""

from typing import NamedTuple

import mqtui
from mqtui.errors import errors_in
from mqtui.preset.files import build_preset
from mqtui.preset.model import Serve
from mqtui.runtimes.gpus import MIB
from mqtui.runtimes.loader_probe import Headers
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.verdicts import Verdict, judge_stored
from mqtui.verification.installed import planned_headers
from support import twins

CONTEXT = 32_768
CARDS = {7.5: "T4", 8.0: "A100", 8.9: "RTX 4090", 9.0: "H100", 10.0: "B200", 12.0: "RTX 5090"}
_WIDTHS = ("intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner")
SIZES = {
    "even": {},
    "uneven": dict.fromkeys(_WIDTHS, 384)
    | {"num_key_value_heads": 1, "vocab_size": 1001, "num_hidden_layers": 3},
    "narrow": dict.fromkeys(_WIDTHS, 192)
    | {"hidden_size": 384, "num_attention_heads": 6, "vocab_size": 1000},
}
"""Changes to the zoo's sizes. Two ranks share the uneven one's key head, and cut its groups of 128."""
_LOCAL, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
DEEP = {
    "gemma3_text": {"layer_types": ([_LOCAL] * 5 + [_FULL]) * 2 + [_LOCAL]},
    "gemma4_text": {"layer_types": [_LOCAL, _LOCAL, _FULL] * 3, "num_kv_shared_layers": 3},
    "cohere2": {"layer_types": [_LOCAL] * 4 + [_FULL] * 3},
    "qwen3_next": {"layer_types": ([_LINEAR] * 3 + [_FULL]) * 2 + [_LINEAR]},
    "granitemoehybrid": {"layer_types": [_LINEAR] * 5 + [_FULL] * 2, "mamba_n_groups": 2},
    "lfm2_moe": {"layer_types": ["conv"] * 5 + [_FULL] * 2},
}
"""Patterns of layers as published models have them: vLLM pads the rarer kind, and some share a cache."""
RECIPES = {
    "bf16": None,
    "int4": {"scheme": "W4A16", "group_size": 32},
    "fp8": {"scheme": "FP8_DYNAMIC"},
    "int4-g128": {"scheme": "W4A16"},
    "fp8-block": {"scheme": "FP8_BLOCK"},
    "int4-g16": {"scheme": "W4A16", "group_size": 16},
    "int4-g256": {"scheme": "W4A16", "group_size": 256},
    "int4-asym": {"scheme": "W4A16_ASYM", "group_size": 64},
    "int3": {"scheme": "W3A16", "group_size": 32},
    "int8-channel": {"scheme": "W8A16", "strategy": "channel"},
    "w4a8": {"scheme": "W4A8", "group_size": 64},
    "w8a8": {"scheme": "W8A8"},
    "nvfp4": {"scheme": "NVFP4"},
    "mxfp4": {"scheme": "MXFP4A16"},
    "mxfp8": {"scheme": "MXFP8"},
    "fp8-cache": {"scheme": "FP8_DYNAMIC"},
}


def card_with_room(folder, name, room_bytes):
    """That card, with just so much memory for a tiny model's weights and cache."""
    serving, _ = judge_stored(mqtui.open_checkpoint(folder), Serve(gpu=f"{name} 4GB"))
    return f"{name} {(serving.reserve_bytes + room_bytes) / MIB:.4f}MB"


class Prediction(NamedTuple):
    headers: Headers
    serving: Serving
    verdict: Verdict


class Case(NamedTuple):
    family: str
    sizes: str
    """A key of `SIZES`, `deep`, or `published` for a twin."""
    recipe: str
    ranks: int
    capability: float = 9.0

    def source(self, work):
        folder = work / f"{self.family}-{self.sizes}"
        if self.sizes == "published":
            return mqtui.open_checkpoint(twins.SERVED[self.family](folder))
        if not (folder / "model.safetensors").exists():
            from support import zoo  # imports transformers

            deep = DEEP[self.family] if self.sizes == "deep" else {}
            depth = {"num_hidden_layers": len(deep["layer_types"])} if deep else {}
            zoo.save(self.family, folder, sizes=SIZES.get(self.sizes), overrides=deep | depth)
        return mqtui.open_checkpoint(folder)

    def predict(self, checkpoint):
        """None where mqtui would not write it, whatever the GPU. `bf16` is the source as it is."""
        serve = Serve(gpu=CARDS[self.capability], gpus=self.ranks, context=CONTEXT)
        if not (settings := RECIPES[self.recipe]):
            serving, verdicts = judge_stored(checkpoint, serve)
            return Prediction(Headers.stored(checkpoint), serving, verdicts["vllm"])
        cache = "fp8" if self.recipe == "fp8-cache" else None
        preset = build_preset(
            {"group": [{"select": "linear"} | settings], "version": 2, "kv_cache": cache, "runtimes": []}
        )
        plan = mqtui.resolve(checkpoint, preset.model_copy(update={"serve": serve}))
        if errors_in(problem for problem in plan.problems if problem not in plan.serving.problems):
            return None
        return Prediction(planned_headers(plan), plan.serving, plan.verdicts["vllm"])
