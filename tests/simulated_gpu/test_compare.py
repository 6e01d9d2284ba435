import pytest
from support.commands import group


def test_a_comparison_on_the_named_card_gives_the_cpus_figures(run, cli, cards, small, tmp_path):
    run(group("linear", "W8A8", method="rtn"), model=small, flags=["--backend", "reference", "--no-smoke"])
    candidate = tmp_path / "out"
    words = "compare", candidate, "--tokens", 40, "--max-new-tokens", 1, "--backend", "reference", "--json"
    outcome = cli(*words, "--device", "cuda:1")
    assert outcome.code == 0, outcome.err
    assert cards[1].touched and not cards[0].touched
    (on_gpu,), (on_cpu,) = outcome.json["candidates"], cli(*words, "--device", "cpu").json["candidates"]
    assert on_gpu["kl"] == pytest.approx(on_cpu["kl"], abs=1e-7) and on_gpu["layers"] and on_gpu["answers"]
