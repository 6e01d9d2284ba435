"""Validate the predicted memory per GPU, and the verdicts on a split, against vLLM's own loader.

    python benchmarks/serving.py --with VLLM_PYTHON [--suite SUITE ...] [FAMILY ...]

Every answer is kept in the work folder, so a second run asks vLLM only about outputs that have changed.
It exits with 1 if a figure is off by more than 3%, or if anything is falsely said to load.
"""

import argparse
import hashlib
import json
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, lru_cache
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import twins
from support.serving_cases import CONTEXT, DEEP, RECIPES, Case

from mqtui.runtimes.loader_probe import Answer, Headers, LoaderProbe
from mqtui.runtimes.vllm import EVIDENCE

TOLERANCE = 0.03
FAMILIES = [name for name, family in EVIDENCE.families.items() if not family.lacks]
KINDS = ("llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "granitemoehybrid")
"""Grouped, with experts, latent, and the two kinds of hybrid."""


def _each(families, sizes, recipes, ranks, capabilities=(9.0,)) -> Iterator[Case]:
    for capability, family, size, recipe, count in product(capabilities, families, sizes, recipes, ranks):
        yield Case(family, size, recipe, count, capability)


SUITES = {
    "families": [*_each(FAMILIES, ["even"], ["bf16", "int4", "fp8"], [1, 2])],
    "uneven": [
        *_each(sorted({*FAMILIES} - {"lfm2_moe"}), ["uneven"], ["bf16", "int4-g128", "fp8-block"], [2])
    ],
    "schemes": [
        *_each(KINDS, ["even"], RECIPES, [2]),
        *_each(KINDS[:4], ["narrow"], RECIPES, [2]),
        *_each(KINDS, ["even"], ["fp8"], [4]),
    ],
    "patterns": [
        *_each(DEEP, ["deep"], ["bf16", "fp8-cache"], [1, 2]),
        *_each(["llama"], ["narrow"], ["bf16"], [3]),
    ],
    "published": [*_each(twins.SERVED, ["published"], ["bf16"], [1, 2])],
    "cards": [*_each(KINDS[1:4], ["narrow"], ["int4", "w8a8", "fp8-cache", "nvfp4"], [2], [8.0, 8.9, 10.0])],
}


class Vllm:
    """Starts only for a question that it has not answered before."""

    def __init__(self, python: str, work: Path, stack: ExitStack) -> None:
        self._probe = cache(lambda gpu: stack.enter_context(LoaderProbe(python, "vllm", gpu)))
        self._answers = sqlite3.connect(work / "answers.sqlite", timeout=60, isolation_level=None)
        self._answers.execute("CREATE TABLE IF NOT EXISTS answers (question PRIMARY KEY, answer)")

    def ask(self, case: Case, headers: Headers) -> Answer:
        question = json.dumps([EVIDENCE.version(), case.capability, case.ranks, headers.json()])
        key = hashlib.sha256(question.encode()).hexdigest()
        if row := self._answers.execute("SELECT answer FROM answers WHERE question = ?", [key]).fetchone():
            return Answer(**json.loads(row[0]))
        answer = self._probe(case.capability).ask(headers, ranks=case.ranks, context=CONTEXT)
        self._answers.execute("REPLACE INTO answers VALUES (?, ?)", [key, json.dumps(asdict(answer))])
        return answer


def run_suite(name: str, cases: list[Case], vllm: Vllm, work: Path) -> tuple[str, bool]:
    """Its row of the table, and whether it passed."""
    counts, errors, families = Counter[str](), {"weights": [0.0], "cache": [0.0]}, set()
    source = lru_cache(2)(lambda family, sizes: Case(family, sizes, "bf16", 1).source(work / "sources"))
    for case in cases:
        if not (ours := case.predict(source(case.family, case.sizes))):
            continue
        answer, serving, said = vllm.ask(case, ours.headers), ours.serving, ours.verdict.status
        counts["cases"] += 1
        families.add(case.family)
        if answer.status in ("refuses", "loads wrong") and said == "loads":
            counts["falsely load"] += 1
            print(f"{case}: falsely said to load: {answer.reason}", file=sys.stderr)
        if answer.status != "loads":
            continue
        counts["load"] += 1
        if said in ("refuses", "loads wrong"):
            counts["falsely refused"] += 1
            print(f"{case}: falsely refused: {ours.verdict.findings[0].reason}", file=sys.stderr)
        counts["unknown"] += serving.kv_bytes is None
        pairs = (serving.weights_bytes, answer.weight_bytes), (serving.kv_bytes, answer.kv_bytes)
        for (figure, found), (predicted, true) in zip(errors.items(), pairs, strict=True):
            if predicted is not None:
                found.append(abs(predicted / true - 1))
                if found[-1] > TOLERANCE:
                    print(f"{case}: {figure} {predicted:,} against {true:,}", file=sys.stderr)
    worst = [max(found) for found in errors.values()]
    cells = [name, len(families), counts["cases"], counts["load"], counts["unknown"]]
    cells += [*(f"{error:.2%}" for error in worst), counts["falsely load"], counts["falsely refused"]]
    return f"| {' | '.join(map(str, cells))} |", max(worst) <= TOLERANCE and not counts["falsely load"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--suite", action="append", choices=SUITES)
    parser.add_argument("--with", dest="python", default=sys.executable, help="the interpreter that has vLLM")
    parser.add_argument("--work", type=Path, default=Path("build/serving"))
    arguments = parser.parse_intermixed_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    headings = (
        "Suite|Families|Cases|Load in vLLM|Unknown|Worst weights|Worst cache|Falsely load|Falsely refused"
    )
    print(f"| {headings.replace('|', ' | ')} |\n{'|---' * 9}|")
    passed = True
    with ExitStack() as stack:
        vllm = Vllm(arguments.python, arguments.work, stack)
        for name in arguments.suite or SUITES:
            cases = [case for case in SUITES[name] if case.family in (arguments.families or [case.family])]
            row, is_sound = run_suite(name, cases, vllm, arguments.work.absolute())
            print(row, flush=True)
            passed &= is_sound
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
