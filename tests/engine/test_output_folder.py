import hashlib
import json
import shutil
import subprocess

import pytest
from filelock import FileLock
from support import tiny
from support.commands import digests

from mqtui.plan import destination


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "models" / "source")


@pytest.fixture
def run(cli, source, tmp_path):
    return lambda *flags, preset="int4", output=tmp_path / "out": cli(
        "run", preset, "--model", source, "--output", output, "--no-smoke", *flags
    )


@pytest.mark.parametrize(
    "output",
    ["models/source", "models/source/quantized", "models", "link", "link/inner", "models/../models/source"],
)
def test_the_source_is_never_an_output_even_by_force(run, source, tmp_path, output):
    (tmp_path / "link").symlink_to(source)
    before = digests(source)
    outcome = run("--force", output=tmp_path / output)
    assert outcome.code == 2 and "is the source" in outcome.err and digests(source) == before


def test_a_folder_that_the_sources_links_point_into_is_never_an_output(run, source, tmp_path):
    real = shutil.copytree(source, tmp_path / "out")
    (source / "model.safetensors").unlink()
    (source / "model.safetensors").symlink_to(real / "model.safetensors")
    assert "is the source" in run("--force").err


def test_force_replaces_a_checkpoint_and_leaves_nothing_stale(run, source, tmp_path):
    (source / "NOTICE").write_text("stale")
    assert run(preset="w8a8").code == 0
    (source / "NOTICE").unlink()
    before = digests(tmp_path / "out")
    refused = run()
    assert refused.code == 2 and "--force" in refused.err and digests(tmp_path / "out") == before
    assert run("--force").code == 0 and "NOTICE" not in digests(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models", "out"]


def test_force_never_replaces_other_files(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.txt").write_text("years of work")
    assert "thesis.txt" in run("--force").err
    assert "is a file" in run("--force", output=tmp_path / "out" / "thesis.txt").err
    assert (tmp_path / "out" / "thesis.txt").read_text() == "years of work"


def test_force_replaces_a_shard_that_was_cut_but_not_one_that_was_edited(run, tmp_path):
    run()
    shard = tmp_path / "out/model.safetensors"
    edited = shard.read_bytes()[:-1] + b"\x55"
    shard.write_bytes(edited)
    assert "model.safetensors" in run("--force").err and shard.read_bytes() == edited
    shard.write_bytes(edited[:-9])
    assert run("--force").code == 0


def test_replacing_an_output_or_its_card_opens_nothing_to_others(run, source, tmp_path):
    def modes():
        return {path.stat().st_mode & 0o777 for path in (output, *output.iterdir())}

    run()
    for path in (output := tmp_path / "out", *output.iterdir()):
        path.chmod(0o700 if path.is_dir() else 0o600)
    (source / "LICENSE").write_text("New terms")
    assert run("--force").code == 0 and (output / "LICENSE").exists() and modes() == {0o700, 0o600}
    assert run("--gpu", "4090").code == 0 and modes() == {0o700, 0o600}


def test_a_finished_outputs_card_follows_the_target_and_the_source_unless_it_is_edited(run, source, tmp_path):
    card = tmp_path / "out/README.md"
    assert run("--gpu", "2x4090").code == 0 and "--tensor-parallel-size 2" in card.read_text()
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    assert "already" in run("--gpu", "4090").out
    assert "tensor-parallel" not in card.read_text() and "license: mit" in card.read_text()
    assert run("--force", "--gpu", "4090").code == 0
    card.write_text("Mine")
    assert "README.md" in run("--gpu", "2x4090").err and card.read_text() == "Mine"


def test_a_control_character_in_its_name_reaches_the_shell_but_not_the_terminal(run, tmp_path):
    outcome = run(output=(output := tmp_path / "o'é\x1b[31m"))
    echo = outcome.out.splitlines()[-1].replace("vllm serve", r"printf '%s\n'")
    assert "\x1b" not in outcome.out + outcome.err
    assert subprocess.check_output(["bash", "-c", echo], text=True).split("\n")[0] == str(output)


def test_the_same_plan_onto_its_own_output_says_so_unless_that_is_damaged(run, tmp_path):
    (tmp_path / "out").mkdir()
    assert run("--json").json["status"] == "done"
    shard = tmp_path / "out" / "model.safetensors"
    written = shard.stat().st_mtime_ns
    again = run()
    assert again.code == 0 and "already" in again.out and shard.stat().st_mtime_ns == written
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    assert "damaged" in run().err


def test_two_runs_on_one_output_are_kept_apart(run, tmp_path):
    with FileLock(tmp_path / ".out.mqtui-lock"):
        outcome = run()
    assert outcome.code == 2 and "Another job" in outcome.err


def test_a_job_that_cannot_fit_the_disk_does_not_start(run, tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "free_bytes", lambda path: 1000)
    outcome = run()
    assert outcome.code == 2 and "1.0 kB free" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["models"]


def test_side_files_arrive_and_old_weights_do_not(run, source, tmp_path):
    wanted = [
        "preprocessor_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "LICENSE",
        "tokenizer.model",
    ]
    stale = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "recipe.yaml",
        "onnx/model.onnx",
        "onnx/config.json",
        ".git/HEAD",
    ]
    for name in wanted + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert run().code == 0
    written, original = digests(tmp_path / "out"), digests(source)
    assert all(
        written[name] == original[name] for name in (*wanted, "tokenizer.json", "generation_config.json")
    )
    assert not written.keys() & set(stale)


def test_the_manifest_and_the_preset_as_run_describe_the_output(run, cli, tmp_path):
    size_bytes = run("--json").json["output"]["size_bytes"]
    manifest = json.loads((tmp_path / "out" / "mqtui-manifest.json").read_text())
    content = (tmp_path / "out" / "model.safetensors").read_bytes()
    assert manifest["version"] == 1 and len(content) == size_bytes
    assert manifest["shards"] == [
        {"file": "model.safetensors", "size_bytes": size_bytes, "sha256": hashlib.sha256(content).hexdigest()}
    ]
    assert cli("run", tmp_path / "out" / "mqtui.toml", "--output", tmp_path / "again", "--no-smoke").code == 0
    assert digests(tmp_path / "again") == digests(tmp_path / "out")


def test_several_devices_give_the_bytes_of_one(run, tmp_path):
    assert run().code == run("--device", "cpu,cpu", output=tmp_path / "two").code == 0
    assert digests(tmp_path / "two") == digests(tmp_path / "out")
    tiny.load(tmp_path / "two")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--device", "cuda:99"], "not available"),
        (["--device", "gpu0"], "not a device"),
        (["--device", "cpu", "--backend", "cuda"], "do not run on cpu"),
    ],
)
def test_a_device_that_cannot_be_used_is_never_swapped_silently(run, flags, advice):
    outcome = run(*flags)
    assert outcome.code == 2 and advice in outcome.err
