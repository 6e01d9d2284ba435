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
from mqtui.preset.files import bundled_presets, parse_preset, preset_text
from mqtui.verification.manifest import read_manifest

INTERFACES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*/interface.json"))
}


@pytest.fixture(params=INTERFACES)
def here(request, tmp_path, monkeypatch):
    """A copy of one release's files, as the current folder."""
    released = Path(__file__).parent / request.param
    monkeypatch.chdir(shutil.copytree(released, tmp_path / request.param, copy_function=shutil.copyfile))
    return Path.cwd()


@pytest.fixture
def interface(here):
    return INTERFACES[here.name]


def key_paths(content, prefix=""):
    if isinstance(content, list):
        return {path for entry in content for path in key_paths(entry, prefix)}
    if isinstance(content, dict):
        nested = (key_paths(value, f"{prefix}{key}.") for key, value in content.items())
        return {prefix + key for key in content}.union(*nested)
    return set()


@pytest.mark.parametrize(
    "line",
    ["run small.toml --no-smoke --exclude vision", "plan every-key.toml", "inspect output", "verify output"],
)
def test_every_json_key_is_printed(cli, interface, line):
    printed = key_paths(cli(*line.split(), "--json").json)
    assert not set(interface["json_keys"][line.split()[0]]) - printed


def test_every_export_takes_its_parameters_in_order(interface):
    for name, parameters in interface["python"].items():
        assert name in mqtui.__all__ and name in dir(mqtui)
        export = getattr(mqtui, name)
        if parameters is None:
            assert isinstance(export, str) if name == "__version__" else issubclass(export, mqtui.MqtuiError)
            continue
        found = inspect.signature(export).parameters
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


def test_every_bundled_preset_is_still_there(interface):
    assert set(interface["bundled_presets"]) <= bundled_presets().keys()


@pytest.mark.parametrize("file", ["small.toml", "every-key.toml", "output/mqtui.toml"])
def test_presets_open_whole_and_are_saved_whole(here, file):
    preset, table = mqtui.load_preset(file), tomllib.loads((here / file).read_text())
    table["decode_foreign"] = table.pop("version") == 1
    for group in table["group"]:
        group.pop("chunk_size", None)  # it never changed the weights
    assert holds(preset.model_dump(mode="json", by_alias=True), table)
    assert parse_preset(preset_text(preset)).model_dump() == preset.model_dump()


def test_a_preset_with_every_key_means_what_it_meant(cli, interface):
    modules = cli("plan", "every-key.toml", "--json").json["modules"]
    keys = ("action", "format", "activation_bits", "method")
    planned = {module["name"]: [module[key] for key in keys] for module in modules}
    assert holds(planned, interface["every_key_modules"])
    assert {module["name"] for module in modules if module["role"]} <= interface["every_key_modules"].keys()


def test_the_manifest_opens_and_still_guards_its_shard(here):
    written = json.loads((here / "output/mqtui-manifest.json").read_text())
    manifest = read_manifest(here / "output")
    assert (manifest.fingerprint, manifest.source.name) == (written["fingerprint"], written["source"]["name"])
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
