"""Calibrated methods beside llm-compressor's, by KL on held-out text. Prints Markdown tables.

python benchmarks/accuracy.py --text wikitext2-valid.txt --work results --peer-python peer/bin/python
"""

import argparse
import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

from accuracy_bench import WINDOW_TOKENS, WINDOWS, Bench, add_arguments
from processes import measure

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def bundled(name: str, method: str | None = None) -> str:
    """A bundled preset, optionally with one method for all its groups.

    It leaves nothing to the machine, and its scales are positive, as llm-compressor's are.
    """
    text = (files("mqtui_presets") / f"{name}.toml").read_text().replace("version = 3", "version = 2")
    text = text.replace('scheme = "NVFP4"\n', 'scheme = "NVFP4"\nmethod = "gptq"\n')
    if method:
        text = re.sub(r"method = .*\n", "", text).replace("[[group]]\n", f'[[group]]\nmethod = "{method}"\n')
    return text


def on_file(preset: str, path: Path) -> str:
    settings = f"data = {json.dumps(str(path))}\nsamples = {WINDOWS}\nsequence_length = {WINDOW_TOKENS}\n"
    return f"{preset}\n[calibration]\n{settings}"


def comparison(bench: Bench, case: str):
    """The baseline's name and result, then ours."""
    if case == "imatrix":
        return (
            "llm-compressor, data-free",
            bench.peer("data-free"),
            bench.ours(case, bundled("w4a16-imatrix")),
        )
    if case in ("gptq", "gptq-self"):
        preset = bundled("w4a16-gptq")
        preset = on_file(preset, bench.calibration) if case == "gptq" else preset
        return "llm-compressor, GPTQ", bench.peer("gptq"), bench.ours(case, preset)
    return (
        "the same with rtn",
        bench.ours(f"{case}-rtn", bundled(case, "rtn")),
        bench.ours(case, bundled(case)),
    )


def print_accuracy(bench: Bench, cases: list[str]) -> None:
    print("| Case | KL | Top-1 | Perplexity | CPU time | Baseline | Its KL | Its time | KL ratio |")
    print("|---" * 9 + "|")
    for case in cases:
        name, baseline, ours = comparison(bench, case)
        print(
            f"| {case} | {ours.kl:.4f} | {ours.top1:.1%} | {ours.perplexity:.2f} | {ours.cpu_s:.0f} s "
            f"| {name} | {baseline.kl:.4f} | {baseline.cpu_s:.0f} s | {ours.kl / baseline.kl:.2f} |",
            flush=True,
        )


def print_memory(bench: Bench, method: str) -> None:
    """Peak resident memory of a whole job that calibrates from a text file."""
    output, preset = bench.folder / "memory", bench.folder / "memory.toml"
    preset.write_text(on_file(bundled("w4a16-gptq", method), bench.calibration_text))
    shutil.rmtree(output, ignore_errors=True)
    _, cpu_s, peak_bytes, _ = measure(bench.mqtui_command(preset, output))
    size_bytes = sum(file.stat().st_size for file in bench.source.glob("*.safetensors"))
    print(
        f"{method}: peak {peak_bytes / 1e9:.2f} GB, checkpoint {size_bytes / 1e9:.2f} GB, CPU {cpu_s:.0f} s"
    )


def main() -> None:
    cases = ["imatrix", "gptq", "gptq-self", "awq-fp8", "nvfp4-fp8"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--model", help=f"default: {SMALL}, or {MOE} with --memory")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--memory", metavar="METHOD", help="measure this method's peak memory instead")
    arguments = parser.parse_args()
    model = arguments.model or (MOE if arguments.memory else SMALL)
    bench = Bench(model, arguments.text, arguments.work, arguments.peer_python, arguments.windows)
    if arguments.memory:
        print_memory(bench, arguments.memory)
    else:
        print_accuracy(bench, arguments.cases)


if __name__ == "__main__":
    main()
