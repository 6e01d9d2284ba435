"""Load a narrow model of `tiny.py` with our loader or with transformers, and compare its predictions."""

import torch
import transformers

from mqtui import open_checkpoint
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.runner import Runner
from mqtui_kernels.backends import load_backend
from support.families import BYTE_VOCABULARY
from support.tiny import logits

TOKENS = torch.randint(BYTE_VOCABULARY, (4, 48), generator=torch.Generator().manual_seed(1))


def open_reader(folder):
    return Reader(open_checkpoint(folder), load_backend("cpu"))


def ours(folder, packed=None, trust_remote_code=False):
    return Runner(open_reader(folder), trust_remote_code).load_all(packed)


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def distance(model, original):
    """The typical token's relative error, which a few rerouted tokens do not sway."""
    expected = logits(original, TOKENS)
    return float(((logits(model, TOKENS) - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@torch.no_grad()
def divergence(model, original):
    """The mean KL from the original's predictions, on enough tokens to tell two good methods apart."""
    tokens = torch.randint(BYTE_VOCABULARY, (64, 32), generator=torch.Generator().manual_seed(2))
    expected, found = (one(tokens).logits.float().log_softmax(-1) for one in (original, model))
    return float((expected.exp() * (expected - found)).sum(-1).mean())
