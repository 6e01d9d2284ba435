"""One measure for every tool: KL against the original on held-out prose, code and chat, in fp32.

python benchmarks/held_out.py MODEL TEXT OUTPUT...    # the prose is the text's second half
"""

import argparse
import json
import statistics
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mqtui
from mqtui.engine.io.reader import Reader
from mqtui_kernels.backends import load_backend

WINDOWS, WINDOW_TOKENS = 4, 512
CHATS = Path(__file__).with_name("held_out_chats.jsonl")  # written by a language model


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_output(original, output):
    """transformers reads neither granite's separate experts nor a packed embedding, so mqtui decodes them."""
    source, quantized = mqtui.open_checkpoint(original), mqtui.open_checkpoint(output)
    has_packed_embedding = any(own.kind == "embedding" and own.scheme for own in quantized.modules.values())
    if not (has_packed_embedding or any(module.is_stacked for module in source.modules.values())):
        return load(output)
    reader, weights = Reader(quantized, load_backend("cpu")), {}
    for file in source.shards:
        weights |= load_file(source.source.fetch(file))
    for name, module in quantized.modules.items():
        if module.scheme and source.selectable[name].tied:
            weights[f"{name}.weight"] = reader.weight(module)
        elif module.scheme:
            stored = source.selectable[name]
            target = weights[stored.main_tensor.name]
            if place := stored.slice:
                target = target[place.expert, place.rows.start : place.rows.stop]
            target.copy_(reader.weight(module, dtype=target.dtype))
    config = {key: value for key, value in quantized.config.items() if key != "quantization_config"}
    with tempfile.TemporaryDirectory(dir=Path(output).parent) as dense:
        save_file(weights, Path(dense, "model.safetensors"), {"format": "pt"})
        Path(dense, "config.json").write_text(json.dumps(config))
        return load(dense)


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


if __name__ == "__main__":
    model, text = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8")
    judge = Judge(model, text[len(text) // 2 :])
    for output in sys.argv[3:]:
        print(json.dumps(judge.divergences(load_output(model, output))), flush=True)
