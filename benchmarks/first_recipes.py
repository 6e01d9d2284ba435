"""KL of the bundled int4 + W8A8 recipes on a dense model and a mixture of experts, by `mqtui smoke`.

The dense one is also written by llm-compressor's `model_free_ptq`, and measured in the same way.
"""

import argparse
import json
import subprocess
from pathlib import Path

from processes import MQTUI
from speed import PEER, RECIPES, row

import mqtui

DENSE, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def report(title, output, model, text):
    flags = [
        "--against",
        model,
        "--text",
        text,
        "--text-tokens",
        "16384",
        "--prompt",
        "Why is the sky blue?",
        "--json",
    ]
    smoke = json.loads(subprocess.check_output([*MQTUI, "smoke", output, *flags]))
    figures = f"{smoke['kl']:.3f}", f"{smoke['top1_agreement']:.1%}"
    row(model, title, *figures, smoke["loader"], repr(smoke["generations"][0]["quantized"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("text", type=Path, help="WikiText-2's validation text; its second half is used")
    parser.add_argument("--peer-python", help="an interpreter that has llmcompressor")
    arguments = parser.parse_args()
    work, content = arguments.work, arguments.text.read_text()
    work.mkdir(parents=True, exist_ok=True)
    held_out = work / "held-out.txt"
    held_out.write_text(content[len(content) // 2 :])
    for model, preset in ((DENSE, "mlp-int4-attention-w8a8"), (MOE, "moe-int4-attention-w8a8")):
        mqtui.run(
            mqtui.resolve(mqtui.open_checkpoint(model), mqtui.load_preset(preset)),
            work / preset,
            smoke=False,
            force=True,
        )
        report("mqtui", work / preset, model, held_out)
    if arguments.peer_python:
        source = mqtui.open_checkpoint(DENSE).source.fetch("config.json").parent
        subprocess.run(
            [arguments.peer_python, PEER, source, work / "peer", json.dumps(RECIPES["int4+W8A8"])], check=True
        )
        report("llm-compressor", work / "peer", DENSE, held_out)


if __name__ == "__main__":
    main()
