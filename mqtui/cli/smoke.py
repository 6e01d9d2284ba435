"""Generate with a checkpoint, and compare it with its original."""

import argparse
from typing import Any

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.cli.console import print_json, print_line, progress_display
from mqtui.errors import InputError
from mqtui.preset.files import build_preset
from mqtui.preset.model import expand
from mqtui.verification.manifest import recorded_source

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
    parser.add_argument("source", metavar="SOURCE", help="a Hub id or URL, or a folder")
    parser.add_argument(
        "--against", metavar="SOURCE", help="the original; default: the manifest's, if it is at hand"
    )
    parser.add_argument("--prompt", action="append", dest="prompts", metavar="TEXT", help="may be repeated")
    parser.add_argument("--max-new-tokens", type=int, metavar="N")
    parser.add_argument("--max-kl", type=float, metavar="KL", help="fail above this; default: 1.0")
    parser.add_argument(
        "--text", metavar="FILE", help="measure perplexity, KL and agreement on this .txt file"
    )
    parser.add_argument(
        "--text-tokens", type=int, default=4096, metavar="N", help="how much of it; default: 4096"
    )
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    given = {key: getattr(arguments, key) for key in ("prompts", "max_new_tokens", "max_kl")}
    settings = build_preset(
        {"smoke": {key: value for key, value in given.items() if value is not None}}, "flags"
    ).smoke
    if arguments.text_tokens < 2:
        raise InputError("--text-tokens is too small. Give 2 or more.")
    checkpoint = open_checkpoint(arguments.source)
    original = open_checkpoint(arguments.against) if arguments.against else recorded_source(checkpoint)

    from mqtui.engine.evaluation.smoke import TextSample, require_loadable, smoke_test
    from mqtui.engine.hardware.devices import choose_hardware

    require_loadable(checkpoint, original)
    text = TextSample(expand(arguments.text), arguments.text_tokens) if arguments.text else None
    with progress_display() as emit:
        hardware = choose_hardware(arguments.device, arguments.backend, emit)
        result = smoke_test(checkpoint, original, settings, hardware, emit, text, arguments.trust_remote_code)
    if arguments.json:
        print_json(result)
    else:
        print_smoke(result)
    return 0


def print_smoke(result: dict[str, Any]) -> None:
    if result["skipped"]:
        print_line(f"Smoke test skipped: {result['skipped']}.\n")
        return
    for generation in result["generations"]:
        print_line(generation["prompt"], "bold")
        for side in ("original", "quantized"):
            if generation[side] is not None:
                print_line(f"  {side:<9}  " + generation[side].strip().replace("\n", "\n" + " " * 13))
    figures = []
    if result["kl"] is not None:
        figures += [f"KL {result['kl']:.4f}", f"top-1 agreement {result['top1_agreement']:.1%}"]
    if result["perplexity"]:
        original = f" (original {result['original_perplexity']:.2f})" if result["original_perplexity"] else ""
        figures.append(f"perplexity {result['perplexity']:.2f}{original}")
    measured = f"{', '.join(figures)} on {result['tokens']:,} tokens; " if figures else ""
    print_line(f"\n{measured}loader: {result['loader']}\n")
