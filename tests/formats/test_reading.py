"""Every width and convention is decoded as its writer meant it, or refused by name."""

from functools import partial

import pytest
import torch
from support import foreign, outsiders, tiny
from support.commands import group, messages, plan, quantize

import mqtui
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.source_formats import StoredRows
from mqtui.errors import InputError
from mqtui_kernels.bit_fields import unpack_fields
from mqtui_kernels.reference import ReferenceBackend

DECODE = group("*", format="bf16")
UP = "model.layers.0.mlp.up_proj"
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def assert_read(source, meant):
    """Whole, and in rows that start and end within packed words."""
    checkpoint = mqtui.open_checkpoint(source)
    plan(source, DECODE).require_sound()
    reader = Reader(checkpoint, ReferenceBackend())
    for name, weight in meant.items():
        for rows in (range(len(weight)), range(37, 61)):
            found = reader.weight(checkpoint.modules[name], rows)
            assert torch.allclose(found, weight[rows.start : rows.stop].float(), rtol=2**-10, atol=1e-7), name


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(1, 9))
def test_compressed_tensors_in_every_width(llama, tmp_path, bits, symmetric):
    encode = partial(foreign.compressed, bits=bits, symmetric=symmetric)
    assert_read(*foreign.save(llama, tmp_path, encode, foreign.compressed_config(bits, symmetric)))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_gptq_in_every_width(llama, tmp_path, bits, form, shuffled):
    encode = partial(foreign.gptq, bits=bits, symmetric=False, less_one=form == "gptq", shuffled=shuffled)
    settings = {"bits": bits, "sym": False, "desc_act": shuffled, "checkpoint_format": form}
    settings["autoround_version"] = "0.16.1"
    assert_read(*foreign.save(llama, tmp_path, encode, foreign.GPTQ | settings))


def test_awq(llama, tmp_path):
    assert_read(*foreign.save(llama, tmp_path, foreign.awq, foreign.AWQ))


def test_activation_order_is_decoded_in_whole_groups(llama, tmp_path):
    source, _ = foreign.save(llama, tmp_path, partial(foreign.gptq, shuffled=True), foreign.GPTQ)
    checkpoint = mqtui.open_checkpoint(source)
    quantized, codec, places = StoredRows(checkpoint.modules[UP], range(256), checkpoint.source.fetch).read()
    assert (codec.group_size, quantized.scale.shape, places.shape) == (foreign.GROUP, (256, 2), (128,))


def test_an_index_that_names_no_such_group_is_refused(llama, tmp_path):
    source, _ = foreign.save(
        llama, tmp_path / "source", foreign.gptq, foreign.GPTQ, lambda tensors: tensors[f"{UP}.g_idx"].mul_(9)
    )
    with pytest.raises(InputError, match="g_idx"):
        quantize(source, tmp_path / "out", DECODE)


def with_zero_points_of_zero(rows, columns, borrowing):
    """Version 1 tensors for weights that are known from version 2."""
    own, _ = foreign.gptq(rows, columns)
    zeros = torch.randint(3, own["scales"].shape)
    codes = unpack_fields(own["qweight"].T, 4, columns)
    weight = (codes - zeros.T.repeat_interleave(foreign.GROUP, 1)) * own[
        "scales"
    ].T.float().repeat_interleave(foreign.GROUP, 1)
    own["qzeros"] = (
        foreign.packed(zeros, 4) - 0x11111111 if borrowing else foreign.packed((zeros - 1) % 16, 4)
    )
    return own, weight


@pytest.mark.parametrize(("writers", "borrowing"), [(["optimum:1.24", "gptqmodel:2.2.0"], True), ([], False)])
def test_zero_points_of_zero_follow_their_writer(llama, tmp_path, writers, borrowing):
    description = foreign.GPTQ | {"sym": False, "meta": {"quantizer": writers}}
    assert_read(
        *foreign.save(llama, tmp_path, partial(with_zero_points_of_zero, borrowing=borrowing), description)
    )


def test_zero_points_of_zero_from_a_writer_that_may_mean_either_are_refused(llama, tmp_path):
    description = foreign.GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:7.0.0"]}}
    assert_read(*foreign.save(llama, tmp_path / "sound", partial(foreign.gptq, symmetric=False), description))
    source, _ = foreign.save(
        llama, tmp_path / "source", partial(with_zero_points_of_zero, borrowing=True), description
    )
    with pytest.raises(InputError, match="gptq_v2"):
        quantize(source, tmp_path / "out", DECODE)


def test_a_symmetric_checkpoint_under_the_wrong_version_is_read_right(llama, tmp_path):
    assert_read(*foreign.save(llama, tmp_path, partial(foreign.gptq, less_one=False), foreign.GPTQ))


def test_the_version_may_stand_only_in_the_tools_own_file(llama, tmp_path):
    encode = partial(foreign.gptq, symmetric=False, less_one=False)
    source, meant = foreign.save(llama, tmp_path, encode, foreign.GPTQ | {"sym": False})
    (source / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert_read(source, meant)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nested": True},
        {"quant_type": "fp4"},
        {"quant_type": "fp4", "nested": True},
        {"storage": torch.bfloat16},
    ],
    ids=str,
)
def test_bitsandbytes_in_four_bits(tmp_path, settings):
    llama = tiny.save("llama", tmp_path / "dense", intermediate_size=168)  # so that blocks span rows
    source, meant = foreign.save(
        llama, tmp_path / "source", partial(foreign.bitsandbytes_4, **settings), BITSANDBYTES
    )
    assert_read(source, meant)
    assert mqtui.verify(mqtui.open_checkpoint(source)).ok
    output = quantize(source, tmp_path / "out", DECODE)
    assert outsiders.same_to_a_rounding(tiny.load(output).get_parameter(f"{UP}.weight"), meant[UP])


def test_bitsandbytes_is_requantized_and_smoke_tested(llama, tmp_path):
    source, meant = foreign.save(llama, tmp_path / "source", foreign.bitsandbytes_4, BITSANDBYTES)
    output = quantize(source, tmp_path / "out", group("linear", "W8A16"), smoke=True)
    assert tiny.relative_error(outsiders.decoded(output, UP), meant[UP]) < 0.01


def test_packed_words_for_another_shape_are_refused(llama, tmp_path):
    encode = partial(foreign.compressed, bits=4, symmetric=True)
    source, _ = foreign.save(
        llama,
        tmp_path / "source",
        encode,
        foreign.compressed_config(),
        lambda own: own[f"{UP}.weight_shape"].sub_(4),
    )
    with pytest.raises(InputError, match="weight_shape"):
        quantize(source, tmp_path / "out", DECODE)


def test_codes_padded_to_whole_words_are_refused_by_their_width(llama, tmp_path):
    def padded(rows, columns):
        own, weight = foreign.compressed(rows, columns, bits=3, symmetric=True)
        return own | {"weight_packed": foreign.words(rows, -(-columns // 10))}, weight

    source, _ = foreign.save(llama, tmp_path, padded, foreign.compressed_config(3))
    assert "3-bit codes are padded" in messages(plan(source, DECODE), "error")


def test_zero_biases_that_the_architecture_lacks_are_dropped(tmp_path):
    qwen = tiny.save("qwen2", tmp_path / "dense")

    def add_biases(tensors, value=0.0):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors.setdefault(name.replace("scales", "bias"), torch.full_like(tensors[name][0], value))

    source, _ = foreign.save(qwen, tmp_path / "source", foreign.gptq, foreign.GPTQ, add_biases)
    output = quantize(source, tmp_path / "out", version=2)
    biases = [{name for name in tiny.tensors(folder) if name.endswith("bias")} for folder in (output, qwen)]
    assert biases[0] == biases[1]
    source, _ = foreign.save(
        qwen, tmp_path / "source", foreign.gptq, foreign.GPTQ, partial(add_biases, value=1)
    )
    with pytest.raises(InputError, match="bias that is not zero"):
        quantize(source, tmp_path / "other", DECODE)


@pytest.mark.parametrize(
    ("name", "stray"),
    [
        ("AWQ", "model.layers.0.mlp.act.scales"),
        ("ModelOpt NVFP4", f"{UP}.pre_quant_scale"),
        ("ModelOpt FP8", f"{UP}.input_quantizer._amax"),
        ("GPTQ", f"{UP}.lora_A.weight"),
        ("block FP8", f"{UP}.offset"),
        ("block FP8", "lm_head.weight_scale_inv"),
    ],
)
def test_a_tensor_that_no_layout_accounts_for_is_refused_by_name(llama, tmp_path, name, stray):
    source, _ = foreign.save(
        llama, tmp_path, *foreign.REPACKABLE[name], lambda tensors: tensors.update({stray: torch.ones(128)})
    )
    assert stray in messages(plan(source, DECODE), "error")
    assert stray in messages(mqtui.verify(mqtui.open_checkpoint(source)), "error")


def test_a_linear_layer_with_a_scale_of_its_own_is_not_quantized(llama, tmp_path):
    source = tiny.rewrite(llama, tmp_path, tiny.tensors(llama) | {f"{UP}.scale": torch.ones(256)})
    assert "hold scale beside their weight" in messages(plan(source, group("mlp", "W8A16")), "error")
    assert f"{UP}.scale" in plan(source, group("attention", "W8A16")).tensors
