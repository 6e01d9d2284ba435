"""Makes checkpoints with either tool and scores them with stock transformers."""

import hashlib
import json
import math
import shutil
import sys
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from processes import MQTUI, measure
from transformers import AutoModelForCausalLM, AutoTokenizer

from mqtui.engine.model.products import fast_products

WINDOWS = 32
WINDOW_TOKENS = 512


@dataclass(frozen=True)
class Result:
    kl: float  # nats per token, KL(original ‖ quantized)
    top1: float
    perplexity: float
    size_bytes: int
    cpu_s: float  # of the whole process: imports, loading, quantizing and writing


class Bench:
    """One model and one text: its first half calibrates and its second half evaluates.

    Results are kept in `work`; delete a result's `.json` file to measure it again.
    """

    def __init__(self, model: str, text: Path, work: Path, peer_python: Path | None, scored_windows: int):
        self.source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
        self.peer_python = peer_python
        content = text.read_text(encoding="utf-8")
        digest = hashlib.sha256(content.encode()).hexdigest()[:8]
        self.folder = work.resolve() / f"{model.split('/')[-1]}-{digest}-{scored_windows}"
        self.folder.mkdir(parents=True, exist_ok=True)
        middle = len(content) // 2
        self.held_out = self._windows(content[middle:], scored_windows)
        # Both tools read token ids, so that they calibrate on exactly the same tokens.
        self.calibration = self.folder / "calibration.jsonl"
        rows = self._windows(content[:middle], WINDOWS).tolist()
        if not self.calibration.exists():
            self.calibration.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        self.calibration_text = self.folder / "calibration.txt"
        if not self.calibration_text.exists():
            self.calibration_text.write_text(content[:middle], encoding="utf-8")

    def _windows(self, text: str, count: int) -> torch.Tensor:
        ids = AutoTokenizer.from_pretrained(self.source)(text, verbose=False).input_ids
        stride = len(ids) // count
        if stride < WINDOW_TOKENS:
            sys.exit(f"Each half of the text needs {count * WINDOW_TOKENS} tokens; one has {len(ids)}.")
        return torch.tensor([ids[row * stride :][:WINDOW_TOKENS] for row in range(count)])

    def peer(self, recipe: str) -> Result:
        """Score one of the recipes in accuracy_peer.py."""
        output = self.folder / f"peer-{recipe}"
        if self.peer_python is None and not Path(f"{output}.json").exists():
            sys.exit("Pass --peer-python: an interpreter that has llmcompressor.")
        script = Path(__file__).with_name("accuracy_peer.py")
        return self._measure(
            output, [self.peer_python, script, recipe, self.source, output, self.calibration]
        )

    def ours(self, name: str, preset: str, ranks: int = 1) -> Result:
        """Score `mqtui run` on a preset, given as TOML text. A changed preset is measured again."""
        output = self.folder / f"mqtui-{name}"
        path = Path(f"{output}.toml")
        if not path.exists() or path.read_text() != preset:
            Path(f"{output}.json").unlink(missing_ok=True)
            path.write_text(preset)
        return self._measure(output, self.mqtui_command(path, output, ranks))

    def mqtui_command(self, preset: Path, output: Path, ranks: int = 1) -> list:
        options = ["--model", self.source, "--output", output, "--device", "cpu", "--no-smoke"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        return [*MQTUI[:-2], *(torchrun if ranks > 1 else []), *MQTUI[-2:], "run", preset, *options]

    def _measure(self, output: Path, command: list) -> Result:
        record = Path(f"{output}.json")
        if not record.exists():
            shutil.rmtree(output, ignore_errors=True)
            cpu_s = measure(command).cpu_s
            size_bytes = sum(file.stat().st_size for file in output.glob("*.safetensors"))
            record.write_text(json.dumps(asdict(Result(*self.score(output), size_bytes, cpu_s))))
        return Result(**json.loads(record.read_text()))

    @cached_property
    def _original_logits(self) -> list[torch.Tensor]:
        return list(_logits(self.source, self.held_out))

    def score(self, folder: Path) -> tuple[float, float, float]:
        """KL, top-1 agreement and perplexity of a checkpoint on the held-out windows."""
        both = zip(self._original_logits, _logits(folder, self.held_out), strict=True)
        kl = agreed = loss = 0.0
        for window, (expected, actual) in zip(self.held_out, both, strict=True):
            targets = torch.nn.functional.pad(window[1:], (0, 1), value=-100)
            # A few positions at a time keep the float32 distributions in the CPU's cache.
            for p, q, target in zip(expected.split(16), actual.split(16), targets.split(16), strict=True):
                p, q = p.float().log_softmax(-1), q.float().log_softmax(-1)
                kl += (p.exp() * (p - q)).sum().item()
                agreed += (p.argmax(-1) == q.argmax(-1)).sum().item()
                loss += torch.nn.functional.nll_loss(q, target, reduction="sum").item()
        tokens = self.held_out.numel()
        return kl / tokens, agreed / tokens, math.exp(loss / (tokens - len(self.held_out)))


@torch.no_grad()
def _logits(folder: Path, windows: torch.Tensor):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"] or report["unexpected_keys"]:
        sys.exit(f"transformers does not load {folder} whole: {report}")
    for window in windows:
        with fast_products(model.device, model.dtype):
            logits = model(window[None], use_cache=False).logits[0]
        yield logits


def add_arguments(parser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="its halves calibrate and evaluate")
    parser.add_argument("--work", type=Path, required=True, help="keeps checkpoints and results between runs")
    parser.add_argument("--peer-python", type=Path, help="an interpreter that has llmcompressor")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} held-out tokens to score")
