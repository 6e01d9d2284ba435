"""The measurements behind the quality bands: ever fewer bits without calibration, and what each step costs.

python benchmarks/bands.py FOLDER MODEL [STEP...]

MODEL is a chat model or an embedder. A step is bits and a group size, as in 4g32, or 4g0 for one scale a row.
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import mqtui
from mqtui.engine.evaluation.corpus import Chunker
from mqtui.engine.evaluation.task_type import task_type_of
from mqtui.engine.model.processor import Processor
from mqtui.preset.files import build_preset

STEPS = ("8g32", "6g32", "5g32", "4g32", "4g0", "3g32", "2g32")
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo",
    "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Greece": "Athens", "Poland": "Warsaw",
    "Canada": "Ottawa", "Cuba": "Havana", "Iran": "Tehran", "Sweden": "Stockholm", "Austria": "Vienna",
    "Ireland": "Dublin", "Thailand": "Bangkok", "Portugal": "Lisbon", "Hungary": "Budapest",
    "Finland": "Helsinki", "Chile": "Santiago", "Ghana": "Accra", "Nepal": "Kathmandu", "Latvia": "Riga",
    "Germany": "Berlin", "Russia": "Moscow", "China": "Beijing", "Turkey": "Ankara", "Iraq": "Baghdad",
    "Denmark": "Copenhagen", "Belgium": "Brussels", "Romania": "Bucharest", "Bulgaria": "Sofia",
    "Serbia": "Belgrade", "Croatia": "Zagreb", "Estonia": "Tallinn", "Morocco": "Rabat", "Senegal": "Dakar",
    "Uganda": "Kampala", "Nigeria": "Abuja", "Vietnam": "Hanoi", "Pakistan": "Islamabad", "Jordan": "Amman",
    "Lebanon": "Beirut", "Venezuela": "Caracas", "Ecuador": "Quito", "Uruguay": "Montevideo",
    "Australia": "Canberra", "Iceland": "Reykjav", "Mongolia": "Ulaanbaatar",
}  # fmt: skip


def quantized(model, folder, step):
    """The output's folder, and its smoke test."""
    bits, size = map(int, step.split("g"))
    group = {"select": "linear", "format": f"int{bits}", "activation_bits": 16, "method": "mse"}
    group |= {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    table = {"group": [group | {"signed_scales": False}], "runtimes": [], "smoke": {"max_kl": math.inf}}
    output = folder / f"{Path(model).name}-{step}"
    return output, mqtui.run(mqtui.resolve(mqtui.open_checkpoint(model), build_preset(table)), output)[
        "smoke"
    ]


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


def generator(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    print("original:", capitals_known(model, tokenizer))
    return lambda output, own: (
        f"top-1 {own['top1']:.1%}, perplexity {own['perplexity'] / own['original_perplexity'] - 1:+.1%}, "
        f"{capitals_known(output, tokenizer)}; {own['answers']}"
    )


def similarities(source, samples):
    """Of each text to each other one, as a search would rank them."""
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    vectors = torch.stack([model(torch.tensor(sample.rows))[0][0].mean(0) for sample in samples])
    vectors = torch.nn.functional.normalize(vectors)
    return (vectors @ vectors.T)[~torch.eye(len(samples), dtype=torch.bool)].reshape(len(samples), -1)


def embedder(model):
    chunker = Chunker(
        Processor(mqtui.open_checkpoint(model), AutoTokenizer.from_pretrained(model)), "embedder", print
    )
    samples = chunker.corpus([], None).samples
    before = similarities(model, samples)

    def describe(output, _):
        after = similarities(output, samples)
        swapped = (before[:, :, None] > before[:, None]) != (after[:, :, None] > after[:, None])
        in_order = 1 - swapped.sum() / (before.numel() * (before.shape[1] - 1))
        same_nearest = (before.argmax(1) == after.argmax(1)).float().mean()
        return f"pairs in order {in_order:.1%}, same nearest text {same_nearest:.0%}"

    return describe


def figures_text(own):
    if own["kl"] is None:
        return f"{own['quality']}, cosine {own['cosine']:.5f}"
    return f"{own['quality']}, KL {own['kl']:.4f} ({own['kl_low']:.4f} to {own['kl_high']:.4f})"


@torch.no_grad()
def main(folder, model, *steps):
    describe = (generator if task_type_of(mqtui.open_checkpoint(model)) == "generator" else embedder)(model)
    for step in steps or STEPS:
        output, smoke = quantized(model, Path(folder).absolute(), step)
        (own,) = mqtui.compare(output)["candidates"]
        print(
            f"{step}: {figures_text(own)}; smoke test {figures_text(smoke)}; {describe(output, own)}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
