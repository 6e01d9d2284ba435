"""Rehearse `int4` on models of real size, on a simulated GPU whose tensors have shapes and no values.

    python benchmarks/real_shapes.py [--jobs llama-8b] [--layers 2]

Needs torch's CPU build and 9 GB of disk. The calibration is the product's own code, on 128 × 1,024 tokens.
Exits 1 if a job runs out of the card's or the host's memory. The time is an estimate from the counts.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import dry_calibration, simulated_cuda, twins

from mqtui.plan.cost import cost_of
from mqtui.plan.duration import Work
from mqtui.plan.machine import Machine
from mqtui.runtimes.gpus import GIB, find_gpu

JOBS = {
    "llama-8b": (twins.LLAMA_8B, "RTX 4080", 32 * GIB),
    "llama-70b": (twins.LLAMA_70B, "RTX 4090", 64 * GIB),
    "qwen3-30b-a3b": (twins.QWEN3_30B_A3B, "RTX 4090", 64 * GIB),
}
OTHERS_BYTES = 4 * GIB  # of the host, for the system and for torch itself
STEP_S, SYNC_S = 0.5e-6, 30e-6


def rehearse(name, layers):
    config, card_name, host_bytes = JOBS[name]
    machine = Machine(host_bytes - OTHERS_BYTES, host_bytes, find_gpu(card_name))
    config = config | {"num_hidden_layers": layers or config["num_hidden_layers"]}
    events = []
    with tempfile.TemporaryDirectory() as folder:
        plan = dry_calibration.twin_plan(Path(folder), config, 128, 1024)
        card, files = dry_calibration.calibrate(
            plan, Path(folder), machine.device_free_bytes, machine.free_bytes, events.append
        )
        cost, h100 = cost_of(plan, machine, smoke=False), machine._replace(gpu=find_gpu("H100"))
        planned_s = cost_of(plan, h100, smoke=False).elapsed_s
    counts, is_cached = card.counts, 2 * plan.checkpoint.size_bytes <= host_bytes
    work = Work(
        counts.flops,
        counts.fp32_flops,
        counts.memory_bytes,
        counts.operations,
        counts.transferred_bytes,
        (plan.checkpoint.size_bytes if is_cached else files.read_bytes)
        + files.scratch_bytes
        + plan.tensor_bytes,
    )
    elapsed_s = work.elapsed_s(h100.speed()) + STEP_S * counts.sequential_steps + SYNC_S * counts.syncs
    for event in events:
        if event.kind == "note":
            print(f"{name}: {event.message}", file=sys.stderr)
    figures = {
        "Card, host": f"{card_name}, {host_bytes // GIB} GiB",
        "Peak on the card": f"{card.peak / 1e9:.1f} GB",
        "Peak of tensors on the host": f"{counts.peak_host_bytes / 1e9:.1f} GB",
        "The plan's `device_bytes`": f"{cost.device_bytes / 1e9:.1f} GB",
        "The plan's `host_bytes`": f"{cost.host_bytes / 1e9:.1f} GB",
        "PFLOP in 16 bits, in fp32": f"{counts.flops / 1e15:.1f}, {counts.fp32_flops / 1e15:.2f}",
        "Moved on the card": f"{counts.memory_bytes / 1e12:.0f} TB",
        "Moved to and from the host": f"{counts.transferred_bytes / 1e9:,.0f} GB",
        "Read from the checkpoint": f"{files.read_bytes / 1e9:,.0f} GB",
        "Written beside the output": f"{files.scratch_bytes / 1e9:,.0f} GB",
        "Kernel launches": f"{counts.operations:,}",
        "Host syncs": f"{counts.syncs:,}",
        "Estimate for an H100": f"{elapsed_s / 60:.0f} min",
        "The plan's `elapsed_s` for an H100": f"{planned_s / 60:.0f} min",
    }
    return figures, counts.peak_host_bytes <= machine.free_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    arguments = parser.parse_args()
    simulated_cuda.install()
    columns, fits = zip(*(rehearse(name, arguments.layers) for name in arguments.jobs), strict=True)
    print(f"| | {' | '.join(arguments.jobs)} |\n{'|---' * (len(columns) + 1)}|")
    for caption in columns[0]:
        print(f"| {caption} | {' | '.join(column[caption] for column in columns)} |")
    return int(not all(fits))


if __name__ == "__main__":
    sys.exit(main())
