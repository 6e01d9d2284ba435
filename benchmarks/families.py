"""Find the model families whose quantized linear layers stock transformers loads right.

Builds a tiny random model of every text generator in transformers, quantizes it to W8A16, loads it and
compares logits. Prints the two lists of mqtui/plan/families.py. Takes about five minutes.
"""

import contextlib
import io
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.commands import group, quantize

from mqtui import MqtuiError

MAX_PARAMETERS = 30_000_000
MAX_LOGIT_ERROR = 0.25  # int8 rounding that flips a router stays below this; a wrong weight gives about 1
SMALL = {key: value for _, own in tiny.FAMILIES.values() for key, value in own.items() if type(value) is int}
SMALL |= tiny.TEXT | {
    "depth": 2,
    "embed_dim": 128,
    "num_heads": 4,
    "out_hidden_size": 128,
    "use_cache": False,
}
SMALL |= {"decoder_layers": 2, "decoder_ffn_dim": 256, "rotary_dim": 16, "vocab_size_per_layer_input": 128}
SMALL |= {"num_kv_shared_layers": 0, "o_lora_rank": 32, "moe_shared_expert_intermediate_size": 128}
del SMALL["tie_word_embeddings"]


def shrunk(config):
    """Settings for a tiny version of a default config, and of the configs nested in it."""
    own = config.to_dict()
    settings = {key: value for key, value in SMALL.items() if key in own}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = SMALL["num_attention_heads"]
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        if nested := getattr(config, name, None):
            settings[name] = shrunk(nested) | {"model_type": nested.model_type}
    return settings


def outcome(model_class, folder):
    try:
        config = model_class.config_class(**shrunk(model_class.config_class()))
        with torch.device("meta"):
            if sum(each.numel() for each in model_class(config).parameters()) > MAX_PARAMETERS:
                return "not built"
        torch.manual_seed(0)
        model_class(config).bfloat16().save_pretrained(folder / "source")
        expected = tiny.logits(tiny.load(folder / "source"))
    except Exception:
        return "not built"
    try:
        quantize(folder / "source", folder / "output", group("linear", "W8A16", strategy="channel"))
    except MqtuiError:
        return "refused by mqtui"
    try:
        error = tiny.relative_error(tiny.logits(tiny.load(folder / "output")), expected)
    except Exception:
        return "fails"
    return "loads" if error < MAX_LOGIT_ERROR else "differs"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    families = defaultdict(list)
    for model_type in sys.argv[1:] or sorted(classes):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            families[outcome(getattr(transformers, classes[model_type], None), Path(folder))].append(
                model_type
            )
    for result, names in families.items():
        print(
            f"{result} ({len(names)}):", textwrap.fill(" ".join(names), 104, break_on_hyphens=False), sep="\n"
        )


if __name__ == "__main__":
    main()
