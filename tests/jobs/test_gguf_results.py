"""What is done with a GGUF output once it is written."""

import shutil

import pytest
from huggingface_hub import ModelCard
from support import llama_cpp
from support.commands import group, quantize

from mqtui.jobs.library import adopt
from mqtui.jobs.results import delete_result


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    source = llama_cpp.save("llama", folder / "source")
    return quantize(source, folder / "tiny", group("linear", "Q8_0"), container="gguf")


@pytest.fixture
def output(made, tmp_path):
    return shutil.copytree(made, tmp_path / "output")


def test_it_is_published_as_gguf_with_its_modelfile(cli, hub, output, tmp_path):
    (output / "notes.txt").write_text("mine")
    assert cli("publish", output, "ada/tiny-GGUF").code == 0
    files = hub.repos["ada/tiny-GGUF"].files
    expected = {"source-Q8_0.gguf", "Modelfile", "README.md", "mqtui.toml", "mqtui-manifest.json"}
    assert files.keys() - {".gitattributes"} == expected
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.base_model_relation) == ("gguf", "quantized")
    assert "hf download ada/tiny-GGUF --local-dir ada/tiny-GGUF" in card.text and "vllm" not in card.text
    assert "llama-server --model ada/tiny-GGUF/source-Q8_0.gguf" in card.text
    assert cli("publish", output, "ada/tiny-GGUF", "--json").json["status"] == "already published"


def test_a_second_run_updates_the_modelfile_and_force_replaces(cli, made, output):
    run = "run", "gguf-q8", "--model", made.with_name("source"), "--output", output, "--no-smoke", "--json"
    assert cli(*run).code == 2 and cli(*run, "--force").json["status"] == "done"
    again = cli(*run, "--context", "64").json
    assert again["status"] == "already done" and again["weights"]["schemes"][0]["scheme"] == "Q8_0"
    assert f"-f {output}/Modelfile && ollama run" in again["ollama_command"]
    assert "num_ctx 64\n" in (output / "Modelfile").read_text()


def test_a_file_that_the_user_changed_is_never_deleted(cli, made, output):
    file = output / "source-Q8_0.gguf"
    file.write_bytes(file.read_bytes().replace(b"source", b"edited", 1))
    run = "run", "gguf-q4", "--model", made.with_name("source"), "--output", output, "--force"
    assert "never replaced" in cli(*run).err
    assert delete_result(adopt(output)).kept == [file.name] and list(output.iterdir()) == [file]


def test_its_recipe_can_be_copied(cli, made, tmp_path):
    assert cli("presets", "from", made, tmp_path / "same.toml").code == 0
    planned = cli("plan", tmp_path / "same.toml", "--model", made.with_name("source"), "--json")
    assert (
        planned.code == 0 and planned.json["output"]["size_bytes"] == next(made.glob("*.gguf")).stat().st_size
    )
