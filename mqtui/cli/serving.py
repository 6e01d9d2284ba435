"""The flags that say where a model must run, and the answer, for the commands that share them."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import replace

from mqtui.cli.console import print_line
from mqtui.containers.registry import CONTAINERS
from mqtui.errors import InputError
from mqtui.jobs.recommend import aimed
from mqtui.plan.usage import Usage
from mqtui.preset.files import build_preset
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.gpus import RAM, memory_text
from mqtui.runtimes.serving.figures import Serving
from mqtui.text import counted


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    target = parser.add_argument_group("where it must run, as in a preset's [serve]")
    target.add_argument(
        "--container",
        type=str.lower,
        choices=CONTAINERS,
        help="gguf is for llama.cpp, Ollama and LM Studio; default: compressed-tensors, for vLLM",
    )
    device = target.add_mutually_exclusive_group()
    device.add_argument("--gpu", help="a card such as 4090 or H100, a size such as 24GB, or auto")
    device.add_argument(
        "--memory", metavar="SIZE", help="a laptop's or a Mac's RAM, such as 16GB, or auto; it implies gguf"
    )
    target.add_argument("--gpus", metavar="N", help="the tensor parallel size; default: 1")
    target.add_argument(
        "--context", metavar="TOKENS", help="such as 32k; default: the longest that fits, or 8k for gguf"
    )
    target.add_argument("--sequences", metavar="N", help="that must fit at the full context; default: 1")


def add_runtimes_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtimes",
        action="extend",
        nargs="+",
        default=[],
        metavar="RUNTIME",
        help="those that must load it; default: vllm, or llama.cpp for gguf",
    )


def comma_separated(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(part for word in words for part in word.split(",") if part.strip())


def targeted(preset: Preset, arguments: argparse.Namespace, schemes: Iterable[str] = ()) -> Preset:
    """The preset with the flags that say where it must run. `schemes` are others that the user named."""
    update: dict[str, object] = {"serve": _chosen_target(arguments, preset.serve)}
    if given := vars(arguments).get("runtimes"):  # an empty name asks for no runtime
        runtimes = [name.strip() for name in comma_separated(given)]
        update["runtimes"] = build_preset({"runtimes": runtimes}, "--runtimes").runtimes
    return aimed(preset.model_copy(update=update), arguments.container, schemes)


def _chosen_target(arguments: argparse.Namespace, base: Serve | None) -> Serve | None:
    """The flags, over a preset's own table."""
    flags = {key: value for key in Serve.model_fields if (value := getattr(arguments, key)) is not None}
    if arguments.memory is not None:
        unit = "GB" * bool(re.fullmatch(r"[0-9]{1,3}", arguments.memory))
        flags["gpu"] = f"{arguments.memory}{unit} {RAM}"
    try:
        given = build_preset({"serve": flags}, "").serve
    except InputError as error:
        raise InputError.of(
            replace(problem, cause=problem.cause.replace("serve.", "--", 1).replace(" = ", " ", 1))
            for problem in error.problems
        ) from None
    assert given
    return (base or given).model_copy(update=given.model_dump(exclude_unset=True)) if flags else base


def serving_lines(serving: Serving | None) -> list[str]:
    if serving is None or serving.weights_bytes is None:
        return []
    answer = {True: "Fits", False: "Does not fit", None: "On"}[serving.fits]
    where = f"{answer} {serving.where}" if serving.gpu else f"On {counted(serving.target.gpus, 'GPU')}"
    cache = "unknown" if serving.kv_bytes is None else memory_text(serving.kv_bytes)
    parts = [
        f"weights {memory_text(serving.weights_bytes)}",
        f"{'FP8 ' * serving.is_fp8_cache}KV cache {cache}",
    ]
    if serving.reserve_bytes:
        parts.append(f"reserve {memory_text(serving.reserve_bytes)}")
    if serving.free_bytes is not None:
        parts.append(f"{memory_text(abs(serving.free_bytes))} {'free' if serving.fits else 'missing'}")
    memory = serving.memory_name[0].upper() + serving.memory_name[1:]
    lines = [f"{where} with {serving.load}", f"{memory}: {', '.join(parts)}"]
    if serving.max_context:
        own = " (the model's limit)" if serving.max_context == serving.model_context else ""
        lines.append(f"Longest context that fits: {counted(serving.max_context, 'token')}{own}")
    return lines


def print_serving(serving: Serving | None) -> None:
    style = {True: "bold green", False: "bold red", None: "bold"}[serving.fits if serving else None]
    for number, line in enumerate(serving_lines(serving)):
        print_line(line, "" if number else style)


def print_usage(usage: Usage) -> None:
    """The command comes last, and alone on its line, to be copied."""
    if any(problem.code == "does-not-fit" for problem in usage.problems):
        return
    if usage.python_note:
        print_line(usage.python_note, "dim")
    if usage.ollama:
        print_line("To chat with it in Ollama:", "dim")
        print(usage.ollama)
    if usage.speculative:
        print_line(usage.speculative.text, "dim")
        if usage.speculative.command:
            print(usage.speculative.command)
    if usage.command:
        print_line(f"To serve it at {usage.endpoint}:", "dim")
        print(usage.command)
    elif usage.python:
        print_line("To use it in Python:", "dim")
        print(usage.python)
