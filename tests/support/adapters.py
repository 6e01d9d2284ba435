"""Adapters written by PEFT itself, and PEFT's own merge of them."""

import peft
import torch
import transformers

from support import tiny


def load_base(folder, **overrides):
    model_class = getattr(transformers, tiny.config(folder)["architectures"][0])
    return model_class.from_pretrained(folder, dtype="auto", **overrides)


def save_adapter(base, folder, seed=1, vocabulary=None, **settings):
    """As after training: every trainable value has moved."""
    torch.manual_seed(seed)
    model = load_base(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=True if vocabulary else "auto")
    return folder


def load_adapted(base, adapter, vocabulary=None):
    model = load_base(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter)


def save_merged(base, adapter, folder, vocabulary=None):
    load_adapted(base, adapter, vocabulary).merge_and_unload().save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder
