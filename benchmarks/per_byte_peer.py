"""llama.cpp's quantization of a Llama model with a BPE tokenizer, decoded again for transformers."""

import json

import gguf
import torch
from held_out import load
from processes import measure
from safetensors.torch import load_file

IMATRIX_WINDOWS = 32


class LlamaCpp:
    def __init__(self, programs, source, calibration_text, work):
        self._programs, self._source, self._text = programs, source, calibration_text
        self._f16, self._imatrix = work / "f16.gguf", work / "imatrix.gguf"
        self._config = json.loads((source / "config.json").read_text())
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])

    def quantize(self, kind):
        """The model with its matrices in this type and all else as it was, their bytes, and the timings."""
        self._convert()
        text = ["-f", self._text, "-c", 512, "--chunks", IMATRIX_WINDOWS, "--no-ppl", "-t", 1]
        timings = self._imatrix.with_name("llama-imatrix.json")
        if not timings.exists():
            program = self._programs / "llama-imatrix"
            timings.write_text(json.dumps(measure([program, "-m", self._f16, "-o", self._imatrix, *text])))
        path = self._f16.with_stem(kind)
        program = self._programs / "llama-quantize"
        last = measure([program, "--imatrix", self._imatrix, self._f16, path, kind, 1])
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
        if self._f16.exists():
            return
        config, writer = self._config, gguf.GGUFWriter(self._f16, "llama")
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        bpe = json.loads((self._source / "tokenizer.json").read_text(encoding="utf-8"))["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
        writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        writer.add_add_bos_token(False)
        for name, weight in load_file(self._source / "model.safetensors").items():
            ordered = weight[self._row_order(name, len(weight))]
            writer.add_tensor(
                self._name(name), (ordered.half() if weight.ndim > 1 else ordered.float()).numpy()
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
