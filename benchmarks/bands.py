"""The measurements behind the quality bands: ever fewer bits without calibration, and what each step costs.

python benchmarks/bands.py FOLDER [generator] [embedder]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import mqtui
from mqtui.engine.evaluation.corpus import Chunker
from mqtui.preset.files import build_preset

GENERATOR, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
LADDER = [(8, 32), (6, 32), (5, 32), (4, 32), (4, 64), (3, 32), (2, 32)]
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo",
    "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Greece": "Athens", "Poland": "Warsaw",
    "Canada": "Ottawa", "Cuba": "Havana", "Iran": "Tehran", "Sweden": "Stockholm", "Austria": "Vienna",
    "Ireland": "Dublin", "Thailand": "Bangkok", "Portugal": "Lisbon", "Hungary": "Budapest",
    "Finland": "Helsinki", "Chile": "Santiago", "Ghana": "Accra", "Nepal": "Kathmandu", "Latvia": "Riga",
}  # fmt: skip


def ladder(model, folder):
    """Each step's name and folder."""
    for bits, size in LADDER:
        group = {"select": "linear", "format": f"int{bits}", "activation_bits": 16, "method": "mse"}
        group |= {"strategy": "group", "group_size": size, "signed_scales": False}
        preset = build_preset({"group": [group], "runtimes": []})
        output = folder / f"{Path(model).name}-int{bits}-g{size}"
        mqtui.run(mqtui.resolve(mqtui.open_checkpoint(model), preset), output, smoke=False)
        yield f"int{bits} g{size}", output


def samples_of(model, task_type):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer, Chunker(mqtui.open_checkpoint(model), tokenizer, task_type, print).corpus(
        [], None
    ).samples


def capitals_known(source, tokenizer):
    chats = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in CAPITALS]
    tokenizer.padding_side = "left"
    asked = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    rows = model.generate(**asked, max_new_tokens=14, do_sample=False)[:, asked["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(rows, skip_special_tokens=True)
    right = sum(city in answer for city, answer in zip(CAPITALS.values(), answers, strict=True))
    return f"{right} of {len(CAPITALS)} capitals"


def generator(folder):
    tokenizer, steps = AutoTokenizer.from_pretrained(GENERATOR), dict(ladder(GENERATOR, folder))
    print("original:", capitals_known(GENERATOR, tokenizer))
    for (name, output), own in zip(steps.items(), mqtui.compare(*steps.values())["candidates"], strict=True):
        print(
            f"{name}: {own['quality']}, KL {own['kl']:.4f} ({own['kl_low']:.4f} to {own['kl_high']:.4f}), "
            f"top-1 {own['top1']:.1%}, perplexity {own['perplexity'] / own['original_perplexity'] - 1:+.1%}, "
            f"{capitals_known(output, tokenizer)}; {own['answers']}",
            flush=True,
        )


def similarities(source, samples):
    """Of each text to each other one, as a search would rank them."""
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    vectors = torch.stack([model(torch.tensor(sample.rows))[0][0].mean(0) for sample in samples])
    vectors = torch.nn.functional.normalize(vectors)
    return (vectors @ vectors.T)[~torch.eye(len(samples), dtype=torch.bool)].reshape(len(samples), -1)


def embedder(folder):
    (_, samples), steps = samples_of(EMBEDDER, "embedder"), dict(ladder(EMBEDDER, folder))
    before = similarities(EMBEDDER, samples)
    for (name, output), own in zip(steps.items(), mqtui.compare(*steps.values())["candidates"], strict=True):
        after = similarities(output, samples)
        swapped = (before[:, :, None] > before[:, None]) != (after[:, :, None] > after[:, None])
        in_order = 1 - swapped.sum() / (before.numel() * (before.shape[1] - 1))
        print(
            f"{name}: {own['quality']}, cosine {own['cosine']:.5f}, pairs in order {in_order:.1%}, "
            f"same nearest text {(before.argmax(1) == after.argmax(1)).float().mean():.0%}",
            flush=True,
        )


@torch.no_grad()
def main(folder, *parts):
    for part in (generator, embedder):
        if part.__name__ in parts or not parts:
            part(Path(folder).absolute())


if __name__ == "__main__":
    main(*sys.argv[1:])
