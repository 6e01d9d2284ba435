"""Adapters written by PEFT itself, and PEFT's own merge of them."""

import peft
import torch
import transformers

from support import tiny


def load_base(folder, vocabulary=None, class_name=None, **overrides):
    model_class = getattr(transformers, class_name or tiny.config(folder)["architectures"][0])
    model = model_class.from_pretrained(folder, dtype="auto", **overrides)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def trained(model, seed=1, **settings):
    """As after training: every trainable value has moved."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def save_adapter(base, folder, seed=1, vocabulary=None, **settings):
    torch.manual_seed(seed)
    model = trained(load_base(base, vocabulary), seed, **settings)
    model.save_pretrained(folder, save_embedding_layers=True if vocabulary else "auto")
    return folder


def load_adapted(base, adapter, vocabulary=None):
    return peft.PeftModel.from_pretrained(load_base(base, vocabulary), adapter)


def save_merged(base, adapter, folder, vocabulary=None):
    load_adapted(base, adapter, vocabulary).merge_and_unload().save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder
