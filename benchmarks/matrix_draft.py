"""Try a tiny MTP head in vLLM's draft model, and add the outcomes to the table that matrix.py wrote.

    python benchmarks/matrix_draft.py --with VLLM_PYTHON [FAMILY ...]

The draft's blocks are the family's usual layers, which matrix.py tries one by one and on every GPU. Here a
block is quantized as a whole, which tries the names that the draft gives it, and the draft's own loader.
"""

import argparse
import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from matrix import Work, bisect, fails, letters, loads, write_table
from support import mtp, trials

from mqtui import open_checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import errors_in
from mqtui.runtimes.evidence import DRAFT_GPU, TABLES, DraftResults, kind_of
from mqtui.runtimes.gpus import GENERATIONS
from mqtui.runtimes.loader_probe import Headers, LoaderProbe
from mqtui.runtimes.serving.kernels import kernel_choice
from mqtui.runtimes.vllm import EVIDENCE
from mqtui.runtimes.vllm_draft import BLOCK, draft_part, layer_contents
from mqtui.verification.installed import planned_headers


class DraftTrial:
    def __init__(self, probe, work, family, schemes):
        self._probe, self._work, self._schemes = probe, work, schemes
        self._source = Path(work.source(family).name)

    def _with_head(self, *without):
        folder = self._source.with_name("-".join((self._source.name, "mtp", *without)))
        return open_checkpoint(mtp.add_head(self._source, folder, without))

    def _ask(self, headers, inventory):
        kernels = kernel_choice(inventory, DRAFT_GPU, with_draft=True)
        question = [self._probe.version, DRAFT_GPU, kernels, headers.json()]
        return self._work.remembered(question, lambda: self._probe.ask(headers, kernels=kernels))

    def _unquantized(self, checkpoint):
        return self._ask(Headers.stored(checkpoint), Inventory.stored(checkpoint))

    def results(self):
        """None if the head does not load even unquantized."""
        checkpoint = self._with_head()
        if not loads(self._unquantized(checkpoint)):
            return None
        inventory = Inventory.stored(checkpoint)
        usual = (names for prefix, names in layer_contents(inventory.main).items() if prefix)
        own = sorted(set().union(*layer_contents(inventory.mtp).values()).difference(*usual))
        copies = (name for name in own if name in mtp.COPIES)
        spare = [name for name in copies if loads(self._unquantized(self._with_head(name)))]
        return DraftResults(own, [name for name in own if name not in spare], self._outcomes(checkpoint, own))

    def _outcomes(self, checkpoint, own):
        parts, inventory = defaultdict(list), Inventory.stored(checkpoint)
        for weights in inventory.weights:
            part = draft_part(weights.module, own)
            if part and (part != BLOCK or weights.module.role):
                parts[part] += weights.modules
        answers = {part: [] for part in parts}
        for scheme in self._schemes:
            # A part that has never loaded is built without quantization, once it has failed twice.
            hopeless = {
                part: failed[0]
                for part, earlier in answers.items()
                if len(failed := [*filter(fails, earlier)]) > 1 and not any(map(loads, earlier))
            }
            attempt = partial(self._attempt, checkpoint, parts, scheme)
            tried = [
                part for part in parts if part not in hopeless and self._plan(checkpoint, parts[part], scheme)
            ]
            together = [part for part in tried if not any(map(fails, answers[part]))]
            found = hopeless | (bisect(together, attempt) if together else {})
            found |= {part: attempt([part]) for part in tried if part not in together}
            for part in parts:
                answers[part].append(found.get(part))
        return {part: letters(own) for part, own in answers.items()}

    def _plan(self, checkpoint, modules, scheme):
        """Of the modules that have a kernel for the scheme. None unless the model itself would then load."""
        column = list(GENERATIONS).index(DRAFT_GPU)
        names = [own.name for own in modules if EVIDENCE.kernel(kind_of(own), scheme)[column] == "y"]
        if not names:
            return None
        plan = trials.plan(checkpoint, [{"select": names, **trials.EVERY_SCHEME[scheme]}])
        return None if errors_in(plan.problems) or plan.verdicts["vllm"].gpus[DRAFT_GPU] != "loads" else plan

    def _attempt(self, checkpoint, parts, scheme, chosen):
        plan = self._plan(checkpoint, [module for part in chosen for module in parts[part]], scheme)
        return self._ask(planned_headers(plan), plan.inventory)


def add_drafts(probe, work, families):
    file = TABLES / "vllm.json"
    table = json.loads(file.read_text())
    if probe.version != table["version"]:
        sys.exit(f"The table is of vLLM {table['version']}. Run matrix.py first.")
    for family in families:
        results = DraftTrial(probe, work, family, table["schemes"]).results()
        print(f"{family}: {results.outcomes if results else 'the control fails'}", flush=True)
        table["families"][family].pop("draft", None)
        table["families"][family] |= {"draft": results._asdict()} if results else {}
        write_table(file, table)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=mtp.FAMILIES)
    parser.add_argument("--with", dest="python", default=sys.executable, help="the interpreter that has vLLM")
    parser.add_argument("--work", type=Path, default=Path("build/matrix"))
    arguments = parser.parse_args()
    with LoaderProbe(arguments.python, "vllm", DRAFT_GPU) as probe:
        add_drafts(probe, Work(arguments.work), arguments.families)


if __name__ == "__main__":
    main()
