"""Compare vLLM's logits with the decoded weights' wherever the evidence says "loads", and record that.

    python benchmarks/matrix_logits.py --with VLLM_PYTHON [FAMILY ...]

A family whose BF16 control agrees gets each of the table's schemes, in all the layers that load in it. The
reference family also gets every other scheme. Answers are kept in the work folder, as by matrix.py.
"""

import argparse
import json
import shutil
import tempfile
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import transformers
from matrix import REFERENCE, Work, bisect, fails, failure_rows, group_of, loads, write_table
from support import trials, zoo

from mqtui.checkpoint.roles import text_config
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.engine.evaluation.decoded import expected_logits
from mqtui.errors import MqtuiError
from mqtui.preset.model import Group
from mqtui.runtimes import evidence
from mqtui.runtimes.evidence import COMPUTED_PARTS, LETTERS, NOT_TRIED, TABLES, FamilyResults
from mqtui.runtimes.gpus import native_capability
from mqtui.runtimes.loader_probe import Answer, LoaderProbe
from mqtui.runtimes.serving.kernels import kernel_choice
from mqtui.verification.installed import COMPUTING_GPUS

FILE = TABLES / "vllm.json"
REFERENCE_GPUS = (8.0, 8.9, 9.0)
KINDS = {"moe.routed": evidence.EXPERTS, evidence.HEAD: evidence.HEAD, evidence.EMBEDDING: evidence.EMBEDDING}


class Computer:
    """Writes an output and computes it, unless the answer is already in the work folder."""

    def __init__(self, python, work, stack):
        self.work = work
        self.probe = cache(lambda gpu: stack.enter_context(LoaderProbe(python, "vllm", gpu)))
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._prepared = lru_cache(8)(self._prepared)
        self._version = json.loads(FILE.read_text())["version"]

    def _prepared(self, source, recipe):
        """The output, and the file with its expected logits."""
        folders = sorted(self._scratch.iterdir(), key=lambda folder: folder.stat().st_mtime)
        for folder in folders[:-64]:
            shutil.rmtree(folder)
        folder, groups = Path(tempfile.mkdtemp(dir=self._scratch)), json.loads(recipe)
        output = trials.write(source, groups, folder) if groups else source
        with expected_logits(output, trials.TOKENS) as file:
            return output, Path(shutil.copy(file, folder))

    def answer(self, source, groups, gpu):
        def compute():
            try:
                output, expected = self._prepared(source, json.dumps(groups))
            except MqtuiError as error:
                return Answer("unknown", error=f"mqtui: {error}")
            return self.probe(gpu).compute(output, expected, kernel_choice(Inventory.stored(output), gpu))

        return self.work.remembered(["logits", self._version, gpu, source.config, groups], compute)


def loading_units(table, row, scheme, gpu):
    """The layers of a family that load in a scheme."""
    family = replace(FamilyResults(**row), logit_failures=[])
    column = sum(tried <= gpu for tried in table["family_gpus"]) - 1

    def does_load(name, part):
        kernel = table["kernels"]["bfloat16"][KINDS.get(part, evidence.DENSE)].get(scheme)
        failures = family.outcomes(name, part, scheme)
        return (
            kernel and kernel[table["gpus"].index(gpu)] == "y" and all(own[column] == "y" for own in failures)
        )

    units = ((part, tuple(layer.split())) for part in COMPUTED_PARTS for layer in family.layers.get(part, ()))
    return [unit for part, unit in units if does_load(unit[0], part)]


def try_scheme(computer, table, row, source, scheme, gpus):
    """By GPU, each unit's answer."""

    def on(gpu):
        def attempt(units):
            names = {name for unit in units for name in unit}
            return computer.answer(source, [group_of(source, names, scheme)], gpu)

        units = loading_units(table, row, scheme, gpu)
        if units and (whole := attempt(units)).status == "unknown":
            return dict.fromkeys(units, whole)
        return bisect(units, attempt) if units else {}

    found = {gpu: on(gpu) for gpu in gpus}
    for gpu, answers in found.items():
        for reason in {answer.reason for answer in answers.values() if not loads(answer)}:
            names = [
                unit[0] for unit, answer in answers.items() if answer.reason == reason and not loads(answer)
            ]
            print(f"  {scheme} on {gpu}: {names}: {reason[:200]}", flush=True)
    return found


def outcomes(answers, scheme):
    """Letters for 8.0, 9.0 and 10.0. Blackwell is not computed, and shares only 16-bit kernels."""
    first, second = (LETTERS[answer.status] if fails(answer) else "y" for answer in (answers[0], answers[-1]))
    is_alike = native_capability(Group(select="*", **trials.EVERY_SCHEME[scheme]).target()) < 10
    return first + second + (first if first == second and is_alike else LETTERS["unknown"])


def family_results(computer, table, family):
    row, source = table["families"][family], computer.work.source(family, uneven=True)
    for gpu in COMPUTING_GPUS:
        if not loads(control := computer.answer(source, [], gpu)):
            print(f"{family}: the control fails on {gpu}: {control.reason[:200]}", flush=True)
            return {}
    # As in matrix.py, the GPUs take turns in families whose settings have no part in the choice of kernels.
    needs_both = "moe.routed" in row["layers"] or text_config(source.config).get("kv_lora_rank")
    computed, failing, errors = "", defaultdict(lambda: defaultdict(list)), []
    for turn, scheme in enumerate(table["schemes"]):
        gpus = COMPUTING_GPUS if needs_both else [COMPUTING_GPUS[turn % 2]]
        found = try_scheme(computer, table, row, source, scheme, gpus)
        answers = [answer for own in found.values() for answer in own.values()]
        errors += (answer.logit_error for answer in answers if loads(answer))
        computed += "y" if answers and all(answer.status != "unknown" for answer in answers) else NOT_TRIED
        for unit in dict.fromkeys(unit for own in found.values() for unit in own if fails(own[unit])):
            failing[outcomes([own.get(unit) for own in found.values()], scheme)][unit].append(scheme)
    print(
        f"{family}: {computed}, control {control.logit_error:.3f}, worst {max(errors, default=0):.3f}",
        flush=True,
    )
    return {"computed": computed} | ({"logit_failures": failure_rows(failing)} if failing else {})


def computed_schemes(computer, table):
    """The schemes whose logits agree in the reference family, in every kind of module that loads in them."""
    row, source = table["families"][REFERENCE], computer.work.source(REFERENCE, uneven=True)
    for scheme in trials.EVERY_SCHEME:
        is_fp8 = "FP8" in scheme  # in all else, Ada has Ampere's kernels
        found = try_scheme(computer, table, row, source, scheme, REFERENCE_GPUS if is_fp8 else COMPUTING_GPUS)
        answers = [answer for own in found.values() for answer in own.values()]
        if answers and all(map(loads, answers)):
            yield scheme


def parse_arguments(parser):
    parser.add_argument("--with", dest="python", required=True, help="the interpreter that has vLLM")
    parser.add_argument("--work", type=Path, default=Path("build/matrix"))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    return parser.parse_intermixed_args()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    arguments = parse_arguments(parser)
    table = json.loads(FILE.read_text())
    rows = table["families"]
    families = arguments.families or [
        name for name in rows if name in zoo.CLASSES and "lacks" not in rows[name]
    ]
    with ExitStack() as stack:
        computer = Computer(arguments.python, Work(arguments.work), stack)
        if not arguments.families:
            table["computed"] = {"gpus": REFERENCE_GPUS, "schemes": list(computed_schemes(computer, table))}
            write_table(FILE, table)
        for family in families:
            loading = {
                key: value for key, value in rows[family].items() if key not in ("computed", "logit_failures")
            }
            rows[family] = loading | family_results(computer, table, family)
            write_table(FILE, table)


if __name__ == "__main__":
    main()
