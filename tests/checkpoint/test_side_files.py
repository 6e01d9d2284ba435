import json
import shutil

import pytest
from support import tiny
from support.commands import group, write_preset

from mqtui import open_checkpoint
from mqtui.checkpoint.side_files import fetch_side_files, side_files
from mqtui.errors import InputError
from mqtui.verification.manifest import recorded_source

ARRIVE = """tokenizer.model spiece.model chat_template.jinja LICENSE figures/plot.png modeling_x.py
data.plan.json 1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors 3_Last/pytorch_model.bin
colbert_linear.pt spk_dict.pt speech_tokenizer/config.json speech_tokenizer/model.safetensors
tower/model.safetensors named.npy"""
STAY = """model.nemo model.pte tf_model.h5 flax_model.msgpack Model.GGUF big.gguf.part1of2 model.onnx.data
pytorch_model-00001-of-00002.bin consolidated.00.pth params.json openvino_model.xml 2_Dense/pytorch_model.bin
onnx/model.onnx onnx/tokenizer.json coreml/a.mlpackage/Data/weight.bin original/consolidated.pth
original/tokenizer.model checkpoint-500/model.safetensors checkpoint-500/config.json optimizer.pt
training_args.bin trainer_state.json runs/events.out.tfevents.1"""
DOUBTFUL = "weights.npz llama-7b.pth metal/llama.bin backup.tar.gz large.unheard"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "models" / "source")


def test_what_the_model_needs_arrives_and_copies_of_its_weights_do_not(source):
    tiny.rewrite(source, source, vision_tower="./tower", mean_file="named.npy")
    for file in f"{ARRIVE} {STAY} {DOUBTFUL}".split():
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        with (source / file).open("wb") as stream:
            stream.truncate(60_000_000 if file == "large.unheard" else 1)
    (source / "2_Dense").symlink_to((source / "2_Dense").rename(source.parent / "shared stage"))
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Last", "4_Normalize")]
    (source / "modules.json").write_text("\ufeff" + json.dumps(modules), "utf-8")
    paths, (warning,) = fetch_side_files(open_checkpoint(source))
    own = {"modules.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert paths.keys() == own | set(ARRIVE.split())
    assert side_files(open_checkpoint(source)).doubtful == sorted(DOUBTFUL.split())
    assert warning.code == "side-files-left-out"


@pytest.mark.parametrize("content", ["[", '{"path": 1}', '[{"path": 1}]', "[{}]"])
def test_a_damaged_list_of_modules_is_refused(source, content):
    (source / "modules.json").write_text(content)
    with pytest.raises(InputError, match=r"modules\.json"):
        side_files(open_checkpoint(source))


def test_no_output_holds_a_local_path_yet_its_preset_runs_again(source, tmp_path, cli):
    tiny.rewrite(source, source, _name_or_path=f"{tmp_path}/base/")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    noted = {
        "name_or_path": f"C:\\{tmp_path.name}\\base",
        "special_tokens_map_file": f"{tmp_path}/é/map.json",
    }
    (source / "tokenizer_config.json").write_text(json.dumps(settings | noted))
    (tmp_path / "text.txt").write_text("Some text. " * 9)
    calibration = {"data": "text.txt", "samples": 2, "sequence_length": 8}
    preset = write_preset(
        tmp_path / "p.toml",
        group("linear", "W4A16", method="imatrix"),
        model=str(source),
        output=str(tmp_path / "out"),
        calibration=calibration,
        smoke={"max_new_tokens": 1},
    )
    assert cli("run", preset).code == 0
    assert [
        path.name for path in (tmp_path / "out").iterdir() if tmp_path.name.encode() in path.read_bytes()
    ] == []
    assert tiny.config(tmp_path / "out")["_name_or_path"] == "base"
    assert recorded_source(open_checkpoint(tmp_path / "out")).name == str(source)
    again = cli("run", tmp_path / "out/mqtui.toml", "--output", tmp_path / "out", "--json")
    assert again.json["status"] == "already done"


def test_another_user_is_asked_for_the_model_and_finds_only_the_true_original(source, cli, user_folders):
    output = source.with_name("out")
    assert cli("run", "w8a8", "--model", source, "--output", output, "--no-smoke").code == 0
    shutil.rmtree(user_folders / "data")
    assert "--model" in cli("plan", output / "mqtui.toml").err
    assert recorded_source(open_checkpoint(output)).name == str(source)
    tiny.rewrite(source, source, {name: -tensor for name, tensor in tiny.tensors(source).items()})
    assert recorded_source(open_checkpoint(output)) is None
