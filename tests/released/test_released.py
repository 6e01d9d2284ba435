"""Whatever a release wrote or offered keeps working. A folder here is named for its commit."""

import inspect
import json
import shutil
import tomllib
from pathlib import Path

import pytest
from released.matching import holds
from support.commands import digests

import mqtui
from mqtui.preset.files import bundled_presets, preset_text
from mqtui.verification.manifest import read_manifest

RELEASED = Path(__file__).parent / "355ef14"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())

MACHINE = "--device cpu --backend reference --trust-remote-code"
JOB = f"--output out --force --no-smoke --drop-source {MACHINE}"
QUANTIZE = "quantize --input source --select mlp"
FIT = "fit source --weights-only"
COMMAND_LINES = [
    f"run small.toml --model source --revision main {JOB}",
    "plan small.toml --model source --revision main",
    f"{QUANTIZE} --bits 4 --activation-bits 16 --strategy group --group-size 32 --scale-dtype fp32 "
    f"--method mse --n-candidates 4 --chunk-size 64 --exclude *.down_proj "
    f"--runtimes vllm --save p.toml {JOB}",
    f"{QUANTIZE} --scheme W8A8 --kv-cache fp8 --calibration-data self --revision main --dry-run",
    f"{QUANTIZE} --format int8 --activation-bits 16 --strategy channel --dry-run",
    "inspect output --module *.up_proj --revision main",
    "verify output --deep --revision main",
    "verify output --headers-only",
    f"smoke llama --against llama --prompt Hi --max-new-tokens 2 --max-kl 1 "
    f"--text text.txt --text-tokens 8 {MACHINE}",
    f"{FIT} --size 40kB --schemes W4A16:32 --runtimes vllm --method rtn --save p.toml --force {MACHINE}",
    f"{FIT} --bits 12 --base base.toml --revision main --remeasure --calibration-data self --samples 2 "
    "--sequence-length 8 --seed 1",
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A copy of the release's files, as the current folder."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released", copy_function=shutil.copyfile))
    return Path.cwd()


def key_paths(content, prefix=""):
    if isinstance(content, list):
        return {path for entry in content for path in key_paths(entry, prefix)}
    if isinstance(content, dict):
        nested = (key_paths(value, f"{prefix}{key}.") for key, value in content.items())
        return {prefix + key for key in content}.union(*nested)
    return set()


def test_the_command_lines_below_use_every_flag():
    used = {command: {"--json"} for command in INTERFACE["flags"]}
    for line in COMMAND_LINES:
        used[line.split()[0]] |= {word for word in line.split() if word.startswith("--")}
    assert used == {command: set(flags) for command, flags in INTERFACE["flags"].items()}


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line[:50])
def test_every_flag_works(cli, here, llama, line):
    (here / "llama").symlink_to(llama)
    (here / "text.txt").write_text("Pack my box with five dozen liquor jugs. " * 4)
    (here / "base.toml").write_text('[[group]]\nselect = "attention"\nscheme = "W8A8"')
    outcome = cli(*line.split(), "--json")
    assert outcome.code == 0 and outcome.json, outcome.err


@pytest.mark.parametrize(
    "line", ["run small.toml --no-smoke", "plan small.toml", "inspect output", "verify output"]
)
def test_every_json_key_is_printed(cli, here, line):
    printed = key_paths(cli(*line.split(), "--json").json)
    assert not set(INTERFACE["json_keys"][line.split()[0]]) - printed


@pytest.mark.parametrize(("name", "parameters"), INTERFACE["python"].items())
def test_every_export_takes_its_parameters_in_order(name, parameters):
    assert name in mqtui.__all__ and name in dir(mqtui)
    if parameters is None:
        assert issubclass(getattr(mqtui, name), mqtui.MqtuiError)
        return
    found = inspect.signature(getattr(mqtui, name)).parameters
    assert list(found)[: len(parameters)] == parameters
    assert all(added.default is not added.empty for added in list(found.values())[len(parameters) :])


def test_the_api_gives_the_released_bytes(here):
    checkpoint = mqtui.open_checkpoint(source="source", revision=None, folder=here)
    plan = mqtui.resolve(checkpoint=checkpoint, preset=mqtui.load_preset(name="small.toml"))
    result = mqtui.run(plan=plan, output="new", device="cpu", force=False, smoke=False)
    new, released = digests(here / "new"), digests(here / "output")
    assert released.keys() | {"README.md"} == new.keys()
    assert all(new[file] == released[file] for file in ("model.safetensors", "model.safetensors.index.json"))
    config = json.loads((here / "output/config.json").read_text())
    assert plan.quantization_config == config["quantization_config"]
    assert plan.size_bytes == result["output"]["size_bytes"] == 28400


def test_every_bundled_preset_is_still_there():
    assert set(INTERFACE["bundled_presets"]) <= bundled_presets().keys()


@pytest.mark.parametrize("file", ["small.toml", "every-key.toml", "output/mqtui.toml"])
def test_presets_open_whole_and_are_saved_whole(file):
    preset, table = mqtui.load_preset(RELEASED / file), tomllib.loads((RELEASED / file).read_text())
    assert holds(preset.model_dump(mode="json", by_alias=True), table)
    saved = tomllib.loads(preset_text(preset))
    assert holds(saved, {key: table[key] for key in ("version", "model", "group")})


def test_a_preset_with_every_key_means_what_it_meant(cli, here):
    modules = cli("plan", "every-key.toml", "--json").json["modules"]
    keys = ("action", "format", "activation_bits", "method")
    planned = {module["name"]: [module[key] for key in keys] for module in modules if module["role"]}
    assert planned == INTERFACE["every_key_modules"]


def test_the_manifest_opens_and_still_guards_its_shard(here):
    written = json.loads((here / "output/mqtui-manifest.json").read_text())
    manifest = read_manifest(here / "output")
    assert (manifest.fingerprint, manifest.source.name) == (written["fingerprint"], "/models/source")
    errors = {module["name"]: module["relative_error"] for module in written["modules"]}
    assert {module.name: module.relative_error for module in manifest.modules} == errors
    assert mqtui.verify(checkpoint=mqtui.open_checkpoint("output"), values=True, checksums=True).ok

    shard = here / "output/model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    assert not mqtui.verify(mqtui.open_checkpoint("output")).ok


def test_force_replaces_a_released_output_but_nothing_added_to_it_or_edited(cli, here):
    words = ("run", "small.toml", "--output", "output", "--force", "--no-smoke")
    for file in ("notes.md", "generation_config.json"):
        (here / "output" / file).write_text("{}")
        assert f": {file}." in cli(*words).err and (here / "output" / file).read_text() == "{}"
        (here / "output" / file).unlink()
    shutil.copy(here / "source/generation_config.json", here / "output")
    assert cli(*words).code == 0
