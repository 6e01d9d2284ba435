"""A job that writes GGUF: its folder, resuming, adapters, quantized sources and each method."""

import os
import shutil

import gguf
import pytest
import torch
import transformers
from support import adapters, foreign, llama_cpp, tiny
from support.commands import digests, execute, group, make_plan, messages, quantize
from support.hub import REPO, StandInHub
from support.llama_cpp import needs_llama_cpp

import mqtui
from mqtui.engine.io.output import Output

Q4 = group("linear", "Q4_K"), group("lm_head", "Q6_K")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return llama_cpp.save("llama", tmp_path_factory.mktemp("models") / "My Llama", tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def tasks_that_cut_through_heads(small_tasks, monkeypatch):
    monkeypatch.setattr("mqtui.engine.tasks.TASK_BYTES", 45_000)
    monkeypatch.setattr("mqtui.containers.gguf.container._PACKED_ROWS", 50)


def to_gguf(source, output, *groups, **keys):
    return quantize(source, output, *groups, container="gguf", **keys)


def test_the_folder_has_one_file_of_the_planned_size_that_describes_itself(wide, tmp_path):
    source = shutil.copytree(wide, tmp_path / wide.name)
    (source / "README.md").write_text(f"---\nlicense: mit\nlicense_link: {tmp_path}/LICENSE\n---\n")
    planned = make_plan(source, *Q4, container="gguf")
    execute(planned, output := tmp_path / "output")
    file = output / "My-Llama-Q4_K.gguf"
    assert not [*output.glob("*token*"), *output.glob("*config*")]
    assert file.stat().st_size == planned.size_bytes
    keys = {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}
    assert (keys["general.name"], keys["general.license"]) == ("My Llama", "mit")
    assert keys["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert str(tmp_path) not in str(keys)
    assert mqtui.run(planned, output, device="cpu", smoke=False)["status"] == "already done"


@pytest.mark.parametrize("method", ["mse", "gptq"])
def test_an_interrupted_job_resumes_to_the_same_bytes(wide, tmp_path, monkeypatch, method):
    planned = make_plan(wide, *(own | {"method": method} for own in Q4), container="gguf")
    commit = Output.commit

    def commit_only_two(self, *arguments):
        if len(self.done) == 2:
            raise KeyboardInterrupt
        commit(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "commit", commit_only_two)
        execute(planned, tmp_path / "resumed")
    said = str(execute(planned, tmp_path / "resumed"))
    assert "Resuming" in said and "damaged" not in said
    execute(planned, tmp_path / "unbroken")
    assert digests(tmp_path / "resumed") == digests(tmp_path / "unbroken")


def test_an_adapter_gives_the_tensors_of_pefts_merge(tmp_path):
    base = llama_cpp.save("llama", tmp_path / "base", torch.float32, attention_bias=True)
    adapter = adapters.save_adapter(base, tmp_path / "adapter", bias="all", modules_to_save=["norm"])
    merged = adapters.save_merged(base, adapter, tmp_path / "merged")
    kept = group(["linear", "embedding", "lm_head"], format="keep")
    found = llama_cpp.decoded(to_gguf(adapter, tmp_path / "output", kept), tmp_path / "decoded")
    expected = tiny.logits(tiny.load(merged))
    assert tiny.relative_error(tiny.logits(found), expected) < 1e-4
    assert tiny.relative_error(tiny.logits(tiny.load(base)), expected) > 0.05


def test_a_quantized_source_is_decoded_or_quantized_again(wide, tmp_path):
    source = quantize(wide, tmp_path / "int8", group("linear", "W8A16"))
    planned = make_plan(source, group("mlp", "Q8_0"), container="gguf")
    assert "decoded to BF16" in messages(planned, "warning") and "requantized" in messages(planned, "warning")
    execute(planned, tmp_path / "output")
    found = tiny.logits(llama_cpp.decoded(tmp_path / "output", tmp_path / "decoded"))
    assert tiny.relative_error(found, tiny.logits(tiny.load(wide).float())) < 0.08


@pytest.mark.parametrize(
    ("encode", "description"), [(foreign.fp8_blocks, foreign.FP8), (foreign.gptq, foreign.GPTQ)]
)
def test_another_tools_weights_arrive_with_their_values(wide, tmp_path, encode, description):
    source, meant = foreign.save(wide, tmp_path / "source", encode, description)
    model = llama_cpp.decoded(
        to_gguf(source, tmp_path / "output", group("mlp", "Q8_0")), tmp_path / "decoded"
    )
    assert len(meant) == 14
    for name, weight in meant.items():
        assert tiny.relative_error(model.get_submodule(name).weight, weight) < 0.02, name


@needs_llama_cpp
def test_a_model_over_the_hubs_limit_is_split(wide, tmp_path, monkeypatch):
    whole = to_gguf(wide, tmp_path / "whole", *Q4)
    monkeypatch.setattr("mqtui.containers.gguf.layout.MAX_DATA_BYTES", 200_000)
    split = to_gguf(wide, tmp_path / "split", *Q4)
    assert sorted(path.name for path in split.glob("*.gguf")) == [
        f"My-Llama-Q4_K-0000{at}-of-00003.gguf" for at in (1, 2, 3)
    ]
    assert llama_cpp.logits(split)[1].equal(llama_cpp.logits(whole)[1])


@needs_llama_cpp
def test_each_method_rounds_columns_that_move_with_their_own_statistics(tmp_path):
    """Few of out_proj's inputs are large in this Qwen3.5, so statistics in the wrong order do harm."""
    source = llama_cpp.save("qwen3_5_text", tmp_path / "even", torch.float32, linear_num_value_heads=8)
    weights = tiny.tensors(source)
    (name,) = (name for name in weights if name.endswith("in_proj_z.weight"))
    weights[name][torch.rand(256) > 0.15] *= 0.02
    source = tiny.rewrite(source, tmp_path / "source", weights)
    errors = {}
    for method in ("rtn", "mse", "imatrix", "gptq", "guided"):
        groups = group("*", format="keep"), group("out_proj", "Q3_K", method=method)
        text = {"data": "builtin", "samples": 16, "sequence_length": 64}
        output = to_gguf(source, tmp_path / method, *groups, calibration=text)
        ids, found = llama_cpp.logits(output)
        errors[method] = llama_cpp.typical_error(found, tiny.logits(tiny.load(source), ids))
    assert max(errors.values()) < 0.3
    assert max(errors[method] for method in ("imatrix", "gptq", "guided")) < 0.7 * errors["mse"]


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_what_awq_changes_beside_its_modules_takes_the_files_form_too(tmp_path, family):
    settings = (
        {"attention_bias": True}
        if family == "llama"
        else {"query_pre_attn_scalar": 32, "layer_types": ["full_attention"]}
    )
    source = llama_cpp.save(family, tmp_path / "source", torch.float32, num_hidden_layers=1, **settings)
    groups = group("*", format="keep"), group(["v_proj", "o_proj", "down_proj"], "Q8_0", method="awq")
    planned = make_plan(
        source,
        *groups,
        container="gguf",
        calibration={"data": "builtin", "samples": 4, "sequence_length": 64},
    )
    assert {"input_layernorm", "q_proj"} <= {name.split(".")[-2] for name in planned.transformed_tensors}
    execute(planned, tmp_path / "output")
    ids, found = llama_cpp.logits(tmp_path / "output")
    assert llama_cpp.typical_error(found, tiny.logits(tiny.load(source), ids)) < 0.03


def test_an_adapter_that_grows_a_tied_vocabulary_brings_its_tokens(wide, tmp_path):
    adapter = adapters.save_adapter(wide, tmp_path / "adapter", vocabulary=136, modules_to_save=["lm_head"])
    merged = adapters.load_adapted(wide, adapter, 136).merge_and_unload()
    tokenizer = transformers.AutoTokenizer.from_pretrained(wide)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(adapter)
    output = to_gguf(adapter, tmp_path / "output", group(["linear", "embedding", "lm_head"], "Q8_0"))
    keys = mqtui.open_checkpoint(output).gguf.header.keys
    tokens = keys["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[keys["tokenizer.ggml.eos_token_id"]]) == (136, "<|done|>")
    found = tiny.logits(llama_cpp.decoded(output, tmp_path / "decoded"))
    assert tiny.relative_error(found, tiny.logits(merged.float())) < 0.08


def test_a_changed_chat_template_is_not_already_done(wide, tmp_path):
    source = shutil.copytree(wide, tmp_path / "source")
    (source / "chat_template.jinja").write_text("first")
    to_gguf(source, tmp_path / "output", *Q4)
    (source / "chat_template.jinja").write_text("other")
    with pytest.raises(mqtui.InputError) as caught:
        to_gguf(source, tmp_path / "output", *Q4)
    assert caught.value.code != "output-damaged"


def test_a_stored_copy_of_a_tied_head_changes_nothing_under_calibration(wide, tmp_path):
    weights = tiny.tensors(wide)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    both = tiny.rewrite(wide, tmp_path / wide.name, weights)
    text = {"data": "builtin", "samples": 4, "sequence_length": 32}
    first, second = (
        llama_cpp.file_in(to_gguf(own, tmp_path / name, Q4[1] | {"method": "gptq"}, calibration=text))
        for name, own in (("one", wide), ("both", both))
    )
    assert first.read_bytes() == second.read_bytes()


def test_a_norm_with_nan_is_blamed_on_the_source(wide, tmp_path):
    weights = tiny.tensors(wide)
    weights["model.norm.weight"][3] = torch.nan
    with pytest.raises(mqtui.InputError, match=r"model\.norm\.weight in .* holds NaN"):
        to_gguf(tiny.rewrite(wide, tmp_path / "source", weights), tmp_path / "output", *Q4)


@pytest.mark.parametrize("factor", [1e-9, 1e12])
def test_weights_beyond_fp16_scales_get_a_remedy_that_gguf_has(wide, tmp_path, factor):
    weights = tiny.tensors(wide)
    weights["model.layers.1.mlp.up_proj.weight"] *= factor
    with pytest.raises(mqtui.JobError, match="up_proj would lose") as caught:
        to_gguf(tiny.rewrite(wide, tmp_path / "source", weights), tmp_path / "output", *Q4)
    assert "scale_dtype" not in caught.value.problems[0].remedy


def test_an_expert_that_has_decayed_to_nothing_does_not_fail_the_job(tmp_path):
    source = llama_cpp.save("mixtral", tmp_path / "whole", num_hidden_layers=1)
    weights = tiny.tensors(source)
    weights["model.layers.0.block_sparse_moe.experts.1.w2.weight"] *= 1e-9
    planned = make_plan(tiny.rewrite(source, tmp_path / "source", weights), *Q4, container="gguf")
    result = mqtui.run(planned, tmp_path / "output", device="cpu", smoke=False)
    assert 0.05 < result["worst_error"]["relative_error"] < 0.1


def test_a_folder_named_in_latin_1_gives_a_name_in_utf_8(wide, tmp_path):
    source = shutil.copytree(wide, tmp_path / os.fsdecode(b"mod\xe8le"))
    assert b"mod\\udce8le" in make_plan(source, *Q4, container="gguf").shards[0].header


def test_dropping_the_source_skips_the_shards_that_the_file_does_not_need(tmp_path, monkeypatch, cli):
    gemma = {"query_pre_attn_scalar": 32, "layer_types": ["full_attention"] * 2, "tie_word_embeddings": True}
    source = llama_cpp.save("gemma3", tmp_path / "source", torch.float16, **gemma)
    tiny.load(source).save_pretrained(source, max_shard_size="100KB")
    (source / "model.safetensors").unlink(missing_ok=True)
    flags = "run", "gguf-q4", "--method=mse", "--no-smoke", "--model"
    assert cli(*flags, source, "--output", tmp_path / "local").code == 0
    with StandInHub(source) as hub:
        hub.replace_the_hub(monkeypatch, tmp_path / "cache")
        assert cli(*flags, REPO, "--output", tmp_path / "dropped", "--drop-source").code == 0
    assert 1 < len(hub.whole_downloads()) < len([*source.glob("*.safetensors")])
    first, second = (gguf.GGUFReader(llama_cpp.file_in(tmp_path / own)) for own in ("local", "dropped"))
    assert [own.data.tobytes() for own in first.tensors] == [own.data.tobytes() for own in second.tensors]
