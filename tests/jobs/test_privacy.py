"""A marker lies in every file and path around a job. Nothing that is published or reported may hold it."""

import json
import shutil
from pathlib import Path

import pytest
from support import tiny
from support.adapters import save_adapter
from support.commands import group, write_preset

MARK = "acme-secret"
AROUND = f"""hf_token.txt secrets.env .env train.py notes.md data/train.jsonl calibration.txt loss.png run.log
tokenizer_corpus.txt vocab_notes.json license_key.txt my_embeddings.npy wandb/config.yaml
chat_template_draft.jinja processor_notes.json trainer_state.json checkpoint-1/config.json
{MARK}.txt {MARK}/config.json"""
RELEASED = Path(__file__).parents[1] / "released"


def plant(folder):
    for file in AROUND.split():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(f"{MARK} " * 20)
    (folder / "README.md").write_text(
        f"---\nbase_model: {folder}\ndatasets:\n- {folder}/data/train.jsonl\n- org/open\n---\n"
        f"Trained in `{folder}` on [our data](data/train.jsonl), from ./{MARK}/train.jsonl."
    )
    (folder / "LICENSE").symlink_to(folder.parent / "outside")
    (folder.parent / "outside").write_text(MARK)


def holding_the_marker(files):
    return [name for name, content in files.items() if MARK in name or MARK.encode() in content]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_marker_is_written_published_or_reported(cli, hub, llama, tmp_path):
    (home := tmp_path / MARK).mkdir()
    source = tiny.rewrite(llama, home / "source", _name_or_path=f"{home}/base/", train_file=f"{home}/a.json")
    adapter = save_adapter(source, home / "lora")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    noted = {"name_or_path": f"C:\\{MARK}\\base", "special_tokens_map_file": f"{home}/é/map.json"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings | noted))
    for folder in (source, adapter):
        plant(folder)
    calibration = {"data": "source/calibration.txt", "samples": 2, "sequence_length": 8}
    keys = {
        "model": "source",
        "adapter": "lora",
        "output": str(output := home / "out"),
        "calibration": calibration,
    }
    preset = write_preset(
        home / "p.toml", group("linear", "W8A16", method="imatrix"), **keys, smoke={"max_new_tokens": 1}
    )
    assert cli("run", preset).code == 0 and holding_the_marker(contents(output)) == []
    assert "datasets:\n- org/open\n" in (output / "README.md").read_text()
    assert cli("run", output / "mqtui.toml", "--output", output, "--json").json["status"] == "already done"

    (home / "held.jsonl").write_text(json.dumps({"text": "Some text to score. " * 9}))
    reports = [word for name in ("r.md", "r.html") for word in ("--report", tmp_path / "reports" / name)]
    flags = "--data", home / "held.jsonl", "--against", source, "--max-new-tokens", 0
    compared = cli("compare", output, *flags, *reports, "--json")
    assert compared.code == 0 and MARK in json.dumps(compared.json["problems"])
    assert len(reported := contents(tmp_path / "reports")) == 3 and holding_the_marker(reported) == []

    plant(output)
    assert cli("publish", output, "ada/x").code == 0
    assert "tokenizer.json" in hub.repos["ada/x"].files and holding_the_marker(hub.repos["ada/x"].files) == []


@pytest.mark.parametrize(
    "release", sorted(path.name for path in RELEASED.iterdir() if (path / "output").exists())
)
def test_an_output_of_an_earlier_release_is_held_to_the_same_rule(release, cli, hub, tmp_path):
    output = shutil.copytree(RELEASED / release / "output", tmp_path / MARK / "out")
    plant(output)
    manifest = json.loads((output / "mqtui-manifest.json").read_text())
    manifest["source"]["name"] = f"/home/{MARK}/source"
    if "files" in manifest:
        manifest["files"] += [{"file": file, "size_bytes": 1, "sha256": ""} for file in AROUND.split()]
    (output / "mqtui-manifest.json").write_text(json.dumps(manifest))
    write_preset(output / "mqtui.toml", group("linear", "W8A8"), model=f"/home/{MARK}/source")
    assert cli("publish", output, "ada/x").code == 0
    assert (
        "model.safetensors" in hub.repos["ada/x"].files and holding_the_marker(hub.repos["ada/x"].files) == []
    )
