"""Makes checkpoints with either tool and scores them with stock transformers, without importing mqtui."""

import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 32
WINDOW_TOKENS = 512


@dataclass(frozen=True)
class Result:
    kl: float  # nats per token, KL(original ‖ quantized)
    top1: float
    perplexity: float
    size_bytes: int
    elapsed_s: float  # the whole process: imports, loading, quantizing and writing


def run_measured(command, log: Path) -> tuple[float, int]:
    """Run a command to its end; return its wall time in seconds and its peak resident bytes."""
    started = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen([str(part) for part in command], stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed; see {log}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


class Bench:
    """One model and one text: its first half calibrates and its second half evaluates.

    Results are kept in `work`; delete a result's `.json` file to measure it again.
    """

    def __init__(self, model: str, text: Path, work: Path, peer_python: Path | None = None):
        self.source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
        self.peer_python = peer_python
        content = text.read_text(encoding="utf-8")
        digest = hashlib.sha256(content.encode()).hexdigest()[:8]
        self.folder = work.resolve() / f"{model.split('/')[-1]}-{digest}"
        self.folder.mkdir(parents=True, exist_ok=True)
        middle = len(content) // 2
        self.held_out = self._windows(content[middle:])
        # Both tools read token ids, so that they calibrate on exactly the same tokens.
        self.calibration = self.folder / "calibration.jsonl"
        rows = self._windows(content[:middle]).tolist()
        if not self.calibration.exists():
            self.calibration.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        self.calibration_text = self.folder / "calibration.txt"
        if not self.calibration_text.exists():
            self.calibration_text.write_text(content[:middle], encoding="utf-8")

    def _windows(self, text: str) -> torch.Tensor:
        ids = AutoTokenizer.from_pretrained(self.source)(text, verbose=False).input_ids
        stride = len(ids) // WINDOWS
        if stride < WINDOW_TOKENS:
            sys.exit(f"Each half of the text needs {WINDOWS * WINDOW_TOKENS} tokens; one has {len(ids)}.")
        return torch.tensor([ids[row * stride :][:WINDOW_TOKENS] for row in range(WINDOWS)])

    def peer(self, recipe: str) -> Result:
        """Score one of the recipes in accuracy_peer.py."""
        output = self.folder / f"peer-{recipe}"
        if self.peer_python is None and not Path(f"{output}.json").exists():
            sys.exit("Pass --peer-python: an interpreter that has llmcompressor.")
        script = Path(__file__).with_name("accuracy_peer.py")
        return self._measure(
            output, [self.peer_python, script, recipe, self.source, output, self.calibration]
        )

    def ours(self, name: str, preset: str) -> Result:
        """Score `mqtui run` on a preset, given as TOML text. A changed preset is measured again."""
        output = self.folder / f"mqtui-{name}"
        path = Path(f"{output}.toml")
        if not path.exists() or path.read_text() != preset:
            Path(f"{output}.json").unlink(missing_ok=True)
            path.write_text(preset)
        return self._measure(output, self.mqtui_command(path, output))

    def mqtui_command(self, preset: Path, output: Path) -> list:
        options = ["--model", self.source, "--output", output, "--device", "cpu", "--no-smoke"]
        return [sys.executable, "-m", "mqtui", "run", preset, *options]

    def _measure(self, output: Path, command: list) -> Result:
        record = Path(f"{output}.json")
        if not record.exists():
            shutil.rmtree(output, ignore_errors=True)
            elapsed_s, _ = run_measured(command, Path(f"{output}.log"))
            size_bytes = sum(file.stat().st_size for file in output.glob("*.safetensors"))
            record.write_text(json.dumps(asdict(Result(*self.score(output), size_bytes, elapsed_s))))
        return Result(**json.loads(record.read_text()))

    @torch.no_grad()
    def score(self, folder: Path) -> tuple[float, float, float]:
        """KL, top-1 agreement and perplexity of a checkpoint on the held-out windows."""
        original, quantized = _load(self.source), _load(folder)
        kl = agreed = loss = 0.0
        for window in self.held_out:
            expected = original(window[None], use_cache=False).logits[0]
            actual = quantized(window[None], use_cache=False).logits[0]
            targets = torch.nn.functional.pad(window[1:], (0, 1), value=-100)
            # A few positions at a time keep the float32 distributions in the CPU's cache.
            for p, q, target in zip(expected.split(16), actual.split(16), targets.split(16), strict=True):
                p, q = p.float().log_softmax(-1), q.float().log_softmax(-1)
                kl += (p.exp() * (p - q)).sum().item()
                agreed += (p.argmax(-1) == q.argmax(-1)).sum().item()
                loss += torch.nn.functional.nll_loss(q, target, reduction="sum").item()
        tokens = self.held_out.numel()
        return kl / tokens, agreed / tokens, math.exp(loss / (tokens - WINDOWS))


def _load(folder: Path):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    if report["missing_keys"] or report["unexpected_keys"]:
        sys.exit(f"transformers does not load {folder} whole: {report}")
    return model
