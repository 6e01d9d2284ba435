"""Try families × schemes × kinds of module × GPUs in a runtime's own loader, and write the evidence.

    python benchmarks/matrix.py vllm --with VLLM_PYTHON [FAMILY ...]
    python benchmarks/matrix.py transformers [FAMILY ...]

Named families are merged into the table, whose other rows stay; schemes that it lacks are added. Answers are
kept in the work folder, so a second run asks only about outputs that have changed. Delete it after changing
the probe or the tiny models. For vLLM, run matrix_logits.py and matrix_draft.py afterwards.
"""

import argparse
import hashlib
import json
import sqlite3
import sys
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import trials, zoo

from mqtui import open_checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.errors import errors_in
from mqtui.runtimes import evidence
from mqtui.runtimes.evidence import LETTERS, NOT_TRIED, TABLES, kind_of, part_of, short_name
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.loader_probe import Answer, Headers, LoaderProbe
from mqtui.verification.installed import planned_headers

REFERENCE = "qwen3_moe"
"""The family on which every scheme is tried: it has all four kinds of module, and no quirks."""


class Vllm:
    name = "vllm"
    gpus = tuple(GENERATIONS)
    family_gpus = (8.0, 9.0, 10.0)
    dtypes = ("bfloat16", "float16")
    schemes = tuple(
        label
        for label in dict.fromkeys(("W4A16 g128", "FP8 W8A8 channel", *trials.NAMED_SCHEMES, "W4A16 channel"))
        if "W4" in label or "W8" in label  # other widths have the tensors of these, and only other kernels
    )

    def __init__(self, python, stack):
        self._probe = cache(lambda gpu: stack.enter_context(LoaderProbe(python, "vllm", gpu)))
        self.version = self._probe(9.0).version

    def control(self, checkpoint, gpu):
        return self._probe(gpu).ask(Headers.stored(checkpoint))

    def attempt(self, plan, gpu, _is_reference):
        return self._probe(gpu).ask(planned_headers(plan))

    def units(self, checkpoint, control):
        """The modules that vLLM holds in one layer, as the control shows them."""
        modules = quantizable(checkpoint)
        sets = {short_name(module): {short_name(module)} for module in modules}
        dense = {module.name: short_name(module) for module in modules if kind_of(module) == evidence.DENSE}
        for tensors in control.layers.values():
            names = (dense.get(tensor.rpartition(".")[0]) for tensor in tensors)
            joined = set().union(*(sets[name] for name in names if name))
            sets |= dict.fromkeys(joined, joined)
        return sorted({tuple(sorted(names)) for names in sets.values()})


class Transformers:
    """Really quantizes, loads and generates, on the CPU. Families take one packed and one unpacked scheme."""

    name = "transformers"
    gpus = family_gpus = (None,)
    dtypes = ("bfloat16",)
    schemes = ("W8A16 channel", "FP8 W8A8 channel")
    version = transformers.__version__

    def __init__(self):
        self._source = lru_cache(1)(lambda checkpoint: trials.try_in_transformers(Path(checkpoint.name)))

    def control(self, checkpoint, _gpu):
        return self._source(checkpoint)[0]

    def attempt(self, plan, _gpu, is_reference):
        groups = [group.model_dump(exclude_defaults=True) for group in plan.preset.groups]
        expected = None if is_reference else self._source(plan.checkpoint)[1]
        try:
            return trials.run_in_transformers(
                plan.checkpoint, groups, expected, kv_cache=plan.preset.kv_cache
            )
        except Exception as error:  # mqtui wrote nothing, so transformers was not tried
            return Answer("unknown", error=str(error))

    def units(self, checkpoint, _control):
        return sorted(
            {
                (short_name(module),)
                for module in quantizable(checkpoint)
                if module.role not in (None, "vision")
            }
        )


def quantizable(checkpoint):
    modules = (module_set[0] for module_set in checkpoint.module_sets)
    return [module for module in modules if module.kind not in ("other", "conv1d") and not module.place.mtp]


def group_of(checkpoint, names, scheme):
    """A preset's group that gives a scheme to the modules with these short names."""
    modules = (module for own in checkpoint.module_sets for module in own if module.kind != "other")
    chosen = [module.name for module in modules if short_name(module) in names and not module.place.mtp]
    return {"select": chosen, **trials.EVERY_SCHEME[scheme]}


def bisect(units, attempt):
    """Each unit's answer. A set that fails is halved until the culprits stand alone."""
    answer = attempt(units)
    if loads(answer) or len(units) == 1:
        return dict.fromkeys(units, answer)
    half = len(units) // 2
    found = bisect(units[:half], attempt) | bisect(units[half:], attempt)
    return dict.fromkeys(units, Answer("unknown")) if all(map(loads, found.values())) else found


def failure_rows(schemes):
    """The table's form of the schemes in which each unit fails, given by outcomes and then by unit."""
    merged = defaultdict(list)
    for outcomes, by_unit in schemes.items():
        for unit, own in by_unit.items():
            merged[outcomes, tuple(own)].append(unit[0])
    return [
        {"layers": units, "schemes": own, "outcomes": outcomes} for (outcomes, own), units in merged.items()
    ]


class Work:
    """The folder that keeps the tiny models and every answer from one run to the next."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder.absolute()
        self._answers = sqlite3.connect(folder / "answers.sqlite", timeout=60, isolation_level=None)
        self._answers.execute("CREATE TABLE IF NOT EXISTS answers (question PRIMARY KEY, answer)")

    def source(self, family, dtype="bfloat16", uneven=False):
        folder = self._folder / "sources" / f"{family}-{dtype}{'-uneven' * uneven}"
        if not (folder / "model.safetensors").exists():
            zoo.save(family, folder, getattr(torch, dtype), uneven=uneven)
        return open_checkpoint(folder)

    def remembered(self, question, ask):
        key = hashlib.sha256(json.dumps(question).encode()).hexdigest()
        if row := self._answers.execute("SELECT answer FROM answers WHERE question = ?", [key]).fetchone():
            return Answer(**json.loads(row[0]))
        answer = ask()
        if answer.status != "unknown":  # the probe may have been repaired by the next run
            self._answers.execute("REPLACE INTO answers VALUES (?, ?)", [key, json.dumps(asdict(answer))])
        return answer


class Matrix:
    def __init__(self, runtime, work):
        self.runtime, self.work = runtime, work
        self._plan = lru_cache(64)(self._plan)

    def _remembered(self, headers, gpu, ask):
        return self.work.remembered([self.runtime.name, self.runtime.version, gpu, headers.json()], ask)

    def _plan(self, checkpoint, names, scheme):
        if scheme is None:
            return trials.plan(checkpoint, [], kv_cache="fp8")
        return trials.plan(checkpoint, [group_of(checkpoint, names, scheme)])

    def attempt(self, checkpoint, names, scheme, gpu, is_reference=False):
        """None where mqtui itself would not write it. Without a scheme, only the KV cache is quantized."""
        plan = self._plan(checkpoint, frozenset(names), scheme)
        if errors_in(plan.problems):
            return None
        return self._remembered(
            planned_headers(plan), gpu, lambda: self.runtime.attempt(plan, gpu, is_reference)
        )

    def control(self, checkpoint, gpu):
        return self._remembered(
            Headers.stored(checkpoint), gpu, lambda: self.runtime.control(checkpoint, gpu)
        )

    def kernels(self, dtype, known):
        """Each kind of module alone, in every scheme that is not yet known."""
        table = defaultdict(dict, known)
        for kind in (evidence.DENSE, evidence.EXPERTS, evidence.HEAD, evidence.EMBEDDING):
            # Unquantized experts are a case of their own in transformers, so the rest is tried without any.
            checkpoint = self.work.source(REFERENCE if kind == evidence.EXPERTS else "qwen3", dtype)
            names = {short_name(module) for module in quantizable(checkpoint) if kind_of(module) == kind}
            for scheme in (scheme for scheme in trials.EVERY_SCHEME if scheme not in table[kind]):
                answers = [self.attempt(checkpoint, names, scheme, gpu, True) for gpu in self.runtime.gpus]
                table[kind][scheme] = letters(answers)
        return table

    def family(self, family, kernels):
        checkpoint = self.work.source(family)
        first = self.control(checkpoint, self.runtime.family_gpus[len(self.runtime.family_gpus) // 2])
        row = {"architecture": checkpoint.config["architectures"][0]}
        if first.status != "loads":
            return row | {"lacks": True} if first.lacks_the_model else None
        row["control"] = letters(self.control(checkpoint, gpu) for gpu in self.runtime.gpus)
        trial = FamilyTrial(self, checkpoint, self.runtime.units(checkpoint, first), kernels)
        row["layers"] = trial.layers()
        if failures := trial.failures():
            row["failures"] = failures
        if self.runtime.name == "vllm":
            row["kv_cache"] = letters(self.attempt(checkpoint, (), None, gpu) for gpu in self.runtime.gpus)
        return row


class FamilyTrial:
    """Tries all of a family's units at once, apart from those that are likely to fail."""

    def __init__(self, matrix, checkpoint, units, kernels):
        self._matrix, self._checkpoint, self._kernels = matrix, checkpoint, kernels
        self._runtime = matrix.runtime
        modules = defaultdict(list)
        for module in quantizable(checkpoint):
            modules[short_name(module)].append(module)
        self._modules = {unit: [module for name in unit for module in modules[name]] for unit in units}

    def layers(self):
        parts = defaultdict(list)
        for unit, modules in self._modules.items():
            parts[min(map(part_of, modules))].append(" ".join(unit))
        return parts

    def failures(self):
        answers = defaultdict(dict)  # by unit, then by scheme and GPU
        hopeless = {}
        suspects = {unit for unit, modules in self._modules.items() if modules[0].role in (None, "vision")}
        for turn, scheme in enumerate(self._runtime.schemes):
            for gpu in self._gpus(turn):
                units = [
                    unit
                    for unit in self._modules
                    if unit not in hopeless and self._has_kernel(unit, scheme, gpu)
                ]
                found = self._try_all(units, suspects, scheme, gpu)
                for unit, answer in found.items():
                    answers[unit][scheme, gpu] = answer
                suspects -= found.keys()
                suspects |= {unit for unit, answer in found.items() if not loads(answer)}
                for unit in suspects & found.keys():
                    # A layer that takes neither of the first two schemes is built without quantization.
                    tried = answers[unit]
                    if len({scheme for scheme, _ in tried}) == 2 and all(map(fails, tried.values())):
                        hopeless[unit] = found[unit]
        rows = defaultdict(lambda: defaultdict(list))
        for unit, tried in answers.items():
            if unit in hopeless:
                rows[letters([hopeless[unit]] * len(self._runtime.family_gpus))][unit] = ["*"]
                continue
            for scheme in self._runtime.schemes:
                gpus = self._gpus(self._runtime.schemes.index(scheme))
                own = [tried.get((scheme, gpu), Answer("loads")) for gpu in gpus]
                own *= len(self._runtime.family_gpus) // len(gpus)
                if not all(map(loads, own)):
                    rows[letters(own)][unit].append(scheme)
        return failure_rows(rows)

    def _gpus(self, turn):
        """Experts and latent attention bring a family's settings into the choice of kernels. Other layers do
        not, so there the GPUs take turns; matrix_check.py holds the result against all of them."""
        gpus = self._runtime.family_gpus
        if (evidence.EXPERTS,) in self._modules or text_config(self._checkpoint.config).get("kv_lora_rank"):
            return gpus
        return (gpus[turn % len(gpus)],)

    def _has_kernel(self, unit, scheme, gpu):
        outcomes = self._kernels[kind_of(self._modules[unit][0])][scheme]
        return outcomes[self._runtime.gpus.index(gpu)] == LETTERS["loads"]

    def _try_all(self, units, suspects, scheme, gpu):
        found, beside = {}, ()
        experts = (evidence.EXPERTS,)
        if self._runtime.name == "transformers" and experts in units:  # it may need them quantized too
            found = self._bisect([experts], (), scheme, gpu)
            beside = experts if loads(found[experts]) else ()
        batches = (
            [[unit] for unit in units if unit in suspects],
            [[unit for unit in units if unit not in suspects]],
        )
        for batch in (*batches[0], *batches[1]):
            if batch := [unit for unit in batch if unit not in found]:
                found |= self._bisect(batch, beside, scheme, gpu)
        return found

    def _bisect(self, units, beside, scheme, gpu):
        def attempt(chosen):
            names = [name for unit in (*chosen, beside) for name in unit]
            return self._matrix.attempt(self._checkpoint, names, scheme, gpu)

        return bisect(units, attempt)


def loads(answer):
    return answer is not None and answer.status == "loads"


def fails(answer):
    return answer is not None and answer.status in ("refuses", "loads wrong")


def letters(answers):
    return "".join(LETTERS[answer.status] if answer else NOT_TRIED for answer in answers)


def summary(row):
    if not row or "lacks" in row:
        return "not implemented" if row else "the control fails"
    return row.get("failures", "loads")


def write_table(file, table):
    """JSON with a line for each row, so that a change shows in a diff."""

    def text(value, depth):
        if not isinstance(value, dict) or "architecture" in value:
            return json.dumps(value, separators=(",", ":"))
        lines = (f"{' ' * depth}{json.dumps(key)}: {text(item, depth + 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + "}"

    file.write_text(text(table, 0) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runtime", choices=["vllm", "transformers"])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--with", dest="python", default=sys.executable, help="the interpreter that has vLLM")
    parser.add_argument("--work", type=Path, default=Path("build/matrix"))
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with ExitStack() as stack:
        runtime = Vllm(arguments.python, stack) if arguments.runtime == "vllm" else Transformers()
        matrix = Matrix(runtime, Work(arguments.work))
        file = TABLES / f"{runtime.name}.json"
        table = {key: getattr(runtime, key) for key in ("version", "gpus", "family_gpus", "schemes")}
        old = json.loads(file.read_text()) if file.exists() else {}
        kept = old if arguments.families and old.get("version") == runtime.version else {"kernels": {}}
        table["kernels"] = {own: matrix.kernels(own, kept["kernels"].get(own, {})) for own in runtime.dtypes}
        table |= {key: kept[key] for key in kept.keys() & {"computed"}}
        for family in arguments.families or sorted(zoo.CLASSES):
            try:
                model_type = matrix.work.source(family).model_type
            except Exception as error:
                print(f"{family}: no tiny model ({type(error).__name__})", flush=True)
                continue
            row = matrix.family(family, table["kernels"]["bfloat16"])
            print(f"{family}: {summary(row)}", flush=True)
            old = json.loads(file.read_text()) if file.exists() else {}
            rows = (old["families"] if old.get("version") == runtime.version else {}) | {model_type: row}
            write_table(file, table | {"families": {name: rows[name] for name in sorted(rows) if rows[name]}})


if __name__ == "__main__":
    main()
