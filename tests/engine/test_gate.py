"""A max_kl that was given is checked, or the command does not end as a success."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import tiny
from support.commands import group, quantize, write_preset

from mqtui import load_preset
from mqtui.engine.hardware import memory
from mqtui.verification.figures import Figures, requires_kl
from mqtui.verification.manifest import read_manifest, write_manifest


@pytest.fixture
def run(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 256)

    def run(*flags, source=llama, **smoke):
        preset = write_preset(
            tmp_path / "p.toml", group("linear", "W4A16"), smoke={"max_new_tokens": 2} | smoke
        )
        return cli("run", preset, "--model", source, "--output", tmp_path / "out", "--json", *flags)

    return run


def recorded(tmp_path):
    return json.loads((tmp_path / "out/mqtui-manifest.json").read_text())["smoke"]


def code(outcome):
    return outcome.code, outcome.json["problems"][0]["code"]


def test_the_manifest_records_the_result_and_a_rerun_goes_by_it(run, cli, tmp_path):
    kl = run().json["smoke"]["kl"]
    assert recorded(tmp_path).items() >= {"status": "passed", "kl": kl, "max_kl": 0.5}.items()
    again = run(max_kl=kl)
    assert again.json["status"] == "already done" and "Smoke test" not in again.err
    stricter = run(max_kl=kl / 2)
    assert code(stricter) == (1, "kl-too-high") and "Smoke test" not in stricter.err
    assert cli("publish", tmp_path / "out", "ada/x", "--dry-run").code == 0
    third = run(max_kl=kl)
    assert (third.code, third.json["smoke"]["kl"]) == (0, kl) and "Smoke test" not in third.err
    assert cli("publish", tmp_path / "out", "ada/x", "--dry-run").code == 0
    assert recorded(tmp_path)["status"] == "passed" and run(prompts=["Another"]).json["smoke"]["kl"] != kl


def test_a_job_that_failed_its_gate_finishes_under_a_higher_one_without_measuring_again(run, tmp_path):
    kl = run(max_kl=1e-12).json["smoke"]["kl"]
    again = run(max_kl=kl)
    assert (again.json["status"], again.json["smoke"]["kl"]) == ("done", kl) and "Smoke test" not in again.err
    assert f"{kl:.3g}" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("version", "exit_code"), [(3, 1), (2, 0), (1, 0)])
def test_a_broken_result_fails_unless_its_preset_is_of_an_earlier_release(
    cli, llama, tmp_path, monkeypatch, version, exit_code
):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 32)
    monkeypatch.setattr("mqtui.engine.evaluation.smoke.figures_of", lambda *_: Figures(kl=0.7))
    keys = {"version": version, "smoke": {"max_new_tokens": 1}}
    preset = write_preset(tmp_path / "p.toml", group("linear", "W8A8"), **keys)
    outcome = cli("run", preset, "--model", llama, "--output", tmp_path / "out", "--json")
    assert (outcome.code, outcome.json["smoke"]["quality"]) == (exit_code, "broken")
    if not exit_code:  # the limit is kept in the saved preset, and still demands no KL
        smoke = load_preset(tmp_path / "out/mqtui.toml").smoke
        assert smoke.kl_limit == 1 and not requires_kl(smoke)


def test_turning_the_test_off_warns_and_does_not_open_the_gate_for_later(run, tmp_path):
    waived = run("--no-smoke", max_kl=1e-12)
    assert waived.code == 0 and "max_kl = 1e-12 is not checked" in waived.err
    assert recorded(tmp_path)["status"] == "off"
    assert code(run(max_kl=1e-12)) == code(run(max_kl=1e-12)) == (1, "kl-too-high")


def test_a_failure_reports_what_was_measured(run, cli, llama, tmp_path):
    failed = run(max_kl=1e-12)
    assert run("--no-smoke").code == 0
    alone = cli("smoke", tmp_path / "out", "--max-kl", 1e-12, "--max-new-tokens", 2, "--json")
    assert failed.code == alone.code == 1 and failed.json["smoke"]["kl"] == alone.json["kl"] > 0


@pytest.mark.parametrize("obstacle", ["not a generator", "no memory"])
def test_a_gate_that_cannot_be_checked_stops_the_job_before_its_work(
    run, llama, tmp_path, monkeypatch, obstacle
):
    source = tiny.save("bert", tmp_path / "bert") if obstacle == "not a generator" else llama
    if obstacle == "no memory":
        monkeypatch.setattr(
            memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=9, total=10**9)
        )
    refused = run(source=source, max_kl=1.0)
    assert code(refused) == (2, "kl-not-checked") and not list(tmp_path.glob("out*"))
    ungated = run(source=source)
    assert ungated.code == 0
    if obstacle == "no memory":
        assert recorded(tmp_path)["status"] == "skipped"
        assert ungated.err.index("warning: The smoke test") < ungated.err.index("Quantizing")
    assert code(run(source=source, max_kl=1.0)) == (1, "kl-not-checked")


def test_without_the_original_only_a_given_max_kl_fails(cli, tmp_path):
    output = quantize(tiny.save("llama", tmp_path / "source"), tmp_path / "out", group("linear", "W8A8"))
    (tmp_path / "source").rename(tmp_path / "elsewhere")
    assert code(cli("smoke", output, "--max-kl", 1, "--json")) == (1, "kl-not-checked")
    assert cli("smoke", output, "--max-new-tokens", 1, "--json").json["kl"] is None


def test_a_config_that_omits_its_sizes_is_found_before_they_are_allocated(cli, llama, tmp_path):
    source = tiny.rewrite(llama, tmp_path / "source")
    (source / "config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    outcome = cli("run", "w8a8", "--model", source, "--output", tmp_path / "out")
    assert outcome.code == 2 and "config.json" in outcome.err and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("release", ["355ef14", "1146c85"])
def test_rewriting_a_released_manifest_changes_nothing(release, tmp_path):
    output = Path(__file__).parents[1] / "released" / release / "output"
    write_manifest(tmp_path, read_manifest(output))
    before, after = (
        json.loads((folder / "mqtui-manifest.json").read_text()) for folder in (output, tmp_path)
    )
    assert after == before
