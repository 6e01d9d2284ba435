"""What compressed-tensors makes of weights: its decoder, and its own rounding."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name

from support import tiny


def scheme_of(folder, module):
    groups = tiny.config(folder)["quantization_config"]["config_groups"].values()
    (found,) = [group for group in groups if any(match_name(module, target) for target in group["targets"])]
    return QuantizationScheme.model_validate(found)


def parameters(tensors, module):
    return {
        name.rpartition(".")[2]: tensor
        for name, tensor in tensors.items()
        if name.rpartition(".")[0] == module
    }


def decompress(own, scheme):
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(dict(own), scheme)["weight"]


def decoded(folder, module):
    return decompress(parameters(tiny.tensors(folder), module), scheme_of(folder, module))


def rounded(weight, arguments):
    """Round to nearest with min-max scales, which is what llm-compressor does by default."""
    rows, columns = weight.shape
    tile = {"tensor": weight.shape, "block": arguments.block_structure}.get(arguments.strategy)
    tile_rows, tile_columns = tile or (1, arguments.group_size or columns)
    tiles = weight.reshape(rows // tile_rows, tile_rows, columns // tile_columns, tile_columns)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    global_scale = generate_gparam(low.min(), high.max()) if arguments.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(low, high, arguments, global_scale)
    return fake_quantize(weight, scale, zero_point, arguments, global_scale=global_scale)


def same_to_a_rounding(found, expected):
    """compressed-tensors multiplies in BF16, and we in FP32."""
    return torch.allclose(found.float(), expected.float(), rtol=2**-6, atol=0)
