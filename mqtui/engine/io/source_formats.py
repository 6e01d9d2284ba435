"""Rows of a quantized module in any stored layout, brought into the kernels' form without loss."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.tensor_files import read_part, read_rows
from mqtui.engine.quantize.codecs import make_codec
from mqtui.formats.tensors import ceil_div
from mqtui_kernels.codec import Codec, Quantized
from mqtui_kernels.reference import pack, unpack, unpack_zero_points

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns


class StoredRows:
    """`rows` starts on a multiple of 8 and of the block height, so that nothing packed is cut."""

    def __init__(self, module: Module, rows: range, path_of: Callable[[str], Path]) -> None:
        assert module.scheme
        self._module, self._scheme, self._rows, self._path_of = module, module.scheme, rows, path_of
        self._height, self._columns = module.shape

    def read(self) -> tuple[Quantized, Codec]:
        readers = {"gpt-oss": self._gpt_oss, "gptq": self._gptq, "gptq_v2": self._gptq, "awq": self._awq}
        return readers.get(self._module.layout, self._row_major)()

    def _whole(self, parameter: str, rows: range | None = None) -> Tensor:
        tensor = self._module.tensors[parameter]
        return read_rows(self._path_of(tensor.file), tensor, rows)

    def _part(self, parameter: str, *index: int | range | None) -> Tensor:
        tensor = self._module.tensors[parameter]
        return read_part(self._path_of(tensor.file), tensor, *index)

    def _every(self, step: int) -> range:
        """The same rows on an axis that holds one entry for every `step` of them."""
        return range(self._rows.start // step, ceil_div(self._rows.stop, step))

    def _codec(self, scale: str, packed: bool = True) -> Codec:
        return make_codec(self._scheme, self._columns, self._module.tensors[scale].dtype, packed)

    def _row_major(self) -> tuple[Quantized, Codec]:
        """compressed-tensors, DeepSeek and ModelOpt differ only in names and in the global scale."""
        tensors = self._module.tensors
        scale_name = next(name for name in ("weight_scale", "weight_scale_inv", "scale") if name in tensors)
        codec = self._codec(scale_name, packed=self._module.main_tensor.dtype == "I32")
        codes = self._whole("weight_packed" if "weight_packed" in tensors else "weight", self._rows)
        scale = self._per_group(scale_name, codec)
        zero_point = None
        if not codec.symmetric and tensors["weight_zero_point"].dtype == "I32":
            words = self._whole("weight_zero_point", self._every(32 // self._scheme.bits))
            zero_point = unpack_zero_points(words, self._scheme.bits, len(self._rows))
        elif not codec.symmetric:
            zero_point = self._per_group("weight_zero_point", codec)
        global_scale = 1.0
        if "weight_global_scale" in tensors:
            global_scale = self._whole("weight_global_scale").item()
        elif "weight_scale_2" in tensors:
            global_scale = self._whole("weight_scale_2").float().reciprocal().item()
        quantized = Quantized(codes.view(codec.codes_dtype), scale, zero_point, global_scale)
        return self._in_group_order(quantized, codec, "weight_g_idx")

    def _per_group(self, parameter: str, codec: Codec) -> Tensor:
        if self._scheme.strategy == "tensor":
            return self._whole(parameter).reshape(1, 1).repeat(len(self._rows), 1)
        rows = self._every(codec.block_rows)
        return self._whole(parameter, rows).reshape(len(rows), -1)

    def _in_group_order(self, quantized: Quantized, codec: Codec, index_name: str) -> tuple[Quantized, Codec]:
        """Where an index scatters the groups over the columns, every column gets its group's scale."""
        if index_name not in self._module.tensors:
            return quantized, codec
        groups = self._whole(index_name).long()
        if (groups < 0).all() or torch.equal(groups, torch.arange(self._columns) // codec.group_size):
            return quantized, codec
        zero_point = None if quantized.zero_point is None else quantized.zero_point[:, groups].contiguous()
        scattered = replace(quantized, scale=quantized.scale[:, groups].contiguous(), zero_point=zero_point)
        return scattered, replace(codec, group_size=1)

    def _gpt_oss(self) -> tuple[Quantized, Codec]:
        place = self._module.slice
        assert place
        index = place.expert, place.rows[self._rows.start : self._rows.stop]
        return Quantized(self._part("blocks", *index).flatten(1), self._part("scales", *index)), self._codec(
            "scales"
        )

    def _gptq(self) -> tuple[Quantized, Codec]:
        """Transposed, GPTQ's words are compressed-tensors' own. Version 1 stores each zero point less one."""
        codec, bits = self._codec("scales"), self._scheme.bits
        codes = self._part("qweight", None, self._rows).T.contiguous()
        zeros = unpack(self._part("qzeros", None, self._every(32 // bits)), codec, len(self._rows)).long()
        if self._module.layout == "gptq":
            zeros = (zeros + codec.code_offset + 1) % 2**bits - codec.code_offset
        codec = replace(codec, symmetric=codec.symmetric and not zeros.any())
        zero_point = None if codec.symmetric else zeros.T.to(torch.int8).contiguous()
        scale = self._part("scales", None, self._rows).T.contiguous()
        return self._in_group_order(Quantized(codes, scale, zero_point), codec, "g_idx")

    def _awq(self) -> tuple[Quantized, Codec]:
        codec = self._codec("scales")

        def values(parameter: str) -> Tensor:
            nibbles = unpack(self._part(parameter, None, self._every(8)), codec, len(self._rows))
            return torch.unflatten(nibbles, 1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T.contiguous()

        scale = self._part("scales", None, self._rows).T.contiguous()
        return Quantized(pack(values("qweight"), codec), scale, values("qzeros").to(torch.int8)), codec
