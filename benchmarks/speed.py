"""Whole-process time and peak memory of mqtui, llm-compressor's `model_free_ptq` and a durable copy.

Prints Markdown tables. The source is in the page cache for all three. mqtui's time includes verifying,
checksums and syncing its output; the peer's includes none of those.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
from processes import MQTUI, measure, median, size_bytes, synthetic, warm

PEER = Path(__file__).with_name("speed_peer.py")
SCHEMES = (
    "FP8_DYNAMIC",
    "NVFP4A16",
    "W4A16",
    "W4A16_ASYM",
    "W8A16",
    "W8A8",
    "W4A8",
    "FP8_BLOCK",
    "MXFP4A16",
    "MXFP8",
)
RECIPES = {
    "int4+W8A8": [
        {"select": "mlp", "scheme": "W4A16", "group_size": 32},
        {"select": "attention", "scheme": "W8A8"},
    ],
    **{scheme: [{"select": "linear", "scheme": scheme}] for scheme in SCHEMES},
}
INT4 = [{"select": "linear", "scheme": "W4A16", "group_size": 32}]
ERROR_SCRIPT = """
import sys, mqtui
from mqtui.engine.io.reader import Reader
from mqtui_kernels.backends import load_backend
source, output = (Reader(mqtui.open_checkpoint(each), load_backend("numba")) for each in sys.argv[1:])
pairs = [[each.weight(each.checkpoint.modules[name]).float() for each in (source, output)]
         for name in source.checkpoint.modules if name.endswith(("k_proj", "down_proj")) and ".0." in name]
print((sum((a - b).square().sum() for a, b in pairs) / sum(a.square().sum() for a, _ in pairs)).sqrt().item())
"""


class Bench:
    def __init__(self, arguments):
        self.work, self.peer_python, self.repeats = arguments.work, arguments.peer_python, arguments.repeats
        self.layers, self.recipes = arguments.layers, arguments.recipes
        self.output = self.work / "output"

    def fresh(self, source, command, **environment):
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        warm(source)
        return measure(command, **environment)

    def command(self, source, groups, **settings):
        preset = self.work / "preset.toml"
        preset.write_text(tomli_w.dumps({"runtimes": [], "group": [each | settings for each in groups]}))
        return [
            *MQTUI,
            "run",
            preset,
            "--model",
            source,
            "--output",
            self.output,
            "--device=cpu",
            "--no-smoke",
        ]

    def ours(self, source, groups, **settings):
        """The median; with three runs or more, that leaves out one that compiles kernels."""
        return median(
            [self.fresh(source, self.command(source, groups, **settings)) for _ in range(self.repeats)]
        )

    def peer(self, source, groups, *observer):
        return self.peer_python and self.fresh(
            source, [self.peer_python, PEER, source, self.output, json.dumps(groups), *observer]
        )

    def copy(self, source):
        command = ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', source, self.output]
        return median([self.fresh(source, command) for _ in range(self.repeats)])

    def compare(self, source, recipes):
        copy = self.copy(source)
        print(f"\n{source.name}: {size_bytes(source) / 1e9:.2f} GB; durable copy {seconds(copy)}\n")
        row(
            "Recipe",
            "`mse`",
            "`rtn`",
            "`rtn` ÷ copy",
            "Peak",
            "llm-compressor",
            "Its peak",
            "Speed-up of `mse`",
        )
        row(*["---"] * 8)
        for name, groups in recipes.items():
            searched, plain, peer = (
                self.ours(source, groups),
                self.ours(source, groups, method="rtn"),
                self.peer(source, groups),
            )
            theirs = (
                (seconds(peer), gigabytes(peer), f"{peer.elapsed_s / searched.elapsed_s:.1f}×")
                if peer
                else "–––"
            )
            row(
                name,
                seconds(searched),
                seconds(plain),
                f"{plain.elapsed_s / copy.elapsed_s:.2f}",
                gigabytes(searched),
                *theirs,
            )

    def formats(self):
        self.compare(
            synthetic(self.work, "llama", self.layers), {name: RECIPES[name] for name in self.recipes}
        )

    def experts(self):
        self.compare(
            synthetic(self.work, "experts", self.layers), {"int4 g32": [INT4[0] | {"select": "moe"}]}
        )

    def quantized(self):
        print()
        row("Source", "Size", "Durable copy", "To int4 g32", "To BF16", "Peak")
        row(*["---"] * 6)
        dense, source = synthetic(self.work, "llama", self.layers), self.work / "quantized"
        for scheme in ("FP8_BLOCK", "MXFP4A16", "NVFP4A16", "W4A16_ASYM"):
            self.fresh(dense, self.command(dense, RECIPES[scheme]))
            shutil.rmtree(source, ignore_errors=True)
            self.output.rename(source)
            int4, plain = self.ours(source, INT4), self.ours(source, [{"select": "linear", "format": "bf16"}])
            row(
                scheme,
                f"{size_bytes(source) / 1e9:.2f} GB",
                seconds(self.copy(source)),
                seconds(int4),
                seconds(plain),
                gigabytes(int4),
            )

    def observer(self):
        source = synthetic(self.work, "llama", self.layers)
        print()
        row("int4 g32", "Time", "Relative weight error")
        row(*["---"] * 3)
        for name, run in (
            ("mqtui `mse`", self.ours),
            ("llm-compressor's MSE observer", lambda *job: self.peer(*job, "memoryless_mse")),
        ):
            if timing := run(source, INT4):
                error = subprocess.check_output([sys.executable, "-c", ERROR_SCRIPT, source, self.output])
                row(name, seconds(timing), f"{float(error):.4f}")

    def compilation(self):
        source = synthetic(self.work, "llama", 1)
        command = self.command(source, RECIPES["int4+W8A8"])
        with tempfile.TemporaryDirectory() as cache:
            first, second = (self.fresh(source, command, NUMBA_CACHE_DIR=cache) for _ in range(2))
        print(f"\nOne layer: {seconds(first)} on the first run, {seconds(second)} with cached kernels")

    def scaling(self):
        print()
        row("Input", "Time", "Per GB", "Peak")
        row(*["---"] * 4)
        for layers in (5, 23, 46):
            source = synthetic(self.work, "llama", layers)
            timing, size = self.ours(source, RECIPES["int4+W8A8"]), size_bytes(source) / 1e9
            row(f"{size:.1f} GB", seconds(timing), f"{timing.elapsed_s / size:.2f} s", gigabytes(timing))
            shutil.rmtree(source)

    def planning(self):
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support.twins import deepseek_v4_flash

        twin = deepseek_v4_flash(self.work / "deepseek")
        moe = ["--select", "moe=int4", "activation-bits=16", "strategy=group", "group-size=32"]
        attention = [
            "--select",
            "attention=int8",
            "activation-bits=8",
            "strategy=channel",
            "scale-dtype=fp32",
        ]
        print()
        for words in (["quantize", "--input", twin, *moe, *attention, "--dry-run"], ["inspect", twin]):
            timing = median([measure([*MQTUI, *words]) for _ in range(5)])
            print(f"`{words[0]}` on the DeepSeek-V4-Flash twin: {timing.elapsed_s:.2f} s")


def seconds(timing):
    return f"{timing.elapsed_s:.1f} s"


def gigabytes(timing):
    return f"{timing.peak_bytes / 1e9:.2f} GB"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parts = ("formats", "experts", "quantized", "observer", "compilation", "scaling", "planning")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder; `scaling` needs 30 GB")
    parser.add_argument("--peer-python", help="an interpreter that has llmcompressor")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--layers", type=int, default=10, help="of 436 MB each")
    parser.add_argument("--repeats", type=int, default=3, help="of mqtui and the copy; the peer runs once")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments)
    for part in arguments.parts:
        getattr(bench, part)()
    shutil.rmtree(bench.output, ignore_errors=True)


if __name__ == "__main__":
    main()
