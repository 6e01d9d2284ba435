"""How to use a checkpoint: a command that serves it, and a Python snippet. Every front end shows this one."""

import json
import re
from collections.abc import Sequence
from math import prod
from pathlib import PurePath
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.tasks import Task, has_chat_template, task_of
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.containers.gguf.contents import contents_of
from mqtui.errors import Problem
from mqtui.formats.ggml import GGUF
from mqtui.formats.tensors import tensor_bytes
from mqtui.plan.plan import Plan
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.gpus import memory_text
from mqtui.runtimes.llama_cpp import LLAMA_CPP, server_command
from mqtui.runtimes.ollama import MODELFILE, modelfile
from mqtui.runtimes.serving.assessment import assess
from mqtui.runtimes.serving.command import serve_command
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.serving.speculative import with_draft
from mqtui.runtimes.sglang import launch_command
from mqtui.runtimes.verdicts import Verdict, judge_stored
from mqtui.text import shell_text, size_text

_LONGEST_TAG = 80
_GENERATORS = ("text-generation", "image-text-to-text")
_CALLED_IN_PARTS = ("sentence-similarity", "text2text-generation", "automatic-speech-recognition")
"""transformers decodes the weights when the whole model is first called, which these never do."""
_ENDPOINTS: dict[Task, str] = {
    "automatic-speech-recognition": "/v1/audio/transcriptions",
    "sentence-similarity": "/v1/embeddings",
    "feature-extraction": "/v1/embeddings",
    "text-classification": "/classify",
    "token-classification": "/pooling",
}
_CHAT_INPUTS: dict[Task, str] = {
    "text-generation": '[{"role": "user", "content": "Hello!"}]',
    "image-text-to-text": 'text=[{"role": "user", "content": [{"type": "text", "text": "Hello!"}]}]',
}


class Speculative(NamedTuple):
    """vLLM's command with speculative decoding by the MTP head."""

    serving: Serving
    command: str | None
    """It is None if the draft model does not fit."""
    text: str
    """What it costs, to precede the command or to stand in its place."""


class Usage(NamedTuple):
    runtime: str | None
    """The runtime that `command` starts."""
    command: str | None
    """For a POSIX shell. It is None if no server loads the model."""
    endpoint: str | None
    """The path at which that server answers for this kind of model."""
    python: str | None
    """It is None if transformers does not load the model."""
    python_note: str | None
    """A sentence on the memory that the model takes in transformers, if that is more than its files."""
    problems: tuple[Problem, ...]
    """The errors and warnings for that runtime, on the preset's GPU."""
    server: str
    """The command of the server that the memory figures are for, even if that does not load the model."""
    ollama: str | None = None
    """The commands that import a GGUF file into Ollama and chat with it, if it has a Modelfile."""
    speculative: Speculative | None = None
    """It is there if the command starts vLLM, and vLLM's draft model loads."""


def planned_serving(plan: Plan) -> Serving:
    return plan.serving or assess(plan.checkpoint, plan.inventory, Serve())


def planned_usage(plan: Plan, name: str) -> Usage:
    """`name` is the output's path or Hub id."""
    serving = planned_serving(plan)
    if plan.preset.container == GGUF:
        file = PurePath(name, plan.shards[0].file)
        return _gguf_usage(["--model", str(file)], plan.checkpoint, serving, plan.verdicts, file)
    return _usage(name, None, plan.checkpoint, serving, plan.verdicts, plan.preset.runtimes)


def runtime_files(plan: Plan) -> dict[str, str]:
    """The files beside the weights that the commands of `planned_usage` read."""
    if plan.preset.container != GGUF:
        return {}
    keys = contents_of(plan.checkpoint).vocabulary.keys
    return {MODELFILE: modelfile(plan.shards[0].file, keys, planned_serving(plan).context)}


def stored_usage(checkpoint: Checkpoint, preset: Preset, revision: str | None = None) -> Usage:
    """The preset gives the GPU and the runtimes."""
    serving, verdicts = judge_stored(checkpoint, preset.serve or Serve())
    source = checkpoint.source
    if checkpoint.container != GGUF:
        return _usage(source.name, revision, checkpoint, serving, verdicts, preset.runtimes)
    first = checkpoint.shards[0]
    if not source.repo:
        file = source.fetch(first)
        imported = file if file.with_name(MODELFILE).is_file() else None
        return _gguf_usage(["--model", str(file)], checkpoint, serving, verdicts, imported)
    model = ["--hf-repo", source.repo, "--hf-file", first]
    if revision:  # those two flags take none
        from huggingface_hub import hf_hub_url

        model = ["--model-url", hf_hub_url(source.repo, first, revision=revision)]
    return _gguf_usage(model, checkpoint, serving, verdicts, None)


def _gguf_usage(
    model: list[str],
    checkpoint: Checkpoint,
    serving: Serving,
    verdicts: dict[str, Verdict],
    imported: PurePath | None,
) -> Usage:
    """`imported` is the file, if a Modelfile lies beside it."""
    command, ollama = server_command(model, serving), None
    if imported:
        tag = re.sub(r"[^a-z\d_.]+", "-", imported.stem.lower())[-_LONGEST_TAG:].strip("-.")
        create = ["ollama", "create", tag, "-f", str(imported.with_name(MODELFILE))]
        ollama = f"{shell_text(create)} && {shell_text(['ollama', 'run', tag])}"
    endpoint = "/v1/chat/completions" if has_chat_template(checkpoint) else "/v1/completions"
    problems = _problems(serving, verdicts[LLAMA_CPP.name])
    return Usage(LLAMA_CPP.name, command, endpoint, None, None, problems, command, ollama)


def _problems(serving: Serving, verdict: Verdict) -> tuple[Problem, ...]:
    problems = (*(serving.problems if serving.gpu else ()), *verdict.problems(True))
    return tuple(problem for problem in problems if problem.severity != "note")


def _usage(
    name: str,
    revision: str | None,
    checkpoint: Checkpoint,
    serving: Serving,
    verdicts: dict[str, Verdict],
    wanted: Sequence[str],
) -> Usage:
    """The server is one that the preset names if that can be, and else one that is known to load it."""
    task = task_of(checkpoint)
    is_chat = task in _GENERATORS and has_chat_template(checkpoint)
    name = f"./{name}" if name.startswith("-") else name
    commands = {"vllm": serve_command(name, serving, revision)}
    if task in _GENERATORS:
        commands["sglang"] = launch_command(name, serving.inventory, serving.target, revision)
    if is_chat:
        commands["transformers"] = shell_text(
            ["transformers", "serve", name + f"@{revision}" * bool(revision)]
        )
    usable = {own for own, verdict in verdicts.items() if verdict.status in ("loads", "unknown")}
    runtime = min(
        (own for own in commands if own in usable and task != "text2text-generation"),
        key=lambda own: (own not in wanted, verdicts[own].status != "loads"),
        default=None,
    )
    endpoint = _ENDPOINTS.get(task, "/v1/chat/completions" if is_chat else "/v1/completions")
    is_compressed = bool(serving.inventory.quantized) and not serving.inventory.matching.declared.is_foreign
    # Decoding the weights on loading avoids what makes transformers refuse a quantized encoder-decoder.
    is_avoided = is_compressed and task in _CALLED_IN_PARTS and verdicts["transformers"].status == "refuses"
    has_snippet = "transformers" in usable or is_avoided
    # `generate` calls a vision tower before the model itself, whose first call would decode the weights.
    has_packed_tower = any(own.scheme and own.module.role == "vision" for own in serving.inventory.weights)
    decodes = is_compressed and (task in _CALLED_IN_PARTS or has_packed_tower)
    python = _python(name, revision, task, is_chat, decodes) if has_snippet else None
    draft = verdicts["vllm"].draft if runtime == "vllm" else None
    drafting = with_draft(checkpoint, serving) if draft and draft.status == "loads" else None
    offer = _speculative(serving, drafting, serve_command(name, drafting, revision)) if drafting else None
    return Usage(
        runtime,
        runtime and commands[runtime],
        runtime and endpoint,
        python,
        _growth(checkpoint, serving.inventory) if python and is_compressed else None,
        _problems(serving, verdicts[runtime or "vllm"]),
        commands["vllm"],
        speculative=offer,
    )


def _speculative(plain: Serving, drafting: Serving, command: str) -> Speculative:
    if drafting.fits is False:
        missing = memory_text(-(drafting.free_bytes or 0))
        text = f"Speculative decoding with the MTP head would need {missing} more, with {drafting.load}."
        return Speculative(drafting, None, text)
    added = memory_text((drafting.weights_bytes or 0) - (plain.weights_bytes or 0))
    cost = f"adds {added} of weights{' on each GPU' * (plain.target.gpus > 1)}"
    cost += f" and fits with {drafting.load}" if drafting.fits else " and a larger KV cache"
    return Speculative(
        drafting, command, f"To serve it with speculative decoding by its MTP head, which {cost}:"
    )


def _growth(checkpoint: Checkpoint, inventory: Inventory) -> str:
    weights = sum(prod(own.module.shape) * len(own.modules) for own in inventory.modules if own.tensors)
    size = size_text(tensor_bytes(checkpoint.float_dtype, [weights]))
    return f"transformers decodes the weights when the model first runs, so there it grows to about {size}."


def _python(name: str, revision: str | None, task: Task, is_chat: bool, decodes: bool) -> str:
    model = json.dumps(name) if name.isascii() else ascii(name)
    model += f", revision={json.dumps(revision)}" * bool(revision)
    imports, setup, keyword = [], [], "**" if task == "text2text-generation" else "model_kwargs="
    if decodes:
        imports = ["from transformers import CompressedTensorsConfig"]
        setup = ['options = {"quantization_config": CompressedTensorsConfig(dequantize=True)}']
    arguments = model + f", {keyword}options" * bool(setup)
    if task == "sentence-similarity":
        first = "from sentence_transformers import SentenceTransformer"
        lines = [f"model = SentenceTransformer({arguments})", 'print(model.encode(["Hello!"]))']
    elif task == "text2text-generation":  # transformers has no pipeline for it
        first = "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer"
        lines = [
            f"model = AutoModelForSeq2SeqLM.from_pretrained({arguments})",
            f"tokenizer = AutoTokenizer.from_pretrained({model})",
            'inputs = tokenizer("Hello!", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0]))",
        ]
    else:
        first = "from transformers import pipeline" + "  # needs Pillow too" * (task == "image-text-to-text")
        lines = [f'model = pipeline("{task}", {arguments})', f"print(model({_inputs(task, is_chat)}))"]
    return "\n".join([first, *imports, "", *setup, *lines])


def _inputs(task: Task, is_chat: bool) -> str:
    if task not in _GENERATORS:
        return '"speech.wav"' if task == "automatic-speech-recognition" else '"Hello!"'
    prompt = 'text="Once upon a time"' if task == "image-text-to-text" else '"Once upon a time"'
    return f"{_CHAT_INPUTS[task] if is_chat else prompt}, max_new_tokens=64"
