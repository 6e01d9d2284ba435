"""Every result says whether it is good."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support import tiny
from support.commands import group, quantize, write_preset
from transformers import AutoTokenizer

from mqtui.jobs.history import load_jobs
from mqtui.jobs.library import load_entries
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.store import Store
from mqtui.verification.figures import Assessed, Figures


@pytest.mark.parametrize(
    ("figures", "quality"),
    [
        ({"kl": 0.0}, "near-lossless"),
        ({"kl": 0.062}, "good"),
        ({"kl": 0.1}, "good"),
        ({"kl": 0.228}, "degraded"),
        ({"kl": 0.875}, "broken"),
        ({"kl": math.nan}, "broken"),
        ({"cosine": 0.9999}, "near-lossless"),
        ({"cosine": 0.5}, "broken"),
        ({"rank_agreement": 0.92, "top1": 1}, "degraded"),
        ({"kl": 0.001, "label_agreement": 0.5}, "broken"),
        ({"perplexity": 12, "quality": "good"}, None),
    ],
)
def test_the_band_is_that_of_the_worst_figure(figures, quality):
    assert Figures(**figures).model_dump()["quality"] == quality


def test_the_reason_names_the_limit_and_admits_a_short_text():
    clear = Figures(kl=0.062, kl_low=0.05, kl_high=0.07).assessment
    assert "KL 0.062 is at most 0.1" in clear and "near the limit" not in clear
    assert "may be degraded" in Figures(kl=0.09, kl_low=0.07, kl_high=0.12).assessment
    assert "KL 0.228 is above 0.1" in Figures(kl=0.228).assessment


def test_the_next_step_suggests_a_better_method_only_if_there_is_one():
    def step(kl, method):
        return Assessed(kl=kl, schemes=[{"scheme": "W4A16", "method": method}]).next_step

    assert step(0.05, "mse") is None and "guided" in step(0.2, "mse")
    assert "or with more bits" in step(0.2, "mse") and "and with more bits" in step(3, "mse")
    for advice in (step(0.2, "guided"), step(0.2, None)):
        assert "more bits" in advice and "guided" not in advice


def test_a_poor_result_says_so_in_the_job_the_library_the_report_and_the_card(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 256)
    source, output = tiny.save("llama", tmp_path / "source", initializer_range=0.14), tmp_path / "out"
    int4 = group("linear", "W4A16", group_size=32, method="rtn")
    words = "run", write_preset(tmp_path / "p.toml", int4, smoke={"max_new_tokens": 2}), "--model", source
    first = cli(*words, "--output", output)
    assert "Quality: degraded" in first.out and "more bits" in first.out
    smoke = cli(*words, "--output", output, "--json").json["smoke"]
    assert smoke["quality"] == "degraded" and 0.1 < smoke["kl"] <= 0.5

    (entry,) = load_entries()
    job = load_jobs()[-1]
    assert "degraded" in job.brief and job.outcome.generations and str(output) in job.outcome.command
    assert entry.outcome.quantized_bits_per_weight == pytest.approx(4.5, abs=0.01)
    assert cli("list", "degraded", "--json").json["results"][0]["quality"] == "degraded"
    assert cli("compare", output, "--tokens", 200, "--report", tmp_path / "report.md").code == 0
    for text in (cli("list").out, (tmp_path / "report.md").read_text()):
        assert "degraded" in text and "W4A16 g32 rtn" in text and "4.51" in text
    dry_run = cli("publish", output, "ada/x", "--dry-run")
    assert "Quality: degraded" in dry_run.out and "warning: Quality: degraded" in dry_run.err


def test_an_entry_of_an_earlier_release_gets_its_band_and_its_schemes(cli, tmp_path):
    output = shutil.copytree(Path(__file__).parents[1] / "released/355ef14/output", tmp_path / "output")
    cli("list", "--add", output)
    (entry,) = load_entries()
    old = json.loads(entry.model_dump_json()) | {"stamp": entry.stamp.partition(":")[2]}
    old["outcome"] = {"size_bytes": entry.outcome.size_bytes, "kl": 0.228}
    Store().change("UPDATE library SET entry = ?", json.dumps(old))
    (row,) = cli("list", "--json").json["results"]
    assert (row["quality"], row["schemes"][0]) == ("degraded", {"scheme": "W4A16 g32", "method": "mse"})
    assert "degraded" in Outcome(size_bytes=1, kl=0.228).brief


CHATS = [
    {
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": f"Order {number}?"},
            {"role": "assistant", "content": "It has shipped."},
        ]
    }
    for number in range(8)
]


def test_max_kl_gates_a_script_on_the_users_own_chats(compare, cli, llama, made, jsonl, tmp_path):
    words = made["int4"], made["int8"], "--data", jsonl(CHATS)
    int4, int8 = (own["kl"] for own in compare(*words).json["candidates"])
    assert compare(*words, "--max-kl", int4).code == 0
    failed = compare(*words, "--max-kl", (int4 + int8) / 2, "--report", tmp_path / "report.html")
    assert (
        failed.code == 1
        and failed.json["candidates"][0]["kl"] == int4
        and (tmp_path / "report.html").exists()
    )
    errors = [(own["code"], own["place"]) for own in failed.json["problems"] if own["severity"] == "error"]
    assert errors == [("kl-too-high", str(made["int4"]))]
    shown = cli("compare", *words, "--against", llama, "--max-new-tokens", 0, "--max-kl", 0)
    assert shown.code == 1 and "int8 is better than int4" in shown.out
    assert compare(*words, "--max-kl", "nan").code == 2


def test_max_kl_is_refused_for_a_model_without_a_kl(compare, tmp_path):
    bert = tiny.save("bert", tmp_path / "bert")
    refused = compare(bert, "--max-kl", 1, against=bert)
    assert (refused.code, refused.json["problems"][0]["code"]) == (2, "kl-not-checked")


def test_the_answers_are_to_the_users_own_chats(compare, llama, made, jsonl):
    result = compare(made["int4"], "--data", jsonl(CHATS), answers=5).json
    assert len(result["prompts"]) == 3 and all(prompt.startswith("Order") for prompt in result["prompts"])
    tokenizer = AutoTokenizer.from_pretrained(llama)
    asked = tokenizer.encode(f"System: Be brief\n\nUser: {result['prompts'][0]}\n\nAssistant: ")
    answer = tiny.load(llama).generate(torch.tensor([asked]), max_new_tokens=5)[0, len(asked) :]
    assert result["original"]["answers"][0] == tokenizer.decode(answer, skip_special_tokens=True)
    assert compare(made["int4"], "--data", jsonl(CHATS), "--prompt", "Hi", answers=1).json["prompts"] == [
        "Hi"
    ]


def test_the_published_card_has_the_comparison_with_its_own_original_and_none_of_the_users_text(
    compare, cli, llama, made, jsonl, tmp_path
):
    output = quantize(llama, tmp_path / "out", group("linear", "W8A16"))
    data = jsonl([chat | {"kind": f"secret {at % 2}"} for at, chat in enumerate(CHATS)], "secret.jsonl")
    assert compare(output, "--data", data, against=made["int4"]).code == 0
    assert "## Comparison" not in cli("publish", output, "ada/x", "--dry-run").out
    own, _ = compare(output, made["fp8"], "--data", data, answers=1).json["candidates"]
    quantize(llama, output, group("linear", "W8A16"))
    card = cli("publish", output, "ada/x", "--dry-run").out
    assert f"{own['perplexity']:.2f}" in card.partition("## Comparison")[2] and "ada/x" in card
    assert not any(word in card for word in ("secret", "Order", "fp8"))
