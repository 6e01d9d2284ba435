"""Small floats: FP8 with float scales, and the formats whose scales are small too."""

from mqtui.formats.format import Format

_COARSE = ("channel", "tensor", "block")

FLOATS = (
    Format(
        "fp8",
        "8-bit floats: half the size, fastest on Ada, Hopper and later",
        element="e4m3",
        type="float",
        bits=8,
        storage="naive-quantized",
        activation_storage="float-quantized",
        strategies={8: _COARSE, 16: _COARSE},
        typical_error=5.5e-4,
    ),
    Format(
        "nvfp4",
        "4-bit floats with an FP8 scale per 16: native on Blackwell",
        element="e2m1",
        type="float",
        bits=4,
        storage="nvfp4-pack-quantized",
        strategies={16: ("group",), 4: ("group",)},
        group_size=16,
        scale_type="e4m3",
        has_global_scale=True,
        typical_error=6.8e-3,
    ),
    Format(
        "mxfp4",
        "4-bit floats with a power-of-two scale per 32: small but coarse",
        element="e2m1",
        type="float",
        bits=4,
        storage="mxfp4-pack-quantized",
        strategies={16: ("group",), 4: ("group",)},
        group_size=32,
        scale_type="e8m0",
        typical_error=1.25e-2,
    ),
    Format(
        "mxfp8",
        "8-bit floats with a power-of-two scale per 32",
        element="e4m3",
        type="float",
        bits=8,
        storage="mxfp8-quantized",
        strategies={8: ("group",)},
        group_size=32,
        scale_type="e8m0",
        searches_scales=False,
        typical_error=7e-4,
    ),
)
