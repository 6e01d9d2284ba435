import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import save
from support import tiny
from support.commands import group, plan

from mqtui import InputError, open_checkpoint
from mqtui.checkpoint import files
from mqtui.checkpoint.headers import ShardError, header_length, parse_header

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("sharded"), shard_size="200KB")


def with_header(change):
    def damage(shard):
        content = shard.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header = change(content[8:end].decode()).encode()
        shard.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])

    return damage


def overlap(text):
    header = json.loads(text)
    last = max(
        (entry for entry in header.values() if "shape" in entry), key=lambda entry: entry["data_offsets"]
    )
    last["data_offsets"] = [offset - 2 for offset in last["data_offsets"]]
    return json.dumps(header)


def repeat(text):
    name, entry = list(json.loads(text).items())[-1]
    return f"{{{json.dumps(name)}:{json.dumps(entry)},{text[1:]}"


def escape(shard):
    shutil.copy(shard, shard.parent.parent)
    index = shard.parent / INDEX
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))


DAMAGE = {
    "is truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-100]),
    "ends inside its header": lambda shard: shard.write_bytes(b""),
    "Git LFS pointer": lambda shard: shard.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    ),
    "is missing": lambda shard: shard.unlink(),
    "outside the folder": escape,
    "over the limit": lambda shard: shard.write_bytes((10**9).to_bytes(8, "little") + b"{}"),
    "not safetensors JSON": with_header(lambda text: text[:20]),
    "overlaps": with_header(overlap),
    "twice": with_header(repeat),
    "do not agree": with_header(lambda text: text.replace("BF16", "F32")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_shard_is_named_before_any_write(sharded, tmp_path, cli, cause):
    source = shutil.copytree(sharded, tmp_path / "models" / "source")
    shard = sorted(source.glob("*.safetensors"))[1]
    DAMAGE[cause](shard)
    outcome = cli("run", "w4a16", "--model", source, "--output", tmp_path / "out")
    assert outcome.code == 2
    assert shard.name in outcome.err and cause in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["models"]
    assert cli("verify", source).code == 1
    inspected = cli("inspect", source)
    assert inspected.code == 0 and "self_attn" in inspected.out and cause in inspected.out


def test_a_missing_shard_is_noticed_without_an_index(sharded, tmp_path):
    source = shutil.copytree(sharded, tmp_path / "source", ignore=shutil.ignore_patterns(INDEX, "*00002-of*"))
    assert "00002-of" in open_checkpoint(source).file_problems[0].message


def test_a_stale_file_that_shadows_the_shards_is_an_error(sharded, llama, tmp_path):
    source = shutil.copytree(sharded, tmp_path / "source")
    shutil.copy(llama / "model.safetensors", source)
    with pytest.raises(InputError, match="Remove the stale one"):
        plan(source, group("mlp", "W4A16")).require_sound()


@pytest.mark.parametrize(("file", "advice"), [("pytorch_model.bin", "save_pretrained"), ("m.onnx", "GGUF")])
def test_other_weight_formats_get_advice(tmp_path, file, advice):
    (tmp_path / file).write_bytes(b"weights")
    for source in (tmp_path, tmp_path / file):
        with pytest.raises(InputError, match=advice):
            open_checkpoint(source)


def test_too_many_tensors_are_refused(sharded, monkeypatch):
    monkeypatch.setattr(files, "MAX_TENSORS", 10)
    with pytest.raises(InputError, match="limit of 10 tensors"):
        open_checkpoint(sharded)


def test_a_config_with_a_byte_order_mark_runs_and_smoke_tests(llama, tmp_path, cli):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "config.json").write_bytes(b"\xef\xbb\xbf" + (llama / "config.json").read_bytes())
    outcome = cli("run", "w8a8", "--model", source, "--output", tmp_path / "out", "--json")
    assert outcome.code == 0 and outcome.json["smoke"]["kl"] < 0.01
    tiny.load(tmp_path / "out")


def test_a_lone_file_is_a_source(llama, tmp_path, cli):
    shutil.copy(llama / "model.safetensors", tmp_path / "my weights.safetensors")
    outcome = cli("run", "w8a8", "--model", tmp_path / "my weights.safetensors", "--output", tmp_path / "out")
    assert outcome.code == 0 and "no config.json" in outcome.err
    assert tiny.tensors(tmp_path / "out")["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8


SOUND = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.int8), "c": torch.ones(0)})


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SOUND) - 1), st.sampled_from(b'0123489-.,:"[]{}aF \xff')), max_size=2
    )
)
def test_a_mutated_header_is_accepted_only_if_safetensors_accepts_it(edits):
    content = bytearray(SOUND)
    for position, byte in edits:
        content[position] = byte
    try:
        length = header_length(content[:8], len(content))
        ours = {
            tensor.name: tensor.shape for tensor in parse_header(content[8 : 8 + length], "f", len(content))
        }
    except ShardError:
        ours = None
    try:
        theirs = {name: tuple(entry["shape"]) for name, entry in deserialize(bytes(content))}
    except SafetensorError:
        theirs = None
    assert ours == theirs
