"""Hold the SGLang verdicts against SGLang's own config parser, matcher and choice of scheme.

    pip install --no-deps --target FOLDER sglang==1.0.1
    python benchmarks/sglang_configs.py FOLDER

Only those two files of SGLang run. Its model classes, kernels and weight loading do not, so a verdict may
rightly object to what passes here. The reverse is a fault.
"""

import importlib.util
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import trials, zoo

from mqtui import open_checkpoint
from mqtui.checkpoint.roles import FUSED_SETS
from mqtui.errors import errors_in

PACKAGE = "sglang.srt.layers.quantization.compressed_tensors"
FAMILIES = ("llama", "mixtral", "qwen2_moe", "qwen3_next", "deepseek_v3", "llava")
RECIPES_PER_FAMILY = 50


class StandIns(MagicMock):
    """Any name imported from it is a kernel that every GPU has, or a test for a platform, which says no."""

    def _get_child_mock(self, name="", **_):
        if (name or "").startswith("is_"):
            return lambda: False
        stand_in = MagicMock()
        stand_in.get_min_capability.return_value = stand_in.return_value.get_min_capability.return_value = 0
        return stand_in


def config_class(folder):
    for file in ("utils", "compressed_tensors"):
        path = Path(folder, *PACKAGE.split("."), f"{file}.py")
        for imported in re.findall(r"^\s*from (sglang\S*) import", path.read_text(), re.MULTILINE):
            sys.modules.setdefault(imported, StandIns())
        base = sys.modules.setdefault("sglang.srt.layers.quantization.base_config", StandIns())
        base.QuantizationConfig = object
        sys.modules["sglang.srt.layers.quantization.utils"]._FALLBACK_FUSED_SHARDS = {}
        spec = importlib.util.spec_from_file_location(f"{PACKAGE}.{file}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    module.WNA16_SUPPORTED_BITS = [4, 8]
    module.get_moe_runner_backend = lambda: StandIns()
    module.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    return module.CompressedTensorsConfig


def objection(parser, plan):
    """Ask about every layer under the name that SGLang would give it."""
    config = parser.from_config(plan.quantization_config | {"packed_modules_mapping": FUSED_SETS})
    fused = {part: name for name, parts in FUSED_SETS.items() for part in parts}
    layer = torch.nn.Identity()
    for entry in plan.entries:
        module = entry.module
        parent, dot, leaf = module.name.rpartition(".")
        try:
            if module.role == "moe.routed":
                scheme = config.get_moe_scheme(layer, module.name.partition(".experts.")[0] + ".experts")
            elif module.role == "lm_head":
                scheme = config.get_lm_head_scheme(layer, module.name)
            elif module.kind in ("other", "embedding"):
                continue
            else:
                scheme = config.get_linear_scheme(layer, parent + dot + fused.get(leaf, leaf))
        except Exception as error:
            return f"{module.name}: {error!r}"
        if (scheme is None) != (entry.scheme is None):
            return f"{module.name} is built {'dense' if scheme is None else 'quantized'}"
    return None


def plans(scratch):
    for family in FAMILIES:
        checkpoint = open_checkpoint(zoo.save(family, scratch / family))
        yield from trials.random_plans(checkpoint, random.Random(0), RECIPES_PER_FAMILY)
        if family == "mixtral":
            for settings in trials.EVERY_SCHEME.values():
                for role in ("attention", "moe", "lm_head"):
                    yield trials.plan(checkpoint, [settings | {"select": role}])


def main():
    parser, counts = config_class(sys.argv[1]), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for plan in plans(Path(scratch)):
            if not errors_in(plan.problems):
                fault, status = objection(parser, plan), plan.verdicts["sglang"].status
                counts[f"said {status}, {'fails' if fault else 'passes'}"] += 1
                if fault and status == "loads":
                    print(plan.checkpoint.model_type, fault)
    print(*(f"{outcome}: {count}" for outcome, count in sorted(counts.items())), sep="\n")
    return int(counts["said loads, fails"] > 0)


if __name__ == "__main__":
    sys.exit(main())
