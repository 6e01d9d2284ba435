"""Hold the vLLM verdicts against vLLM on outputs that the matrix did not try.

    python benchmarks/matrix_check.py mixed --with VLLM_PYTHON [--seed 0] [--count 300]
    python benchmarks/matrix_check.py plain --with VLLM_PYTHON

`mixed` draws random recipes for random families, half of them with awkward widths. `plain` gives all the
linear layers of every family W4A16, then FP8_DYNAMIC. Each output is tried on three GPUs.
"""

import argparse
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import trials, zoo

from mqtui import open_checkpoint
from mqtui.errors import errors_in
from mqtui.runtimes.loader_probe import Headers, LoaderProbe
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.verification.installed import USUAL_GPUS, planned_headers

RECIPES_PER_MODEL = 4


def families():
    return [name for name, row in EVIDENCE.families.items() if not row.lacks and name in zoo.CLASSES]


def mixed_plans(arguments, probe, scratch):
    draw = random.Random(arguments.seed)
    for number in range(arguments.count // RECIPES_PER_MODEL):
        family, sizes = draw.choice(families()), draw.choice(trials.AWKWARD_SIZES) if number % 2 else {}
        try:
            checkpoint = open_checkpoint(zoo.save(family, scratch / str(number), sizes=sizes))
        except Exception:  # the family does not allow these sizes
            continue
        if probe.ask(Headers.stored(checkpoint)).status == "loads":
            for plan in trials.random_plans(checkpoint, draw, RECIPES_PER_MODEL):
                yield f"{family} {sizes}", plan


def plain_plans(_arguments, _probe, scratch):
    for family in families():
        checkpoint = open_checkpoint(zoo.save(family, scratch / family))
        for scheme in ("W4A16", "FP8_DYNAMIC"):
            plan = trials.plan(checkpoint, [{"select": "linear", "scheme": scheme}])
            if not errors_in(plan.problems):
                yield family, plan


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sample", choices=["mixed", "plain"])
    parser.add_argument("--with", dest="python", required=True, help="the interpreter that has vLLM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = Counter()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        probes = {gpu: stack.enter_context(LoaderProbe(arguments.python, "vllm", gpu)) for gpu in USUAL_GPUS}
        plans = mixed_plans if arguments.sample == "mixed" else plain_plans
        for source, plan in plans(arguments, probes[9.0], scratch):
            verdict = plan.verdicts["vllm"]
            counts["outputs"] += 1
            for gpu, probe in probes.items():
                answer = probe.ask(planned_headers(plan))
                loads, is_said = answer.status == "loads", verdict.gpus[gpu] == "loads"
                counts.update({"trials": 1, "load": loads, "false loads": is_said and not loads})
                counts["load, but not said to on that GPU"] += loads and not is_said
                counts["load, but not said to in the verdict"] += loads and not (
                    is_said and verdict.status == "loads"
                )
                if loads != is_said or (arguments.sample == "plain" and not loads):
                    groups = [
                        (group.select, group.layers, group.target().label) for group in plan.preset.groups
                    ]
                    why = answer.reason or "; ".join(finding.reason for finding in verdict.findings)
                    print(
                        f"{source} on {gpu}: {answer.status}, said {verdict.gpus[gpu]}: {groups}: {why}",
                        flush=True,
                    )
    for name, count in counts.items():
        print(f"{name}: {count}")
    return int(counts["false loads"] > 0)


if __name__ == "__main__":
    sys.exit(main())
