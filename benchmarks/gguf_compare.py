"""Does `mqtui compare` give GGUF files the KL that `llama-perplexity --kl-divergence` gives them?

python benchmarks/gguf_compare.py model-F16.gguf model-Q4_K_M.gguf --text held-out.txt

llama.cpp's programs must be on PATH. llama-perplexity cuts the text into windows and scores the second
half of each, so its tokens and positions are handed to the comparison in place of mqtui's own sample.
"""

import argparse
import re
import struct
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from mqtui import open_checkpoint
from mqtui.engine.evaluation.corpus import Chunker, Corpus, Sample
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.events import discard
from mqtui.jobs.compare import CompareRequest


def perplexity(model, base, threads, *flags):
    words = ["llama-perplexity", "-m", model, "--kl-divergence-base", base, "-t", threads, *flags]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout


def windows(base, original):
    """The logits come after the windows' length, the vocabulary's size, the windows' count and their ids."""
    with base.open("rb") as stream:
        _, length, _, count = struct.unpack("<8s3i", stream.read(20))
        rows = [list(row) for row in struct.iter_unpack(f"<{length}i", stream.read(4 * length * count))]
    start = load_tokenizer(open_checkpoint(original))("")["input_ids"][:1]  # BOS replaces each first token
    scored = range(length // 2 + 1, length)
    return Corpus(["windows"], [Sample("text", "", [start + row[len(start) :]], scored) for row in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--batch", type=int, default=1024, help="from 32 on, a build with BLAS does not round activations"
    )
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        base, sizes = Path(folder, "base.kld"), ("-c", given.context, "-b", 1024, "-ub")
        perplexity(
            given.original, base, given.threads, *sizes, 1024, "-f", given.text, "--chunks", given.windows
        )
        logs = [
            perplexity(file, base, given.threads, *sizes, given.batch, "--kl-divergence")
            for file in given.files
        ]
        corpus = windows(base, given.original)
    with patch.object(Chunker, "corpus", return_value=corpus):
        request = CompareRequest(candidates=given.files, against=given.original, max_new_tokens=0)
        comparison = request.run(discard)
    print(f"{comparison.tokens:,} tokens\n\n| File | mqtui | llama-perplexity | Ratio |\n|---|--:|--:|--:|")
    for candidate, log in zip(comparison.candidates, logs, strict=True):
        theirs = float(re.search(r"Mean\s+KLD:\s+(\S+)", log)[1])
        print(f"| {candidate.name} | {candidate.kl:.4f} | {theirs:.4f} | {candidate.kl / theirs:.3f} |")


if __name__ == "__main__":
    main()
