"""What fits a card: the reserve, the table of presets, and the advice."""

import pytest
from support import twins

from mqtui.runtimes.gpus import GIB


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    config = twins.LLAMA_70B | {"max_position_embeddings": 131072}
    return twins.write_decoder(tmp_path_factory.mktemp("twins") / "70b", config)


@pytest.mark.parametrize("gpu", ["4060", "3090", "L40S", "H100", "B200"])
def test_the_reserve_is_nearly_the_same_on_every_card(cli, dense_twin, gpu):
    """Published start-up logs of 8B models come to between 2.6 and 4.1 GiB, whatever the card."""
    reserve_bytes = cli("inspect", dense_twin(2), "--gpu", gpu, "--json").json["serve"]["reserve_bytes"]
    assert 2.9 * GIB < reserve_bytes < 3.8 * GIB


def test_the_advice_for_a_70b_on_two_3090s_starts_with_quantizing(cli, llama_70b):
    flags = ["--gpu", "2x3090", "--context", "32k"]
    report = cli("inspect", llama_70b, *flags, "--json").json
    (remedy,) = (problem["remedy"] for problem in report["problems"] if problem["code"] == "does-not-fit")
    assert remedy.startswith("Quantize it") and "2 GPUs of 80 GB" in remedy
    options = {option["preset"]: option for option in report["options"]}
    assert options[None]["max_context"] == 0 < options["int4"]["max_context"] < 32768
    assert [name for name, option in options.items() if option["fits"]] == ["int3"]
    assert all(option["fits"] == (option["max_context"] >= 32768) for option in options.values())
    said = cli("inspect", llama_70b, *flags).out
    assert "Each GPU of 24 GB" in said and said.endswith(f"mqtui run {llama_70b} {' '.join(flags)}\n")


def test_each_option_is_what_planning_that_preset_says(cli, dense_twin):
    as_it_is, *options = cli("inspect", dense_twin(), "--gpu", "5070", "--json").json["options"]
    assert as_it_is["preset"] is None and as_it_is["fits"] is False
    assert {"fp8", "nvfp4", "int4"} <= {option["preset"] for option in options}
    for option in options[::2]:
        planned = cli("plan", option["preset"], "--model", dense_twin(), "--gpu", "5070", "--json").json
        figures = planned["output"]["size_bytes"], planned["serve"]["fits"], planned["serve"]["max_context"]
        assert figures == (option["size_bytes"], option["fits"], option["max_context"])


def test_a_quantized_model_is_offered_only_what_is_smaller(cli, qwen):
    as_it_is, *options = cli("inspect", qwen, "--gpu", "4090", "--json").json["options"]
    assert options and all(option["size_bytes"] < as_it_is["size_bytes"] for option in options)
