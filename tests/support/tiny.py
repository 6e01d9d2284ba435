"""The one maker of tiny random models, which transformers' own classes build, and readers of their files.

`families.py` has their settings. `zoo.py` derives settings for every other family in transformers.
"""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.families import FAMILIES, NARROW, NARROW_FAMILIES, TEXT, VOCABULARY

IDS = torch.arange(4, 36)[None]


def make(model_class, settings, dtype=None):
    """A model whose random weights are the same each time."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return model_class._from_config(model_class.config_class(**settings), dtype=dtype).eval()


def build(family, dtype=torch.bfloat16, **overrides):
    """A model of width 128, which every scheme's groups and blocks divide."""
    class_name, extra = FAMILIES[family]
    settings = TEXT | extra | overrides
    if tower := settings.pop("vision_config", None):
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "vision_config": dict(tower), "tie_word_embeddings": tied}
    model = make(getattr(transformers, class_name), settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide a bias that went astray
            parameter.data.normal_(std=0.02)
    return model.to(dtype)


def save(family, folder, dtype=torch.bfloat16, shard_size="1GB", stacked=False, **overrides):
    """With `stacked`, experts are saved as the stacked tensors that transformers holds in memory."""
    build(family, dtype, **overrides).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not stacked
    )
    save_tokenizer(folder)
    return folder


@torch.no_grad()
def save_narrow(family, folder, dtype=torch.float32, **overrides):
    """A model of width 64 on which calibration matters.

    Its norms are uneven, so that some input channels are far larger than others, as in trained models.
    """
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
    model = make(model_class, NARROW | NARROW_FAMILIES.get(family, {}) | overrides, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            parameter.sub_(0.7)[::16] += 2.5
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


def save_tokenizer(folder):
    """One token for each printable character. It is byte-level BPE, so that a GGUF file can hold it."""
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
        string.printable
    )
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *letters]
    tokens += [f"<{index}>" for index in range(VOCABULARY - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def tensors(folder):
    return {
        name: tensor.clone()
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def config(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(source, folder, weights=None, **config_changes):
    """A single-file copy of a checkpoint, with other tensors or other top-level config keys."""
    weights = tensors(source) if weights is None else weights
    settings = config(source) | config_changes
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous() for name, tensor in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(settings))
    save_tokenizer(folder)
    return folder


def load(folder):
    """Load with stock transformers, insisting on every key, and run once so that weights are decompressed."""
    model_class = getattr(transformers, config(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    logits(model)
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0].float()


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()
