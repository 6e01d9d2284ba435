"""Check that a checkpoint generates, and rate its quality against its original."""

import argparse

from mqtui.cli.console import print_json, print_line, progress_display
from mqtui.comparison.wording import smoke_phrases
from mqtui.preset.model import expand
from mqtui.verification.figures import SmokeResult
from mqtui.verification.quality import KL_MEANING

QUALITY_STYLES = {"near-lossless": "green", "good": "green", "degraded": "yellow", "broken": "red"}
SOURCE_HELP = "a Hub id or URL, a folder, or a .safetensors or .gguf file (on the Hub: ORG/NAME/FILE.gguf)"
BACKENDS = ("auto", "cuda", "cpu", "triton", "numba", "reference", "torch")


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:0,cuda:1, all or mps; default: a GPU if any"
    )
    parser.add_argument(
        "--backend",
        default="auto",
        type=str.lower,
        choices=BACKENDS,
        help="the kernels; default: the device's fastest",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the model"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument(
        "--against", metavar="SOURCE", help="the original; default: its source, if that is on this machine"
    )
    parser.add_argument("--prompt", action="append", dest="prompts", metavar="TEXT", help="may be repeated")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the longest answer; default: 32")
    parser.add_argument("--max-kl", type=float, metavar="KL", help="exit 1 if KL is above this; default: 0.5")
    parser.add_argument(
        "--text",
        type=expand,
        metavar="FILE",
        help="measure perplexity, KL and agreement on this file or folder of text or chats",
    )
    parser.add_argument(
        "--text-tokens", type=int, default=4096, metavar="N", help="how many tokens of it; default: 4096"
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from mqtui.jobs.smoke import SmokeRequest

    with progress_display() as emit:
        result = SmokeRequest.model_validate(vars(arguments)).run(emit)
    if arguments.json:
        print_json(result.model_dump())
    else:
        print_smoke(result)
    return 0


def print_smoke(result: SmokeResult) -> None:
    if result.skipped:
        print_line(f"Smoke test skipped: {result.skipped}.")
        print()
        return
    for generation in result.generations:
        print_line(generation.prompt, "bold")
        for side, answer in generation.answers.items():
            for number, line in enumerate(answer.split("\n")):
                print_line(f"  {'' if number else side:<9}  {line}")
    figures = smoke_phrases(result)
    if result.perplexity:
        original = f" (original {result.original_perplexity:.2f})" if result.original_perplexity else ""
        figures.append(f"perplexity {result.perplexity:.2f}{original}")
    measured = f"{', '.join(figures)} on {result.tokens:,} tokens; " if figures else ""
    if result.generations:
        print()
    print_line(f"{measured}loader: {result.loader}")
    if result.picture and result.picture.kl is not None:
        print_line(f"KL {result.picture.kl:.4f} on {result.picture.tokens} tokens about a picture")
    if result.quality:
        print_line(result.assessment, f"bold {QUALITY_STYLES[result.quality]}")
    if result.kl is not None:
        print_line(KL_MEANING, "dim")
    if result.next_step:
        print_line(result.next_step, "bold")
    print()
