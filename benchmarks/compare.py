"""`mqtui compare` on a real model: beside plain transformers, twice, repaired, and on ten times the text.

python benchmarks/compare.py FOLDER LONG.txt [agreement] [repair] [memory]

FOLDER gets the candidates and a cache of its own. Empty it to measure a first comparison again.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mqtui
from mqtui.engine.evaluation.corpus import Chunker, text_id
from mqtui.engine.model.processor import Processor
from mqtui.preset.files import build_preset
from mqtui.preset.model import Group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {
    "int4": {"scheme": "W4A16", "group_size": 32, "signed_scales": False},
    "int8": {"scheme": "W8A8"},
    "fp8": {"scheme": "FP8_DYNAMIC"},
}
PRESETS = {
    name: build_preset({"group": [{"select": "linear", "method": "mse"} | keys]})
    for name, keys in SCHEMES.items()
}


def make(folder, preset):
    mqtui.run(mqtui.resolve(mqtui.open_checkpoint(MODEL), preset), folder, smoke=False)
    return folder


def compare(*words):
    """The result, with the process's CPU time and peak memory."""
    command = [sys.executable, "-m", "mqtui", "compare", *map(str, words), "--against", MODEL, "--json"]
    with tempfile.TemporaryFile() as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        assert status == 0
        output.seek(0)
        return json.load(output) | {
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "peak_mb": usage.ru_maxrss / 1024,
        }


@torch.no_grad()
def plain(source, samples):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for sample in samples:
        yield model(torch.tensor(sample.rows)).logits[0, [at - 1 for at in sample.scored]].log_softmax(-1)


def agreement(folder, _):
    first = compare(*(folder / name for name in PRESETS), "--report", folder / "report.html")
    second = compare(MODEL, "--max-new-tokens", 0)
    print(f"original cached: first {first['original']['cached']}, second {second['original']['cached']}")
    print(f"first: {first['cpu_s']:.0f} CPU s; the source against itself: KL {second['candidates'][0]['kl']}")
    chunker = Chunker(
        Processor(mqtui.open_checkpoint(MODEL), AutoTokenizer.from_pretrained(MODEL)), "generator", print
    )
    samples = chunker.corpus([], None).samples
    assert text_id(samples) == first["text_id"]
    expected, tokens = list(plain(MODEL, samples)), first["tokens"]
    for found in first["candidates"]:
        kl = loss = 0.0
        for sample, before, after in zip(samples, expected, plain(found["source"], samples), strict=True):
            kl += float((before.exp() * (before - after)).sum())
            loss -= float(after[range(len(after)), [sample.rows[0][at] for at in sample.scored]].sum())
        perplexity = torch.tensor(loss / tokens).exp()
        print(
            f"{found['name']}: KL {found['kl']:.5f}, plain {kl / tokens:.5f}; "
            f"perplexity {found['perplexity']:.3f}, plain {perplexity:.3f}; {tokens} tokens"
        )


def repair(folder, _):
    """The suggested group, beside the same group on as many of the layers with the least error."""
    (int4,) = compare(folder / "int4", "--max-new-tokens", 0)["candidates"]
    advice, preset = int4["repairs"][0], PRESETS["int4"]
    least = [other["layers"][0] for other in int4["repairs"][-len(advice["layers"]) :]]
    groups = {"worst": advice["group"], "least": advice["group"] | {"layers": ",".join(least)}}
    for name, group in groups.items():
        make(
            folder / name,
            preset.model_copy(
                update={"groups": (*preset.groups, Group(**group, method="mse", signed_scales=False))}
            ),
        )
    for found in compare(*(folder / name for name in ("int4", *groups)), "--max-new-tokens", 0)["candidates"]:
        layers = groups.get(found["name"], {}).get("layers", "none")
        print(
            f"{found['name']} (int8 in: {layers}): KL {found['kl']:.4f}, {found['size_bytes'] / 1e6:.1f} MB"
        )


def memory(folder, text):
    for tokens in (512, 5120):
        words = "--data", text, "--tokens", tokens, "--sequence-length", 256, "--max-new-tokens", 0
        result = compare(folder / "int4", *words)
        print(
            f"{result['tokens']} tokens: {result['peak_mb']:.0f} MiB at the peak, {result['cpu_s']:.0f} CPU s"
        )


def main(folder, text, *parts):
    folder = Path(folder).absolute()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    for name, preset in PRESETS.items():
        if not (folder / name).exists():
            make(folder / name, preset)
    for part in (agreement, repair, memory):
        if part.__name__ in parts or not parts:
            part(folder, text)


if __name__ == "__main__":
    main(*sys.argv[1:])
