"""Static scales, streaming, resuming and the bundled presets."""

from contextlib import nullcontext

import pytest
import torch
from support.commands import INT4, execute, make_plan, quantize
from support.predictions import TOKENS, distance, stock
from support.tiny import save_narrow, tensors
from transformers import DynamicCache

from mqtui import load_preset, open_checkpoint, resolve
from mqtui.engine.io.output import Output
from mqtui.engine.model.streamed import StreamedModel
from mqtui.events import Progress
from mqtui.preset.model import Calibration

MIXED = (
    {"select": "attention", "method": "awq", **INT4},
    {"select": "mlp", "method": "gptq", "scheme": "NVFP4"},
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=3)


@pytest.fixture
def known_tokens(tmp_path):
    path = tmp_path / "tokens.jsonl"
    path.write_text("".join(f'{{"input_ids": {row}}}\n' for row in TOKENS.tolist()))
    return {"data": str(path), "samples": len(TOKENS), "sequence_length": TOKENS.shape[1]}


def contents(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


@torch.no_grad()
def test_static_scales_are_the_largest_values_that_stock_transformers_sees(llama, known_tokens, tmp_path):
    groups = {"select": ["attention", "lm_head"], "scheme": "FP8"}, {"select": "mlp", "scheme": "NVFP4"}
    written = tensors(quantize(llama, tmp_path / "output", *groups, kv_cache="fp8", calibration=known_tokens))

    model, expected, cache = stock(llama), {}, DynamicCache()
    for name, module in model.named_modules():

        def record(_, args, name=name):
            amax = float(args[0].abs().max())
            is_nvfp4 = ".mlp." in name
            expected[f"{name}.input_{'global_' * is_nvfp4}scale"] = 2688 / amax if is_nvfp4 else amax / 448

        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(record)
    model(TOKENS, None, None, cache)
    for index, layer in enumerate(cache.layers):
        for scale, x in (("k_scale", layer.keys), ("v_scale", layer.values)):
            expected[f"model.layers.{index}.self_attn.{scale}"] = float(x.abs().max()) / 448
    assert len(expected) == 3 * 9 + 1
    assert {name: float(written[name]) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_an_all_zero_input_gets_finite_positive_scales(tmp_path):
    model = stock(save_narrow("llama", tmp_path / "source"))
    model.model.layers[0].post_attention_layernorm.weight.data.zero_()
    model.save_pretrained(tmp_path / "source")
    for scheme in ("FP8", "NVFP4"):
        output = quantize(
            tmp_path / "source", tmp_path / scheme, {"select": "mlp", "scheme": scheme, "method": "gptq"}
        )
        scales = [
            float(scale) for name, scale in tensors(output).items() if ".input_" in name and "scale" in name
        ]
        assert len(scales) == 6 and all(0 < scale < torch.inf for scale in scales)


def test_awq_keeps_one_global_scale_for_a_fused_set(llama, tmp_path):
    groups = (
        {"select": "mlp", "scheme": "NVFP4"},
        {"select": "*.down_proj", "scheme": "NVFP4", "method": "awq"},
    )
    written = tensors(quantize(llama, tmp_path / "output", *groups))
    for scale in ("weight_global_scale", "input_global_scale"):
        assert (
            written[f"model.layers.1.mlp.gate_proj.{scale}"] == written[f"model.layers.1.mlp.up_proj.{scale}"]
        )


def test_only_one_block_is_in_memory_at_a_time(llama, known_tokens, tmp_path, monkeypatch):
    resident, load = [], StreamedModel.load

    def load_and_look(self, wanted):
        load(self, wanted)
        resident.append([not block.mlp.up_proj.weight.is_meta for block in self.model.model.layers])

    monkeypatch.setattr(StreamedModel, "load", load_and_look)
    quantize(llama, tmp_path / "output", *MIXED, calibration=known_tokens)
    assert [sum(blocks) for blocks in resident] == [0, 1, 1, 1]


@pytest.mark.parametrize("committed", [True, False], ids=["after a commit", "before a commit"])
def test_an_interrupted_run_resumes_at_its_block_with_the_same_bytes(committed, llama, tmp_path, monkeypatch):
    plan, commit = make_plan(llama, *MIXED, kv_cache="fp8"), Output.commit
    execute(plan, tmp_path / "unbroken")

    def interrupt(self, key, record=None):
        if committed or key != "calibration step 1":
            commit(self, key, record)
        if key == "calibration step 1":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "commit", interrupt)
        execute(plan, tmp_path / "resumed")
    events = execute(plan, tmp_path / "resumed")
    progress = [
        event.done for event in events if isinstance(event, Progress) and event.label == "Calibrating"
    ]
    assert progress == ([2, 3] if committed else [1, 2, 3])
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["awq-fp8", "nvfp4-fp8", "w4a16-gptq", "w4a16-imatrix"])
def test_bundled_presets_load_in_stock_transformers_and_beat_plain_rounding(name, tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["linear_attention", "full_attention"] * 3}
    source = save_narrow(
        "qwen3_5_text", tmp_path / "source", torch.bfloat16, initializer_range=0.03, **layers
    )
    changes = {"runtimes": ("transformers",), "calibration": Calibration(samples=16, sequence_length=32)}
    preset = load_preset(name).model_copy(update=changes)
    rounding = tuple(group.model_copy(update={"method": "rtn"}) for group in preset.groups)
    for label, variant in (("calibrated", preset), ("rtn", preset.model_copy(update={"groups": rounding}))):
        execute(resolve(open_checkpoint(source), variant), tmp_path / label)
    calibrated, rtn = (distance(stock(tmp_path / label), stock(source)) for label in ("calibrated", "rtn"))
    assert calibrated < 0.95 * rtn


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_skipping_finished_parts_of_a_block_changes_no_byte(family, known_tokens, tmp_path, monkeypatch):
    plan = make_plan(
        save_narrow(family, tmp_path / "source"),
        {"select": "linear", "method": "gptq", **INT4},
        calibration=known_tokens,
    )
    execute(plan, tmp_path / "shortened")
    monkeypatch.setattr("mqtui.engine.model.step.Step.caching_sublayer", lambda *_: nullcontext())
    execute(plan, tmp_path / "whole")
    assert contents(tmp_path / "shortened") == contents(tmp_path / "whole")
