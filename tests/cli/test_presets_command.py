import subprocess
from pathlib import Path

import pytest
from support import twins
from support.commands import group, messages, quantize, write_preset

import mqtui
from mqtui.locations import presets_folder
from mqtui.preset.files import bundled_presets, load_preset, preset_table
from mqtui.preset.overrides import overridden


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def schemes(report):
    return {module["name"]: module["scheme"] for module in report["modules"] if module["scheme"]}


def test_keys_are_set_by_table_by_group_and_removed():
    settings = [
        "calibration.samples=64",
        "group.method=gptq",
        "group.1.Group-Size=64",
        "group.attention.layers=3",
        'smoke.prompts=["a, b", "c=d"]',
        "runtimes=vllm,sglang",
        "revision=1234",
        "kv_cache=fp8",
        "kv_cache=",
    ]
    preset = overridden(load_preset("mlp-int4-attention-w8a8"), settings, ["*.o_proj"])
    assert preset.calibration.samples == 64 and preset.smoke.prompts == ("a, b", "c=d")
    assert [(own.method, own.group_size, own.layers) for own in preset.groups] == [
        ("gptq", 64, None),
        ("gptq", None, "3"),
    ]
    assert (preset.runtimes, preset.revision, preset.kv_cache) == (("vllm", "sglang"), "1234", None)
    assert (preset.exclude, preset.label) == (("*.o_proj",), "mlp-int4-attention-w8a8")


def test_a_path_that_is_set_starts_at_the_current_folder(tmp_path):
    (tmp_path / "deep").mkdir()
    preset = load_preset(write_preset(tmp_path / "deep" / "p.toml", group("mlp", "W8A8"), revision="old"))
    changed = overridden(preset, ["output=out", "calibration.data=text.txt", "model=org/name"])
    assert changed.locate(changed.output) == tmp_path / "out"
    assert changed.locate(changed.calibration.data) == tmp_path / "text.txt"
    assert (changed.model, changed.revision) == ("org/name", None)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("samples", "is not KEY=VALUE"),
        ("samples=4", "Write calibration.samples"),
        ("method=gptq", "Write group.method"),
        ("calibration.sampels=", "Did you mean calibration.samples"),
        ("calibration.samples=many", "calibration.samples = 'many'"),
        ("group.7.method=rtn", "Its groups are: 1"),
        ("group.method=gtpq", "Did you mean gptq"),
        ("exclude=[mlp", "is not a TOML value"),
        ("calibration=3", "a table of keys"),
    ],
)
def test_a_bad_setting_says_what_to_write(cli, llama, setting, advice):
    refused = cli("plan", "w4a16", "--model", llama, "--set", setting, "--set", "calibration.seed=1")
    assert refused.code == 2 and advice in refused.err


def test_a_quiet_run_writes_what_was_set_and_says_nothing_else(cli, llama, tmp_path):
    flags = ["--set", "group.group_size=64", "--exclude", "attention", "--output", "out", "--no-smoke"]
    ran = cli("run", "w4a16", "--model", llama, *flags, "--quiet")
    assert (ran.code, ran.err) == (0, "") and "Wrote" in ran.out
    written = schemes(cli("inspect", "out", "--json").json)
    assert set(written.values()) == {"W4A16 g64"} and all(".mlp." in name for name in written)
    assert "not a preset's file" in cli("run", "absent", "--quiet").err
    assert "Saved" in cli("presets", "copy", "w4a16").err


def test_presets_are_listed_shown_and_copied_with_their_comments(cli, tmp_path):
    assert cli("presets", "copy", "w8a8", presets_folder() / "mine.toml").code == 0
    listed = {row["name"]: row for row in cli("presets", "--json").json["presets"]}
    assert listed.keys() == {"mine", *bundled_presets()} and listed["mine"]["origin"] == "yours"
    assert listed["mine"]["description"].startswith("int8 weights") and "mine" in cli("presets").out
    original = bundled_presets()["w4a16"].read_text()
    assert cli("presets", "show", "W4A16").out == cli("presets", "w4a16").out == original
    assert cli("presets", "copy", "w4a16").code == 0 and (tmp_path / "w4a16.toml").read_text() == original
    assert cli("presets", "copy", "w8a8", "w4a16.toml").code == 2
    assert (tmp_path / "w4a16.toml").read_text() == original
    assert "Did you mean show?" in cli("presets", "shwo", "w8a8").err


def test_a_checkpoints_preset_gives_its_source_the_same_schemes(cli, llama, tmp_path):
    groups = group("mlp", "W4A16", group_size=32), group("attention", "W8A8", layers="0")
    quantize(llama, tmp_path / "theirs", *groups)
    assert cli("presets", "from", "theirs", "recipe.toml").code == 0
    planned = cli("plan", "recipe.toml", "--model", llama, "--json").json
    assert schemes(planned) == schemes(cli("inspect", "theirs", "--json").json) != {}
    assert cli("presets", "from", "theirs", "--json").json["preset"] == preset_table(
        load_preset("recipe.toml")
    )
    assert cli("presets", "from", llama, "--json").json["problems"][0]["code"] == "not-quantized"


@pytest.mark.parametrize(
    ("line", "expected"),
    [("qua", "quantize"), ("plan --exc", "--exclude"), ("run nvfp4-", "nvfp4-fp8"), ("presets sh", "show")],
)
def test_bash_completes_commands_flags_and_presets(cli, tmp_path, line, expected):
    presets_folder().mkdir(parents=True)
    (presets_folder() / "$(touch ran).toml").write_text("")
    script = cli("completion", "bash").out + f"\nCOMP_WORDS=(mqtui {line}); COMP_CWORD={len(line.split())}"
    script += '\n_shtab_mqtui; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == [expected]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flags", [(), ("--no-keep-quantized",)])
def test_fit_and_quantize_write_the_current_version_with_the_same_meaning(cli, llama, flags):
    cli("quantize", "--input", llama, "--select", "mlp", "--dry-run", "--save", "q.toml", *flags)
    cli("fit", llama, "--bits", 12, "--weights-only", "--save", "f.toml", *flags)
    for file in ("f.toml", "q.toml"):
        assert Path(file).read_text().startswith("version = 3\n")
        assert load_preset(file).decode_foreign == bool(flags)


@pytest.mark.parametrize("model", ["qwen", "deepseek"])
def test_bundled_presets_plan_on_published_models(tmp_path, model):
    if model == "qwen":
        folder, unsuited = twins.qwen38_nvfp4(tmp_path), {"moe-int4-attention-w8a8", "repack"}
    else:
        folder = twins.write_twin(tmp_path, twins.deepseek_v4_config(6), twins.deepseek_v4_shards(6, 4))
        unsuited = {"mlp-int4-attention-w8a8"}
    checkpoint = mqtui.open_checkpoint(folder)
    for name in bundled_presets().keys() - unsuited - {"smollm2-mixed"}:
        if (preset := load_preset(name)).container != "gguf":  # GGUF cannot hold these twins
            assert not messages(mqtui.resolve(checkpoint, preset), "error"), name
