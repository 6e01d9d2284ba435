"""KL of SmolVLM-256M-Instruct in int4 on held-out chats about photographs, by what it was calibrated on.

python images.py WORK PHOTOGRAPHS...

PHOTOGRAPHS are the folders skimage/data and sklearn/datasets/images of scikit-image and scikit-learn. The
model writes the answers itself. Each picture is one tile. Finished steps are kept in WORK.
"""

import argparse
import json
import shutil
from itertools import cycle
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, CompressedTensorsConfig

import mqtui
from mqtui.cli.main import main as command
from mqtui.preset.files import build_preset

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = {
    "calibration": "camera coffee motorcycle_left flower hubble_deep_field text brick gravel moon "
    "clock_motion cell logo",
    "held-out": "astronaut chelsea china coins page rocket horse ihc grass retina",
}
REQUESTS = (
    "Describe this image.",
    "What is shown here? Explain in detail.",
    "Describe the scene and its colours.",
)
TEXT = {"samples": 8, "sequence_length": 256}
# The tower's method and the calibration of each output.
OUTPUTS = {
    "text-mse": ("mse", TEXT),
    "text": ("guided", TEXT),
    "images": ("guided", {"samples": 12, "sequence_length": 160, "data": "calibration.jsonl"}),
}


@torch.no_grad()
def answers(folder, chats, tokens, **options):
    """With stock transformers."""
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer.padding_side = "left"
    texts = processor.apply_chat_template(chats, add_generation_prompt=True)
    images = [[Image.open(chat[0]["content"][0]["path"]).convert("RGB")] for chat in chats]
    inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
    rows = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [text.strip() for text in processor.batch_decode(rows, skip_special_tokens=True)]


def asking(path, request):
    return [
        {"role": "user", "content": [{"type": "image", "path": str(path)}, {"type": "text", "text": request}]}
    ]


def prepare(work, photographs):
    if not (source := work / "source").exists():
        shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]), source)
        settings = json.loads((path := source / "preprocessor_config.json").read_text())
        path.write_text(json.dumps(settings | {"do_image_splitting": False}))
    for name, stems in PICTURES.items():
        if not (path := work / f"{name}.jsonl").exists():
            chats = [
                asking(photographs[stem], request) for stem, request in zip(stems.split(), cycle(REQUESTS))
            ]
            said = ({"role": "assistant", "content": text} for text in answers(source, chats, 96))
            path.write_text(
                "\n".join(json.dumps([*chat, turn]) for chat, turn in zip(chats, said, strict=True))
            )


def make(work, name):
    method, calibration = OUTPUTS[name]
    groups = [
        {"select": select, "format": "int4", "method": own}
        for select, own in (("linear", "guided"), ("vision", method))
    ]
    preset = build_preset({"group": groups, "calibration": calibration}).model_copy(update={"folder": work})
    if not (work / name).exists():
        mqtui.run(mqtui.resolve(mqtui.open_checkpoint(work / "source"), preset), work / name, smoke=False)


def ask(folder, path):
    decoded = CompressedTensorsConfig(dequantize=True)
    print(*answers(folder, [asking(path, "What animal is this?")], 12, quantization_config=decoded))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("photographs", type=Path, nargs="+")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    files = (path.resolve() for folder in arguments.photographs for path in folder.iterdir())
    photographs = {path.stem: path for path in files if path.suffix in (".png", ".jpg")}
    prepare(work, photographs)
    for name in OUTPUTS:
        make(work, name)
    outputs = [str(work / name) for name in OUTPUTS]
    flags = [
        "--against",
        str(work / "source"),
        "--data",
        str(work / "held-out.jsonl"),
        "--max-new-tokens",
        "0",
    ]
    command(["compare", *outputs, *flags])
    ask(work / "images", photographs["chelsea"])


if __name__ == "__main__":
    main()
