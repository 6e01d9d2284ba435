import subprocess
import sys
from importlib.metadata import version

import pytest
from support.adapters import save_adapter
from support.commands import group, plan

import mqtui
from mqtui.preset.files import build_preset


def test_fit_is_the_function_whichever_is_imported_first():
    script = "import mqtui.fit.options, mqtui; print(mqtui.fit.__module__, mqtui.__version__)"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert said.stdout.split() == ["mqtui.api", version("mqtui")]


def test_a_fit_runs_within_its_budget_and_reports_progress(llama, tmp_path):
    fitted, events = mqtui.fit(llama, size="400KB", weights_only=True), []
    result = mqtui.run(fitted, tmp_path / "out", smoke=False, progress=events.append)
    assert 300_000 < result["output"]["size_bytes"] <= 400_000
    last = [event for event in events if event.kind == "progress"][-1]
    assert last.done == last.total > 0
    assert mqtui.fit(llama, bits=7, weights_only=True).bits_per_weight <= 7


@pytest.mark.parametrize("given", [{}, {"size": 1, "bits": 4}, {"bits": -1}, {"bits": 6, "effort": "heroic"}])
def test_a_fit_explains_bad_arguments(given, llama):
    with pytest.raises(mqtui.InputError):
        mqtui.fit(llama, **given)


def test_a_fit_for_a_gpu_needs_no_budget_and_the_card_serves_it_so(llama, tmp_path):
    base = build_preset({"serve": {"gpu": "RTX 4090", "context": 256}})
    mqtui.run(mqtui.fit(llama, base=base, weights_only=True), tmp_path / "out", smoke=False)
    assert "vllm serve THIS_MODEL --max-model-len 256" in (tmp_path / "out" / "README.md").read_text()


def test_a_presets_adapter_is_merged_and_is_the_original_of_smoke_and_fit(llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "lora", lora_alpha=64)
    output = tmp_path / "out"
    mqtui.run(plan(llama, group("linear", "W8A16"), adapter=str(adapter)), output, smoke=False)
    to_tuned = mqtui.smoke(output, prompts="Hello", max_new_tokens=4)
    to_base = mqtui.smoke(output, against=llama, prompts="Hello", max_new_tokens=4)
    assert to_tuned["kl"] < to_base["kl"] / 10
    (candidate,) = mqtui.compare(output, tokens=256)["candidates"]
    assert candidate["kl"] < to_base["kl"] / 10
    assert str(tmp_path.parent) not in "".join(path.read_text() for path in output.glob("README*"))
    assert (output / "README.adapter.md").exists()

    events = []
    mqtui.fit(llama, bits=7, weights_only=True)
    mqtui.fit(adapter, bits=7, weights_only=True, progress=events.append)
    assert any(event.kind == "progress" for event in events)  # the base's measurement is not reused
