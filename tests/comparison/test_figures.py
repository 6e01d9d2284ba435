"""The figures, against plain transformers; and what is run, kept and held in memory to get them."""

import json
import math
import os
import shutil

import pytest
import torch
import transformers
from support import adapters, foreign, tiny
from support.commands import group, quantize
from support.families import FAMILIES, VOCABULARY
from torch.nn.functional import kl_div, nll_loss

from mqtui import open_checkpoint
from mqtui.engine.evaluation import placement, scoring
from mqtui.engine.hardware.memory import Memory
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.streamed import StreamedModel
from mqtui.locations import cache_folder
from mqtui_kernels.reference import ReferenceBackend

ROWS = [
    torch.randint(4, 100, (20 + 7 * row,), generator=torch.Generator().manual_seed(row)) for row in range(9)
]


@pytest.fixture
def tokens(jsonl):
    return "--data", jsonl([{"input_ids": row.tolist()} for row in ROWS])


@torch.no_grad()
def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.cat([model(row[None, :-1]).logits[0] for row in ROWS]).log_softmax(-1)


def test_the_figures_are_those_of_plain_transformers(compare, made, llama, tokens):
    result = compare(*made.values(), llama, *tokens).json
    before, targets = plain(llama), torch.cat([row[1:] for row in ROWS])
    assert result["tokens"] == len(targets) and result["sequences"] == len(ROWS)
    assert result["original"]["perplexity"] == pytest.approx(nll_loss(before, targets).exp().item(), rel=1e-5)
    *candidates, itself = result["candidates"]
    for candidate, folder in zip(candidates, made.values(), strict=True):
        after = plain(folder)
        by_token = kl_div(after, before, log_target=True, reduction="none").sum(-1)
        assert candidate["kl"] == pytest.approx(by_token.mean().item(), rel=0.01)
        assert candidate["kl_p99"] == pytest.approx(by_token.quantile(0.99).item(), rel=0.05)
        assert candidate["kl_low"] < candidate["kl"] < candidate["kl_high"]
        assert candidate["perplexity"] == pytest.approx(nll_loss(after, targets).exp().item(), rel=1e-4)
        assert candidate["top1"] == pytest.approx(
            (after.argmax(-1) == before.argmax(-1)).float().mean().item(), abs=0.01
        )
        assert (candidate["source"], candidate["size_bytes"]) == (
            str(folder),
            (folder / "model.safetensors").stat().st_size,
        )
    assert (itself["kl"], itself["kl_high"], itself["top1"], itself["passages"]) == (0, 0, 1, [])
    assert {pair["verdict"] for pair in result["pairs"]} == {"better"}


def test_kl_allows_impossible_tokens_and_does_not_hide_nan():
    expected = torch.tensor([[0.0, 0.0, -torch.inf]] * 2)
    found = torch.tensor([[0.0, 0.0, 0.0], [0.0, torch.nan, 0.0]])
    plain, broken = scoring.score_logits(expected, found).errors
    assert plain == pytest.approx(math.log(3 / 2))
    assert math.isnan(broken)


def test_a_vision_tower_is_a_stack_that_text_does_not_pass(tmp_path):
    runner = Runner.for_steps(Reader(open_checkpoint(tiny.save("llava", tmp_path)), ReferenceBackend()))
    tower, decoder = runner.stacks
    assert all("vision" in name for name in tower)
    assert runner.text_path == [*decoder.values(), runner.model.lm_head]


def test_quantized_activations_and_cache_are_simulated(compare, llama, tmp_path, tokens):
    sampled = {"samples": 2, "sequence_length": 16}
    weights = group("linear", format="int8", activation_bits=16, strategy="channel")
    folders = [
        quantize(llama, tmp_path / "weights", weights),
        quantize(llama, tmp_path / "inputs", group("linear", "W8A8")),
        quantize(llama, tmp_path / "cache", weights, kv_cache="fp8", calibration=sampled),
    ]
    alone, inputs, cache = (candidate["kl"] for candidate in compare(*folders, *tokens).json["candidates"])
    assert inputs > 1.3 * alone and cache > 1.3 * alone


@pytest.mark.parametrize("family", [name for name in FAMILIES if "bert" not in name])
@torch.no_grad()
def test_a_streamed_model_in_two_halves_predicts_as_the_whole_one(family, tmp_path):
    checkpoint = open_checkpoint(tiny.save(family, tmp_path, torch.float32))
    runner, ids = Runner(Reader(checkpoint, ReferenceBackend())), torch.arange(4, 36)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    hidden = runner.hidden(inputs)[0]
    found = torch.cat([runner.logits(part) for part in hidden.split(20)])
    assert tiny.relative_error(found, tiny.logits(tiny.build(family, torch.float32))[0]) < 1e-4
    assert runner.blocks and all(
        weight.is_meta for block in runner.blocks.values() for weight in block.parameters()
    )


@pytest.mark.parametrize("family", ["t5", "qwen3_moe", "gpt_oss", "gemma3", "qwen3_next"])
def test_other_families_are_compared_whole(compare, tmp_path, family):
    source = tiny.save(family, tmp_path / "source")
    int8 = quantize(source, tmp_path / "int8", group("linear", "W8A16"))
    outcome = compare(int8, "--tokens", 300, against=source, answers=2)
    (candidate,) = outcome.json["candidates"]
    assert 0 < candidate["kl"] < 0.01 and len(candidate["answers"]) == 2
    assert {"0", "1"} <= {layer["name"] for layer in candidate["layers"] if 0 < layer["error"] < 0.1}


def test_another_tools_checkpoint_is_scored_as_its_writer_meant(compare, llama, tmp_path, tokens):
    description = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    theirs, meant = foreign.save(llama, tmp_path / "theirs", foreign.bitsandbytes_4, description)
    weights = tiny.tensors(llama) | {f"{name}.weight": weight.float() for name, weight in meant.items()}
    dense = tiny.rewrite(llama, tmp_path / "dense", weights)
    found, expected = compare(theirs, dense, *tokens).json["candidates"]
    assert found["kl"] == pytest.approx(expected["kl"], rel=0.01) != 0


def test_the_original_of_a_tuned_model_has_its_adapter(compare, llama, tmp_path, tokens):
    adapter = adapters.save_adapter(llama, tmp_path / "adapter")
    merged = adapters.save_merged(llama, adapter, tmp_path / "merged")
    result = compare(merged, llama, *tokens, against=f"{llama} + {adapter}").json
    tuned, bare = (candidate["kl"] for candidate in result["candidates"])
    assert tuned < bare / 100 and result["original"]["name"] == "llama + adapter"


def test_memory_holds_one_block_one_batch_and_a_few_logits(compare, made, monkeypatch):
    seen = {"blocks": 0, "batch": 0, "logits": 0}

    def load(self, names, real=StreamedModel.load):
        real(self, names)
        loaded = sum(not block.mlp.up_proj.weight.is_meta for block in self.model.model.layers)
        seen["blocks"] = max(seen["blocks"], loaded)

    def hidden(self, inputs, real=Runner.hidden):
        seen["batch"] = max(seen["batch"], inputs["input_ids"].numel())
        return real(self, inputs)

    def logits(self, rows, real=Runner.logits):
        seen["logits"] = max(seen["logits"], len(rows))
        return real(self, rows)

    monkeypatch.setattr(StreamedModel, "load", load)
    monkeypatch.setattr(Runner, "hidden", hidden)
    monkeypatch.setattr(Runner, "logits", logits)
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 100 * VOCABULARY)
    assert compare(made["int4"], "--tokens", 4000).json["tokens"] == 4000
    assert seen["blocks"] == 1 and seen["batch"] <= 1024 and seen["logits"] == 100


@pytest.fixture
def runs(monkeypatch):
    """The folders of the models whose blocks have run."""
    names = set()

    def watch(self, *arguments, real=Runner.__init__, **options):
        real(self, *arguments, **options)
        for block in self.blocks.values():
            block.register_forward_hook(lambda *_: names.add(self.checkpoint.name.rpartition("/")[2]))

    monkeypatch.setattr(Runner, "__init__", watch)
    return names


def test_a_second_comparison_runs_only_the_new_candidate(compare, made, tokens, runs):
    first = compare(made["int4"], *tokens, answers=3).json
    assert runs == {"llama", "int4"} and not first["original"]["cached"]
    runs.clear()
    second = compare(made["int4"], made["int8"], *tokens, answers=3).json
    assert runs == {"int8"} and second["original"] == first["original"] | {"cached": True}
    assert second["candidates"][0] == first["candidates"][0]


def test_nothing_stale_or_damaged_is_taken_from_the_cache(compare, made, llama, tmp_path, tokens, runs):
    source = tiny.rewrite(llama, tmp_path / "source")
    first = compare(made["int4"], *tokens, against=source).json
    for path in (cache_folder() / "compare").iterdir():
        os.truncate(path, path.stat().st_size - 1)
    assert compare(made["int4"], *tokens, against=source).json == first
    tiny.rewrite(llama, source, {name: 1.5 * weight for name, weight in tiny.tensors(llama).items()})
    assert (
        compare(made["int4"], *tokens, against=source).json["candidates"][0]["kl"]
        > 2 * first["candidates"][0]["kl"]
    )


def test_a_cache_that_cannot_be_written_costs_only_time(compare, made, tokens, monkeypatch, tmp_path):
    expected = compare(made["int4"], *tokens).json
    (tmp_path / "file").touch()
    monkeypatch.setattr("mqtui.checkpoint.identity.cache_folder", lambda: tmp_path / "file")
    assert compare(made["int4"], *tokens).json == expected


def test_the_damaged_layer_is_named_and_its_group_repairs_it(compare, llama, tmp_path, tokens):
    groups = (
        group("linear", "W8A16"),
        group("mlp", format="int3", group_size=128, strategy="group", layers="1"),
    )
    (damaged,) = compare(quantize(llama, tmp_path / "damaged", *groups), *tokens).json["candidates"]
    repair = damaged["repairs"][0]
    assert repair["layers"] == ["1"] and repair["share"] > 0.9 and repair["group"]["select"] == ["mlp"]
    (mended,) = compare(quantize(llama, tmp_path / "mended", *groups, repair["group"]), *tokens).json[
        "candidates"
    ]
    assert mended["kl"] < damaged["kl"] / 20
    assert mended["size_bytes"] - damaged["size_bytes"] == pytest.approx(repair["added_bytes"], rel=0.05)


def test_the_worst_passage_is_at_the_worst_token(compare, made, llama, tokens):
    passage = compare(made["int4"], *tokens).json["candidates"][0]["passages"][0]
    by_token = kl_div(plain(made["int4"]), plain(llama), log_target=True, reduction="none").sum(-1)
    token = torch.cat([row[1:] for row in ROWS])[by_token.argmax()]
    worst = max(passage["pieces"], key=lambda piece: piece["error"] or 0)
    assert worst["text"] == transformers.AutoTokenizer.from_pretrained(llama).decode([token])
    assert worst["error"] == pytest.approx(by_token.max().item(), rel=0.01)


def test_the_answers_are_those_of_plain_transformers(compare, made, llama):
    result = compare(made["int4"], "--tokens", 64, "--prompt", "Hi", answers=6).json
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for folder, model in ((llama, result["original"]), (made["int4"], result["candidates"][0])):
        answer = tiny.load(folder).generate(torch.tensor([tokenizer.encode("Hi")]), max_new_tokens=6)[0, 2:]
        assert model["answers"] == [tokenizer.decode(answer, skip_special_tokens=True)]


def test_a_model_larger_than_memory_is_scored_and_answers_only_when_asked(compare, made, monkeypatch):
    monkeypatch.setattr(placement, "memory_of", lambda _: Memory(0, 0))
    unasked = compare(made["int4"], "--tokens", 64, answers=2)
    assert unasked.json["candidates"][0]["kl"] > 0 and not unasked.json["candidates"][0]["answers"]
    assert "does not fit in memory" in unasked.err
    assert compare(made["int4"], "--tokens", 64, "--prompt", "Hi", answers=2).json["candidates"][0]["answers"]


def test_the_original_comes_from_the_manifest_and_like_names_are_told_apart(cli, llama, tmp_path):
    first = quantize(llama, tmp_path / "a/out", group("mlp", "W8A16"))
    twins = first, shutil.copytree(first, tmp_path / "b/out")
    outcome = cli("compare", *twins, twins[0], "--tokens", 200, "--max-new-tokens", 0)
    assert "Against llama" in outcome.out and "a/out and b/out give the same results" in outcome.out
    named = shutil.copytree(first, tmp_path / "llama-w8")
    assert (
        cli("compare", named, "--tokens", 40, "--max-new-tokens", 0, "--json").json["candidates"][0]["name"]
        == "w8"
    )
    assert json.loads(cli("compare", llama, "--json").out)["problems"][0]["code"] == "no-original"
