"""Write the tables of docs/runtimes.md from the evidence. With --check, only fail if they are out of date."""

import sys
from pathlib import Path

from mqtui.formats.schemes import SHORTHANDS, make_scheme
from mqtui.runtimes import transformers, vllm
from mqtui.runtimes.evidence import COMPUTED_PARTS, DENSE, EMBEDDING, EXPERTS, HEAD
from mqtui.runtimes.gpus import GENERATIONS, native_capability

PAGE = Path(__file__).parents[1] / "docs" / "runtimes.md"
MARK = "<!-- Below this line, benchmarks/matrix_page.py writes the page. -->\n"
KINDS = {DENSE: "dense", EXPERTS: "experts", HEAD: "head", EMBEDDING: "embedding"}
SCHEMES = {name: make_scheme(*shorthand) for name, shorthand in SHORTHANDS.items()}


def table(headings, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def where(outcomes):
    """The capabilities on which it loads."""
    gpus = [gpu for gpu, letter in zip(GENERATIONS, outcomes, strict=True) if letter == "y"]
    if not gpus:
        return "no"
    holes = [str(gpu) for gpu in GENERATIONS if gpu > gpus[0] and gpu not in gpus]
    return f"{gpus[0]}+" + (f" but {', '.join(holes)}" if holes else "")


def schemes_table():
    alike = {}
    for name, scheme in SCHEMES.items():
        cells = (
            *(where(vllm.EVIDENCE.kernel(kind, scheme.label)) for kind in KINDS),
            f"{native_capability(scheme)}+" if scheme.activations else "–",
            ", ".join(
                word
                for kind, word in KINDS.items()
                if transformers.EVIDENCE.kernel(kind, scheme.label) != "y"
            ),
        )
        alike.setdefault(cells, []).append(f"`{name}`")
    headings = ["Scheme", *map(str.title, KINDS.values()), "Native speed", "Not in transformers"]
    return table(headings, [[", ".join(names), *cells] for cells, names in alike.items()])


def exceptions(family):
    """The parts that fail in every scheme, and with a star those that fail in some."""
    parts = {layer.split()[0]: part for part in COMPUTED_PARTS for layer in family.layers.get(part, ())}
    failing = {}
    for failure in (*family.failures, *family.logit_failures):
        for layer in failure["layers"]:
            part = parts.get(layer)
            if part and (
                part != EMBEDDING or any(word in layer for word in ("tokens", "word", "wte", "_in"))
            ):
                failing[part] = failing.get(part) or "*" in failure["schemes"]
    if len(failing) > 3:
        return "most parts" + "\\*" * (not all(failing.values()))
    blocks = [] if family.layers.keys() - {HEAD, EMBEDDING} else ["blocks"]  # they are Conv1D
    return ", ".join(
        blocks + [part + "\\*" * (not failing[part]) for part in COMPUTED_PARTS if part in failing]
    )


def with_exceptions(word, family):
    return f"{word} ({parts})" if (parts := exceptions(family)) else word


def families_table():
    rows = []
    for name, family in vllm.EVIDENCE.families.items():
        word = "computed" if "y" in family.computed else "tested"
        other = transformers.EVIDENCE.families.get(name)
        in_vllm = "no" if family.lacks else with_exceptions(word, family)
        rows.append([name, in_vllm, exceptions(other) if other else "untested"])
    versions = vllm.EVIDENCE.version(), transformers.EVIDENCE.version()
    return table(["Family", f"vLLM {versions[0]}", f"Not in transformers {versions[1]}"], rows)


def other_families():
    rows = transformers.EVIDENCE.families.items()
    return ", ".join(with_exceptions(name, row) for name, row in rows if name not in vllm.EVIDENCE.families)


def main():
    old = PAGE.read_text()
    new = f"""{old.partition(MARK)[0]}{MARK}
## By scheme

The compute capabilities on which vLLM loads each kind of module.

{schemes_table()}
## By family

Look up the `model_type` of `config.json`. The parts listed must stay unquantized; with a star, only in
some schemes or on some GPUs, which `mqtui plan` names.

{families_table()}
Tested only in transformers: {other_families()}.
"""
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(new)
    elif new != old:
        sys.exit(f"{PAGE.name} is out of date. Run benchmarks/matrix_page.py.")


if __name__ == "__main__":
    main()
