"""llama.cpp's own programs, from the folder that `MQTUI_LLAMA_CPP` names, and tiny models for them."""

import copy
import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from safetensors.torch import save_file

import mqtui
from mqtui.engine.io.reader import Reader
from mqtui_kernels.reference import ReferenceBackend
from support import tiny
from support.families import FAMILIES, TEXT

FOLDER = os.environ.get("MQTUI_LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(not FOLDER, reason="MQTUI_LLAMA_CPP is not set")

PROMPT = "Pack-my-box,with.five/dozen:liquor;jugs!0123456789"
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.08}
_CLASSES = FAMILIES | {
    "gemma3_text": ("Gemma3ForCausalLM", {"head_dim": 32}),
    "granite": ("GraniteForCausalLM", {}),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", {}),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"vision_config": FAMILIES["gemma3"][1]["vision_config"]},
    ),
    "ministral3": ("Ministral3ForCausalLM", {"head_dim": 32}),
}


def run(program, *arguments):
    """What a program such as `llama-tokenize` prints. If it fails, its log is in the assertion."""
    done = subprocess.run(
        [Path(FOLDER) / program, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def file_in(path):
    """The file itself, or the first of an output's."""
    return min(path.glob("*.gguf")) if path.is_dir() else path


def logits(path, text=PROMPT, context=256):
    """The ids [1, tokens] that llama.cpp makes of the text, and its logits [1, tokens, vocabulary]."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off", "-t", 1, "-c", context)
        run("llama-results", "-m", file_in(path), "-p", text, "-o", f"{folder}/results.gguf", *exact)
        found = {
            own.name: torch.tensor(own.data) for own in gguf.GGUFReader(f"{folder}/results.gguf").tensors
        }
    ids = found["tokens"].long().view(1, -1)
    return ids, found["logits"].view(*ids.shape, -1)


def decoded(path, folder):
    """A GGUF file's model in transformers, in float32, by way of a safetensors copy in this folder."""
    checkpoint = mqtui.open_checkpoint(path)
    reader = Reader(checkpoint, ReferenceBackend())
    weights = {
        tensor.name: reader.weight(module) if len(tensor.shape) == 2 else reader.tensor(tensor.name)
        for module in checkpoint.modules.values()
        for tensor in module.tensors.values()
    }
    folder.mkdir()
    weights = {name: weight.float().contiguous() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"dtype": "float32"}))
    return tiny.load(folder)


def typical_error(found, expected):
    """The median over tokens, which leaves out the few that rounding sends to other experts."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def _class_and_settings(family, overrides):
    class_name, extra = _CLASSES[family]
    settings = TEXT | extra | _WIDE | copy.deepcopy(overrides)
    if tower := settings.pop("vision_config", None):
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "vision_config": dict(tower), "tie_word_embeddings": tied}
    return getattr(transformers, class_name), settings


def config(family, stacked=False, **overrides):
    model_class, settings = _class_and_settings(family, overrides)
    return model_class.config_class(**settings)


@torch.no_grad()
def save(family, folder, dtype=torch.bfloat16, stacked=False, **overrides):
    """A tiny model of width 256, which every type divides. A tensor gone astray shows in its logits."""
    model = tiny.make(*_class_and_settings(family, overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-3, 0)
        elif parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.25)
        else:
            parameter.normal_(std=0.08 if parameter.shape[-1] > 4 else 0.5)
    model.to(dtype).save_pretrained(folder, save_original_format=not stacked)
    tiny.save_tokenizer(folder)
    return folder
