"""From safetensors to Q4_K without calibration, against llama-quantize alone on the F16 file.

    python benchmarks/gguf_speed.py scratch MODEL model-f16.gguf --llama-cpp llama/bin [--repeats 3]

Both store every matrix as Q4_K, on all cores, from files in the page cache. mqtui's time includes starting,
verifying, checksums and syncing. The weight error is against the F16 file, on every 16th row of each matrix.
"""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

import tomli_w
from processes import MQTUI, measure, median, warm

GROUP = {"select": ["linear", "embedding", "lm_head"], "scheme": "Q4_K", "method": "mse"}


def weight_error(path, original):
    """Squared error over squared norm."""
    import gguf  # only now, since a child's peak memory starts from ours

    def rows(tensor):
        return gguf.dequantize(tensor.data[::16], tensor.tensor_type)

    originals = {tensor.name: tensor for tensor in gguf.GGUFReader(original).tensors}
    error = norm = 0.0
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) == 2:
            exact = rows(originals[tensor.name])
            error += float(((rows(tensor) - exact) ** 2).sum())
            norm += float((exact**2).sum())
    return error / norm


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("model", type=Path, help="a folder of safetensors")
    parser.add_argument("f16", type=Path, help="the same model as GGUF")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs; without it, mqtui alone")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    preset = arguments.work / "q4_k.toml"
    preset.write_text(tomli_w.dumps({"version": 3, "container": "gguf", "group": [GROUP]}))

    def ours(output):
        warm(arguments.model)
        options = "--model", arguments.model, "--output", output, "--device=cpu", "--no-smoke"
        return measure([*MQTUI, "run", preset, *options])

    def theirs(output):
        output.mkdir()
        subprocess.run(["cat", arguments.f16], stdout=subprocess.DEVNULL, check=True)
        files = arguments.f16, output / "model.gguf"
        return measure([arguments.llama_cpp / "llama-quantize", "--pure", *files, "Q4_K", os.cpu_count()])

    tools = {"mqtui": ours} | ({"llama-quantize": theirs} if arguments.llama_cpp else {})
    timings = {name: [] for name in tools}
    for _ in range(arguments.repeats):
        for name, run in tools.items():
            shutil.rmtree(arguments.work / name, ignore_errors=True)
            os.sync()
            timings[name].append(run(arguments.work / name))
    print("| Tool | Time | CPU time | Peak | Size | Squared error |\n" + "|---" * 6 + "|")
    for name, runs in timings.items():
        (elapsed_s, cpu_s, peak_bytes, _), (path,) = median(runs), (arguments.work / name).glob("*.gguf")
        sizes = f"{peak_bytes / 1e9:.2f} GB | {path.stat().st_size / 1e6:.1f} MB"
        error = weight_error(path, arguments.f16)
        print(f"| {name} | {elapsed_s:.1f} s | {cpu_s:.1f} s | {sizes} | {error:.3%} |")


if __name__ == "__main__":
    main()
