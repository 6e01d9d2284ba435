import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.commands import group, quantize, write_preset
from transformers import AutoTokenizer

from mqtui.engine.hardware import memory
from mqtui.engine.model.products import fast_products
from mqtui.verification.figures import Generation


@pytest.fixture(scope="module")
def int4(llama, tmp_path_factory):
    return quantize(llama, tmp_path_factory.mktemp("int4") / "out", group("linear", "W4A8"))


def test_a_run_generates_beside_the_original(llama, tmp_path, cli):
    preset = write_preset(
        tmp_path / "p.toml", group("linear", "W8A8"), smoke={"prompts": "Hi", "max_new_tokens": 5}
    )
    smoke = cli("run", preset, "--model", llama, "--output", tmp_path / "out", "--json").json["smoke"]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    answer = tiny.load(llama).generate(torch.tensor([tokenizer.encode("Hi")]), max_new_tokens=5)[0, 2:]
    assert smoke["generations"][0]["original"] == tokenizer.decode(answer, skip_special_tokens=True)
    assert Generation(**smoke["generations"][0]).answers["original"].endswith("…")
    assert smoke["loader"] == "transformers" and smoke["tokens"] == 2048 + 5
    assert 0 < smoke["kl_low"] < smoke["kl"] < smoke["kl_high"] < 0.001


def test_figures_on_a_text_are_those_of_stock_transformers(llama, int4, tmp_path, cli):
    text = "The quick brown fox jumps over the lazy dog."
    (tmp_path / "text.txt").write_text(f"\ufeff{text}\r\n")
    smoke = cli(
        "smoke", int4, "--against", llama, "--text", tmp_path / "text.txt", "--max-new-tokens", 1, "--json"
    ).json
    ids = torch.tensor([AutoTokenizer.from_pretrained(llama).encode(text)])
    with torch.no_grad(), fast_products(torch.device("cpu"), torch.bfloat16):
        before, after = (
            tiny.load(folder)(ids[:, :-1]).logits[0].float().log_softmax(-1) for folder in (llama, int4)
        )
    assert smoke["kl"] == pytest.approx(
        torch.nn.functional.kl_div(after, before, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    assert smoke["top1_agreement"] == pytest.approx(
        (before.argmax(-1) == after.argmax(-1)).float().mean().item()
    )
    assert smoke["perplexity"] == pytest.approx(
        torch.nn.functional.nll_loss(after, ids[0, 1:]).exp().item(), rel=1e-4
    )


def test_a_text_is_cut_and_scored_as_compare_does(llama, int4, tmp_path, cli):
    (text := tmp_path / "text.txt").write_text(
        " ".join(f"Day {day} had {day * day} gulls." for day in range(40))
    )
    words = int4, "--against", llama, "--max-new-tokens", 1, "--json"
    smoke = cli("smoke", *words, "--text", text, "--text-tokens", 100).json
    comparison = cli("compare", *words, "--data", text, "--tokens", 100, "--dtype", "model").json
    assert smoke["text_id"] == comparison["text_id"]
    assert smoke["kl"] == pytest.approx(comparison["candidates"][0]["kl"], rel=0.05)


@pytest.mark.parametrize(("name", "code"), [("empty.txt", "data-empty"), ("table.xlsx", "data-kind")])
def test_a_text_that_cannot_be_scored_is_named(int4, tmp_path, cli, name, code):
    (tmp_path / name).touch()
    outcome = cli("smoke", int4, "--text", tmp_path / name, "--json")
    assert (outcome.code, outcome.json["problems"][0]["code"]) == (2, code)
    assert name in outcome.err
    assert "--data" not in outcome.err


def test_without_a_tokenizer_the_prompts_are_random_tokens(llama, tmp_path, cli):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    outcome = cli("smoke", bare, "--against", llama, "--prompt", "Hi", "--max-new-tokens", 3, "--json")
    assert "random token ids" in outcome.err
    assert (outcome.json["kl"], outcome.json["tokens"]) == (0, 3)


def test_a_chat_template_is_applied(llama, tmp_path, cli):
    chat = shutil.copytree(llama, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    answers = [
        cli("smoke", source, "--prompt", prompt, "--max-new-tokens", 6, "--json").json["generations"][0][
            "quantized"
        ]
        for source, prompt in ((chat, "Hi"), (llama, "Q: Hi A:"), (llama, "Hi"))
    ]
    assert answers[0] == answers[1] != answers[2]


def test_a_job_above_max_kl_fails_and_leaves_no_output(llama, tmp_path, cli):
    preset = write_preset(
        tmp_path / "p.toml", group("linear", "W4A16"), smoke={"max_kl": 1e-9, "max_new_tokens": 2}
    )
    outcome = cli("run", preset, "--model", llama, "--output", tmp_path / "out")
    assert outcome.code == 1 and "above max_kl" in outcome.err and not (tmp_path / "out").exists()
    assert "Resuming" in cli("run", preset, "--model", llama, "--output", tmp_path / "out", "--no-smoke").err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "model.norm.weight"),
        (lambda weights: weights.update({"model.extra.weight": torch.ones(3)}), "model.extra.weight"),
    ],
    ids=["missing", "unexpected"],
)
def test_missing_and_unexpected_keys_fail(int4, tmp_path, cli, change, named):
    weights = tiny.tensors(int4) | {"mtp.norm.weight": torch.ones(3)}
    change(weights)
    outcome = cli("smoke", tiny.rewrite(int4, tmp_path, weights))
    assert outcome.code == 1 and named in outcome.err and "mtp" not in outcome.err


@pytest.mark.parametrize(
    ("family", "loader"),
    [
        ("granitemoe", "mqtui"),
        ("gpt_oss", "mqtui"),
        ("falcon", "mqtui"),
        ("t5", "mqtui"),
        ("gemma3", "transformers"),
    ],
)
def test_the_report_names_a_loader_that_gets_it_right(tmp_path, cli, monkeypatch, family, loader):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 256)
    preset = write_preset(
        tmp_path / "p.toml", group("linear", "W8A16"), smoke={"max_new_tokens": 3}, runtimes=[]
    )
    outcome = cli(
        "run",
        preset,
        "--model",
        tiny.save(family, tmp_path / "source"),
        "--output",
        tmp_path / "out",
        "--json",
    )
    assert outcome.code == 0, outcome.err
    assert outcome.json["smoke"]["loader"] == loader and outcome.json["smoke"]["kl"] < 0.01


def test_an_encoder_is_compared_by_its_outputs(tmp_path, cli):
    words = "run", "w8a8", "--model", tiny.save("bert", tmp_path / "bert"), "--output", tmp_path / "out"
    outcome = cli(*words)
    assert outcome.code == 0 and "mean cosine" in outcome.out
    record = json.loads((tmp_path / "out/mqtui-manifest.json").read_text())["smoke"]
    assert record["status"] == "passed" and record["kl"] is None and 0.99 < record["cosine"] < 1
    assert "Smoke test" not in cli(*words).err


def test_an_encoder_that_cannot_be_fed_skips_it_with_the_reason(tmp_path, cli):
    source = tiny.save("bert", tmp_path / "bert")
    for file in source.glob("tokenizer*"):
        file.unlink()
    outcome = cli("run", "w8a8", "--model", source, "--output", tmp_path / "out")
    assert outcome.code == 0 and "skipped" in outcome.out and "has no tokenizer" in outcome.out


def test_a_model_larger_than_memory_is_scored_one_block_at_a_time(tmp_path, cli, monkeypatch):
    source = tiny.save("llama", tmp_path / "source", torch.float32, num_hidden_layers=6)
    output = quantize(source, tmp_path / "out", group("linear", "W4A16"))
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 6)
    whole = cli("smoke", output, "--text", text, "--max-new-tokens", 1, "--json").json
    room = sum(path.stat().st_size for path in source.glob("*.safetensors"))
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=room, total=room))
    streamed = cli("smoke", output, "--text", text, "--max-kl", 1, "--json").json
    assert (whole["loader"], streamed["loader"], streamed["generations"]) == ("transformers", "mqtui", [])
    assert streamed["kl"] == pytest.approx(whole["kl"], rel=1e-3) and streamed["quality"] == whole["quality"]


def test_a_model_whose_blocks_are_larger_than_memory_skips_it_with_the_reason(int4, cli, monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, total=1000))
    assert "1.0 kB is free" in cli("smoke", int4, "--json").json["skipped"]


def test_a_models_own_code_runs_only_on_the_flag(llama, tmp_path, cli):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    source = tiny.rewrite(
        llama, tmp_path / "source", model_type="own", architectures=["Model"], auto_map=classes
    )
    (source / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({json.dumps(str(tmp_path / 'ran'))}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    outcome = cli("run", "w8a8", "--model", source, "--output", tmp_path / "out")
    assert outcome.code == 0 and "--trust-remote-code" in outcome.err and not (tmp_path / "ran").exists()
    trusted = cli("smoke", tmp_path / "out", "--trust-remote-code", "--max-new-tokens", 2, "--json")
    assert trusted.json["kl"] < 0.01 and (tmp_path / "ran").exists()
