"""KL against the bytes of the decoder's matrices, for mqtui and its peers. The embedding is left alone.

    python benchmarks/per_byte.py results wikitext2-valid.txt --llama-cpp DIR [--cases gptq Q4_K_M]

A case is a method (int4 in groups of 32, with `+signed` for signed scales), `autoround` or `llm-compressor`
at that scheme, one of llama.cpp's types, `recipe` (that scheme, with attention in int8), or `fit:CASE`, a fit
to that case's bytes. mqtui calibrates on its own text, and the others on the first half of the given one.
Results are kept in the folder; delete a case's .json to measure it again.
"""

import argparse
import json
import sys
from functools import cached_property
from pathlib import Path

import tomli_w
from held_out import Judge, load, load_output
from huggingface_hub import snapshot_download
from processes import MQTUI, measure
from transformers import AutoTokenizer

import mqtui
from mqtui.fit.options import EFFORTS
from mqtui.preset.selectors import ROLES

TYPES = ("IQ4_XS", "Q4_K_M", "Q5_K_M")
SCRIPTS = {"autoround": "per_byte_autoround.py", "llm-compressor": "accuracy_peer.py"}
METHODS = ("guided+signed", "gptq", "imatrix", "mse")
CASES = (*(case for kind in TYPES for case in (kind, f"fit:{kind}")), *SCRIPTS, *METHODS)


class Bench:
    def __init__(self, arguments):
        self.source = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"]))
        self.work, self.programs = arguments.work / Path(arguments.model).name, arguments.llama_cpp
        self.peer_python, self.effort = arguments.peer_python, arguments.effort
        self.text = {"samples": arguments.samples} if arguments.samples else {}
        self.work.mkdir(parents=True, exist_ok=True)
        text = arguments.text.read_text(encoding="utf-8")
        self.calibration, self.prose = self.work / "calibration.txt", text[len(text) // 2 :]
        self.calibration.write_text(text[: len(text) // 2], encoding="utf-8")

    @cached_property
    def judge(self):
        return Judge(self.source, self.prose)

    def result(self, case):
        record = self.work / f"{case}.json"
        if not record.exists():
            make = self.llama_cpp if case in TYPES else self.scripted if case in SCRIPTS else self.ours
            model, size_bytes, timings = make(case)
            cost = {"cpu_s": sum(timing.cpu_s for timing in timings)}
            record.write_text(json.dumps({"size_bytes": size_bytes} | self.judge.divergences(model) | cost))
        return json.loads(record.read_text())

    def scripted(self, peer):
        """Both store 4 bits a weight and a 16-bit scale for 32."""
        ids = AutoTokenizer.from_pretrained(self.source)(self.calibration.read_text("utf-8"), verbose=False)
        stride, rows, output = len(ids.input_ids) // 32, self.work / "calibration.jsonl", self.work / peer
        windows = ({"input_ids": ids.input_ids[row * stride :][:512]} for row in range(32))
        rows.write_text("".join(json.dumps(window) + "\n" for window in windows))
        script = Path(__file__).with_name(SCRIPTS[peer])
        command = [sys.executable, script] if peer == "autoround" else [self.peer_python, script, "gptq"]
        timing = measure([*command, self.source, output, rows])
        return load(output), _matrix_bytes(mqtui.open_checkpoint(self.source)) * 4.5 / 16, [timing]

    def llama_cpp(self, kind):
        from per_byte_peer import LlamaCpp  # needs the gguf package

        return LlamaCpp(self.programs, self.source, self.calibration, self.work).quantize(kind)

    def ours(self, case):
        preset, output, timings = self.work / f"{case}.toml", self.work / case, []
        int4 = {"select": "linear", "scheme": "W4A16", "group_size": 32}
        if case.startswith("fit:"):
            source = mqtui.open_checkpoint(self.source)
            budget = self.result(case.removeprefix("fit:"))["size_bytes"] - _matrix_bytes(source)
            settings = {"exclude": ["embedding", "lm_head"], "calibration": self.text}
            (base := self.work / "base.toml").write_text(tomli_w.dumps(settings))
            flags = ["--effort", self.effort, "--base", base, "--save", preset, "--force"]
            rival = self.work / case.removeprefix("fit:")  # our own outputs give their exact size
            size_bytes = (
                mqtui.open_checkpoint(rival).size_bytes if rival.is_dir() else source.size_bytes + budget
            )
            timings.append(measure([*MQTUI, "fit", self.source, "--size", size_bytes, *flags]))
        elif case == "recipe":  # rounded as a fit of this effort is
            effort = EFFORTS[self.effort]
            int8 = {"select": "attention", "format": "int8", "activation_bits": 16, "strategy": "channel"}
            groups = [group | {"method": effort.method} for group in (int4, int8)]
            text = {"samples": 32, "sequence_length": 128} if self.effort == "quick" else {}
            text |= self.text
            preset.write_text(tomli_w.dumps({"version": 2, "group": groups, "calibration": text}))
        else:
            method, _, signed = case.partition("+")
            preset.write_text(
                tomli_w.dumps({"group": [int4 | {"method": method, "signed_scales": bool(signed)}]})
            )
        flags = ["--model", self.source, "--output", output, "--no-smoke", "--force"]
        timings.append(measure([*MQTUI, "run", preset, *flags]))
        return load_output(self.source, output), _matrix_bytes(mqtui.open_checkpoint(output)), timings


def _matrix_bytes(checkpoint):
    return sum(module.size_bytes for module in checkpoint.modules.values() if module.role in ROLES["linear"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("text", type=Path, help="prose: its first half calibrates, its second is held out")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-imatrix and llama-quantize")
    parser.add_argument("--peer-python", type=Path, help="an interpreter that has llmcompressor")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--effort", choices=EFFORTS, default="best", help="of the fits")
    parser.add_argument("--samples", type=int, help="rows of text for the fits and the recipe")
    parser.add_argument("--plot", type=Path, help="draw the cases into this file; needs matplotlib")
    arguments = parser.parse_args()
    bench = Bench(arguments)
    print("| Case | Matrices | KL | Prose | Code | Chat | CPU time |", "|---" * 7 + "|", sep="\n")
    for case in arguments.cases:
        result = bench.result(case)
        cells = [f"{result['size_bytes'] / 1e6:.1f} MB"]
        cells += [f"{result[kind]:.3g}" for kind in ("mean", "prose", "code", "chat")]
        cells += [f"{result['cpu_s']:.0f} s"]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
    if arguments.plot:
        from per_byte_plot import draw

        curves = {
            "llama.cpp": TYPES,
            f"mqtui fit --effort {arguments.effort}": [f"fit:{kind}" for kind in TYPES],
        }
        draw(arguments.plot, {case: bench.result(case) for case in arguments.cases}, curves)


if __name__ == "__main__":
    main()
