"""Whole-process time and peak memory of mqtui, llm-compressor's `model_free_ptq` and a durable copy.

Prints the tables of docs/speed.md, each under its heading. The source is read once before each run.
mqtui's time includes verifying, checksums and syncing its output; the peer's includes none of those.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tomli_w
from processes import MQTUI, measure, median, size_bytes, synthetic, warm

PEER = Path(__file__).with_name("speed_peer.py")
INT4 = {"scheme": "W4A16", "group_size": 32}
MIXED = [{"select": "mlp", **INT4}, {"select": "attention", "scheme": "W8A8"}]
RECIPES = {
    "MLP int4 g32, attention W8A8": MIXED,
    **{scheme: [{"select": "linear", "scheme": scheme}] for scheme in ("FP8_DYNAMIC", "NVFP4A16")},
}
OTHER_SCHEMES = ("W4A16", "W4A16_ASYM", "FP8_BLOCK", "MXFP4A16")
IMPORT_TORCH = "import gc; gc.set_threshold(100_000); import torch; gc.freeze()"  # as the command does
# The command line, with a clock around the self-test and around each check of real rows.
TIMED_CHECKS = """
import atexit, os, threading, time
from pathlib import Path
from mqtui.cli.main import main
from mqtui.engine import job
from mqtui.engine.hardware import checked
import mqtui_kernels.cpu.backend  # LLVM, which the job needs anyway
spent = []
def timed(work, on_main_thread):
    def run(*arguments, **options):
        started, result = time.perf_counter(), work(*arguments, **options)
        if (threading.current_thread() is threading.main_thread()) == on_main_thread:
            spent.append(time.perf_counter() - started)
        return result
    return run
job.self_test, checked.encoding_fault = timed(job.self_test, True), timed(checked.encoding_fault, False)
atexit.register(lambda: Path(os.environ["SPENT"]).write_text(str(sum(spent))))
raise SystemExit(main())
"""


class Bench:
    def __init__(self, arguments):
        self.arguments, self.work, self.output = arguments, arguments.work, arguments.work / "output"
        self.earlier = arguments.earlier_python and [arguments.earlier_python, *MQTUI[1:]]

    def source(self, kind="llama", layers=None):
        return synthetic(self.work, kind, layers or self.arguments.layers)

    def fresh(self, source, command, **options):
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        warm(source)
        return measure(command, **options)

    def job(self, source, groups, program=MQTUI, **environment):
        preset = self.work / "preset.toml"
        preset.write_text(tomli_w.dumps({"version": 2, "runtimes": [], "group": groups}))
        options = ["--model", source, "--output", self.output, "--device=cpu", "--no-smoke"]
        return self.fresh(source, [*program, "run", preset, *options], **environment)

    def compiled(self, groups, program=MQTUI):
        """Run the recipe on one layer, so that its kernels are in the cache."""
        self.job(self.source(layers=1), groups, program)

    def copy(self, source):
        return self.fresh(source, ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', source, self.output])

    def compare(self, source, recipes):
        """mqtui, the earlier mqtui and the copy take turns, since a disk's speed drifts."""
        arguments, rows, copies = self.arguments, [], []
        for name, groups in recipes.items():
            self.compiled([group | {"select": "linear"} for group in groups] if len(groups) == 1 else groups)
            runs, earlier = [], []
            for _ in range(arguments.repeats):
                runs.append(self.job(source, groups))
                earlier += [self.job(source, groups, self.earlier)] if self.earlier else []
            copies += [self.copy(source) for _ in range(max(1, arguments.repeats // len(recipes)))]
            ours, more = median(runs), []
            if arguments.peer_python:
                command = [arguments.peer_python, PEER, source, self.output, json.dumps(groups)]
                peer = self.fresh(source, command, limit_s=arguments.peer_limit_s)
                figures = seconds(peer), gigabytes(peer), f"{peer.elapsed_s / ours.elapsed_s:.1f}×"
                more += [f"over {figure}" if peer.stopped else figure for figure in figures]
            if self.earlier:
                more.append(seconds(median(earlier)))
            rows.append((name, ours, more))
        copy = median(copies)
        print(f"{size_bytes(source) / 1e9:.2f} GB, which take {seconds(copy)} to copy durably.")
        importing = median([measure([sys.executable, "-c", IMPORT_TORCH]) for _ in range(3)])
        print(f"Each of mqtui's times includes {seconds(importing)} to import torch.\n")
        others = ["llm-compressor", "Its peak", "Speed-up"] if arguments.peer_python else []
        head("Recipe", "Time", "÷ copy", "Peak", *others, *["Earlier mqtui"] * bool(self.earlier))
        for name, ours, more in rows:
            row(name, seconds(ours), f"{ours.elapsed_s / copy.elapsed_s:.2f}", gigabytes(ours), *more)

    def large_tensors(self):
        self.compare(self.source(layers=self.arguments.large_layers), RECIPES)

    def small_experts(self):
        self.compare(self.source("experts"), {"int4 g32": [{"select": "moe", **INT4}]})

    def other_jobs(self):
        head("Job", "Time", "Peak")
        jobs = {"The first recipe with `rtn`": [group | {"method": "rtn"} for group in MIXED]}
        jobs |= {scheme: [{"select": "linear", "scheme": scheme}] for scheme in OTHER_SCHEMES}
        quantized = self.work / "quantized"
        for name, groups in jobs.items():
            self.compiled(groups)
            timing = self.job(self.source(), groups)
            row(name, seconds(timing), gigabytes(timing))
            if name == "FP8_BLOCK":
                shutil.rmtree(quantized, ignore_errors=True)
                self.output.rename(quantized)
        timing = self.job(quantized, [{"select": "linear", **INT4}])
        row("From FP8_BLOCK to int4 g32", seconds(timing), gigabytes(timing))
        shutil.rmtree(quantized)

    def scaling(self):
        head("Input", "Time", "Peak")
        self.compiled(MIXED)
        for layers in self.arguments.scaling_layers:
            source = self.source(layers=layers)
            timing = self.job(source, MIXED)
            row(f"{size_bytes(source) / 1e9:.1f} GB", seconds(timing), gigabytes(timing))

    def the_first_run(self):
        head("One layer", "First run", "With cached kernels")
        for name, program in (("mqtui", MQTUI), ("Earlier mqtui", self.earlier))[: 1 + bool(self.earlier)]:
            with tempfile.TemporaryDirectory() as cache:
                runs = [
                    self.job(
                        self.source(layers=1), MIXED, program, MQTUI_KERNEL_CACHE=cache, NUMBA_CACHE_DIR=cache
                    )
                    for _ in range(2)
                ]
            row(name, *map(seconds, runs))

    def the_spot_check(self):
        head("Job", "Spot check", "Share")
        self.compiled(MIXED)
        with tempfile.NamedTemporaryFile("r") as spent:
            timing = self.job(
                self.source(), MIXED, [sys.executable, "-P", "-c", TIMED_CHECKS], SPENT=spent.name
            )
            spent_s = float(spent.read())
        row(seconds(timing), f"{spent_s * 1000:.0f} ms", f"{spent_s / timing.elapsed_s:.1%}")

    def planning(self):
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support.twins import deepseek_v4_flash

        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            twin = deepseek_v4_flash(Path(folder, "deepseek"))
            moe = "--select moe=int4 activation-bits=16 strategy=group group-size=32"
            attention = "--select attention=int8 activation-bits=8 strategy=channel scale-dtype=fp32"
            head("Command", "Time")
            for name, words in (
                ("quantize --dry-run", ["--input", twin, *moe.split(), *attention.split()]),
                ("inspect", [twin]),
                ("quantize --help", []),  # starting up, which both include
            ):
                timing = median([measure([*MQTUI, *name.split(), *words]) for _ in range(3)])
                row(f"`mqtui {name}`", f"{timing.elapsed_s:.2f} s")

    def warm_up(self):
        """Let the earlier mqtui compile its kernels."""
        for groups in RECIPES.values() if self.earlier else ():
            self.compiled(groups, self.earlier)


def seconds(timing):
    return f"{timing.elapsed_s:.1f} s"


def gigabytes(timing):
    return f"{timing.peak_bytes / 1e9:.2f} GB"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def head(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def main():
    parts = ["large_tensors", "small_experts", "other_jobs", "scaling", "the_first_run", "the_spot_check"]
    parts.append("planning")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder for 45 GB; it keeps the sources")
    parser.add_argument("--peer-python", help="an interpreter that has llmcompressor")
    parser.add_argument("--peer-limit-s", type=float, help="stop the peer then, and print lower bounds")
    parser.add_argument("--earlier-python", help="an interpreter that has another mqtui")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--layers", type=int, default=10, help="of 436 MB each; of experts, 302 MB")
    parser.add_argument("--large-layers", type=int, default=37, help="in the first part; 37 make 16 GB")
    parser.add_argument("--scaling-layers", nargs="+", type=int, default=[1, 10, 37])
    parser.add_argument(
        "--repeats", type=int, default=3, help="of mqtui and the copy, in the first two parts"
    )
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    bench = Bench(arguments)
    bench.warm_up()
    for part in arguments.parts:
        print(f"\n## {part.replace('_', ' ').capitalize()}\n", flush=True)
        getattr(bench, part)()
    shutil.rmtree(bench.output, ignore_errors=True)


if __name__ == "__main__":
    main()
