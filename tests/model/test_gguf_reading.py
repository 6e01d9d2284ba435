"""Other people's GGUF files, decoded and run, against the `gguf` package, transformers and llama.cpp."""

import io
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from support import gguf_files, llama_cpp, tiny
from support.commands import group, quantize
from support.predictions import open_reader, ours, stock

from mqtui import open_checkpoint
from mqtui.containers.gguf.checks import check
from mqtui.engine.evaluation import placement
from mqtui.engine.evaluation.decoded import decoded_logits
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.memory import memory_of
from mqtui.engine.io.reader import Reader
from mqtui.formats.ggml import GGML_TYPES
from mqtui.plan.memory import Footprint
from mqtui.verification.manifest import manifest_of

TYPES = gguf.GGMLQuantizationType
TOKENS = torch.arange(4, 36).view(1, -1)
GEMMA = {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention", "full_attention"]}
QUICKLY = ("--device=cpu", "--backend=reference", "--max-new-tokens=3")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return llama_cpp.save("llama", tmp_path_factory.mktemp("source") / "llama", torch.float32)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(llama_cpp.PROMPT * 3)
    return path


def test_a_file_predicts_what_its_source_does(source, tmp_path):
    path = gguf_files.write(source, tmp_path / "m.gguf")
    assert torch.allclose(tiny.logits(ours(path), TOKENS), tiny.logits(stock(source), TOKENS), atol=1e-4)


def test_every_type_that_the_package_decodes_is_read():
    assert {own.name for own in gguf.quants._type_traits} == {*GGML_TYPES, "BF16"}


@pytest.mark.parametrize("name", [*GGML_TYPES, "F16", "BF16", "F32"])
def test_any_blocks_are_decoded_and_judged_as_the_package_decodes_them(source, tmp_path, name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[TYPES[name]]
    drawn = np.random.default_rng(0).integers(256, size=(90_000 // block_size, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(drawn, TYPES[name])).all(1)

    def written(blocks):
        change = {"blk.0.attn_q.weight": (blocks.reshape(256, -1), TYPES[name])}
        return gguf_files.write(source, tmp_path / "m.gguf", change=lambda _, tensors: tensors.update(change))

    blocks = drawn[is_finite][: 256 * 256 // block_size]
    reader = open_reader(written(blocks))
    module, heads = reader.checkpoint.modules["model.layers.0.self_attn.q_proj"], 4
    weight = reader.weight(module, None, torch.float32)
    expected = gguf.dequantize(blocks.reshape(256, -1), TYPES[name])
    assert np.array_equal(gguf_files.paired(weight.numpy(), heads), expected)
    assert reader.weight(module, range(30, 70), torch.float32).equal(weight[30:70])
    assert not module.scheme or reader.decoder(module)(torch.float32).equal(weight)
    assert not list(check(reader.checkpoint, True))
    if "FP4" not in name:  # their scales are bytes, and none of NVFP4's is infinite
        blocks[-1] = drawn[~is_finite][0]
        assert [own.code for own in check(open_checkpoint(written(blocks)), True)] == ["scale-unusable"]


@llama_cpp.needs_llama_cpp
def test_a_split_file_of_llama_quantize_gives_llama_cpps_logits(source, tmp_path):
    mix = {"attn_q": "iq3_s", "attn_k": "q4_1", "attn_v": "q5_1", "ffn_up": "iq4_xs", "ffn_gate": "q2_k"}
    flags = [word for tensor, name in mix.items() for word in ("--tensor-type", f"{tensor}={name}")]
    whole, folder = tmp_path / "whole.gguf", tmp_path / "splits"
    folder.mkdir()
    llama_cpp.run("llama-quantize", *flags, gguf_files.write(source, tmp_path / "m.gguf"), whole, "Q4_K_M", 1)
    llama_cpp.run(
        "llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", whole, folder / "m"
    )
    checkpoint, (ids, expected) = open_checkpoint(folder), llama_cpp.logits(whole)
    assert {module.label for module in checkpoint.modules.values()} >= set(map(str.upper, mix.values()))
    rounding = tiny.relative_error(tiny.logits(stock(source), ids), expected)
    assert tiny.relative_error(decoded_logits(checkpoint, ids), expected) < 0.15 * rounding


def test_files_are_ranked_against_the_original_or_a_larger_file(source, text, tmp_path, cli):
    large = gguf_files.write(source, tmp_path / "llama-F32.gguf")
    rows = json.loads((source / "config.json").read_text())["vocab_size"]
    files = [gguf_files.write(source, tmp_path / f"llama-{name}.gguf", name) for name in ("Q4_0", "Q8_0")]
    files.append(gguf_files.write(source, tmp_path / "llama-padded.gguf", "Q8_0", rows + 8))
    found = []
    for against in (source, large):
        outcome = cli("compare", *files, "--against", against, "--data", text, *QUICKLY, "--json")
        assert outcome.code == 0, outcome.err
        found.append([own["kl"] for own in outcome.json["candidates"]])
    four, eight, padded = found[0]
    assert 0 < eight < four / 50 and padded == pytest.approx(eight, rel=1e-3)
    assert found[1] == pytest.approx(found[0], rel=1e-2)
    assert outcome.json["candidates"][0]["repairs"][0]["group"]["scheme"] == "Q8_0"
    smoke = cli("smoke", files[2], "--against", source, "--text", text, *QUICKLY, "--json")
    assert smoke.code == 0 and 0 < smoke.json["kl"] < four / 10


def test_a_vocabulary_may_lack_padding_but_no_token(source, text, tmp_path, cli):
    padded = llama_cpp.save("llama", tmp_path / "padded", vocab_size=512)
    rows = json.loads((source / "config.json").read_text())["vocab_size"]
    flags = ("--against", padded, "--data", text, *QUICKLY, "--json")
    cut = cli("compare", gguf_files.write(padded, tmp_path / "cut.gguf", rows=rows), *flags)
    assert cut.code == 0 and cut.json["candidates"][0]["kl"] < 1e-6
    short = cli("compare", gguf_files.write(padded, tmp_path / "short.gguf", rows=rows - 1), *flags)
    assert short.code == 2 and short.json["problems"][0]["code"] == "tokenizers-differ"


@pytest.mark.parametrize(("family", "settings"), [("gemma3", GEMMA), ("qwen3_5", {})])
def test_a_text_model_is_compared_with_its_multimodal_original(family, settings, text, tmp_path, cli):
    original = llama_cpp.save(family, tmp_path / "original", **settings)
    output = quantize(original, tmp_path / "out", group("linear", "Q8_0"), container="gguf")
    file = llama_cpp.file_in(tmp_path / "out")
    (candidate,) = cli("compare", file, "--data", text, *QUICKLY, "--json").json["candidates"]
    assert 0 < candidate["kl"] < 0.01 and [own["name"] for own in candidate["layers"]][-2:] == ["0", "1"]
    assert tiny.logits(ours(output, packed=True), TOKENS).equal(tiny.logits(ours(output), TOKENS))


def test_a_manifest_speaks_only_for_the_file_that_it_lists(source, tmp_path, cli):
    file = llama_cpp.file_in(quantize(source, tmp_path / "out", group("linear", "Q8_0"), container="gguf"))
    other = shutil.copy(file, file.with_name("other.gguf"))
    assert manifest_of(open_checkpoint(file)) and not manifest_of(open_checkpoint(other))
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    assert [own["code"] for own in cli("verify", file, "--json").json["problems"]] == ["checksum-wrong"]


def test_an_unknown_pre_tokenizer_can_be_compared_but_not_given_text(source, text, tmp_path, cli):
    path = gguf_files.write(source, tmp_path / "m.gguf", change=lambda own, _: own.add_tokenizer_pre("new"))
    assert cli("compare", path, "--against", source, "--data", text, *QUICKLY).code == 0
    assert "pre is 'new'" in cli("verify", path, "--json").json["problems"][0]["message"]
    outcome = cli("smoke", path, *QUICKLY)
    assert outcome.code == 2 and "pre-tokenizer 'new'" in outcome.err


def test_where_memory_is_short_a_file_runs_packed(source, tmp_path, cli, monkeypatch):
    path = gguf_files.write(source, tmp_path / "m.gguf", "Q4_0")
    roomy = cli("smoke", path, *QUICKLY, "--json").json
    free_bytes = Footprint.of(open_checkpoint(path)).running_bytes(packed=True)
    room = memory_of(torch.device("cpu"))._replace(free_bytes=free_bytes)
    monkeypatch.setattr(placement, "memory_of", lambda _: room)
    packed = cli("smoke", path, *QUICKLY, "--json").json
    assert "packed" in packed["loader_reason"] and packed["generations"] == roomy["generations"] != []
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    chat = cli("chat", path, *QUICKLY)
    assert chat.code == 0 and chat.out.strip() and "slowly" not in chat.err
    held = sum(own.numel() for own in ours(path, packed=True).model.layers.parameters())
    assert held < 10 * 256  # the norms


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["Q4_0", "Q5_1"])
def test_a_packed_file_gives_the_same_weights_on_a_gpu(source, tmp_path, name):
    reader = open_reader(gguf_files.write(source, tmp_path / "m.gguf", name))
    on_gpu = Reader(reader.checkpoint, choose_hardware("cuda").backend, "cuda")
    for module in reader.checkpoint.modules.values():
        if module.scheme:
            assert on_gpu.decoder(module)(torch.float32).cpu().equal(reader.weight(module))
