"""Which files of a source hold its weights."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from mqtui.checkpoint.headers import MAX_TENSORS, ShardError, TensorInfo, parse_header
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.text import names_text

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
MANIFEST = "mqtui-manifest.json"
PRESET_AS_RUN = "mqtui.toml"
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
MAX_JSON_BYTES = 500_000_000

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def read_json(source: Source, file: str) -> dict[str, Any]:
    """A JSON object of the source; empty if the file does not exist."""
    if file not in source.files:
        return {}
    if source.files[file] > MAX_JSON_BYTES:
        raise InputError(
            f"{file} in {source.name} is over the limit of {MAX_JSON_BYTES:,} bytes. Replace it."
        )
    try:
        content = json.loads(source.fetch(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} in {source.name} is not JSON ({error}). Repair or download it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} in {source.name} is not a JSON object. Repair or download it.")
    return content


def read_tensors(source: Source) -> tuple[dict[str, TensorInfo], list[Problem]]:
    """Every tensor that can be read, and what is wrong with the files."""
    index = read_json(source, INDEX)
    listed = index.get("weight_map", {})
    if INDEX in source.files and not (
        listed and isinstance(listed, dict) and all(isinstance(file, str) for file in listed.values())
    ):
        raise InputError(f"{INDEX} in {source.name} has no usable weight_map. Download it again.")
    if len(listed) > MAX_TENSORS:
        raise _too_many(source)
    shards, problems = _choose_shards(source, set(listed.values()))
    tensors: dict[str, TensorInfo] = {}
    repeated = []
    with ThreadPoolExecutor(16 if source.revision else 1) as pool:
        for found in pool.map(lambda file: _read_shard(source, file), shards):
            if isinstance(found, Problem):
                problems.append(found)
                continue
            repeated += [tensor.name for tensor in found if tensor.name in tensors]
            tensors.update((tensor.name, tensor) for tensor in found)
            if len(tensors) > MAX_TENSORS:
                raise _too_many(source)
    if repeated:
        message = f"More than one file holds {names_text(repeated, 3)}. Remove the stale file."
        problems.append(Problem("error", message))
    if listed:
        problems += _check_index(index, tensors, source)
    return tensors, problems


def _too_many(source: Source) -> InputError:
    return InputError(f"{source.name} is over the limit of {MAX_TENSORS:,} tensors. Check its index.")


def _choose_shards(source: Source, listed: set[str]) -> tuple[list[str], list[Problem]]:
    present = {file for file in source.files if file.endswith(".safetensors") and "/" not in file}
    if listed:
        shards = listed | {file for file in present if "mtp" in file}
    else:
        shards = {file for file in present if not file.startswith(("consolidated", "adapter"))} or present
        for file in list(shards):
            if found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", file):
                numbers = range(1, int(found[2]) + 1)
                shards |= {f"{found[1]}-{number:05}-of-{found[2]}.safetensors" for number in numbers}
    if not shards:
        raise InputError(f"{source.name} {_why_no_weights(source)}")
    problems = [
        Problem("error", f"{file} is not in the index, yet loaders read it instead. Remove the stale one.")
        if file == SINGLE_SHARD
        else Problem("note", f"{file} is not one of the checkpoint's shards and is left out.")
        for file in sorted(present - shards)
    ]
    return sorted(shards), problems


def _why_no_weights(source: Source) -> str:
    if any(file.endswith(".gguf") for file in source.files):
        return "holds GGUF weights, which mqtui does not read. Use the safetensors release of the model."
    if any(file.endswith(_PICKLES) for file in source.files):
        return (
            "holds pickle weights, which can run code when read. Convert them to safetensors first: "
            "load the model with transformers and call save_pretrained."
        )
    return "holds no .safetensors file. Name the folder that has config.json and the weights."


def _read_shard(source: Source, file: str) -> list[TensorInfo] | Problem:
    try:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise ShardError(f"is named in {INDEX} but lies outside the folder. Repair the index")
        if file not in source.files:
            raise ShardError("is missing. Download it again")
        return parse_header(source.header(file), file, source.files[file])
    except ShardError as error:
        return Problem("error", f"{file} {error}.")
    except OSError as error:
        return Problem("error", f"{file} cannot be read: {error.strerror}. Check its permissions.")


def _check_index(index: dict[str, Any], tensors: dict[str, TensorInfo], source: Source) -> list[Problem]:
    listed: dict[str, str] = index["weight_map"]
    readable = {tensor.file for tensor in tensors.values()}
    misplaced = defaultdict(list)
    for name, file in listed.items():
        if file in readable and (name not in tensors or tensors[name].file != file):
            misplaced[file].append(name)
    problems = [
        Problem(
            "error", f"{INDEX} puts {names_text(names, 3)} in {file}, which lacks it. Download both again."
        )
        for file, names in misplaced.items()
    ]
    if unlisted := tensors.keys() - listed.keys():
        problems.append(Problem("warning", f"{INDEX} does not list {names_text(sorted(unlisted), 3)}."))
    metadata = index.get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    # Writers disagree on whether total_size counts the headers.
    sizes = (
        sum(tensor.size_bytes for tensor in tensors.values()),
        sum(map(source.files.__getitem__, readable)),
    )
    if total is not None and total not in sizes and not problems and readable >= set(listed.values()):
        problems.append(Problem("warning", f"{INDEX} gives total_size {total}; the tensors take {sizes[0]}."))
    return problems
