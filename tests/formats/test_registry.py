"""A format is one row of one table."""

import pytest
from support import tiny
from support.commands import group, plan, quantize

import mqtui
from mqtui.errors import InputError
from mqtui.formats.format import Format
from mqtui.formats.registry import FORMATS
from mqtui.tui.state import group_form

UP = "model.layers.0.mlp.up_proj"
TOY = Format(
    "toy",
    "8-bit floats with a power-of-two scale per 64",
    element="e4m3",
    type="float",
    bits=8,
    storage="mxfp8-quantized",
    strategies={16: ("group",)},
    group_size=64,
    scale_type="e8m0",
    typical_error=7e-4,
)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(FORMATS, TOY.name, TOY)


def test_a_registered_format_is_planned_written_inspected_and_verified(toy, llama, tmp_path, cli):
    assert plan(llama, group("mlp", format="toy")).entry_of[UP].label == "TOY W8A16"
    output = quantize(llama, tmp_path / "out", group("mlp", format="toy"))

    written, source = tiny.tensors(output), tiny.tensors(llama)
    scales = 2.0 ** (written[f"{UP}.weight_scale"].float() - 127)
    decoded = written[f"{UP}.weight"].float() * scales.repeat_interleave(64, 1)
    assert tiny.relative_error(decoded, source[f"{UP}.weight"]) < 0.04
    (inspected,) = cli("inspect", output, "--module", UP, "--json").json["modules"]
    assert (inspected["format"], inspected["group_size"]) == ("toy", 64)
    assert mqtui.verify(mqtui.open_checkpoint(output)).ok


def test_a_format_that_is_only_read_cannot_be_asked_for(llama):
    with pytest.raises(InputError, match="unknown value"):
        plan(llama, group("mlp", format="int1"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("mse", "mse", None, False)),
        ({"method": "imatrix", "n_candidates": 1}, ("imatrix", "rtn", None, False)),
        ({"method": "gptq", "n_candidates": 1}, ("gptq", "gptq", None, True)),
        ({"method": "awq"}, ("awq", "imatrix", "awq", True)),
        ({"method": "gptq", "transform": "AWQ"}, ("gptq", "gptq", "awq", True)),
        ({"method": "rtn", "transform": "awq"}, ("rtn", "rtn", "awq", True)),
    ],
)
def test_a_transform_goes_with_any_method(llama, keys, expected):
    planned = plan(llama, group("mlp", "W4A16", **keys))
    entry = planned.entry_of[UP]
    assert (entry.method, entry.rounding, entry.transform, planned.needs_calibration) == expected
    assert bool(planned.transformed_tensors) == bool(entry.transform)


def test_the_editor_offers_a_format_once_it_is_registered(request):
    assert group_form.settle({"format": "toy"}, [128]).values["format"] != "toy"
    request.getfixturevalue("toy")
    assert group_form.settle({"format": "toy"}, [128]).scheme.label == "TOY W8A16"
    assert group_form.meaning("format", "toy") == TOY.summary
