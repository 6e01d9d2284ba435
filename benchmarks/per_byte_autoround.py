"""AutoRound's int4 in groups of 32, saved as the fp32 weights that its codes stand for.

python per_byte_autoround.py MODEL_FOLDER OUTPUT CALIBRATION.jsonl
"""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from held_out import load
from transformers import AutoTokenizer

source, output, calibration = sys.argv[1:]
rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in Path(calibration).read_text().splitlines()]
settings = {"iters": 200, "nsamples": len(rows), "seqlen": rows[0].numel(), "batch_size": 1, "dataset": rows}
tuned, _ = AutoRound(
    load(source),
    AutoTokenizer.from_pretrained(source),
    scheme="W4A16",
    group_size=32,
    device_map="cpu",
    amp=False,
    **settings,
).quantize()
plain = load(source)
for name, weight in plain.named_parameters():
    weight.data.copy_(tuned.get_parameter(name))
    if name.endswith("_proj.weight"):
        assert len(weight[0, :32].unique()) <= 16, f"{name} was not quantized"
plain.save_pretrained(output)
