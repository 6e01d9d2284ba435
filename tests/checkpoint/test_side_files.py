import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from support import tiny
from support.adapters import save_adapter
from support.commands import digests, group, write_preset

from mqtui import open_checkpoint
from mqtui.checkpoint.allowed import TOKENIZER
from mqtui.checkpoint.side_files import SideFiles
from mqtui.errors import InputError

ARRIVE = """tokenizer.model spiece.model chat_template.jinja LICENSE USE_POLICY.md figures/plot.png
figures/a+b.svg 1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors 3_Last/pytorch_model.bin
colbert_linear.pt spk_dict.pt speech_tokenizer/config.json speech_tokenizer/model.safetensors
tower/model.safetensors tower/preprocessor_config.json named.npy layers/__init__.py layers/rotary.py
helpers.py assets/mel.npz tokenization_x.py custom_stage.py"""
STAY = """model.nemo model.pte tf_model.h5 flax_model.msgpack Model.GGUF big.gguf.part1of2 model.onnx.data
pytorch_model-00001-of-00002.bin consolidated.00.pth params.json openvino_model.xml 2_Dense/pytorch_model.bin
onnx/model.onnx onnx/tokenizer.json coreml/a.mlpackage/Data/weight.bin original/consolidated.pth
original/tokenizer.model checkpoint-500/model.safetensors checkpoint-500/config.json optimizer.pt
training_args.bin trainer_state.json runs/events.out.tfevents.1 .env train.py demo.txt data/train.jsonl
figures/unshown.png 1_Pooling/notes.txt tower/notes.json assets/other.txt tokenizer_corpus.txt license_key.txt
my_vocab.txt results.json pytorch_model.bin token"""
UNKNOWN_WEIGHTS = "weights.npz customer_embeddings.npy my_lora/weights.bin"
CODE = """
from . import helpers
from .layers.rotary import turn
FILTERS, WEIGHTS, KEY = os.path.join(HERE, "assets", "mel.npz"), "pytorch_model.bin", "token"
if __name__ == "__main__":
    print(open("demo.txt").read())
"""
CARD = '![KL](./figures/plot.png "KL") <img src="figures/a%2Bb.svg"> [Our data](data/train.jsonl)'


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "models" / "source")


@pytest.fixture
def run(cli, source, tmp_path):
    words = "w8a8", "--model", source, "--output", tmp_path / "out", "--no-smoke", "--json"
    return lambda *flags: cli("run", *words, *flags)


def put(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def codes(outcome):
    return [problem["code"] for problem in outcome.json["problems"]]


def test_what_the_model_needs_arrives_and_the_plan_names_the_rest(source, cli):
    named = {"vision_tower": "./tower", "mean_file": "named.npy", "train_file": "data/train.jsonl"}
    tiny.rewrite(
        source, source, **named, _name_or_path="checkpoint-500", auto_map={"AutoModel": "modeling_x.X"}
    )
    for file in f"{ARRIVE} {STAY} {UNKNOWN_WEIGHTS}".split():
        put(source / file)
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Last", "4_Normalize")]
    written = {
        "modules.json": "\ufeff" + json.dumps([*modules, {"path": "", "type": "custom_stage.Stage"}]),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_x.X", None]}}),
        "modeling_x.py": CODE,
    }
    for file, text in (written | {"README.md": CARD}).items():
        put(source / file, text)
    planned = cli("plan", "w8a8", "--model", source, "--json").json
    own = {*written, "README.source.md", "tokenizer.json", "generation_config.json"}
    assert set(planned["files"]["copied"]) == own | set(ARRIVE.split())
    assert planned["files"]["left_out"] == sorted(f"{STAY} {UNKNOWN_WEIGHTS}".split())
    said = {problem["code"]: problem["message"] for problem in planned["problems"]}
    assert all(file in said["side-files-left-out"] for file in UNKNOWN_WEIGHTS.split())
    assert ".env" in said["files-left-out"] and "figures/unshown.png" in said["files-left-out"]


def test_every_vocabulary_file_that_transformers_knows_is_allowed():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.search(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text(), re.DOTALL) for path in sources)
    names = {name for table in tables if table for name in re.findall(r':\s*"([^"]+)"', table[1])}
    assert len(names) > 20 and [name for name in names if not TOKENIZER.fullmatch(name)] == []


@pytest.mark.parametrize("content", ["[", '{"path": 1}', '[{"path": 1}]', "[{}]"])
def test_a_damaged_list_of_modules_is_refused(source, content):
    (source / "modules.json").write_text(content)
    with pytest.raises(InputError, match=r"modules\.json"):
        SideFiles(open_checkpoint(source))


def test_extra_files_are_added_and_taken_away_again_without_quantizing_anew(run, source, tmp_path):
    for file in ("parser.py", "evals/a.json", "evals/.key", "evals/deep/b.json", "other.txt"):
        put(source / file)
    assert run("--set", "extra_files=*.py,evals/").code == 0
    added = {"parser.py", "evals/a.json", "evals/deep/b.json"}
    with_extras = digests(tmp_path / "out").keys()
    assert run().json["status"] == "already done" and with_extras - digests(tmp_path / "out").keys() == added
    for pattern in ("missing.txt", "../source/other.txt", "model.safetensors"):
        assert "extra-file-missing" in codes(run("--set", f"extra_files={pattern}"))


def test_no_link_leads_out_of_the_source(run, source, tmp_path):
    for name, target in (("LICENSE", tmp_path / "secret"), ("NOTICE", source / ".git/config")):
        put(target)
        (source / name).symlink_to(target)
    (source / "tokenizer.json").symlink_to((source / "tokenizer.json").rename(tmp_path / "shared.json"))
    assert "link-leads-out" in codes(run()) and not (tmp_path / "out").exists()
    assert run("--set", "extra_files=tokenizer.json").code == 0
    assert digests(tmp_path / "out").keys() & {"LICENSE", "NOTICE", "tokenizer.json"} == {"tokenizer.json"}


@pytest.mark.parametrize("store", ["hub/models--org--tiny/blobs", "hub/blobs/ab"])
def test_the_links_of_the_hubs_cache_are_followed(source, tmp_path, store):
    (snapshot := tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40)).mkdir(parents=True)
    for path in shutil.copytree(source, tmp_path / store).iterdir():
        (snapshot / path.name).symlink_to(path)
    files = SideFiles(open_checkpoint(snapshot))
    assert "tokenizer.json" in files.copied() and not list(files.problems())


def test_an_adapter_beside_the_weights_is_merged_or_left_as_the_user_says(run, cli, source, tmp_path):
    adapter = save_adapter(source, tmp_path / "lora")
    for words in (
        ("--model", source, "--output", tmp_path / "base"),
        ("--model", adapter, "--output", tmp_path / "merged"),
    ):
        assert (
            cli("run", write_preset(tmp_path / "p.toml", group("linear", "W8A8")), *words, "--no-smoke").code
            == 0
        )
    for path in adapter.glob("adapter_*"):
        shutil.copy(path, source)
    assert "adapter-beside-model" in codes(run())
    for setting, alike in (("ignore_adapter=true", "base"), (f"adapter={source}", "merged")):
        assert run("--set", setting, "--force").code == 0
        written = digests(tmp_path / "out")
        assert written["model.safetensors"] == digests(tmp_path / alike)["model.safetensors"]
        assert "adapter_config.json" not in written
