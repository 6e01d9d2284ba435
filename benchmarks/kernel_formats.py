"""The formats and operations that the kernel benchmarks cover."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mqtui_kernels.backends import Backend
from mqtui_kernels.codec import Codec, nvfp4_global_scale
from mqtui_kernels.ggml import GGML_CODECS
from mqtui_kernels.reference import ReferenceBackend

WHOLE_ROW = 2**31

PEER_FORMATS = {
    "int4-g32": Codec("int4", "bf16", 32),
    "int4-g128": Codec("int4", "bf16", 128),
    "int4-asym": Codec("int4", "bf16", 128, symmetric=False),
    "int4-signed": Codec("int4", "bf16", 32, signed_scales=True),
    "int3-g32": Codec("int3", "bf16", 32),
    "int6-g128": Codec("int6", "bf16", 128),
    "int8-g128": Codec("int8", "bf16", 128),
    "int8-channel": Codec("int8", "bf16", WHOLE_ROW, packed=False),
    "fp8-channel": Codec("e4m3", "bf16", WHOLE_ROW),
    "fp8-block": Codec("e4m3", "bf16", 128, block_rows=128),
    "nvfp4": Codec("e2m1", "e4m3", 16),
    "mxfp4": Codec("e2m1", "e8m0", 32),
    "mxfp8": Codec("e4m3", "e8m0", 32),
}
"""Those that compressed-tensors has too."""
FORMATS = PEER_FORMATS | GGML_CODECS
OPERATIONS = ["rtn", "mse", "weighted", "decode"]


def codec_for(format_name: str, weight: Tensor) -> tuple[Codec, float]:
    """The codec and the global scale."""
    codec = FORMATS[format_name]
    codec = replace(codec, group_size=min(codec.group_size, weight.shape[1]))
    return codec, nvfp4_global_scale(ReferenceBackend().amax(weight)) if codec.scale_type == "e4m3" else 1.0


def prepare(backend: Backend, format_name: str, operation: str, weight: Tensor) -> Callable[[], Any]:
    """One call of the back end, with its arguments ready."""
    codec, global_scale = codec_for(format_name, weight)
    if operation == "decode":
        quantized = ReferenceBackend().encode(weight, codec, global_scale=global_scale).quantized
        return partial(backend.decode, quantized, codec, weight.shape[1], weight.dtype)
    return partial(
        backend.encode,
        weight,
        codec,
        n_candidates=1 if operation == "rtn" else 8,
        importance=weight[0].float().square() if operation == "weighted" else None,
        global_scale=global_scale,
    )


def peer_scheme(codec: Codec, columns: int) -> Any:
    """The same format as a compressed-tensors `QuantizationScheme`, with its storage format filled in."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    if codec.block_rows > 1:
        layout = {"strategy": "block", "block_structure": [codec.block_rows, codec.group_size]}
    elif codec.group_size == columns:
        layout = {"strategy": "channel"}
    else:
        strategy = "tensor_group" if codec.scale_type == "e4m3" else "group"
        layout = {"strategy": strategy, "group_size": codec.group_size}
    if codec.scale_dtype.itemsize == 1:
        layout["scale_dtype"] = codec.scale_dtype
    kind = "int" if codec.grid.is_integer else "float"
    weights = QuantizationArgs(num_bits=codec.grid.bits, type=kind, symmetric=codec.symmetric, **layout)
    storage = {
        ("e2m1", "e4m3"): "nvfp4-pack",
        ("e2m1", "e8m0"): "mxfp4-pack",
        ("e4m3", "e8m0"): "mxfp8",
    }.get((codec.element, codec.scale_type), "pack" if codec.code_offset else kind)
    return QuantizationScheme(targets=["Linear"], weights=weights, format=f"{storage}-quantized")
