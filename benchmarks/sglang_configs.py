"""Validate the SGLang verdicts against SGLang's own config parser, matcher and choice of scheme.

    pip install --no-deps --target FOLDER sglang==1.0.1
    python benchmarks/sglang_configs.py FOLDER

Its model classes and kernels do not run, so a verdict may rightly object to what passes here. The reverse is
a fault.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import trials, zoo
from support.sglang_source import SGLang

from mqtui import open_checkpoint
from mqtui.errors import errors_in

FAMILIES = ("llama", "mixtral", "qwen2_moe", "qwen3_next", "deepseek_v3", "llava")
RECIPES_PER_FAMILY = 50


def plans(scratch):
    for family in FAMILIES:
        checkpoint = open_checkpoint(zoo.save(family, scratch / family))
        yield from trials.random_plans(checkpoint, random.Random(0), RECIPES_PER_FAMILY)
        if family == "mixtral":
            for settings in trials.EVERY_SCHEME.values():
                for role in ("attention", "moe", "lm_head"):
                    yield trials.plan(checkpoint, [settings | {"select": role}])


def main():
    sglang, counts = SGLang(sys.argv[1]), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for plan in plans(Path(scratch)):
            if not errors_in(plan.problems):
                fault, status = sglang.objection(plan), plan.verdicts["sglang"].status
                counts[f"said {status}, {'fails' if fault else 'passes'}"] += 1
                if fault and status == "loads":
                    print(plan.checkpoint.model_type, fault)
    print(*(f"{outcome}: {count}" for outcome, count in sorted(counts.items())), sep="\n")
    return int(counts["said loads, fails"] > 0)


if __name__ == "__main__":
    sys.exit(main())
