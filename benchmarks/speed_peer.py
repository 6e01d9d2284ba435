"""llm-compressor's side of the speed benchmark. Runs in an environment that has `llmcompressor`.

python speed_peer.py SOURCE OUTPUT GROUPS_JSON
"""

import json
import sys

from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from llmcompressor import model_free_ptq

TARGETS = {
    "attention": r"re:.*self_attn\.[qkvo]_proj$",
    "mlp": r"re:.*mlp\.(gate|up|down)_proj$",
    "moe": r"re:.*experts\.\d+\.(gate|up|down)_proj$",
    "linear": r"re:.*_proj$",
}

source, output, groups = sys.argv[1:]
schemes = {}
for index, group in enumerate(json.loads(groups)):
    scheme = schemes[f"group_{index}"] = preset_name_to_scheme(group["scheme"], [TARGETS[group["select"]]])
    scheme.weights.group_size = group.get("group_size", scheme.weights.group_size)
ignore = ["lm_head", "re:.*embed_tokens", "re:.*norm"]
model_free_ptq(source, output, config=QuantizationConfig(config_groups=schemes), ignore=ignore, device="cpu")
