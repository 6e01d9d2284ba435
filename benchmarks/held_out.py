"""One measure for every tool: KL against the original on held-out prose, code and chat, in fp32."""

import argparse
import json
import statistics
import textwrap
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, WINDOW_TOKENS = 4, 512
CHATS = Path(__file__).with_name("held_out_chats.jsonl")  # written by a language model


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


class Judge:
    def __init__(self, source, prose):
        tokenizer = AutoTokenizer.from_pretrained(source)
        code = "".join(Path(module.__file__).read_text() for module in (argparse, statistics, textwrap))
        chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
        rendered = tokenizer.apply_chat_template(chats, tokenize=False)
        self.rows = {
            "prose": _windows(tokenizer, prose),
            "code": _windows(tokenizer, code),
            "chat": tokenizer(rendered, add_special_tokens=False).input_ids,
        }
        original = load(source)
        self._expected = {kind: [_predict(original, row) for row in rows] for kind, rows in self.rows.items()}

    def divergences(self, model):
        """Nats a token for each kind of text, and the mean of the three."""
        found = {}
        for kind, rows in self.rows.items():
            pairs = zip(self._expected[kind], (_predict(model, row) for row in rows), strict=True)
            found[kind] = sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / sum(map(len, rows))
        return found | {"mean": statistics.mean(found.values())}


def _windows(tokenizer, text):
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return [ids[index * (len(ids) // WINDOWS) :][:WINDOW_TOKENS] for index in range(WINDOWS)]


@torch.no_grad()
def _predict(model, row):
    return model(torch.tensor([row]), use_cache=False).logits[0].log_softmax(-1)
