"""What people who know llama.cpp type first. Each gets the right thing, or the right remedy."""

import pytest
from support import tiny, twins

from mqtui.fit import effort
from mqtui.plan import machine
from mqtui.runtimes.gpus import GIB, find_gpu


def twin(folder, **settings):
    tiny.save_tokenizer(twins.write_decoder(folder, twins.LLAMA_8B | {"num_hidden_layers": 2} | settings))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return twin(tmp_path_factory.mktemp("first") / "model")


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    return twin(tmp_path_factory.mktemp("first") / "unknown", model_type="olmo")


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("run M --format gguf", "with --container gguf"),
        ("plan M gguf-q5", "PRESET --model MODEL"),
        ("quantize M --container gguf", "`mqtui run MODEL`"),
        ("quantize --input M --select linear --format gguf", 'such as "Q4_K"'),
        ("run gguf --model M", "nearest is gguf-q4."),
        ("run Q5_K_M --model M", "nearest is gguf-q5."),
        ("run IQ4_XS --model M", "nearest is gguf-iq4."),
        ("run UD-IQ3_XXS --model M", "nearest is gguf-q3."),
        ("run int4 --model M --container gguf", "a preset such as gguf-q4"),
        ("run M --gpu M2-Pro", "16GB RAM. See --memory."),
        ("run M --gpu cpu", "16GB RAM. See --memory."),
        ("run M --memory lots", "16GB. See --memory."),
        ("run M --output x.gguf", "Name a folder, such as x."),
        ("run M --container gguf --output x.gguf", "Name a folder, such as x."),
    ],
)
def test_a_guess_gets_its_remedy(cli, model, words, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*(model if word == "M" else word for word in words.split()))
    assert outcome.code == 2 and remedy in outcome.err
    assert not any(tmp_path.iterdir())


def test_other_spellings_are_understood(cli, model):
    assert cli("plan", model, "--memory", "16", "--json").json["serve"]["memory_bytes"] == 16 * GIB
    assert cli("plan", model, "--runtimes", "LMStudio", "--json").json["preset"]["container"] == "gguf"


def test_a_machine_without_a_gpu_is_told_of_gguf(cli, model, unknown, monkeypatch):
    def is_told(*words):
        return "add --container gguf" in cli("plan", *words).out

    monkeypatch.setattr(machine, "installed_gpus", lambda: ())
    assert is_told(model) and not is_told(unknown)
    assert not any(is_told(model, flag) for flag in ("--container=gguf", "--runtimes=vllm", "--gpu=4090"))
    monkeypatch.setattr(machine, "installed_gpus", lambda: (find_gpu("4090"),))
    monkeypatch.setattr(machine, "version", lambda _: "2.0")
    assert not is_told(model)


def test_a_file_that_cannot_be_written_is_not_described(cli, model, unknown):
    for words in (("gguf-q4", "--model", unknown), ("int4", "--model", model, "--container", "gguf")):
        outcome = cli("plan", *words)
        assert outcome.code == 2 and [line[:6] for line in outcome.out.splitlines()[1:]] == ["error:"]
        assert cli("plan", *words, "--json").json["runtimes"]["llama.cpp"]["verdict"] == "unknown"


def test_inspect_says_only_what_bears_on_gguf(cli, model):
    fitting = cli("inspect", model, "--memory", "16GB").out
    assert "Longest context" in fitting and "vllm" not in fitting
    sizes = cli("inspect", model, "--container", "gguf").out
    assert "gguf-q4" in sizes and "unknown" not in sizes and "fits" not in sizes.lower()


def test_a_plan_says_if_the_fit_will_not_run_the_model(cli, model, monkeypatch):
    monkeypatch.setattr(effort, "MOST_MEASURING_S", 0.001)
    assert "judged by weight error." in cli("plan", model, "--container", "gguf", "--size", "700MB").out
