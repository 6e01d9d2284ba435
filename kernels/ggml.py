"""The codecs of ggml's types. They fix which values a matrix can take; a container arranges the bytes."""

from mqtui_kernels.codec import Codec, SuperBlock

GGML_CODECS = {
    # ggml's own Q8_0 never holds −128, which its kernels cannot negate.
    "Q8_0": Codec("int8-narrow", "fp16", 32, packed=False),
    "Q6_K": Codec("int6", "fp16", 16, super_block=SuperBlock(-128, 127)),
    "Q5_K": Codec("uint5", "fp16", 32, super_block=SuperBlock(0, 63)),
    "Q5_0": Codec("int5", "fp16", 32, signed_scales=True),
    "Q4_K": Codec("uint4", "fp16", 32, super_block=SuperBlock(0, 63)),
    "IQ4_NL": Codec("iq4", "fp16", 32, signed_scales=True),
    "Q4_0": Codec("int4", "fp16", 32, signed_scales=True),
    "IQ4_XS": Codec("iq4", "fp16", 32, super_block=SuperBlock(-32, 31)),
    "Q3_K": Codec("int3", "fp16", 16, super_block=SuperBlock(-32, 31)),
    "Q2_K": Codec("uint2", "fp16", 16, super_block=SuperBlock(0, 15)),
}
