"""What GPTQ costs beside llm-compressor's, in CPU time on one thread. Prints a Markdown table.

python benchmarks/accuracy_speed.py --text wikitext2-valid.txt --work results --peer-python peer/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from accuracy import SMALL, bundled, on_file
from accuracy_bench import WINDOW_TOKENS, WINDOWS, Bench, add_arguments

from mqtui.engine.model.products import slow_dtypes

HERE = Path(__file__).parent


def solver(bench: Bench) -> None:
    for name, python, side in (
        ("llm-compressor", bench.peer_python, "peer"),
        ("mqtui", sys.executable, "mqtui"),
    ):
        output = subprocess.check_output([python, HERE / "accuracy_solver.py", side], text=True)
        result = json.loads(output.splitlines()[-1])
        row(f"Solver, {name}", f"{result['cpu_s']:.2f} s", f"loss {result['relative_loss']:.6f}")


def peer(bench: Bench) -> None:
    result = bench.peer("gptq")
    row("Job, llm-compressor", f"{result.cpu_s:.0f} s", f"KL {result.kl:.4f}")


def job(bench: Bench, ranks: int = 1) -> None:
    result = bench.ours(f"gptq-{ranks}", on_file(bundled("w4a16-gptq"), bench.calibration), ranks)
    row(f"Job, mqtui, ranks: {ranks}", f"{result.cpu_s:.0f} s", f"KL {result.kl:.4f}")


def products(bench: Bench) -> None:
    """The time of the matrix products alone, at the best rate that this core has for large ones."""
    config = json.loads((bench.source / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    forward = hidden * (2 * hidden + 2 * keys + 3 * inner) + hidden * WINDOW_TOKENS  # attention is causal
    hessians, drifts = (3 * hidden**2 + inner**2) // 2, 3 * hidden**2 + hidden * inner
    # The original model runs once, and so does the quantized one.
    operations = 2 * (2 * forward + hessians + drifts) * config["num_hidden_layers"] * WINDOWS * WINDOW_TOKENS
    dtypes = {torch.float32, torch.bfloat16} - slow_dtypes()
    rate = max(map(best_rate, dtypes))
    # The solver factors the Hessian and passes each column's error to all later ones, in fp32.
    for name, count, own_rate in (
        ("solver", 4 / 3 * 4096**3, best_rate(torch.float32)),
        ("job", operations, rate),
    ):
        work = f"{count / 1e9:,.0f} GFLOP at {own_rate / 1e9:.0f} a second"
        row(f"Matrix products of mqtui's {name}", f"{count / own_rate:.3g} s", work)


def best_rate(dtype: torch.dtype) -> float:
    matrix, times = torch.randn(2048, 2048, dtype=dtype), []
    for _ in range(10):
        started = time.process_time()
        matrix @ matrix.T
        times.append(time.process_time() - started)
    return 2 * len(matrix) ** 3 / min(times)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


PARTS = {
    "solver": solver,
    "peer": peer,
    "job": job,
    "ranks": lambda bench: job(bench, 2),
    "products": products,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    bench = Bench(SMALL, arguments.text, arguments.work, arguments.peer_python, arguments.windows)
    print("| | CPU time | |\n|---|---|---|")
    for part in arguments.parts:
        PARTS[part](bench)


if __name__ == "__main__":
    main()
