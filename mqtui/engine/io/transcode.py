"""Stored codes that already are the planned format, laid out anew without loss."""

from dataclasses import replace

import torch
from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.source_formats import Codes, StoredRows, unusable
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.formats.format import PACKED
from mqtui.plan.entries import ModulePlan
from mqtui_kernels.bit_fields import pack_fields, unpack_fields
from mqtui_kernels.codec import Encoded, Quantized
from mqtui_kernels.reference import scale_values

_REQUANTIZE = 'Give it a scheme in a group of the preset, or format = "bf16".'


def transcode(
    reader: Reader, entry: ModulePlan, module: Module, rows: range, global_scale: float
) -> Encoded | None:
    """Nothing if the stored scales do not suit the new layout, so that the rows must be requantized."""
    codec = Quantizer.planned(entry, reader.backend).codec
    stored, stored_codec, places = StoredRows(module, rows, reader.path_of).read()
    is_alike = replace(stored_codec, scale_type=codec.scale_type) == codec and places is None
    if not is_alike or stored.global_scale != global_scale:
        return None
    if stored_codec.scale_type != codec.scale_type:
        stored = replace(stored, scale=scale_values(stored.scale, stored_codec).to(codec.scale_dtype))
    if stored.scale.dtype.itemsize > 1 and not (stored.scale > 0).all():
        return None
    return Encoded(stored, squared_error=0.0, squared_norm=0.0)


def repack(reader: Reader, entry: ModulePlan, module: Module, rows: range) -> Encoded:
    """Some rows of a module that is kept in its scheme. What would lose anything raises."""
    scheme = entry.scheme
    assert scheme
    codes = StoredRows(module, rows, reader.path_of).read()
    stored = codes.quantized
    if codes.places is not None:
        raise unusable(module, "is in activation order, which its config does not say", _REQUANTIZE)
    if scheme.symmetric and stored.zero_point is not None:
        raise unusable(module, "has zero points, though its config calls it symmetric", _REQUANTIZE)
    if scheme.has_global_scale:
        _require_one_global_scale(reader, module, stored.global_scale)
    scales = scale_values(stored.scale, codes.codec)
    if not scales.isfinite().all():
        raise unusable(module, "has a scale that is infinite or NaN", "Use an intact copy of the model.")
    if not scheme.scale_type:
        stored = replace(stored, scale=scales.to(DTYPES[entry.scale_dtype]))
        if not scales.all():
            stored = _without_zero_scales(codes._replace(quantized=stored), module)
    if entry.storage == PACKED and stored.codes.dtype != torch.int32:
        fields = stored.codes.short() + 2 ** (scheme.bits - 1)
        stored = replace(stored, codes=pack_fields(fields, scheme.bits, torch.int32))
    return Encoded(stored, squared_error=0.0, squared_norm=0.0)


def _like_siblings(reader: Reader, module: Module) -> list[Module]:
    return [sibling for sibling in reader.checkpoint.fused_set(module) if sibling.scheme == module.scheme]


def _require_one_global_scale(reader: Reader, module: Module, own: float) -> None:
    if not 0 < own < torch.inf:
        raise unusable(module, f"has the global scale {own}", "Use an intact copy of the model.")
    for sibling in _like_siblings(reader, module):
        if StoredRows(sibling, range(0), reader.path_of).global_scale() != own:
            fault = f"has another global scale than {sibling.name}, and servers keep one for both"
            raise unusable(module, fault, "Select them in a group with their own scheme, to requantize one.")


def inherited_input_scale(reader: Reader, module: Module) -> Tensor:
    """The source's measured activation scale. NVFP4's is the one that covers the module's whole fused set."""
    assert module.scheme
    owners = _like_siblings(reader, module) if module.scheme.has_global_scale else [module]
    scales = (StoredRows(owner, range(0), reader.path_of).input_scale() for owner in owners)
    return torch.tensor([min(scale for scale in scales if scale is not None)])


def _without_zero_scales(codes: Codes, module: Module) -> Quantized:
    """Servers may divide by a scale, so a group of zeros gets the scale 1 and the codes of 0."""
    stored, codec, _ = codes
    columns = module.shape[1]

    def spread(per_group: Tensor) -> Tensor:
        tall = per_group.repeat_interleave(codec.block_rows, 0)[: len(stored.codes)]
        return tall.repeat_interleave(codec.group_size, 1)[:, :columns]

    is_empty = stored.scale == 0
    if stored.codes.dtype == torch.int32:
        fields = unpack_fields(stored.codes, codec.code_bits, columns)
        fields = fields.masked_fill(spread(is_empty), codec.code_offset)
        cleared = pack_fields(fields, codec.code_bits, torch.int32)
    else:
        cleared = stored.codes.view(torch.uint8).masked_fill(spread(is_empty), 0).view(stored.codes.dtype)
    zero_point = None if stored.zero_point is None else stored.zero_point.masked_fill(is_empty, 0)
    return Quantized(cleared, stored.scale.masked_fill(is_empty, 1), zero_point)
