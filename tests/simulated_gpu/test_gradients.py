"""What takes gradients gives on the card what torch's own backward pass gives on the CPU."""

import json

import pytest
import torch
from support import tiny
from support.commands import group

REFERENCE = ("--backend", "reference")  # the interpreter would take minutes


def save(family, folder):
    """In fp32, since some CPUs widen a 16-bit block, which a card does not."""
    return tiny.save(family, folder, torch.float32, num_hidden_layers=1, initializer_range=0.06)


@pytest.fixture
def text(tmp_path):
    rows = torch.randint(3, 100, (4, 16), generator=torch.Generator().manual_seed(0)).tolist()
    (path := tmp_path / "text.json").write_text(json.dumps([{"input_ids": row} for row in rows]))
    return str(path)


def test_guided_rounding_loses_as_much_as_on_the_cpu(run, cards, text, tmp_path):
    """The codes differ, since a last bit that tips one of them changes the feedback for all later ones."""
    source = save("llama", tmp_path / "source")
    guided = group("linear", "W4A16", group_size=32, method="guided")
    keys = {"model": source, "calibration": {"data": text, "samples": 4, "sequence_length": 16}}
    outcome = run(guided, flags=[*REFERENCE, "--no-smoke"], **keys)
    assert outcome.code == 0 and "Measuring sensitivity" in outcome.err, outcome.err
    assert cards[1].touched and not cards[0].touched
    assert run(guided, output="cpu", device="cpu", flags=[*REFERENCE, "--no-smoke"], **keys).code == 0
    original, *outputs = (tiny.logits(tiny.load(tmp_path / name)) for name in ("source", "out", "cpu"))
    on_card, on_cpu = (tiny.relative_error(logits, original) for logits in outputs)
    assert on_card == pytest.approx(on_cpu, rel=0.2)


def fitted(cli, cards, text, *words):
    """On the second card, and on the CPU."""
    words += ("--calibration-data", text, "--samples", 4, "--sequence-length", 16, *REFERENCE)
    outcome = cli("fit", *words, "--json", "--device", "cuda:1")
    assert outcome.code == 0, outcome.err
    assert cards[1].touched and not cards[0].touched
    return outcome.json, cli("fit", *words, "--json", "--device", "cpu", "--remeasure").json


def test_fit_predicts_the_cpus_kl(cli, cards, text, tmp_path):
    options = "--bits", 12, "--effort", "best", "--schemes", "W4A16:32", "FP8"
    on_card, on_cpu = fitted(cli, cards, text, save("llama", tmp_path / "source"), *options)
    assert on_card["estimate"] == "gradients"
    assert on_card["predicted_kl"] == pytest.approx(on_cpu["predicted_kl"], rel=0.05)


def test_among_experts_the_finalists_show_the_cpus_kl(cli, cards, text, tmp_path):
    options = "--bits", 9, "--effort", "quick", "--schemes", "W4A16:32", "W8A16:32"
    results = fitted(cli, cards, text, save("granitemoe", tmp_path / "source"), *options)
    on_card, on_cpu = ([finalist["kl"] for finalist in result["finalists"]] for result in results)
    assert len(on_card) > 1 and on_card == pytest.approx(on_cpu, rel=0.05)
