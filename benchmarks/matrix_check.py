"""Check the vLLM verdicts against vLLM on outputs that the matrix did not try.

    python benchmarks/matrix_check.py usual --with VLLM_PYTHON
    python benchmarks/matrix_check.py mixed --with VLLM_PYTHON [--seed 0] [--count 300]

`usual` gives every family int4, FP8 and two mixed recipes. `mixed` draws random recipes for random families,
half of them with awkward widths. An output is loaded on three GPUs. Where the verdict is "loads" and the BF16
control computes, it is computed on two. With --no-loading, it is only computed.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from matrix import Work, fails, loads
from matrix_logits import Computer, parse_arguments
from support import trials, zoo

from mqtui import open_checkpoint
from mqtui.errors import errors_in
from mqtui.runtimes.loader_probe import Headers
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.verification.installed import COMPUTING_GPUS, USUAL_GPUS, planned_headers

RECIPES_PER_MODEL = 4


def families():
    return [name for name, row in EVIDENCE.families.items() if not row.lacks and name in zoo.CLASSES]


def mixed_plans(arguments, computer, scratch):
    draw = random.Random(arguments.seed)
    for number in range(arguments.count // RECIPES_PER_MODEL):
        family, sizes = draw.choice(families()), draw.choice(trials.AWKWARD_SIZES) if number % 2 else {}
        try:
            checkpoint = open_checkpoint(zoo.save(family, scratch / str(number), sizes=sizes, uneven=True))
        except Exception:  # the family does not allow these sizes
            continue
        if computer.probe(9.0).ask(Headers.stored(checkpoint)).status == "loads":
            for plan in trials.random_plans(checkpoint, draw, RECIPES_PER_MODEL):
                yield "mixed", plan


def usual_plans(_arguments, computer, _scratch):
    for family in families():
        checkpoint = computer.work.source(family, uneven=True)
        for name, groups in trials.USUAL_RECIPES.items():
            plan = trials.plan(checkpoint, groups)
            if not errors_in(plan.problems):
                yield name, plan


def check_loading(computer, plan):
    """Yields what to count, and the answer if it should be shown."""
    verdict = plan.verdicts["vllm"]
    for gpu in USUAL_GPUS:
        answer = computer.probe(gpu).ask(planned_headers(plan))
        if verdict.gpus[gpu] == "loads":
            yield ("loads as said", gpu, None) if loads(answer) else ("false loads", gpu, answer)
        else:
            yield "loads, but not said to" if loads(answer) else "fails as said", gpu, None


def check_logits(computer, plan):
    groups = [group.model_dump(mode="json", exclude_defaults=True) for group in plan.preset.groups]
    for gpu in COMPUTING_GPUS:
        if plan.verdicts["vllm"].gpus[gpu] == "loads" and loads(computer.answer(plan.checkpoint, [], gpu)):
            answer = computer.answer(plan.checkpoint, groups, gpu)
            if loads(answer):
                yield "logits agree", gpu, None
            else:
                yield "false loads" if fails(answer) else "not computed", gpu, answer


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sample", choices=["usual", "mixed"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--no-loading", action="store_true")
    arguments = parse_arguments(parser)
    checks = [check_logits] if arguments.no_loading else [check_loading, check_logits]
    counts = Counter()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        computer = Computer(arguments.python, Work(arguments.work), stack)
        plans = mixed_plans if arguments.sample == "mixed" else usual_plans
        for recipe, plan in plans(arguments, computer, scratch):
            for outcome, gpu, answer in (found for check in checks for found in check(computer, plan)):
                counts[outcome, recipe, gpu] += 1
                if answer:
                    groups = [(own.select, own.layers, own.target().label) for own in plan.preset.groups]
                    print(
                        f"{outcome}: {plan.checkpoint.model_type} on {gpu}: {groups}: {answer.reason}",
                        flush=True,
                    )
    for (outcome, recipe, gpu), count in sorted(counts.items()):
        print(f"{outcome}: {recipe} on {gpu}: {count}")
    return int(any(outcome == "false loads" for outcome, _, _ in counts))


if __name__ == "__main__":
    sys.exit(main())
