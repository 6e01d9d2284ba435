"""Quantizing base plus adapter beside quantizing PEFT's merge: the bytes that differ, and the peak memory.

python benchmarks/adapter.py MODEL WORK
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from processes import measure

KINDS = {"lora": {}, "dora": {"use_dora": True, "use_rslora": True}}


def prepare(model, work):
    """In a child process, since later ones would inherit our peak memory."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    for kind, settings in KINDS.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", **settings)
        tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype="auto"), config)
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data += 0.01 * torch.randn_like(parameter)
        tuned.save_pretrained(work / kind)
        tuned.merge_and_unload().save_pretrained(work / f"{kind}-merged")


def quantize(source):
    output = source.with_name(f"{source.name}-int8")
    command = [sys.executable, "-m", "mqtui", "run", "w8a16", "--model", source, "--output", output]
    return measure([*command, "--no-smoke", "--force"]), output / "model.safetensors"


def main(model, work):
    subprocess.run([sys.executable, __file__, model, work, "prepare"], check=True)
    quantize(work / "lora-merged")  # compiles the kernels, which takes memory of its own
    for kind in KINDS:
        (ours, found), (plain, expected) = quantize(work / kind), quantize(work / f"{kind}-merged")
        differing = np.count_nonzero(np.memmap(found, mode="r") != np.memmap(expected, mode="r"))
        print(f"{kind}: {differing:,} of {found.stat().st_size:,} bytes differ")
        for label, timing in (("with the adapter", ours), ("of PEFT's merge", plain)):
            print(f"  {label}: peak {timing.peak_bytes / 1e6:.0f} MB, {timing.cpu_s:.1f} CPU seconds")


if __name__ == "__main__":
    (prepare if sys.argv[3:] else main)(sys.argv[1], Path(sys.argv[2]).absolute())
