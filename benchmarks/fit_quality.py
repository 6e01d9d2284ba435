"""`mqtui fit` beside the usual mixed recipe at the same size, by KL on held-out text.

python benchmarks/fit_quality.py --text wikitext2-valid.txt --work results --peer-python peer/bin/python
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomli_w
import torch
from accuracy_bench import Bench, Result, add_arguments
from safetensors.torch import load_file, save_file

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.engine.io.reader import Reader
from mqtui.plan.plan import resolve
from mqtui.preset.files import build_preset
from mqtui_kernels.backends import load_backend

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("time", "recipe", "peer", "two-schemes", "weights-only", "budgets")
CACHE = "fit-cache"  # in place of the user's
BUDGETS = (0.9, 0.95, 1.0, 1.08, 1.2)  # times the recipe's size
RECIPE = [
    {"select": ["linear"], "scheme": "W4A16", "group_size": 32},
    {"select": ["attention"], "format": "int8", "activation_bits": 16, "strategy": "channel"},
]


class RestackingBench(Bench):
    """transformers reads granite's experts only from stacked banks, so mqtui decodes them into those."""

    def score(self, folder):
        source, quantized = open_checkpoint(self.source), open_checkpoint(folder)
        if not any(module.is_bank for module in source.modules.values()):
            return super().score(folder)
        reader = Reader(quantized, load_backend("numba"))
        weights = {
            name: each for file in source.shards for name, each in load_file(self.source / file).items()
        }
        for name, module in quantized.modules.items():
            if module.scheme:
                original = source.selectable[name]
                target = weights[original.main_tensor.name]
                if place := original.slice:
                    target = target[place.expert, place.rows.start : place.rows.stop]
                target.copy_(reader.weight(module, dtype=torch.bfloat16))
        with tempfile.TemporaryDirectory(dir=self.folder) as dense:
            save_file(weights, Path(dense, "model.safetensors"), {"format": "pt"})
            del weights
            Path(dense, "config.json").write_text(json.dumps(source.config))
            return super().score(Path(dense))


def fit(bench: Bench, size_bytes: int, *flags: str) -> tuple[dict, float]:
    """The command's JSON, and its wall time in seconds."""
    command = [
        sys.executable,
        "-m",
        "mqtui",
        "fit",
        bench.source,
        "--size",
        str(size_bytes),
        "--device",
        "cpu",
    ]
    started = time.perf_counter()
    output = subprocess.run([*command, *flags, "--json"], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output), time.perf_counter() - started


def our_recipe(bench: Bench, fitted: dict) -> Result:
    """The recipe with a fitted preset's method and calibration text."""
    groups = [group | {"method": fitted["group"][0]["method"]} for group in RECIPE]
    return bench.ours("fit-recipe", tomli_w.dumps(fitted | {"group": groups}))


def print_row(name: str, result: Result, fitted: Result, predicted: float | None = None) -> None:
    cells = [name, f"{result.size_bytes / 1e6:.1f} MB", f"{result.kl:.4f}", f"{result.top1:.1%}"]
    cells += [f"{predicted:.4f}" if predicted else "", f"{fitted.kl / result.kl:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(bench: Bench, size_bytes: int, cases: list[str]) -> None:
    report, _ = fit(bench, size_bytes)
    preset = report["preset"]
    fitted = bench.ours("fit-1.0", tomli_w.dumps(preset))
    print("| Preset | Size | KL | Top-1 | Predicted KL | Fitted over this |\n" + "|---" * 6 + "|")
    print_row(f"fitted, {len(preset['group'])} groups", fitted, fitted, report["predicted_kl"])
    if "recipe" in cases:
        print_row("recipe, mqtui", our_recipe(bench, preset), fitted)
    if "peer" in cases:
        print_row("recipe, llm-compressor", bench.peer("mixed"), fitted)
        print_row("HIGGS mix, llm-compressor", bench.peer("higgs"), fitted)
    variants = {
        "two-schemes": ("--schemes", "W4A16:32", "W8A16:channel"),
        "weights-only": ("--weights-only", "--method", preset["group"][0]["method"]),
    }
    for case, flags in variants.items():
        if case in cases:
            other, _ = fit(bench, size_bytes, *flags)
            text = tomli_w.dumps(other["preset"] | {"calibration": preset["calibration"]})
            print_row(f"fitted, {case}", bench.ours(f"fit-{case}", text), fitted, other["predicted_kl"])


def sweep(bench: Bench, size_bytes: int, plot: Path | None) -> None:
    print("\n| Budget | Size | Groups | Predicted KL | Measured KL |\n" + "|---" * 5 + "|")
    points = []
    for share in BUDGETS:
        report, _ = fit(bench, int(share * size_bytes))
        result = bench.ours(f"fit-{share}", tomli_w.dumps(report["preset"]))
        points.append((result.size_bytes, report["predicted_kl"], result.kl))
        print(
            f"| {share * size_bytes / 1e6:.1f} MB | {result.size_bytes / 1e6:.1f} MB "
            f"| {len(report['preset']['group'])} | {report['predicted_kl']:.4f} | {result.kl:.4f} |",
            flush=True,
        )
    in_order = sorted(points, key=lambda point: point[1]) == sorted(points, key=lambda point: point[2])
    print(f"\nPredicted and measured KL fall in {'the same' if in_order else 'a different'} order.")
    if plot:
        from fit_plot import draw

        others = {"recipe, llm-compressor": bench.peer("mixed"), "HIGGS mix": bench.peer("higgs")}
        others["recipe, mqtui"] = our_recipe(bench, report["preset"])
        draw(plot, report["frontier"], points, others)


def print_times(bench: Bench, size_bytes: int) -> None:
    """Whole commands. The first starts from an empty cache, so it samples its text too."""
    shutil.rmtree(bench.folder / CACHE, ignore_errors=True)
    _, measuring_s = fit(bench, size_bytes)
    again = sorted(fit(bench, int(share * size_bytes))[1] for share in BUDGETS[2:])
    print(
        f"Measuring: {measuring_s:.0f} s. Another budget: {again[0]:.2f} to {again[-1]:.2f} s.\n", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--plot", type=Path, help="draw the budgets into this file; needs matplotlib")
    arguments = parser.parse_args()
    bench = RestackingBench(
        arguments.model, arguments.text, arguments.work, arguments.peer_python, arguments.windows
    )
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / CACHE)
    size_bytes = resolve(open_checkpoint(bench.source), build_preset({"group": RECIPE})).size_bytes
    if "time" in arguments.cases:
        print_times(bench, size_bytes)
    if set(arguments.cases) - {"time"}:
        compare(bench, size_bytes, arguments.cases)
    if "budgets" in arguments.cases:
        sweep(bench, size_bytes, arguments.plot)


if __name__ == "__main__":
    main()
