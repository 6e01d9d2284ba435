"""What whole calibrated jobs take of this machine. Prints Markdown tables.

    python benchmarks/calibration_cost.py WORK jobs --text wikitext2-valid.txt [--presets int4 w4a16]
    python benchmarks/calibration_cost.py WORK depth
    python benchmarks/calibration_cost.py WORK blocks [--samples 2] [--device cuda]

jobs    `mqtui run` from an empty cache, beside what `mqtui plan` said, with the KL on held-out text.
        With --other, another version of mqtui runs each job too.
depth   The peak memory of jobs on a random model of 4 blocks, and of 32.
blocks  `int4` on two random blocks of Llama-8B's shape, with its embedding and head.

This process imports no torch, since a child's peak memory starts at its parent's.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from processes import MQTUI, measure

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
GUIDED = ("int4", "--method", "guided", "--set", "group.group_size=32")
"""Left to `auto`, the method would depend on the machine."""


def run(*words, program=MQTUI):
    """From empty caches of text and of compiled kernels. The Hub's stays where it is."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as cache:
        return measure(
            [*program, *words],
            XDG_CACHE_HOME=cache,
            MQTUI_KERNEL_CACHE=cache,
            NUMBA_CACHE_DIR=cache,
            HF_HOME=HF_HOME,
        )


def planned(*words):
    return json.loads(subprocess.check_output([*MQTUI, "plan", *map(str, words), "--json"]))["cost"]


def jobs(arguments):
    programs = {"this": MQTUI} | ({"other": [arguments.other, *MQTUI[1:]]} if arguments.other else {})
    print(
        "| Model | Preset | Version | Time | Planned | Peak | Planned | KL | Prose | Code | Chat |\n"
        + "|---" * 11
        + "|"
    )
    for model in arguments.models:
        rows = {}
        for preset, seed in product(arguments.presets, arguments.seeds):
            for version, program in programs.items():
                output, words = (
                    arguments.work / f"{Path(model).name}-{preset}-{seed}-{version}",
                    (preset, "--model", model, "--set", f"calibration.seed={seed}"),
                )
                shutil.rmtree(output, ignore_errors=True)
                cost, timing = planned(*words), run("run", *words, "--output", output, program=program)
                figures = f"{timing.elapsed_s:.0f} s", f"{cost['elapsed_s']:.0f} s"
                figures += f"{timing.peak_bytes / 1e9:.2f} GB", f"{cost['host_bytes'] / 1e9:.2f} GB"
                rows[output] = [Path(model).name, preset, version, *figures]
                print(*rows[output], file=sys.stderr)
        scoring = [sys.executable, HERE / "held_out.py", model, arguments.text, *rows]
        for row, line in zip(
            rows.values(), subprocess.check_output(scoring, text=True).splitlines(), strict=True
        ):
            kls = json.loads(line)
            print(
                f"| {' | '.join(row)} | "
                + " | ".join(f"{kls[kind]:.4f}" for kind in ("mean", "prose", "code", "chat"))
                + " |",
                flush=True,
            )


def random_model(work, name, **changes):
    """A Llama with random weights, and by default the shapes of the 8B one."""
    if not (work / name / "config.json").exists():
        subprocess.run(
            [sys.executable, HERE / "random_llama.py", work / name, json.dumps(changes)], check=True
        )
    return work / name


def random_text(work, samples, length):
    """As flags of `mqtui run`."""
    draws, path = random.Random(0), work.resolve() / f"text-{samples}x{length}.jsonl"
    rows = (draws.choices(range(256), k=length) for _ in range(samples))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    settings = f"data={path}", f"samples={samples}", f"sequence_length={length}"
    return path, [word for setting in settings for word in ("--set", f"calibration.{setting}")]


def depth(arguments):
    work, peaks = arguments.work, {}
    path, flags = random_text(work, 64, 256)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}
    shape |= {"num_key_value_heads": 2, "vocab_size": 4096}
    for layers in (4, 32):
        model = random_model(work, f"small-{layers}", **shape, num_hidden_layers=layers)
        job = "--model", model, "--output", work / "output", "--force"
        commands = {
            "gptq": ("run", "w4a16-gptq", *job, *flags),
            "guided": ("run", *GUIDED, *job, *flags),
            "guided, on its own text": ("run", *GUIDED, *job),
            "fit": ("fit", model, "--bits", 10, "--effort", "best", "--calibration-data", path),
            "compare": ("compare", work / "output", "--against", model),
        }
        for name, words in commands.items():
            peaks.setdefault(name, []).append(run(*words).peak_bytes)
    print("| Job | 4 blocks | 32 blocks | Ratio |\n|---|---|---|---|")
    for name, (shallow, deep) in peaks.items():
        print(f"| {name} | {shallow / 1e6:,.0f} MB | {deep / 1e6:,.0f} MB | {deep / shallow:.2f} |")


def blocks(arguments):
    model, output = random_model(arguments.work, "llama-8b-2", num_hidden_layers=2), arguments.work / "output"
    words = *GUIDED, "--model", model, *random_text(arguments.work, arguments.samples, 1024)[1]
    cost = planned(*words)
    timing = run("run", *words, "--output", output, "--force", "--no-smoke", "--device", arguments.device)
    checked = json.loads((output / "mqtui-manifest.json").read_text())["spot_check"]
    print(
        "| Tokens | Time | Peak on the host | Planned, with a smoke test | Spot check |\n" + "|---" * 5 + "|"
    )
    print(
        f"| {arguments.samples * 1024:,} | {timing.elapsed_s:.0f} s | {timing.peak_bytes / 1e9:.2f} GB "
        f"| {cost['elapsed_s']:.0f} s, {cost['host_bytes'] / 1e9:.2f} GB | {checked} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for models and outputs")
    parser.add_argument("case", choices=["jobs", "depth", "blocks"])
    parser.add_argument("--text", type=Path, help="prose whose second half is scored")
    parser.add_argument("--models", nargs="+", default=[SMALL])
    parser.add_argument("--presets", nargs="+", default=["int4"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the calibration")
    parser.add_argument("--other", help="an interpreter that has another version of mqtui")
    parser.add_argument("--samples", type=int, default=2, help="of 1,024 tokens each")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    if arguments.case == "jobs" and not arguments.text:
        parser.error("jobs needs --text")
    arguments.work.mkdir(parents=True, exist_ok=True)
    {"jobs": jobs, "depth": depth, "blocks": blocks}[arguments.case](arguments)


if __name__ == "__main__":
    main()
