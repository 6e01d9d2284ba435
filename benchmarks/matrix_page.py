"""Write the tables of docs/runtimes.md from the evidence. With --check, only fail if they are out of date."""

import sys
from collections import defaultdict
from pathlib import Path

from mqtui.formats.schemes import SHORTHANDS, make_scheme
from mqtui.runtimes import transformers, vllm
from mqtui.runtimes.evidence import DENSE, EMBEDDING, EXPERTS, HEAD
from mqtui.runtimes.gpus import GENERATIONS, native_capability

PAGE = Path(__file__).parents[1] / "docs" / "runtimes.md"
MARK = "<!-- Below this line, benchmarks/matrix_page.py writes the page. -->\n"
KINDS = {DENSE: "Dense layers", EXPERTS: "Experts", HEAD: "Head", EMBEDDING: "Embedding"}
SCHEMES = {name: make_scheme(*shorthand) for name, shorthand in SHORTHANDS.items()}
PARTS = ("attention", "mlp", "moe.shared", "moe.routed", "lm_head", "embedding")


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
    words = {"y": "yes", "n": "no", "w": "wrong"}
    rows = [
        [
            f"`{name}`",
            *(where(vllm.EVIDENCE.kernel(kind, scheme.label)) for kind in KINDS),
            f"{native_capability(scheme)}+" if scheme.activations else "–",
            ", ".join(words.get(transformers.EVIDENCE.kernel(kind, scheme.label), "?") for kind in KINDS),
        ]
        for name, scheme in SCHEMES.items()
    ]
    return table(["Scheme", *KINDS.values(), "Native speed", "transformers, the same four"], rows)


def exceptions(family):
    """What does not load of the parts that roles select, and of the token embedding."""
    if family is None:
        return "unknown"
    if family.lacks:
        return "not implemented"
    names = {scheme.label: name for name, scheme in SCHEMES.items()}
    parts = {layer.split()[0]: part for part in PARTS for layer in family.layers.get(part, ())}
    failing = defaultdict(set)
    for failure in family.failures:
        for layer in failure["layers"]:
            part = parts.get(layer)
            if part and (
                part != "embedding" or any(word in layer for word in ("tokens", "word", "wte", "_in"))
            ):
                failing[part].update(names.get(label, label) for label in failure["schemes"])
    texts = [
        part if "*" in schemes or len(schemes) > 10 else f"{part} in {', '.join(sorted(schemes))}"
        for part, schemes in sorted(failing.items(), key=lambda entry: PARTS.index(entry[0]))
    ]
    return "all but " + "; ".join(texts) if texts else "all"


def families_table(evidence):
    alike = defaultdict(list)
    for name, family in evidence.families.items():
        alike[exceptions(family)].append(name)
    rows = sorted(alike.items(), key=lambda row: (-len(row[1]), row[0]))
    return table(["Loads", "Families"], [[text, ", ".join(names)] for text, names in rows])


def tried(evidence):
    count = sum(not family.lacks for family in evidence.families.values())
    return f"{evidence.version()}: {count} families"


def main():
    old = PAGE.read_text()
    new = f"""{old.partition(MARK)[0]}{MARK}
### By scheme

The compute capabilities on which vLLM loads each kind of module. Below "Native speed", activations stay at
16 bits.

{schemes_table()}
### By family, in vLLM {tried(vllm.EVIDENCE)}

"All" is all that the table above allows. A part is listed if any of its layers failed or stayed unconfirmed
on any GPU; `mqtui plan` tells which.

{families_table(vllm.EVIDENCE)}
### By family, in transformers {tried(transformers.EVIDENCE)}

{families_table(transformers.EVIDENCE)}"""
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(new)
    elif new != old:
        sys.exit(f"{PAGE.name} is out of date. Run benchmarks/matrix_page.py.")


if __name__ == "__main__":
    main()
