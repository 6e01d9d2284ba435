"""llm-compressor's side of the accuracy benchmark. Runs in an environment that has `llmcompressor`.

python accuracy_peer.py RECIPE MODEL_FOLDER OUTPUT CALIBRATION.jsonl
"""

import argparse
import json
import runpy
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from llmcompressor import model_free_ptq, oneshot

PRODUCTS = Path(__file__).parents[1] / "mqtui/engine/model/products.py"
ATTENTION = r"re:.*self_attn\.[qkvo]_proj$"
MLP = r"re:.*mlp\.(gate|up|down)_proj$"
IGNORE = ["lm_head", "re:.*embed_tokens", "re:.*norm"]


def int4(targets, **options):
    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=32, **options)
    return QuantizationScheme(targets=targets, weights=weights)


def int8(targets):
    return QuantizationScheme(targets=targets, weights=QuantizationArgs(num_bits=8, strategy="channel"))


def data_free(model, output, _calibration):
    model_free_ptq(model, output, scheme=int4([ATTENTION, MLP]), ignore=IGNORE, device="cpu")


def mixed(model, output, _calibration):
    config = QuantizationConfig(config_groups={"group_0": int8([ATTENTION]), "group_1": int4([MLP])})
    model_free_ptq(model, output, config=config, ignore=IGNORE, device="cpu")


def higgs(model, output, _calibration):
    """HIGGS chooses between the two schemes of `mixed`, at that recipe's mean bit width."""
    from llmcompressor.entrypoints.higgs import get_higgs_config
    from safetensors import safe_open

    counts = {"self_attn": 0, "mlp": 0}
    with safe_open(Path(model) / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            if name.endswith("_proj.weight"):
                rows, columns = file.get_slice(name).get_shape()
                counts[name.split(".")[-3]] += rows * columns
    bits = (8 * counts["self_attn"] + 4 * counts["mlp"]) / sum(counts.values())
    schemes = [int4(["Linear"]), int8(["Linear"])]
    config = get_higgs_config(model, schemes, ignore=IGNORE, target_avg_bitwidth=bits, device="cpu")
    model_free_ptq(model, output, config=config, ignore=IGNORE, device="cpu")


def gptq(model, output, calibration):
    from datasets import Dataset
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM

    rows = [json.loads(line)["input_ids"] for line in Path(calibration).read_text().splitlines()]
    dataset = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    recipe = GPTQModifier(
        config_groups={"group_0": int4(["Linear"], observer="imatrix_mse")}, ignore=["lm_head"]
    )
    model = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    # Without this loan, the peer is several times slower on a CPU that lacks bfloat16 instructions.
    with runpy.run_path(str(PRODUCTS))["fast_products"](model.device, model.dtype):
        oneshot(
            model=model,
            dataset=dataset,
            recipe=recipe,
            num_calibration_samples=len(rows),
            max_seq_length=len(rows[0]),
            output_dir=output,
        )


RECIPES = {"data-free": data_free, "mixed": mixed, "higgs": higgs, "gptq": gptq}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    for argument in ("model", "output", "calibration"):
        parser.add_argument(argument)
    arguments = parser.parse_args()
    RECIPES[arguments.recipe](arguments.model, arguments.output, arguments.calibration)
