"""A fitted GGUF file against llama-quantize's of the same size, both judged by llama.cpp.

    python benchmarks/gguf_accuracy.py results wikitext2-valid.txt --llama-cpp llama/bin [--mixes Q4_K_M]

llama-quantize gets an importance matrix from prose and code, and mqtui gets no text. The case `kl` scores
both on held-out answers, prose and code, and `speed` runs llama-bench on both. Every step leaves its result
in the folder, which is for one model; delete a file to make it again.
"""

import argparse
import difflib
import inspect
import json
import pydoc
import re
import statistics
import subprocess
import tarfile
import textwrap
from pathlib import Path

from huggingface_hub import hf_hub_download
from processes import MQTUI
from tokenizers import Tokenizer

MIXES = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")
CHATS = Path(__file__).with_name("held_out_chats.jsonl")  # written by a language model
CONTEXT, IMPORTANCE_CONTEXT, IMPORTANCE_CHUNKS = 256, 512, 32
_WINDOWS, _CHAT_WINDOWS = 17, 4
_BATCHES = ("-b", 1024, "-ub", 1024)  # llama.cpp decodes every weight once for each
_SPEED_ROUNDS = 3
_KL = re.compile(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)")


class Bench:
    def __init__(self, arguments):
        self.work, self.model, self.programs = arguments.work, arguments.model, arguments.llama_cpp
        self.prose, self.chunks, self.threads = arguments.text, arguments.chunks, arguments.threads
        self.fit_flags = ["--samples", arguments.samples] if arguments.samples else []
        self.work.mkdir(parents=True, exist_ok=True)

    def run(self, program, *arguments):
        command = [*(MQTUI if program == "mqtui" else [self.programs / program]), *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
        return done

    def made(self, name, make):
        """The file, which `make` writes if it is not there. It gets its name only when it is whole."""
        if not (path := self.work / name).exists():
            make(unfinished := path.with_name(f"unfinished-{name}"))
            unfinished.rename(path)
        return path

    def text(self, name):
        """Windows of prose and code in turn, so that any number of chunks has both."""
        local = Path(self.model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(
            str(local if local.exists() else hf_hub_download(self.model, local.name))
        )

        def windows(text, length, count=_WINDOWS):
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            return [tokenizer.decode(ids[at * (len(ids) // count) :][:length]) for at in range(count)]

        def mixed(prose, modules, length):
            code = "".join(Path(module.__file__).read_text(encoding="utf-8") for module in modules)
            pairs = zip(windows(prose, length), windows(code, length), strict=True)
            return "".join(map("".join, pairs))

        prose = self.prose.read_text(encoding="utf-8")
        if name == "importance.txt":
            text = mixed(prose[: len(prose) // 2], (difflib, tarfile, inspect, pydoc), IMPORTANCE_CONTEXT)
        else:
            chats = map(json.loads, CHATS.read_text(encoding="utf-8").splitlines())
            turns = "\n\n".join(turn["content"] for chat in chats for turn in chat["messages"])
            text = "".join(windows(turns, CONTEXT, _CHAT_WINDOWS))
            text += mixed(prose[len(prose) // 2 :], (argparse, statistics, textwrap), CONTEXT)
        return self.made(name, lambda path: path.write_text(text, encoding="utf-8"))

    def quantized(self, preset):
        """The file that a preset gives."""
        if not (folder := preset.with_suffix("")).exists():
            self.run("mqtui", "run", preset, "--model", self.model, "--output", folder, "--no-smoke")
        (path,) = folder.glob("*.gguf")
        return path

    def original(self):
        def convert(path):
            (preset := self.work / "original.toml").write_text('container = "gguf"\n')
            path.hardlink_to(self.quantized(preset))

        return self.made("original.gguf", convert)

    def theirs(self, mix):
        def weigh(path):
            text = "-f", self.text("importance.txt"), "-c", IMPORTANCE_CONTEXT, "--chunks", IMPORTANCE_CHUNKS
            flags = *text, "--no-ppl", *_BATCHES, "-t", self.threads
            self.run("llama-imatrix", "-m", self.original(), "-o", path, *flags)

        def quantize(path):
            importance = self.made("imatrix.gguf", weigh)
            self.run("llama-quantize", "--imatrix", importance, self.original(), path, mix, self.threads)

        return self.made(f"{mix}.gguf", quantize)

    def ours(self, mix):
        def fit(path):
            flags = "--size", self.theirs(mix).stat().st_size, "--effort", "best", *self.fit_flags
            self.run("mqtui", "fit", self.model, "--container", "gguf", *flags, "--save", path)

        return self.quantized(self.made(f"fit-{mix}.toml", fit))

    def kl(self, name, model):
        """Nats a token and their standard error. llama-perplexity scores the second half of each chunk."""
        flags = "-c", CONTEXT, *_BATCHES, "-t", self.threads, "--kl-divergence-base"

        def predict(path):
            text = "-f", self.text("held-out.txt"), "--chunks", self.chunks
            self.run("llama-perplexity", "-m", self.original(), *text, *flags, path)

        def score(path):
            logits = self.made("base.kld", predict)
            done = self.run("llama-perplexity", "-m", model, *flags, logits, "--kl-divergence")
            if not _KL.search(log := done.stderr + done.stdout):
                raise SystemExit("llama-perplexity ended before it had printed all its log. Run this again.")
            path.write_text(log, encoding="utf-8")

        found = _KL.search(self.made(f"{name}.log", score).read_text(encoding="utf-8"))
        return float(found[1]), float(found[2])

    def speeds(self, models):
        """For each file, tokens a second on a prompt and in generation. The files take turns."""
        flags = "-p", 256, "-n", 16, "-r", 1, "-t", self.threads, "-o", "json"
        rounds = [
            [json.loads(self.run("llama-bench", "-m", model, *flags).stdout) for model in models]
            for _ in range(_SPEED_ROUNDS)
        ]
        return [
            [max(run["avg_ts"] for run in test) for test in zip(*runs, strict=True)]
            for runs in zip(*rounds, strict=True)
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("text", type=Path, help="prose: its first half calibrates, its second is held out")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--mixes", nargs="+", default=MIXES, help="as llama-quantize names them")
    parser.add_argument("--cases", nargs="+", choices=("kl", "speed"), default=["kl"])
    parser.add_argument("--chunks", type=int, default=36, help=f"of {CONTEXT} held-out tokens")
    parser.add_argument("--samples", type=int, help="rows of mqtui's own text")
    parser.add_argument("--threads", type=int, default=1, help="of llama.cpp")
    arguments = parser.parse_args()
    bench = Bench(arguments)
    for mix in arguments.mixes:
        files = {mix: bench.theirs(mix), f"fit-{mix}": bench.ours(mix)}
        if "kl" in arguments.cases:
            kls = {name: bench.kl(name, path) for name, path in files.items()}
            for name, (kl, error) in kls.items():
                size = f"{files[name].stat().st_size:,} bytes"
                print(f"{name}: {size}, KL {kl:.4f} ± {error:.4f}, {kl / kls[mix][0]:.2f} times", flush=True)
        if "speed" in arguments.cases:
            for name, (prompt, generation) in zip(files, bench.speeds([*files.values()]), strict=True):
                print(f"{name}: {prompt:.1f} tokens/s on a prompt, {generation:.2f} generating", flush=True)


if __name__ == "__main__":
    main()
