"""The Triton back end, for NVIDIA and AMD GPUs. Kernels run on the caller's current stream."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton
from torch import Tensor

from mqtui_kernels.backends import source_digest
from mqtui_kernels.checks import FLOAT_TYPES
from mqtui_kernels.codec import SUPER_BLOCK_SIZE, Codec, ScaleType
from mqtui_kernels.compiled import CompiledBackend, Operands
from mqtui_kernels.gpu import kernels
from mqtui_kernels.gpu.ldlq import round_panel_on_gpu
from mqtui_kernels.gpu.super_blocks import SuperBlockVariant, choose_records
from mqtui_kernels.ldlq import Panel, RoundedPanel
from mqtui_kernels.search import Search, SuperBlockSearch

# 16 weights a thread: two 128-bit loads of bf16. Not tuned: no GPU has timed these kernels.
_WEIGHTS_PER_WARP = 512
_SMALLEST_TILE, _LARGEST_TILE = 2048, 4096
_RAW_DTYPES = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8}

_first_launch = threading.Lock()
_compiled: set[tuple[Any, object, torch.device]] = set()


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for."""

    codec: Codec
    float_type: ScaleType  # of the weights read or written
    search: Search
    weighted: bool = False
    source: str = source_digest()

    @property
    def n_moves(self) -> int:
        return len(self.search.moves)

    @property
    def has_super_blocks(self) -> bool:
        return self.codec.super_block is not None

    @property
    def tile_width(self) -> int:
        return min(1 << (self.codec.group_length - 1).bit_length(), _LARGEST_TILE)

    @property
    def tile_groups(self) -> int:
        return max(_SMALLEST_TILE // self.tile_width, 1)

    @property
    def n_warps(self) -> int:
        return self.tile_groups * self.tile_width // _WEIGHTS_PER_WARP

    @property
    def n_chunks(self) -> int:
        return math.ceil(self.codec.group_length / self.tile_width)


class TritonBackend(CompiledBackend):
    name = "triton"

    def __init__(self) -> None:
        if not (torch.cuda.is_available() or triton.knobs.runtime.interpret):
            raise RuntimeError("the triton back end needs a CUDA or ROCm GPU, and torch sees none")

    def round_panel(self, panel: Panel) -> RoundedPanel:
        return round_panel_on_gpu(panel, _launch)

    def _choose_records(
        self, operands: Operands, search: SuperBlockSearch, importance: Tensor | None
    ) -> None:
        weight = operands.weight
        counts = len(search.moves), len(search.super_ratios), len(search.neighbours)
        variant = SuperBlockVariant(
            operands.codec, FLOAT_TYPES[weight.dtype], importance is not None, *counts
        )
        n_blocks = weight.numel() // SUPER_BLOCK_SIZE
        _launch(
            choose_records,
            variant,
            (math.ceil(n_blocks / variant.tile_blocks),),
            *(_raw(weight), importance, _move_table(search, weight.device), operands.scale),
            *(n_blocks, weight.shape[1] // SUPER_BLOCK_SIZE),
        )

    def _encode(
        self, operands: Operands, search: Search, importance: Tensor | None, tensor_scale: float
    ) -> Tensor:
        codec, weight, codes, scale, zero_point, global_scales = operands
        variant = Variant(codec, FLOAT_TYPES[weight.dtype], search, importance is not None)
        count, n_groups = len(global_scales), operands.n_groups
        n_tiles = math.ceil(n_groups / variant.tile_groups)
        sums = weight.new_empty((count, n_tiles, 3), dtype=torch.float32)
        on_device = torch.tensor(global_scales, dtype=torch.float32).to(weight.device, non_blocking=True)
        _launch(
            kernels.encode,
            variant,
            (n_tiles, count),
            *(_raw(weight), importance, _move_table(search, weight.device), on_device),
            *(codes, _raw(scale), zero_point, sums),
            *(n_groups, weight.shape[1], tensor_scale),
        )
        sums = sums.double()
        return (sums[..., :2] * sums[..., 2:].square()).sum(1)

    def _decode(self, operands: Operands) -> None:
        codec, weight, codes, scale, zero_point, (global_scale,) = operands
        variant = Variant(codec, FLOAT_TYPES[weight.dtype], Search())
        _launch(
            kernels.decode,
            variant,
            (math.ceil(operands.n_groups / variant.tile_groups), variant.n_chunks),
            *(codes, _raw(scale), zero_point, _raw(weight)),
            *(operands.n_groups, weight.shape[1], float(global_scale)),
        )


def _launch(
    kernel: Any, variant: Variant | SuperBlockVariant, grid: tuple[int, ...], *arguments: Any
) -> None:
    """Compiled kernels are launched side by side, each on its tensors' GPU and its thread's stream."""
    if not grid[0]:
        return
    device = arguments[0].device
    launch = partial(kernel[grid], *arguments, variant, **launch_options(variant))
    with torch.cuda.device_of(arguments[0]):
        if (kernel, variant, device) in _compiled:
            launch()
            return
        with _first_launch:
            _compile_and(launch)
    if not triton.knobs.runtime.interpret:  # the interpreter keeps its state in globals
        _compiled.add((kernel, variant, device))


def _compile_and(launch: Callable[[], None]) -> None:
    try:
        launch()
    except Exception:
        # Triton's cache may be damaged or read-only. Any other failure comes again with an empty one.
        triton.knobs.cache.dir = _spare_cache().name
        launch()


@cache
def _spare_cache() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="mqtui-triton-")


def launch_options(variant: Variant | SuperBlockVariant) -> dict[str, Any]:
    options = {
        "num_warps": variant.n_warps,
        "num_stages": 1,
        "enable_fp_fusion": True,  # changes nothing that plain rounding or decoding stores
    }
    if not torch.version.hip:
        options["maxnreg"] = 160  # left to choose, Triton 3.6's ptxas spills to stay within 64 or 72
    return options


@cache
def _move_table(search: Search | SuperBlockSearch, device: torch.device) -> Tensor:
    return torch.from_numpy(search.table()).to(device)


def _raw(tensor: Tensor) -> Tensor:
    """The tensor as `elements.widen` expects it."""
    return tensor.view(_RAW_DTYPES.get(tensor.dtype, tensor.dtype))
