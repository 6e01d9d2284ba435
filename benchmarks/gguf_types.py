"""How long llama.cpp takes over each ggml type, on one block of Llama 3 8B's shape.

    python benchmarks/gguf_types.py --llama-cpp llama/bin [--threads 1]

Use a build for this CPU. conda-forge's has no AVX, and all types are alike in it.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from processes import LLAMA_8B

TYPES = ("Q4_K", "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "BF16")
_WIDTH, _TOKENS = 4096, 32


def write(path, ggml_type):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(LLAMA_8B["mlp.up_proj"][0])
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_TOKENS)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    shapes = {names.get_name(f"model.layers.0.{name}"): shape for name, shape in LLAMA_8B.items()}
    for name, shape in (shapes | {"token_embd": (_TOKENS, _WIDTH)}).items():
        data = np.full(gguf.quant_shape_to_byte_shape(shape, ggml_type), 0x11, np.uint8)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=ggml_type)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--threads", default="1")
    arguments = parser.parse_args()
    # Without --embeddings, the last block's MLP would see only a prompt's last token.
    flags = "-p", "64", "-n", "16", "-r", "3", "--embeddings", "1", "-t", arguments.threads, "-o", "json"
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in TYPES:
            write(path := Path(folder, "block.gguf"), gguf.GGMLQuantizationType[name])
            command = arguments.llama_cpp / "llama-bench", "-m", path, *flags
            runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            times[name] = np.array([min(run["samples_ns"]) for run in runs])
            prompt, generation = times[name] / times["Q4_K"]
            print(
                f"{name}: {prompt:.2f} times Q4_K's time on a prompt, {generation:.2f} generating", flush=True
            )


if __name__ == "__main__":
    main()
