"""Finding a GGUF model's files, here and on the Hub, and refusing those that are damaged."""

import random
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from support import gguf_files
from support.hub import COMMIT, REPO, StandInHub

from mqtui import open_checkpoint
from mqtui.checkpoint.gguf import header
from mqtui.checkpoint.gguf.header import parse_header
from mqtui.checkpoint.headers import ShardError
from mqtui.errors import InputError
from mqtui.verification.checks import verify

TYPES, VALUES = gguf.GGMLQuantizationType, gguf.GGUFValueType
FIRST_SPLIT = "m-BF16-00001-of-00003.gguf"


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    """A repository as publishers fill them."""
    folder = tmp_path_factory.mktemp("published")
    gguf_files.write(llama, folder / "m-Q4_0.gguf", "Q4_0")
    gguf_files.write(llama, folder / "m Q8_0-imatrix.gguf", "Q8_0")
    gguf_files.write(llama, folder / "m-BF16.gguf", "BF16", split_max_tensors=8)
    gguf_files.write(llama, folder / "mmproj-F16.gguf", architecture="clip")
    (folder / "m-imatrix.gguf").write_bytes(b"GGUF")
    shutil.copy(llama / "config.json", folder)
    return folder


def text(string):
    return struct.pack("<Q", len(string)) + string


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, shape=(32,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)


def parse(content, size_bytes):
    """As a file of this size, which goes on in zeros."""
    return parse_header(lambda at, count: content[at : at + count].ljust(count, b"\0"), "f", size_bytes)


def test_a_header_is_what_the_gguf_package_reads(published):
    path = published / "m-Q4_0.gguf"
    ours, theirs = parse(path.read_bytes(), path.stat().st_size), gguf.GGUFReader(path)
    fields = {key: field for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.keys == {key: field.contents() for key, field in fields.items()}
    assert [(own.name, own.dtype, own.shape, own.offset, own.size_bytes) for own in ours.tensors] == [
        (own.name, own.tensor_type.name, tuple(own.shape[::-1]), own.data_offset, own.n_bytes)
        for own in theirs.tensors
    ]


KEY = start(keys=1) + text(b"k")
DAMAGE = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "not a GGUF file": b"<!DOCTYPE html>",
    "version 1,": start(version=1),
    "version 4,": start(version=4),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "claims 1,099,511,627,776 tensors": start(tensors=2**40),
    "and 18,446,744,073,709,551,615 keys": start(keys=2**64 - 1),
    "a name of 0 bytes": start(keys=60_000),
    "a name of 1,000,000 bytes": start(keys=1) + struct.pack("<Q", 10**6),
    "header is over the limit": KEY + struct.pack("<IQ", 8, 2**33),
    "arrays over the limit": KEY + struct.pack("<IIQ", 9, 8, 2**32),
    "nested arrays": KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 10_000,
    "unknown type 13": KEY + struct.pack("<I", 13),
    "key 'k' twice": start(keys=2) + (text(b"k") + struct.pack("<II", 4, 1)) * 2,
    "alignment, 0,": start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "has 5 axes": start(1) + tensor(b"a", (1,) * 5),
    "ggml type 99": start(1) + tensor(b"a", type_id=99),
    r"shape \[32\] in Q4_K": start(1) + tensor(b"a", type_id=TYPES.Q4_K),
    "cannot have the shape": start(1) + tensor(b"a", (2**40, 2**40)),
    "names a twice": start(2) + tensor(b"a") + tensor(b"a", offset=128),
    "b overlaps": start(2) + tensor(b"a") + tensor(b"b", offset=32),
    "b is not where": start(2) + tensor(b"a") + tensor(b"b", offset=256),
    "a lies outside the file": start(1) + tensor(b"a", offset=2**63),
    "truncated: it holds": start(1) + tensor(b"a", (2**40,)),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_header_of_a_huge_file_is_refused_in_little_memory(fault):
    tracemalloc.start()
    try:
        with pytest.raises(ShardError, match=fault):
            parse(DAMAGE[fault], 10**11)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_header_is_the_same_however_its_reads_are_cut(published, monkeypatch):
    content = (published / "m-Q4_0.gguf").read_bytes()
    whole = parse(content, len(content))
    for size_bytes in range(8, 24):
        monkeypatch.setattr(header, "_FIRST_READ_BYTES", size_bytes)
        assert parse(content, len(content)) == whole


def test_no_cut_or_changed_byte_gives_a_traceback(published, tmp_path, cli):
    content, path, draw = (published / "m-Q4_0.gguf").read_bytes(), tmp_path / "m.gguf", random.Random(0)
    size_bytes = parse(content, len(content)).size_bytes
    for length in (0, 3, 20, size_bytes - 1, size_bytes, len(content) - 1):
        path.write_bytes(content[:length])
        assert not verify(open_checkpoint(path)).ok
    outcome = cli("inspect", path)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1) and "truncated" in outcome.err
    outcomes = set()
    for _ in range(200):
        at = draw.choice([draw.randrange(600), draw.randrange(size_bytes)])
        path.write_bytes(content[:at] + bytes([draw.choice([0, 1, 5, 8, 9, 255])]) + content[at + 1 :])
        try:
            outcomes.add(verify(open_checkpoint(path), values=False).ok)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def key(name, value, value_type):
    return lambda writer, _: writer.kv_data[0].update({name: gguf.GGUFValue(value, value_type)})


def array(name, values, dtype="F32"):
    return lambda _, tensors: tensors.update({name: (values, TYPES[dtype])})


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        (lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"), "tensor-missing", "blk.1.ffn_up"),
        (array("blk.0.attn_q.scale", np.ones(1, "f4")), "stray-tensors", "attn_q.scale"),
        (key("llama.feed_forward_length", 64, VALUES.UINT32), "config-contradicts-tensors", "ffn_gate"),
        (key("llama.block_count", 2, VALUES.INT32), "gguf-key-type", "block_count is INT32"),
        (key("tokenizer.ggml.tokens", ["a", "b"], VALUES.ARRAY), "tokenizer-unusable", "one entry for each"),
        (lambda writer, _: writer.kv_data[0].pop("tokenizer.ggml.merges"), "tokenizer-unusable", "merges"),
        (array("output_norm.weight", np.ones(128, "f2"), "F16"), "tensor-not-f32", "output_norm"),
        (array("output_norm.weight", np.ones(128, "i4"), "I32"), "gguf-type-unknown", "from I32"),
        (array("output_norm.weight", np.full(128, np.nan, "f4")), "scale-unusable", "output_norm"),
    ],
)
def test_verify_names_what_llama_cpp_would_miss(llama, tmp_path, cli, change, code, named):
    outcome = cli("verify", gguf_files.write(llama, tmp_path / "m.gguf", change=change), "--json")
    assert outcome.code == 1
    assert code == "scale-unusable" or outcome.json["runtimes"]["llama.cpp"]["verdict"] != "loads"
    assert any(own["code"] == code and named in own["message"] for own in outcome.json["problems"])


def test_what_is_no_known_model_is_refused_by_name(llama, published, tmp_path, cli):
    unknown = cli("inspect", gguf_files.write(llama, tmp_path / "m.gguf", architecture="rwkv7"))
    assert unknown.code == 2 and "architecture 'rwkv7'" in unknown.err
    encoder = cli("chat", published / "mmproj-F16.gguf")
    assert encoder.code == 2 and "vision or audio encoder, not a model" in encoder.err


def test_a_folder_of_several_models_lists_them_by_size(published, cli):
    outcome = cli("inspect", published)
    listed = [line.split(f"{published}/") for line in outcome.err.splitlines()[1:]]
    assert outcome.code == 2 and all(size.strip().endswith("B") for size, _ in listed)
    assert [file for _, file in listed] == ["m-Q4_0.gguf", "m Q8_0-imatrix.gguf", FIRST_SPLIT]


def test_any_split_opens_the_model_and_each_is_needed(published, tmp_path):
    for path in (*published.glob("m-BF16-*"), published / "mmproj-F16.gguf"):
        shutil.copy(path, tmp_path)
    second, third = tmp_path / "m-BF16-00002-of-00003.gguf", tmp_path / "m-BF16-00003-of-00003.gguf"
    whole = open_checkpoint(published / "m-Q4_0.gguf")
    for opened in map(open_checkpoint, (tmp_path, second)):
        assert verify(opened).ok and len(opened.shards) == 3 and opened.tensors.keys() == whole.tensors.keys()
    assert (opened.name, opened.short_name) == (str(tmp_path / FIRST_SPLIT), "m-BF16")
    second.replace(third)
    assert [own.cause for own in open_checkpoint(third).file_problems] == [f"{second.name} is missing."]
    for path in (
        third.rename(tmp_path / "b.gguf"),
        (tmp_path / FIRST_SPLIT).rename(tmp_path / "a.gguf"),
    ):
        assert [own.code for own in open_checkpoint(path).file_problems] == ["split-wrong"]


def test_a_file_without_a_suffix_opens_as_ollama_keeps_them(published, tmp_path):
    blob = shutil.copy(published / "m-Q4_0.gguf", tmp_path / "sha256-0a1b")
    assert verify(open_checkpoint(blob)).ok


def test_nothing_is_made_from_a_gguf_file(published, tmp_path, cli):
    source, output = published / "m-Q4_0.gguf", tmp_path / "out"
    for words in (
        ("run", source, "--output", output),
        ("run", source, "--container", "gguf", "--output", output),
        ("run", "int4", "--model", source, "--output", output),
        ("fit", source, "--bits", "4"),
    ):
        outcome = cli(*words, "--json")
        assert (outcome.code, [own["code"] for own in outcome.json["problems"]]) == (2, ["gguf-source"]), (
            words
        )
    assert not output.exists()
    assert len(cli("plan", "gguf-q4", "--model", source).out.splitlines()) == 2  # its name and the refusal


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    folder = shutil.copytree(published, tmp_path / "served")
    (folder / "BF16").mkdir()
    for path in folder.glob("m-BF16-*"):
        path.rename(folder / "BF16" / path.name)
    with StandInHub(folder) as server:
        server.replace_the_hub(monkeypatch, tmp_path / "cache")
        yield server


def test_inspecting_on_the_hub_downloads_no_file(hub, cli):
    for address, file in {
        f"{REPO}/m-Q4_0.gguf": "m-Q4_0.gguf",
        f"hf://{REPO}@v1/m-Q4_0.gguf": "m-Q4_0.gguf",
        f"{REPO}/BF16/m-BF16-00002-of-00003.gguf@{COMMIT}": f"BF16/{FIRST_SPLIT}",
        f"https://hf.co/{REPO}/resolve/v1/m%20Q8_0-imatrix.gguf?download=true": "m Q8_0-imatrix.gguf",
    }.items():
        assert open_checkpoint(address).name == f"{REPO}/{file}"
        assert cli("inspect", address, "--json").json["ok"]
    assert all(ranged for _, path, ranged in hub.requests if "/resolve/" in path)
    assert f"{REPO}/BF16/{FIRST_SPLIT}" in cli("inspect", REPO).err
    assert "m-Q4_0.gguf" in cli("inspect", f"{REPO}/m-Q4_K.gguf").err


def test_a_file_that_was_downloaded_opens_offline(hub, cli, user_folders):
    address = f"{REPO}/BF16/{FIRST_SPLIT}"
    assert cli("verify", address, "--deep").code == 0
    shutil.rmtree(user_folders / "cache")
    hub.fault = lambda *_: 503
    assert cli("verify", f"{address}@{COMMIT}", "--deep").code == 0
