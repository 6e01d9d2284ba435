"""llm-compressor recipes, as lists of modifiers with their settings."""

import yaml

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
QUANTIZE, GPTQ, AWQ = "QuantizationModifier", "GPTQModifier", "AWQModifier"

RECIPES = {
    "w4a16": [(GPTQ, {"targets": "Linear", "scheme": "W4A16", "ignore": ["lm_head"], "dampening_frac": 0.1})],
    "fp8": [(QUANTIZE, {"scheme": "fp8_dynamic", "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*vision.*"]})],
    "fp8 with its head and cache": [(QUANTIZE, {"scheme": "FP8", "kv_cache_scheme": CACHE})],
    "awq with fp8": [
        (AWQ, {"duo_scaling": False}),
        (QUANTIZE, {"targets": ["re:.*mlp.*"], "scheme": "W4A16_ASYM", "ignore": ["re:.*down_proj"]}),
        (GPTQ, {"targets": ["re:.*self_attn.*"], "scheme": "FP8_BLOCK", "ignore": ["lm_head"]}),
    ],
    "a later modifier ignores what an earlier one took": [
        (GPTQ, {"scheme": "W8A8", "ignore": ["lm_head"]}),
        (QUANTIZE, {"scheme": "NVFP4A16", "ignore": ["lm_head", "re:.*_attn.*", r"re:.*experts\.[02]\."]}),
    ],
    "overlapping targets": [
        (
            QUANTIZE,
            {
                "config_groups": {
                    "a": {"targets": ["re:.*proj$", "model.layers.0.self_attn.o_proj"], "weights": INT4},
                    "b": {
                        "targets": ["Linear", "re:.*attn.*"],
                        "weights": FP8,
                        "input_activations": FP8_TOKENS,
                    },
                    "c": {"targets": ["re:.*up_proj", "Embedding"], "weights": {"group_size": -1}},
                    "d": {"targets": [r"re:.*\.1\.self_attn"]},
                },
                "ignore": ["LlamaMLP", r"re:model\.language_model\.layers\.0\.mlp"],
            },
        )
    ],
    "a mapping of schemes": [
        (
            QUANTIZE,
            {"scheme": {"INT8": "Linear", "MXFP4": ["re:.*(gate|up)_proj"], "W8A16": ["re:.*embed_tokens"]}},
        )
    ],
}


def write_recipe(path, modifiers):
    stages = {f"s{at}_stage": {"quant_modifiers": {name: own}} for at, (name, own) in enumerate(modifiers)}
    path.write_text(yaml.safe_dump(stages, sort_keys=False))
    return path
