"""GPTQ, AutoRound and AWQ: integer codes in int32 words, stored [in, out], with packed zero points."""

import re
from collections.abc import Iterator
from typing import Any

from mqtui.formats.dialects import Dialect
from mqtui.formats.schemes import Scheme, make_scheme
from mqtui.formats.tensors import FLOAT_DTYPES, Layout, Settings, Specs, Stored, ceil_div, require

# How stored zero points are to be read. GPTQ version 1 stores each minus one, so 0 does not fit.
EXACT = "exact"
WRAPPED = "wrapped"
"""0 is stored as the highest code."""
BORROWED = "borrowed"
"""The subtraction was done on whole packed words, so a 0 borrowed one from its neighbour."""
WRAPPED_OR_BORROWED = "wrapped or borrowed"
CENTRED = "centred"
"""Every zero point is the middle of the grid, whatever is stored."""

SPARE_BIAS = "spare_bias"
"""AutoGPTQ gives every module a bias. This is one that the architecture lacks, so it must be zero."""

_LAST_BORROWING_GPTQMODEL = 5
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
}

_RUN_KEYS = (
    "bits group_size sym desc_act static_groups act_group_aware dynamic lm_head meta backend damp_percent "
    "damp_auto_increment true_sequential model_name_or_path model_file_base_name batch_size dataset "
    "tokenizer pad_token_id block_name_to_quantize module_name_preceding_first_block "
    "modules_in_block_to_quantize cache_block_outputs model_seqlen max_input_length use_cuda_fp16 "
    "use_exllama disable_exllama exllama_config pack_impl mse hyb_act"
)
_AUTO_ROUND_KEYS = (
    "autoround_version provider extra_config regex_config amp iters lr minmax_lr nsamples seqlen train_bs "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_alg_ext scale_dtype "
    "gradient_accumulate_steps low_gpu_mem_usage quant_block_list to_quant_block_names supported_types "
    "act_group_size act_sym act_dynamic act_data_type static_attention_granularity static_kv_granularity"
)
GPTQ_DIALECT = Dialect(
    ("gptq", "auto-round", "auto_round", "intel/auto-round"),
    f"{_RUN_KEYS} {_AUTO_ROUND_KEYS}",
    {
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "method": ("gptq",),
        "pack_dtype": ("int32", "torch.int32"),
        "packing_format": tuple(_AUTO_ROUND_PACKINGS),
        "data_type": ("int", "int_sym", "int_asym"),
        "act_bits": (16, 32),
    },
)
AWQ_DIALECT = Dialect(
    ("awq",),
    f"{_RUN_KEYS} {_AUTO_ROUND_KEYS} w_bit q_group_size zero_point do_fuse fuse_max_seq_len modules_to_fuse",
    {
        **GPTQ_DIALECT.known_values,
        **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
        "method": ("awq",),
    },
)


def _read(specs: Specs, settings: Settings) -> Stored:
    (height, width), (groups, rows) = specs["qweight"].shape, specs["scales"].shape
    zeros = specs["qzeros"]
    bits = zeros.shape[-1] * 32 // rows
    require(specs["qweight"].dtype == zeros.dtype == "I32" and specs["scales"].dtype in FLOAT_DTYPES)
    require(zeros.shape == (groups, rows * bits / 32))
    if width != rows:
        require(bits == 4 and width * 8 == rows, f"AWQ codes of {bits} bits")
        return Stored((rows, height), _scheme(4, height, groups, False, settings), "awq", EXACT)
    require(settings.get("quant_method", "gptq") in GPTQ_DIALECT.methods)
    # AutoRound's other widths are one stream of bits too, but GPTQModel's lie in bit planes.
    widths = range(2, 9) if "autoround_version" in settings else (2, 3, 4, 8)
    require(bits in widths and height * 32 % bits == 0, f"GPTQ codes of {bits} bits")
    columns = height * 32 // bits
    index = specs.get("g_idx")
    require(not index or (index.shape == (columns,) and index.dtype in ("I32", "I64")))
    symmetric = all(table.get("sym", True) for table in _tables(settings))
    layout = _version(settings)
    convention = EXACT if layout == "gptq_v2" else _version_1_convention(settings, bits, symmetric)
    by_activation = any(table.get("desc_act") for table in _tables(settings))
    reordered = bool(index and by_activation and groups > 1 and not settings.get("static_groups"))
    scheme = _scheme(bits, columns, groups, symmetric, settings)
    return Stored((rows, columns), scheme, layout, convention, reordered)


def _tables(settings: Settings) -> Iterator[Settings]:
    """The global settings, then each per-module override. Any of them may apply to a given module."""
    yield settings
    for key in ("dynamic", "extra_config"):
        if isinstance(overrides := settings.get(key), dict):
            yield from (table for table in overrides.values() if isinstance(table, dict))


def _scheme(bits: int, columns: int, groups: int, symmetric: bool, settings: Settings) -> Scheme:
    """Shapes do not tell the group size where the last group is partial."""
    named = (table.get("group_size") or table.get("q_group_size") for table in _tables(settings))
    sizes = [size for size in named if type(size) is int and 0 < size <= columns]
    size = next((size for size in sizes if ceil_div(columns, size) == groups), None)
    require(size is not None or columns % groups == 0)
    strategy = "channel" if groups == 1 and size is None else "group"
    return make_scheme(f"int{bits}", 16, strategy, size or columns // groups, symmetric)


def _version(settings: Settings) -> str:
    packing = settings.get("packing_format") or settings.get("backend")
    named = settings.get("checkpoint_format") or settings.get("format")
    version = str(named or _AUTO_ROUND_PACKINGS.get(str(packing), "gptq")).lower()
    require(version in ("gptq", "gptq_v2"), f"GPTQ codes declared as {version}")
    return version


def _version_1_convention(settings: Settings, bits: int, symmetric: bool) -> str:
    meta: Any = settings.get("meta")
    writers = meta.get("quantizer") if isinstance(meta, dict) else None
    gptqmodel = re.search(r"gptqmodel:(\d{1,4})\.", str(writers), re.IGNORECASE)
    if not gptqmodel:
        return WRAPPED
    if bits == 3:  # its releases offset these by different patterns
        require(symmetric, "asymmetric 3-bit GPTQ codes from GPTQModel, whose zero points are ambiguous")
        return CENTRED
    return BORROWED if int(gptqmodel[1]) <= _LAST_BORROWING_GPTQMODEL else WRAPPED_OR_BORROWED


GPTQ = Layout(
    ("gptq", "gptq_v2", "awq"),
    frozenset({"qweight", "qzeros", "scales", "g_idx", SPARE_BIAS}),
    lambda specs, _: "qweight" in specs,
    _read,
)
