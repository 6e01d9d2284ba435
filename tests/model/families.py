"""Tiny models on which calibration matters, and short ways to quantize and run them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mqtui import open_checkpoint, resolve
from mqtui.engine.io.reader import Reader
from mqtui.engine.job import Options, run_job
from mqtui.engine.model.loader import load_model
from mqtui.preset.files import build_preset
from mqtui_kernels.backends import load_backend

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "gemma2": {},
    "olmo2": {},
    "gpt2": {"tie_word_embeddings": True},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"head_dim": 16},
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 96, "num_experts_per_tok": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "moe_intermediate_size": 96,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["moe", "moe"],
    },
}
TOKENS = torch.randint(VOCABULARY, (4, 48), generator=torch.Generator().manual_seed(1))
INT4 = {"scheme": "W4A16", "group_size": 32}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


@torch.no_grad()
def save_model(family, folder, dtype=torch.float32, **settings):
    """Norms are uneven, so that some input channels matter far more than others, as in trained models."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            parameter.sub_(0.7)[::16] += 2.5
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def make_plan(source, *groups, **table):
    table.setdefault("calibration", {"samples": 16, "sequence_length": 32})
    preset = build_preset({"group": list(groups), "runtimes": []} | table)
    return resolve(open_checkpoint(source), preset)


def execute(plan, output, emit=None):
    """Run a plan, and return its events. The reference kernels need no compiling."""
    events = []
    run_job(
        plan, Options(output=output, device="cpu", backend="reference", smoke=False), emit or events.append
    )
    return events


def quantize(source, output, *groups, **table):
    execute(make_plan(source, *groups, **table), output)
    return output


def open_reader(folder):
    return Reader(open_checkpoint(folder), load_backend("reference"))


def ours(folder, **options):
    reader = open_reader(folder)
    return load_model(reader.checkpoint, reader, "cpu", **options)


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def distance(model, original):
    """The typical token's relative error, which a few rerouted tokens do not sway."""
    expected = logits(original)
    return float(((logits(model) - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@torch.no_grad()
def divergence(model, original):
    """The mean KL from the original's predictions, on enough tokens to tell two good methods apart."""
    tokens = torch.randint(VOCABULARY, (64, 32), generator=torch.Generator().manual_seed(2))
    expected, found = (one(tokens).logits.float().log_softmax(-1) for one in (original, model))
    return float((expected.exp() * (expected - found)).sum(-1).mean())
