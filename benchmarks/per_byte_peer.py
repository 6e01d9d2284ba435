"""llama.cpp's quantization of a Llama model, decoded again for transformers."""

import json

import gguf
import torch
from held_out import load
from processes import MQTUI, measure

IMATRIX_WINDOWS = 32


class LlamaCpp:
    def __init__(self, programs, source, calibration_text, work):
        self._programs, self._source, self._text = programs, source, calibration_text
        self._original, self._imatrix = work / "original.gguf", work / "imatrix.gguf"
        self._config = json.loads((source / "config.json").read_text())
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])

    def quantize(self, kind):
        """The model with its matrices in this type and all else as it was, their bytes, and the timings."""
        self._convert()
        text = ["-f", self._text, "-c", 512, "--chunks", IMATRIX_WINDOWS, "--no-ppl", "-t", 1]
        timings = self._imatrix.with_name("llama-imatrix.json")
        if not timings.exists():
            program = self._programs / "llama-imatrix"
            timings.write_text(
                json.dumps(measure([program, "-m", self._original, "-o", self._imatrix, *text]))
            )
        path = self._original.with_stem(kind)
        program = self._programs / "llama-quantize"
        last = measure([program, "--imatrix", self._imatrix, self._original, path, kind, 1])
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        model, size_bytes = load(self._source), 0
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                tensor = stored[self._name(name)]
                decoded = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
                weight.data[self._row_order(name, len(weight))] = decoded.float()
                size_bytes += int(tensor.n_bytes)
        return model, size_bytes, [type(last)(*json.loads(timings.read_text())), last]

    def _name(self, name):
        return self._names.get_name(name, try_suffixes=[".weight"])

    def _row_order(self, name, height):
        """llama.cpp rotates neighbouring dimensions of a head, and transformers its two halves."""
        rows = torch.arange(height)
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return rows
        head = self._config["hidden_size"] // self._config["num_attention_heads"]
        return rows.view(-1, 2, head // 2).transpose(1, 2).flatten()

    def _convert(self):
        if self._original.exists():
            return
        (preset := self._original.with_name("original.toml")).write_text('container = "gguf"\n')
        folder = preset.with_suffix("")
        measure([*MQTUI, "run", preset, "--model", self._source, "--output", folder, "--no-smoke"])
        next(folder.glob("*.gguf")).rename(self._original)
