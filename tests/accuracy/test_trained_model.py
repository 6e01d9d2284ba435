"""The headline accuracy, on a few layers of SmolLM2-135M-Instruct. Random weights are too noisy to show it.

MQTUI_TRAINED_MODEL names the model's folder. `.ci/run` downloads it.
"""

import os
import tomllib
from importlib.resources import files

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mqtui
from mqtui.preset.model import Calibration

pytestmark = [
    pytest.mark.slow,
    pytest.mark.auto,
    pytest.mark.skipif("MQTUI_TRAINED_MODEL" not in os.environ, reason="needs MQTUI_TRAINED_MODEL"),
]

LAYERS = 3
CALIBRATION = Calibration(data="builtin", samples=32, sequence_length=256)
MAX_KL = 0.0100
"""Three seeds gave 0.0090 to 0.0092. Without signed scales the KL is 0.0109, without the error feedback
between rows 0.0139, and with plain GPTQ in place of `guided` 0.0155."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The model's first layers, with its embedding, final norm and head."""
    whole, folder = os.environ["MQTUI_TRAINED_MODEL"], tmp_path_factory.mktemp("trained")
    AutoModelForCausalLM.from_pretrained(whole, num_hidden_layers=LAYERS).save_pretrained(folder)
    AutoTokenizer.from_pretrained(whole).save_pretrained(folder)
    return folder


@torch.no_grad()
def mean_kl(source, output):
    """In nats a token, by plain transformers, on prose and code that calibration never sees."""
    text = tomllib.loads(files("mqtui.comparison").joinpath("default_text.toml").read_text(encoding="utf-8"))
    tokenizer = AutoTokenizer.from_pretrained(source)
    models = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (source, output)]
    divergences = []
    for document in text["prose"] + text["code"]:
        ids = tokenizer(document, return_tensors="pt").input_ids
        expected, found = (model(ids).logits[0].log_softmax(-1) for model in models)
        divergences.append((expected.exp() * (expected - found)).sum(-1))
    return float(torch.cat(divergences).mean())


def test_the_int4_preset_keeps_its_kl(source, tmp_path):
    preset = mqtui.load_preset("int4").model_copy(update={"calibration": CALIBRATION})
    mqtui.run(mqtui.resolve(mqtui.open_checkpoint(source), preset), tmp_path / "int4", smoke=False)
    assert mean_kl(source, tmp_path / "int4") < MAX_KL
