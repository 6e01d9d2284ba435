"""Weight error of the scale search beside llm-compressor's observers, on a real model's linear layers.

    python benchmarks/kernel_error.py model.safetensors

Needs llmcompressor. Figures are Σ error² / Σ weight² in percent, averaged over matrices; both sides are
decoded to bf16. Exits 1 if our search loses to `memoryless_mse` in any format.
"""

import argparse
import sys
from statistics import mean
from typing import Any

import torch
from compressed_tensors.quantization import fake_quantize
from kernel_formats import PEER_FORMATS, codec_for, peer_scheme
from llmcompressor.observers import Observer
from safetensors.torch import load_file
from torch import Tensor

from mqtui_kernels.backends import load_backend

COLUMNS = ["rtn", "mse", "memoryless_minmax", "memoryless_mse", "nvfp4_expanded_mse"]


def ours(weight: Tensor, format_name: str, n_candidates: int) -> Tensor:
    backend = load_backend("reference")
    codec, global_scale = codec_for(format_name, weight)
    encoded = backend.encode(weight, codec, n_candidates=n_candidates, global_scale=global_scale)
    return backend.decode(encoded.quantized, codec, weight.shape[1], weight.dtype)


def theirs(weight: Tensor, format_name: str, observer_name: str) -> Tensor:
    arguments = peer_scheme(codec_for(format_name, weight)[0], weight.shape[1]).weights
    observer: Any = Observer.load_from_registry(observer_name, base_name="weight", args=arguments)
    found = observer(weight).get_qparams()
    return fake_quantize(
        weight, found["scale"], found["zero_point"], arguments, global_scale=found["global_scale"]
    )


def error_percent(weight: Tensor, format_name: str, column: str) -> float:
    group_size = codec_for(format_name, weight)[0].group_size
    weight = weight[:, : weight.shape[1] // group_size * group_size].contiguous()
    if column in ("rtn", "mse"):
        decoded = ours(weight, format_name, 1 if column == "rtn" else 8)
    else:
        decoded = theirs(weight, format_name, column)
    return 100 * float((decoded.double() - weight).square().sum() / weight.double().square().sum())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("safetensors_file")
    parser.add_argument("--every", type=int, default=10, help="take every nth matrix, by name")
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=list(PEER_FORMATS))
    options = parser.parse_args()
    tensors = sorted(load_file(options.safetensors_file).items())
    weights = [w.to(torch.bfloat16) for name, w in tensors if name.endswith("proj.weight")][:: options.every]
    print(f"{len(weights)} matrices\n\n| Format | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    lost = False
    for name in options.formats:
        columns = COLUMNS if name == "nvfp4" else COLUMNS[:-1]
        errors = {column: mean(error_percent(w, name, column) for w in weights) for column in columns}
        print(f"| {name} | {' | '.join(f'{error:.4g}' for error in errors.values())} |", flush=True)
        lost |= errors["mse"] > errors["memoryless_mse"] * (1 + 1e-6)
    return int(lost)


if __name__ == "__main__":
    sys.exit(main())
