"""Options of `LoraConfig`, layouts of experts and quantized bases, against PEFT's own merge."""

import json
import random
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.adapters import load_adapted, load_base, save_adapter, save_merged, trained
from support.commands import group, messages, plan, quantize
from support.fuzzing import ROUNDS

import mqtui
from mqtui.engine import tasks
from mqtui.engine.transforms import adapter as merging

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BANKS = ["experts.gate_up_proj", "experts.down_proj"]
DENSE = ["llama", "qwen2", "gpt2", "llava", "gemma3", "qwen3_5"]
SPARSE = ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "llama4_text", "deepseek_v3"]
SQUARE = {"intermediate_size": 128}  # then shapes cannot tell which way round an expert's down_proj is


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(merging, "STEP_WEIGHTS", 4096)
    monkeypatch.setattr(tasks, "TASK_BYTES", 50_000)


def merge(source, folder):
    return quantize(source, folder, group(["*"], format="keep"))


def assert_same(found, expected):
    """A matrix product may sum in another order, which now and then moves a merged weight by one step."""
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if tensor.dtype != torch.float32:  # transformers widens some routers, and PEFT merges them so
            assert (tensor != expected[name]).float().mean() <= 0.002, name
        torch.testing.assert_close(tensor, expected[name], rtol=0.01, atol=2e-4, msg=name)


def edit(folder, weights=None, **settings):
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if weights:
        save_file({name: own.contiguous().clone() for name, own in weights(load_file(file)).items()}, file)
    return folder


def draw_options(draw, family):
    """Options that PEFT accepts together. Tied ends get no LoRA here, since PEFT merges that wrongly."""

    def chance(share=0.3):
        return draw.random() < share

    linear = ["c_attn", "c_fc", "c_proj"] if family == "gpt2" else USUAL[: 4 if family in SPARSE else 7]
    linear = ["q_b_proj", "o_proj"] if family == "deepseek_v3" else linear
    some = draw.sample(linear, draw.randint(1, len(linear)))
    options = {"r": draw.choice([2, 4, 8]), "lora_alpha": draw.choice([1, 8, 12.5]), "use_rslora": chance()}
    options |= {"bias": draw.choice(["none", "all", "lora_only"]), "target_modules": some}
    if chance():
        options["rank_pattern"] = {some[0]: 6, r".*\.1\..*down_proj": 2}
        options["alpha_pattern"] = {some[-1]: 3, "experts.down_proj": 20}
    saved = []
    if family in SPARSE:
        way = draw.choice(["parameters", "parameters", "all-linear", "saved"])
        if way == "parameters":
            options["target_parameters"] = draw.sample(BANKS, draw.randint(1, 2))
        elif way == "saved":
            saved += ["experts"]
        elif family != "llama4_text":  # whose router is a linear layer with several outputs
            options["target_modules"] = "all-linear"
    else:
        blocks = peft.BdLoraConfig(target_modules_bd_a=some[:1], target_modules_bd_b=some[1:], nblocks=2)
        variants = [{}, {"use_dora": True}, {"use_dora": True}, {"use_bdlora": blocks}, {"lora_dropout": 0.1}]
        variants += [{"velora_config": {}}, {"monteclora_config": {}}, {"use_qalora": True}]
        variants += [{"init_lora_weights": name} for name in ("gaussian", "orthogonal", "nora", "mica")]
        options |= (variant := draw.choice(variants))
        if variant.keys() <= {"use_dora"} and family in ("llava", "gemma3", "qwen3_5"):
            options["target_modules"] = [*some, "patch_embed.proj", "patch_embedding"]
        elif variant.keys() <= {"use_dora"} and family != "gpt2":
            options["target_modules"] = [*some, *draw.sample(["embed_tokens", "lm_head"], draw.randint(0, 2))]
        elif chance():
            options["layers_to_transform"] = [1]
        if family == "gpt2" and not variant:
            options["lora_bias"] = True
    ends = ["wte"] if family == "gpt2" else ["embed_tokens", "lm_head"]
    if not {*ends} & {*options["target_modules"]}:
        if chance():
            tokens = [127, 3, 64]
            by_name = dict(zip(ends, (tokens, [5]), strict=False))
            options["trainable_token_indices"] = tokens if chance(0.5) else by_name
        elif chance():
            saved += draw.sample(ends, draw.randint(1, len(ends)))
    saved += ["ln_1", "input_layernorm"] if chance() else []
    # With a LoRA on one end, PEFT does not save the other's new rows.
    is_resized = chance() and len({*ends} & {*options["target_modules"]}) != 1
    return options | {"modules_to_save": saved or None, "vocabulary": 136 if is_resized else None}


@pytest.mark.parametrize("seed", range(max(24, ROUNDS // 3)))
def test_drawn_options_merge_as_in_peft(seed, tmp_path):
    draw, family = random.Random(seed), (DENSE + SPARSE)[seed % 12]
    is_stacked = family in SPARSE and seed // 12 % 2 == 1
    sizes = SQUARE if draw.random() < 0.5 else {}
    dtype = draw.choice([torch.bfloat16, torch.float16])
    base = tiny.save(family, tmp_path / "base", dtype, "500KB", is_stacked, **sizes)
    options = draw_options(draw, family)
    adapter = save_adapter(base, tmp_path / "lora", seed, **options)
    expected = load_adapted(base, adapter, options["vocabulary"]).merge_and_unload()
    assert_same(load_base(merge(adapter, tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("family", "is_stacked", "options"),
    [
        ("qwen3_moe", False, {"target_modules": USUAL}),
        ("qwen3_moe", True, {"target_modules": ["gate", *USUAL]}),
        ("gpt_oss", False, {"target_modules": [], "target_parameters": BANKS, "bias": "all"}),
        ("granitemoe", False, {"target_modules": [], "target_parameters": [*BANKS, "router.weight"]}),
    ],
)
def test_experts_are_quantized_as_merged(family, is_stacked, options, tmp_path):
    base = tiny.save(family, tmp_path / "base", stacked=is_stacked)
    adapter, experts = save_adapter(base, tmp_path / "lora", **options), group(["moe"], "W8A16")
    found = tiny.tensors(quantize(adapter, tmp_path / "found", experts))
    merged = save_merged(base, adapter, tmp_path / "merged")
    expected = tiny.tensors(quantize(merged, tmp_path / "expected", experts))
    assert found.keys() == expected.keys()
    assert all((found[name] != expected[name]).float().mean() <= 0.01 for name in found)


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
@pytest.mark.parametrize(("family", "use_dora"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_what_the_initialization_took_from_the_base_is_taken_again(
    initialization, family, use_dora, tmp_path
):
    base = tiny.save(family, tmp_path / "base", torch.float32)
    adapter = save_adapter(base, tmp_path / "lora", init_lora_weights=initialization, use_dora=use_dora)
    expected = load_adapted(base, adapter).merge_and_unload().state_dict()
    found = load_base(merge(adapter, tmp_path / "out")).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def by_expert(tensors):
    """As PEFT saved a LoRA while transformers still had a linear layer for each expert."""
    result = {}
    for name, tensor in tensors.items():
        owner, is_gate_up, factor = re.fullmatch(r"(.*experts)(\.base_layer)?\.(lora_.*)", name).groups()
        for expert in range(4):
            is_down = "lora_A" in factor
            own = tensor.chunk(4)[expert] if is_down else tensor[:, expert::4]
            parts = {"w2": own}
            if is_gate_up:
                parts = dict(zip(("w1", "w3"), (own, own) if is_down else own.chunk(2), strict=True))
            result |= {f"{owner}.{expert}.{leaf}.{factor}": part for leaf, part in parts.items()}
    return {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in result.items()}


def grouped(tensors):
    """As Unsloth ordered the columns of B: expert by expert."""
    return {
        name: tensor.unflatten(1, (-1, 4)).mT.flatten(1) if "lora_B" in name else tensor
        for name, tensor in tensors.items()
    }


def swapped(tensors):
    """As earlier releases of PEFT had it, with A on an expert's outputs."""
    result = {}
    for name, down in ((name, tensor) for name, tensor in tensors.items() if "lora_A" in name):
        up = tensors[up_name := name.replace("lora_A", "lora_B")]
        result[name] = up.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
        result[up_name] = down.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)
    return result


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        (by_expert, {"target_parameters": None}),
        (grouped, {"lora_B_layout": "grouped_by_expert"}),
        (swapped, {}),
    ],
)
def test_other_layouts_of_an_experts_lora_give_the_same_model(weights, settings, is_stacked, tmp_path):
    base = tiny.save("mixtral", tmp_path / "base", torch.float32, stacked=is_stacked, **SQUARE)
    adapter = save_adapter(base, tmp_path / "lora", target_modules=[], target_parameters=BANKS)
    expected = load_adapted(base, adapter).merge_and_unload().state_dict()
    found = load_base(merge(edit(adapter, weights, **settings), tmp_path / "out")).state_dict()
    torch.testing.assert_close(found, expected)
    edit(adapter, lora_B_layout=None, auto_mapping={"unsloth_fixed": True})
    if weights is not by_expert:
        with pytest.raises(mqtui.InputError, match="no lora_B_layout"):
            mqtui.open_checkpoint(adapter)


@pytest.mark.parametrize(
    ("family", "class_name", "options"),
    [
        ("llama", "LlamaForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("qwen2", "Qwen2ForTokenClassification", {"modules_to_save": ["score"]}),
        ("bert", "BertForTokenClassification", {"task_type": "TOKEN_CLS", "target_modules": ["query"]}),
    ],
)
def test_a_classifiers_head_replaces_the_bases(family, class_name, options, tmp_path):
    base = tiny.save(family, tmp_path / "base", tie_word_embeddings=family != "llama")
    tuned = trained(load_base(base, None, class_name, num_labels=3), **{"target_modules": USUAL} | options)
    tuned.save_pretrained(tmp_path / "lora")
    found = tiny.load(merge(tmp_path / "lora", tmp_path / "out"))
    assert type(found).__name__ == class_name
    assert_same(found, tuned.merge_and_unload())


def test_a_multihead_attention_is_merged_and_a_grouped_convolution_refused(tmp_path):
    base = tiny.save("gemma3", tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "lora", target_modules=["head.attention"])
    assert_same(load_base(merge(adapter, tmp_path / "out")), load_adapted(base, adapter).merge_and_unload())
    edit(adapter, peft_version="0.18.1")
    assert_same(load_base(merge(adapter, tmp_path / "old")), load_adapted(base, adapter).merge_and_unload())
    base = tiny.save("qwen3_5_text", tmp_path / "grouped")
    with pytest.raises(mqtui.InputError, match="conv1d, a grouped convolution"):
        mqtui.open_checkpoint(save_adapter(base, tmp_path / "conv", target_modules=["conv1d"], r=256))


def bitsandbytes_copy(source, folder, bits=4):
    """Quantized by bitsandbytes, with a card that names its original. Also returns it decoded."""
    functional = pytest.importorskip("bitsandbytes.functional")
    tensors, decoded = tiny.tensors(source), tiny.tensors(source)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        if bits == 4:
            tensors[name], state = functional.quantize_4bit(
                tensors[name], quant_type="nf4", compress_statistics=True
            )
            tensors |= {f"{name}.{key}": own.clone() for key, own in state.as_dict(packed=True).items()}
            decoded[name] = functional.dequantize_4bit(tensors[name], state)
        else:
            tensors[name], largest, _ = functional.int8_vectorwise_quant(tensors[name].half())
            tensors[name.replace(".weight", ".SCB")] = largest
            decoded[name] = functional.int8_vectorwise_dequant(tensors[name], largest).bfloat16()
    settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True}
    tiny.rewrite(source, folder, tensors, quantization_config=settings)
    (folder / "README.md").write_text("---\nbase_model:\n- org/original\n---\n")
    return folder, tiny.rewrite(source, folder.with_name("decoded"), decoded)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_base_gives_way_only_to_its_true_original(bits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = tiny.save("qwen3_moe", tmp_path / "org" / "original")
    copy, decoded = bitsandbytes_copy(original, tmp_path / f"tiny-bnb-{bits}bit", bits)
    adapter = save_adapter(original, tmp_path / "lora", target_modules=USUAL[1:])
    checkpoint = mqtui.open_checkpoint(edit(adapter, base_model_name_or_path=str(copy)))
    assert checkpoint.source.name == str(original)
    assert [problem.code for problem in checkpoint.file_problems] == ["adapter-original-base"]

    # The card of a fine-tune names a model that differs from it by less than the copy's rounding.
    earlier = {name: own + 5e-4 * torch.randn_like(own) for name, own in tiny.tensors(original).items()}
    tiny.rewrite(original, original, earlier)
    assert "decoded for the merge" in messages(plan(adapter), "warning")
    output = merge(adapter, tmp_path / "out")
    assert "quantization_config" not in tiny.config(output)
    assert_same(tiny.load(output), load_adapted(decoded, adapter).merge_and_unload())


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "W4A16_ASYM"])
def test_any_quantized_base_is_decoded(scheme, llama, tmp_path):
    quantized = quantize(
        llama, tmp_path / "quantized", group(["linear", "embedding"][: 1 + ("W" in scheme)], scheme)
    )
    decoded = quantize(quantized, tmp_path / "decoded", group(["*"], format="bf16"))
    adapter = save_adapter(llama, tmp_path / "lora", target_modules=["up_proj"], use_dora=True)
    found = tiny.load(merge(f"{quantized} + {adapter}", tmp_path / "out"))
    assert_same(found, load_adapted(decoded, adapter).merge_and_unload())
