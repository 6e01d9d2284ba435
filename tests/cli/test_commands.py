import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import twins
from support.commands import digests, group, write_preset

UP = "model.layers.0.mlp.up_proj"
MLP = ["--select", "mlp=int4", "activation-bits=16", "strategy=group", "group-size=64"]
ATTENTION = ["--select", "attention=int8", "activation-bits=8", "strategy=channel", "method=rtn"]


@pytest.fixture
def dry_run(cli, llama):
    return lambda *flags: cli("quantize", "--input", llama, "--dry-run", "--json", *flags)


def schemes(outcome):
    return {
        each["role"]: (each["scheme"], each["method"]) for each in outcome.json["modules"] if each["scheme"]
    }


def test_plan_and_inspect_print_the_documented_json(cli, llama):
    planned, stored = (
        cli("plan", "int4", "--model", llama, "--json").json,
        cli("inspect", llama, "--json").json,
    )
    common = {"name": UP, "role": "mlp", "shape": [256, 128], "activation_bits": 16}
    wanted = common | {"action": "quantize", "format": "int4", "strategy": "group", "group_size": 32}
    assert any(wanted.items() <= each.items() for each in planned["modules"])
    assert any((common | {"format": "bf16"}).items() <= each.items() for each in stored["modules"])
    assert {each["role"] for each in stored["modules"]} == {None, "attention", "mlp", "lm_head"}
    assert (planned["output"]["tensors"], planned["output"]["shards"]) == (21 + 2 * 14, 1)


def test_tables_fold_repeated_layers(cli, llama):
    for outcome in (cli("plan", "w4a16", "--model", llama), cli("inspect", llama)):
        assert outcome.out.count("model.layers.{0-1}.mlp.up_proj ") == 1 and UP not in outcome.out
    assert f"{UP}.weight" in cli("inspect", llama, "--module", UP).out


def test_paths_start_at_the_presets_folder_or_the_current_one(cli, llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "my presets" / "tiny")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    write_preset(tmp_path / "my presets" / "a.toml", group("mlp", "W8A8"), model="tiny", output="beside")
    write_preset(tmp_path / "my presets" / "b.toml", group("mlp", "W8A8"), model="~/my presets/tiny")
    for words in (
        ["../my presets/a.toml"],
        ["~/my presets/a.toml", "--output", "flag"],
        ["../my presets/b.toml"],
    ):
        assert cli("run", *words, "--no-smoke").code == 0
    outputs = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("mqtui.toml")}
    assert outputs == {"my presets/beside", "here/flag", "here/tiny-b"}


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["run", "w4a61"], "Did you mean w4a16"),
        (["run", "w4a16"], "--model"),
        (["inspect", "./no/such/folder"], "does not exist"),
        (["inspect", "https://example.com/org/name"], "not a model on the Hub"),
        (["inspct"], "Did you mean inspect"),
    ],
)
def test_bad_input_exits_2_with_advice(cli, words, advice):
    outcome = cli(*words)
    assert (outcome.code, outcome.out) == (2, "") and advice in outcome.err


def test_a_plan_with_an_error_exits_2_and_a_failure_is_still_json(cli, llama, tmp_path):
    preset = write_preset(tmp_path / "p.toml", group("mpl", "W4A16"), model=str(llama), output="out")
    for command in ("plan", "run"):
        outcome = cli(command, preset, "--json")
        assert outcome.code == 2 and "Did you mean mlp" in outcome.json["problems"][0]["message"]
    assert list(tmp_path.iterdir()) == [preset]


def test_each_clause_keeps_its_own_settings(dry_run):
    assert schemes(dry_run(*MLP, *ATTENTION)) == {
        "mlp": ("W4A16 g64", "mse"),
        "attention": ("W8A8 channel", "rtn"),
    }
    assert schemes(dry_run(*MLP, *ATTENTION, "--exclude", "mlp")).keys() == {"attention"}
    assert schemes(dry_run("--select", "re:(?=.*mlp).*=FP8_DYNAMIC")) == {"mlp": ("FP8 W8A8 channel", "mse")}


def test_a_transform_goes_with_any_method_and_is_every_clauses_default(dry_run):
    modules = dry_run(*MLP, "method=gptq", "--select", "attention=keep", "--transform", "awq").json["modules"]
    assert {(module["transform"], module["rounding"]) for module in modules if module["scheme"]} == {
        ("awq", "gptq")
    }


def test_another_tools_modules_are_kept_unless_asked_to_be_decoded(cli, tmp_path):
    shards = twins.deepseek_v4_shards(layers=2, experts=2)
    source = twins.write_twin(tmp_path / "twin", twins.deepseek_v4_config(2), shards)
    words = ("quantize", "--input", source, "--select", "attention=W8A16", "--dry-run", "--json")
    decoding, keeping = cli(*words, "--no-keep-quantized"), cli(*words)
    for outcome, action in ((decoding, "decode"), (keeping, "keep")):
        assert {module["action"] for module in outcome.json["modules"] if module["role"] == "moe.routed"} == {
            action
        }


def test_a_file_that_is_no_preset_is_never_saved_over(dry_run, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    assert dry_run(*MLP, "--save", tmp_path / "thesis.txt", "--force").code == 2
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_the_homogeneous_form_shares_its_flags(dry_run):
    flags = ["--bits", 4, "--activation-bits", 16, "--strategy", "group", "--group-size", 32]
    outcome = dry_run("--select", "mlp", "--select", "attention", *flags)
    assert schemes(outcome) == dict.fromkeys(("mlp", "attention"), ("W4A16 g32", "mse"))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([*MLP, "--select", "attention"], "cannot be combined with --select attention"),
        ([*MLP, "--bits", 8], "cannot be combined with --bits"),
        (["--select", "mlp=int4", "activation-bits=4"], "does not go with int4"),
        ([*MLP, "group_size=32"], "given twice"),
        ([*MLP, "attention"], "is not KEY=VALUE"),
        (["--select", "mlp", "strategy=group"], "needs the mixed form"),
    ],
)
def test_a_faulty_clause_is_refused(dry_run, flags, advice):
    outcome = dry_run(*flags)
    assert outcome.code == 2 and advice in outcome.err


def test_a_saved_preset_gives_the_same_bytes_and_overwrites_nothing(cli, llama, tmp_path):
    flags = ["--input", llama, "--no-smoke", "--save", tmp_path / "p.toml", "--output", tmp_path / "flags"]
    assert cli("quantize", *flags, *MLP, *ATTENTION).code == 0
    assert "exists" in cli("quantize", *flags, *MLP).err
    assert cli("run", tmp_path / "p.toml", "--output", tmp_path / "preset", "--no-smoke").code == 0
    assert digests(tmp_path / "flags") == digests(tmp_path / "preset")


SELECTORS = st.sampled_from(["mlp", "ATTENTION", "*", "re:(", "re:.*", "[", "", "lm_head"]) | st.text(
    "re:*.[]=\\a0", max_size=6
)
FORMATS = st.sampled_from(["", "=int4", "=INT8", "=fp8", "=nvfp4", "=W4A16", "=keep", "=bf16", "="])
KEYS = st.sampled_from(
    ["activation-bits", "strategy", "group-size", "symmetric", "layers", "method", "dynamic", "select", "x"]
)
VALUES = st.sampled_from(
    ["16", "8", "group", "channel", "block", "0", "-1", "3", "false", "rtn", "", "9" * 30]
)


@settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(
        st.tuples(SELECTORS, FORMATS, st.lists(st.tuples(KEYS, VALUES), max_size=3)), min_size=1, max_size=2
    )
)
def test_any_clause_gives_a_plan_or_a_message(dry_run, clauses):
    words = [
        word
        for selector, format, keys in clauses
        for word in ("--select", selector + format, *map("=".join, keys))
    ]
    outcome = dry_run(*words)
    assert outcome.code == (2 if any(each["severity"] == "error" for each in outcome.json["problems"]) else 0)


def test_nothing_is_printed_at_exit_once_triton_is_loaded(llama):
    pytest.importorskip("triton")
    script = "import triton; from mqtui.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", llama], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--revision", "v2"), "no revisions"),
        (("--set", "model=org/other"), "Both --set model and --model"),
        (("--set", "serve.gpu=4090", "--gpu", "H100"), "Both --set serve.gpu and --gpu"),
        (("--set", "calibration.data=mine.txt"), "calibration settings are not used"),
        (("--set", "calibration.samples=9"), "calibration settings are not used"),
        (("--set", "group.method=rtn", "--set", "group.n_candidates=20"), "n_candidates is not used"),
    ],
)
def test_no_setting_is_dropped_without_a_word(cli, llama, flags, said):
    outcome = cli("plan", "w8a8", "--model", llama, *flags)
    assert said in outcome.out + outcome.err
