"""Rows of a quantized module in any stored layout, brought into the kernels' form without loss."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.tensor_files import read_bytes, read_part, read_rows
from mqtui.engine.quantize.quantizer import make_codec
from mqtui.errors import InputError
from mqtui.formats import gptq
from mqtui.formats.bitsandbytes import STATES, State
from mqtui.formats.tensors import Misfit, ceil_div
from mqtui_kernels.bit_fields import pack_fields, unpack_fields
from mqtui_kernels.codec import GRIDS, Codec, Quantized

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns


class Codes(NamedTuple):
    quantized: Quantized
    codec: Codec
    places: Tensor | None = None
    """Where each column of the matrix lies among the codes, if they had to be sorted into their groups."""


def unusable(
    module: Module, fault: str, remedy: str = "Use the unquantized release of the model."
) -> InputError:
    """For what only a source's values reveal."""
    return InputError(f"{module.name} {fault}.", remedy, code="source-values", module=module.name)


class StoredRows:
    """`rows` starts on a multiple of the block height, so that no block is cut."""

    def __init__(self, module: Module, rows: range, path_of: Callable[[str], Path]) -> None:
        assert module.scheme
        self._module, self._scheme, self._rows, self._path_of = module, module.scheme, rows, path_of
        self._columns = module.shape[1]

    def read(self) -> Codes:
        if gptq.SPARE_BIAS in self._module.tensors and self._whole(gptq.SPARE_BIAS, self._rows).any():
            raise unusable(self._module, "has a bias that is not zero, though its architecture has none")
        readers = {"gpt-oss": self._gpt_oss, "bitsandbytes": self._bitsandbytes_int8, "awq": self._awq}
        readers |= {"gptq": self._gptq, "gptq_v2": self._gptq}
        return readers.get(self._module.layout, self._row_major)()

    def look_up(self) -> Tensor:
        """bitsandbytes' 4-bit weights in fp32. Blocks run on from row to row; the high nibble leads."""
        state = self._bitsandbytes_state()
        start, stop = self._rows.start * self._columns, self._rows.stop * self._columns
        blocks = range(start // state.block_size, ceil_div(stop, state.block_size))
        scales = self._whole("weight.absmax", blocks)
        if "weight.nested_absmax" in self._module.tensors:
            nests = torch.arange(blocks.start, blocks.stop) // state.nested_block_size
            scales = self._whole("weight.nested_quant_map")[scales.int()]
            scales = scales * self._whole("weight.nested_absmax")[nests] + state.nested_offset
        codes = self._module.tensors["weight"]
        octets = read_bytes(
            self._path_of(codes.file), codes.offset + start // 2, ceil_div(stop, 2) - start // 2
        )
        nibbles = torch.stack([octets >> 4, octets & 15], 1).flatten()[start % 2 :][: stop - start]
        spread = scales.repeat_interleave(state.block_size)[start % state.block_size :][: stop - start]
        return self._whole("weight.quant_map")[nibbles.int()].mul_(spread).view(-1, self._columns)

    def _bitsandbytes_state(self) -> State:
        """The plan took one module's state for that of all its like."""
        (parameter,) = self._module.tensors.keys() & STATES
        try:
            state = State.parse(self._whole(parameter).numpy().tobytes())
        except Misfit as misfit:
            raise unusable(self._module, f"holds {misfit}") from None
        if (state.shape, state.block_size) != (self._module.shape, self._scheme.group_size):
            raise unusable(self._module, "has another shape or block size than its like in other layers")
        return state

    def _whole(self, parameter: str, rows: range | None = None) -> Tensor:
        tensor = self._module.tensors[parameter]
        return read_rows(self._path_of(tensor.file), tensor, rows)

    def _part(self, parameter: str, *index: int | range | None) -> Tensor:
        tensor = self._module.tensors[parameter]
        return read_part(self._path_of(tensor.file), tensor, *index)

    def _every(self, step: int) -> range:
        """The same rows on an axis that holds one entry for every `step` of them."""
        return range(self._rows.start // step, ceil_div(self._rows.stop, step))

    def _words(self) -> range:
        """Where fields are packed along the rows, the words that hold these, from the start of a field."""
        first = self._rows.start - self._rows.start % 32
        return range(first * self._scheme.bits // 32, ceil_div(self._rows.stop * self._scheme.bits, 32))

    def _own_fields(self, words: Tensor) -> Tensor:
        """These rows' unsigned fields from `_words`, which lie along the last axis, as [rows, ...]."""
        skipped = self._rows.start % 32
        return unpack_fields(words, self._scheme.bits, skipped + len(self._rows))[:, skipped:].T.short()

    def _signed(self, fields: Tensor) -> Tensor:
        return (fields.short() - (1 << self._scheme.bits - 1)).to(torch.int8).contiguous()

    def _codec(self, scale: str, packed: bool = True) -> Codec:
        return make_codec(self._scheme, self._columns, self._module.tensors[scale].dtype, packed)

    def _row_major(self) -> Codes:
        """compressed-tensors, DeepSeek and ModelOpt differ only in names and in the global scale."""
        tensors = self._module.tensors
        scale_name = next(name for name, tensor in tensors.items() if tensor is self._module.scale_tensor)
        codes = self._whole("weight_packed" if "weight_packed" in tensors else "weight", self._rows)
        scale = self._per_group(scale_name)
        zero_point = None
        if not self._scheme.symmetric and tensors["weight_zero_point"].dtype == "I32":
            zero_point = self._signed(self._own_fields(self._whole("weight_zero_point", self._words()).T))
        elif not self._scheme.symmetric:
            zero_point = self._per_group("weight_zero_point")
        elif "weight_zero_point" in tensors and self._whole("weight_zero_point").float().any():
            raise unusable(self._module, "has zero points, though its config calls it symmetric")
        if codes.dtype == torch.int32 and (shape := self._whole("weight_shape").tolist()) != [
            *self._module.shape
        ]:
            fault = f"has the weight_shape {shape}, which its {self._scheme.bits}-bit codes do not fill"
            raise unusable(self._module, fault)
        if self._scheme.is_integer:
            return self._integers(Quantized(codes, scale, zero_point), scale_name, "weight_g_idx")
        if "weight_g_idx" in tensors:
            raise unusable(self._module, "has float codes in activation order, which mqtui does not read")
        codec = self._codec(scale_name)
        return Codes(Quantized(codes.view(codec.codes_dtype), scale, None, self.global_scale()), codec)

    def global_scale(self) -> float:
        if "weight_global_scale" in self._module.tensors:
            return float(self._whole("weight_global_scale"))
        if "weight_scale_2" in self._module.tensors:
            return float(self._whole("weight_scale_2").float().reciprocal())
        return 1.0

    def input_scale(self) -> float | None:
        """The measured scale of the module's input, in the form that compressed-tensors stores."""
        if "input_global_scale" in self._module.tensors:
            return float(self._whole("input_global_scale"))
        if "input_scale" not in self._module.tensors:
            return None
        largest = self._whole("input_scale").float().max()
        return float(largest.reciprocal() if self._scheme.has_global_scale else largest)

    def _per_group(self, parameter: str) -> Tensor:
        if self._scheme.strategy == "tensor":
            return self._whole(parameter).reshape(1, 1).repeat(len(self._rows), 1)
        rows = self._every(self._scheme.tile(1, self._columns)[0])
        return self._whole(parameter, rows).reshape(len(rows), -1)

    def _integers(self, stored: Quantized, scale_name: str, index_name: str) -> Codes:
        """Codes stay as they are, or get a byte each: to be sorted, or for a width that the kernels lack."""
        codes, order = stored.codes, self._group_order(index_name)
        scheme = replace(self._scheme, symmetric=stored.zero_point is None)
        if order is not None or scheme.definition.element not in GRIDS:
            if codes.dtype == torch.int32:
                codes = self._signed(unpack_fields(codes, scheme.bits, self._columns))
            codes = codes if order is None else codes[:, order]
            scheme = replace(scheme, format="int8")
        scale_dtype = self._module.tensors[scale_name].dtype
        codec = make_codec(scheme, self._columns, scale_dtype, packed=codes.dtype == torch.int32)
        return Codes(replace(stored, codes=codes), codec, None if order is None else order.argsort())

    def _group_order(self, index_name: str) -> Tensor | None:
        """The columns group by group, if an index scatters the groups."""
        if index_name not in self._module.tensors:
            return None
        groups = self._whole(index_name).long()
        in_order = torch.arange(self._columns) // self._scheme.tile(1, self._columns)[1]
        if (groups < 0).all() or torch.equal(groups, in_order):
            return None
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, in_order):
            raise unusable(
                self._module, f"has a {index_name} that does not give each group its share of columns"
            )
        return order

    def _gpt_oss(self) -> Codes:
        place = self._module.slice
        assert place
        index = place.expert, place.rows[self._rows.start : self._rows.stop]
        quantized = Quantized(self._part("blocks", *index).flatten(1), self._part("scales", *index))
        return Codes(quantized, self._codec("scales"))

    def _bitsandbytes_int8(self) -> Codes:
        if "weight_format" in self._module.tensors and self._whole("weight_format").any():
            raise unusable(
                self._module, "is tiled for one kind of GPU", "Save it with a recent bitsandbytes."
            )
        scale = self._whole("SCB", self._rows)[:, None] / 127
        return Codes(Quantized(self._whole("weight", self._rows), scale), self._codec("SCB", packed=False))

    def _gptq(self) -> Codes:
        """Transposed, GPTQ's words are compressed-tensors' own."""
        codes = self._part("qweight", None, self._rows).T.contiguous()
        scale = self._part("scales", None, self._rows).T.contiguous()
        return self._integers(Quantized(codes, scale, self._gptq_zero_points()), "scales", "g_idx")

    def _gptq_zero_points(self) -> Tensor | None:
        convention, bits = self._module.stored.convention, self._scheme.bits
        if convention == gptq.CENTRED:
            return None
        words = self._part("qzeros", None, self._words())
        zeros = self._own_fields(words)
        if convention != gptq.EXACT:
            zeros = (zeros + 1) % 2**bits
        if convention in (gptq.BORROWED, gptq.WRAPPED_OR_BORROWED):
            ones = pack_fields(torch.ones(1, 32 // bits, dtype=torch.uint8), bits, torch.int32)
            wrapped, zeros = zeros, self._own_fields(words + ones)
            if convention == gptq.WRAPPED_OR_BORROWED and not torch.equal(wrapped, zeros):
                fault = (
                    "has zero points of 0, which GPTQModel's releases store in two ways in GPTQ's version 1"
                )
                raise unusable(self._module, fault, "Save it with GPTQModel in the format gptq_v2.")
        zeros = self._signed(zeros)
        # A symmetric checkpoint of one version, labelled as the other, is off by one throughout.
        is_centred = self._scheme.symmetric and any((zeros == offset).all() for offset in (0, 1, -1))
        return None if is_centred else zeros

    def _awq(self) -> Codes:
        def fields(parameter: str) -> Tensor:
            words = self._part(parameter, None, self._every(8))
            nibbles = unpack_fields(words, 4, 8 * words.shape[1]).view(len(words), -1, 8)[..., _AWQ_NIBBLES]
            return nibbles.flatten(1)[:, self._rows.start % 8 :][:, : len(self._rows)].T

        scale = self._part("scales", None, self._rows).T.contiguous()
        codes = pack_fields(fields("qweight"), 4, torch.int32)
        return Codes(Quantized(codes, scale, self._signed(fields("qzeros"))), self._codec("scales"))
