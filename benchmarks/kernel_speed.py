"""Time each kernel against the device's copy bandwidth, torch eager, torch.compile and compressed-tensors.

    python benchmarks/kernel_speed.py [--device cpu] [--formats int4-g32 nvfp4] [--no-compile]

Needs torch, and Triton (GPU) or llvmlite (CPU, one thread). Rates are GB of bf16 weights a second, for
the whole call. "Of copy" is the bytes read and written a second, over the same for `Tensor.copy_`.
Eager and compiled are the reference back end; compressed-tensors has no search and reports no error.
"""

import argparse
import importlib.util
import math
import platform
import statistics
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from kernel_formats import FORMATS, OPERATIONS, PEER_FORMATS, codec_for, peer_scheme, prepare
from torch import Tensor

from mqtui_kernels.backends import load_backend


def elapsed_s(call: Callable[[], Any], device: torch.device) -> float:
    """The median of at least three calls and 0.3 s, after one that compiles. A CPU counts its own time."""
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.3:
        start = clock()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(clock() - start)
    return statistics.median(times[1:])


def traffic_bytes(format_name: str, weight: Tensor) -> float:
    codec, _ = codec_for(format_name, weight)
    scale_bytes = math.prod(codec.scale_shape(*weight.shape)) * (
        codec.scale_dtype.itemsize + (not codec.symmetric)
    )
    return weight.nbytes + weight.numel() * codec.code_bits / 8 + scale_bytes


def prepare_peer(format_name: str, operation: str, weight: Tensor) -> Callable[[], Any]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    codec, global_scale = codec_for(format_name, weight)
    scheme = peer_scheme(codec, weight.shape[1])
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    state = {"weight": weight}
    if codec.scale_type == "e4m3":
        state["weight_global_scale"] = torch.tensor([global_scale], device=weight.device)

    def compress() -> Any:
        groups = weight.unflatten(1, (-1, codec.group_size)).unflatten(0, (-1, codec.block_rows))
        bounds = groups.amin((1, 3)), groups.amax((1, 3))
        scale, zero = calculate_qparams(*bounds, scheme.weights, state.get("weight_global_scale"))
        return compressor.compress({**state, "weight_scale": scale, "weight_zero_point": zero}, scheme)

    if operation == "rtn":
        return compress
    compressed = compress()
    return lambda: compressor.decompress(compressed, scheme)


def contenders(
    format_name: str, operation: str, weight: Tensor, compiled: bool
) -> dict[str, Callable[[], Any]]:
    backend = load_backend("triton" if weight.is_cuda else "cpu")
    eager = prepare(load_backend("reference"), format_name, operation, weight)
    calls = {"ours": prepare(backend, format_name, operation, weight), "eager": eager}
    if compiled:
        torch.compiler.reset()  # or else it stops compiling after a few formats
        calls["compiled"] = torch.compile(eager, dynamic=False)
    if (
        format_name in PEER_FORMATS
        and operation in ("rtn", "decode")
        and importlib.util.find_spec("compressed_tensors")
    ):
        calls["compressed-tensors"] = prepare_peer(format_name, operation, weight)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, help="a multiple of 128; default 1024 on a CPU, 32768 on a GPU")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--alone", action="store_true", help="time nothing but our kernels")
    options = parser.parse_args()
    device, on_gpu = options.device, options.device.type == "cuda"

    torch.set_num_threads(1)
    torch.manual_seed(0)
    weight = (0.02 * torch.randn(options.rows or (32768 if on_gpu else 1024), 4096, device=device)).bfloat16()
    destination = torch.empty_like(weight)
    bandwidth = 2 * weight.nbytes / elapsed_s(lambda: destination.copy_(weight), device)
    hardware = torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()}, one thread"
    print(f"{hardware}; bf16 {list(weight.shape)}; a copy reads and writes {bandwidth / 1e9:.1f} GB/s\n")

    columns = ["ours", "eager", "compiled", "compressed-tensors"]
    print(f"| Format | Operation | Of copy | {' | '.join(columns)} |\n{'|---' * (len(columns) + 3)}|")
    for name, operation in product(options.formats, options.operations):
        calls = contenders(name, operation, weight, options.compile and not options.alone)
        calls = {"ours": calls["ours"]} if options.alone else calls
        times = {column: elapsed_s(call, device) for column, call in calls.items()}
        share = traffic_bytes(name, weight) / times["ours"] / bandwidth
        rates = [f"{weight.nbytes / times[c] / 1e9:.3g}" if c in times else "" for c in columns]
        print(f"| {name} | {operation} | {share:.0%} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
