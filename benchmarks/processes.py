"""Time a whole process, and make synthetic checkpoints to time it on."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import NamedTuple

MQTUI = [sys.executable, "-P", "-m", "mqtui"]
LLAMA_8B = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}
SMALL_EXPERTS = {
    f"mlp.experts.{expert}.{leaf}": shape
    for expert in range(768)
    for leaf, shape in (("gate_proj", (128, 512)), ("up_proj", (128, 512)), ("down_proj", (512, 128)))
}
SHAPES = {"llama": LLAMA_8B, "experts": SMALL_EXPERTS}


class Timing(NamedTuple):
    elapsed_s: float
    cpu_s: float
    peak_bytes: int
    stopped: bool = False
    """It ran into its time limit."""


def measure(command, *, limit_s=None, **environment):
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment
        )
        limit = threading.Timer(limit_s or 0, os.kill, (process.pid, signal.SIGKILL))
        limit.daemon = True
        if limit_s:
            limit.start()
        _, status, usage = os.wait4(process.pid, 0)
        limit.cancel()
        elapsed_s = time.perf_counter() - started
        process.returncode = status
        stopped = bool(limit_s) and elapsed_s >= limit_s and status == signal.SIGKILL
        if status and not stopped:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:].decode()}")
    return Timing(elapsed_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, stopped)


def median(timings):
    return sorted(timings)[len(timings) // 2]


def synthetic(work, kind, layers):
    """One shard a layer. A child process writes it, since later ones would inherit our peak memory."""
    folder = work / f"{kind}-{layers}"
    if not (folder / "config.json").exists():
        subprocess.run([sys.executable, __file__, folder, kind, str(layers)], check=True)
    return folder


def warm(folder):
    """Read the files into the page cache, so that no contestant pays for the disk's first read."""
    subprocess.run(["cat", *folder.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _write(folder, kind, layers):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    # Normal weights whose columns differ in size, as trained ones do. Every layer repeats them.
    weights = {
        name: (torch.randn(shape) * 0.02 * (0.3 * torch.randn(shape[1])).exp()).bfloat16()
        for name, shape in SHAPES[kind].items()
    }
    weight_map = {}
    for layer in range(layers):
        file = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        tensors = {f"model.layers.{layer}.{name}.weight": weight for name, weight in weights.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    model_type = "llama" if kind == "llama" else "qwen3_moe"
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "dtype": "bfloat16"}))
    os.sync()


if __name__ == "__main__":
    from pathlib import Path

    _write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
