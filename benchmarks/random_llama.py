"""Write a Llama with random weights: python random_llama.py FOLDER JSON, which changes the 8B's config."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import twins
from support.tiny import byte_tokenizer


def main(folder, changes):
    torch.manual_seed(0)
    config = twins.LLAMA_8B | changes
    twins.write_decoder(folder, config)
    for file, shapes in twins.decoder_shards(config).items():
        tensors = {name: torch.empty(shape, dtype=torch.bfloat16) for name, (_, shape) in shapes.items()}
        for tensor in tensors.values():
            tensor.normal_(tensor.ndim == 1, 0.02)
        save_file(tensors, folder / file, {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
