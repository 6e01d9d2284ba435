"""GPTQ's solver alone, on one square weight in int4 groups of 32. Prints its least time as JSON.

python accuracy_solver.py {mqtui,peer} [--size 4096]

Each side, in its own environment, gets the same weight, Hessian and scales, and returns rounded weights.
"""

import argparse
import json
import time

import torch


def problem(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Columns differ in energy, and share a few strong directions."""
    torch.manual_seed(0)
    directions = torch.randn(size, 64) * (0.5 * torch.randn(size, 1)).exp()
    hessian = directions @ directions.T
    hessian.diagonal().mul_(1.5)
    return (0.02 * torch.randn(size, size)).bfloat16(), hessian


def plain_scale(weight: torch.Tensor) -> torch.Tensor:
    return (weight.unflatten(1, (-1, 32)).abs().amax(2) / 7.5)[None]


def mqtui_solver(weight: torch.Tensor):
    from mqtui.engine.methods import gptq
    from mqtui.engine.methods.cholesky import factor
    from mqtui_kernels.backends import load_backend
    from mqtui_kernels.codec import Codec

    backend, codec, scale = load_backend("cpu"), Codec("int4", "bf16", 32), plain_scale(weight).float()

    def solve(hessian):
        columns, steps = weight.T.contiguous()[None].float(), scale.mT.contiguous()
        gptq.round_columns(columns, steps, torch.zeros_like(steps), factor([hessian]), codec, backend)
        values = columns[0].T.contiguous()[None]
        return values.unflatten(2, (-1, 32)).mul_(scale[..., None]).flatten(2).to(weight.dtype)

    return solve


def peer_solver(weight: torch.Tensor):
    from compressed_tensors.quantization import QuantizationArgs
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    arguments = QuantizationArgs(num_bits=4, strategy="group", group_size=32, actorder="weight")
    scale = plain_scale(weight)
    zeros = torch.zeros_like(scale, dtype=torch.int8)
    return lambda hessian: quantize_weight(weight[None], hessian[None], scale, zeros, None, arguments)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("side", choices=["mqtui", "peer"])
    parser.add_argument("--size", type=int, default=4096)
    arguments = parser.parse_args()
    weight, hessian = problem(arguments.size)
    solve = (mqtui_solver if arguments.side == "mqtui" else peer_solver)(weight)
    times = []
    for _ in range(2):
        given, started = hessian.clone(), time.process_time()
        result = solve(given)
        times.append(time.process_time() - started)
    error, rows = (result[0].float() - weight)[:256], weight[:256].float()
    loss = float((error @ hessian * error).sum() / (rows @ hessian * rows).sum())
    print(json.dumps({"cpu_s": min(times), "relative_loss": loss}))


if __name__ == "__main__":
    main()
