import subprocess
import sys
import tomllib

import pytest
from support import tiny
from support.commands import QUICK_FIT, group, write_preset

from mqtui.errors import InputError
from mqtui.fit.budget import parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("5GB", 5 * 10**9),
        ("4.5 GiB", 9 * 2**29),
        ("128.2mb", 128_200_000),
        ("128,200,000", 128_200_000),
        ("5G", 5 * 10**9),
        ("1e9", 10**9),
    ],
)
def test_sizes_are_read_exactly(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "0", "-5GB", "GB", "4,5GB", "nan", "5 gigs", "1e999"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="like 5GB"):
        parse_size(text)


def test_a_fitted_preset_runs_within_its_budget_and_loads(cli, llama, tmp_path):
    preset, output = tmp_path / "fitted.toml", tmp_path / "out"
    fitted = cli(
        "fit", llama, "--size", "280kB", "--runtimes", "vllm,transformers", "--save", preset, *QUICK_FIT
    )
    assert fitted.code == 0
    assert "predicted KL" in fitted.out
    table = tomllib.loads(preset.read_text())
    assert table["calibration"] == {"samples": 2, "sequence_length": 16}
    assert table["group"][0]["method"] == "imatrix"
    assert cli("run", preset, "--output", output, "--no-smoke").code == 0
    assert 270_000 < sum(path.stat().st_size for path in output.glob("*.safetensors")) <= 280_000
    assert tiny.relative_error(tiny.logits(tiny.load(output)), tiny.logits(tiny.load(llama))) < 0.2


def test_another_budget_does_not_measure_again_and_a_repeated_one_needs_no_torch(cli, llama):
    first = cli("fit", llama, "--bits", 6, "--json", *QUICK_FIT).json
    assert first["estimate"] == "gradients"
    assert first["frontier"][-1]["cost"] < first["predicted_kl"] < first["frontier"][0]["cost"]
    assert "Measuring sensitivity" in cli("fit", llama, "--bits", 7, "--remeasure", *QUICK_FIT).err
    assert "Measuring sensitivity" not in cli("fit", llama, "--bits", 8, *QUICK_FIT).err
    script = "import sys; from mqtui.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    words = [sys.executable, "-c", script, "fit", llama, "--bits", "7", *map(str, QUICK_FIT)]
    assert tomllib.loads(subprocess.run(words, check=True, capture_output=True, text=True).stdout)["group"]


def test_among_experts_the_finalist_with_the_least_measured_kl_is_written(cli, tmp_path):
    source = tiny.save("granitemoe", tmp_path / "model", initializer_range=0.06)
    result = cli("fit", source, "--bits", 7, "--json", *QUICK_FIT).json
    assert len(result["finalists"]) > 1
    assert result["output"]["size_bytes"] == min(result["finalists"], key=lambda run: run["kl"])["size_bytes"]


def test_weights_only_says_that_it_is_weaker_and_predicts_no_kl(cli, llama):
    outcome = cli("fit", llama, "--bits", 6, "--weights-only", "--json", *QUICK_FIT)
    assert "weaker estimate" in outcome.err
    assert (outcome.json["estimate"], outcome.json["predicted_kl"]) == ("weight error", None)


def test_a_base_presets_text_is_found_from_any_folder(cli, llama, tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/text.txt").write_text("Pack my box with five dozen liquor jugs. " * 9)
    write_preset(tmp_path / "base/base.toml", group("mlp", "W8A8"), calibration={"data": "text.txt"})
    monkeypatch.chdir(tmp_path)
    assert (
        cli("fit", llama, "--bits", 8, "--base", "base/base.toml", "--save", "new/fit.toml", *QUICK_FIT).code
        == 0
    )
    planned = cli("plan", "new/fit.toml", "--json")
    assert planned.code == 0
    assert {each["activation_bits"] for each in planned.json["modules"] if each["role"] == "mlp"} == {8}


def test_another_preset_is_replaced_only_with_force(cli, llama, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("# mine")
    words = ("fit", llama, "--size", "9GB", "--weights-only", "--save", path, *QUICK_FIT)
    assert (cli(*words).code, path.read_text()) == (2, "# mine")
    assert "already fits" in cli(*words, "--force").err
    assert cli("plan", path).code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--size", "5"], "smallest possible size"),
        (["--bits", "2"], "smallest possible size"),
        (["--bits", "nan"], "positive number"),
        (["--bits", "6", "--schemes", "W4A61"], "Did you mean W4A16"),
        (["--bits", "6", "--schemes", "W4A16:row"], "Choose from tensor, channel"),
        (["--bits", "6", "--schemes", "W4A16:96"], "No group size divides"),
        (["--bits", "6", "--schemes", "keep"], "--schemes"),
        (["--bits", "6", "--method", "gtpq"], "Did you mean gptq"),
        (["--bits", "6", "--runtimes", "vlm"], "Did you mean vllm"),
        (["--bits", "6", "--samples", "0"], "samples = 0"),
        (["--bits", "6", "--calibration-data", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_requests_fail_before_anything_is_measured(cli, llama, user_folders, words, message):
    outcome = cli("fit", llama, *words)
    assert outcome.code == 2
    assert message in outcome.err
    assert not list(user_folders.rglob("fit/*"))
