"""Which files of a source hold its weights."""

import json
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

from mqtui.checkpoint.background import BackgroundPool, first_result
from mqtui.checkpoint.headers import DOWNLOAD_AGAIN, MAX_TENSORS, ShardError, TensorInfo, parse_header
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.text import excerpt, names_text, one_line

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
MANIFEST = "mqtui-manifest.json"
PRESET_AS_RUN = "mqtui.toml"
CARD, SOURCE_CARD, ADAPTER_CARD = "README.md", "README.source.md", "README.adapter.md"
KEPT_CARD = re.compile(r"readme((?:\.source|\.adapter)*)\.md", re.IGNORECASE)
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
MAX_CONFIG_BYTES = 50_000_000
MAX_INDEX_BYTES = 500_000_000
MAX_JSON_DEPTH = 32

_NUMBERED_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def kept_name(file: str) -> str:
    """A source file's name in the output. Model cards are renamed, since the output has its own."""
    found = KEPT_CARD.fullmatch(file)
    return f"README.source{found[1]}.md" if found else file


def read_json(source: Source, file: str) -> dict[str, Any]:
    """A JSON object of the source; empty if the file does not exist."""
    if file not in source.files:
        return {}

    def unusable(fault: str) -> InputError:
        cause = f"{file} in {source.name} {fault}."
        return InputError(cause, "Repair or download it.", code="json-unusable", where=file)

    limit = MAX_INDEX_BYTES if file.endswith(".index.json") else MAX_CONFIG_BYTES
    if source.files[file] > limit:
        raise unusable(f"is over the limit of {limit:,} bytes")
    too_deep = f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        content = json.loads(source.fetch(file).read_bytes())
    except ValueError as error:
        raise unusable(f"is not JSON ({error})") from None
    except RecursionError:
        raise unusable(too_deep) from None
    if not isinstance(content, dict):
        raise unusable("is not a JSON object")
    if _is_deeper(content, MAX_JSON_DEPTH):
        raise unusable(too_deep)
    return content


def _is_deeper(value: dict[str, Any] | list[Any], depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    if depth and not {dict, list} & set(map(type, inner)):  # a shortcut for a long, flat index
        return False
    return depth == 0 or any(_is_deeper(part, depth - 1) for part in inner if isinstance(part, dict | list))


def read_tensors(source: Source) -> tuple[dict[str, TensorInfo], list[Problem]]:
    """Every tensor that can be read, and what is wrong with the files."""
    index = read_json(source, INDEX)
    listed = index.get("weight_map", {})
    is_usable = isinstance(listed, dict) and set(map(type, listed.values())) == {str}
    if INDEX in source.files and not is_usable:
        cause = f"{INDEX} in {source.name} has no usable weight_map."
        raise InputError(cause, DOWNLOAD_AGAIN, code="json-unusable", where=INDEX)
    if len(listed) > MAX_TENSORS:
        raise _too_many(source)
    shards, problems = _choose_shards(source, set(listed.values()))
    tensors: dict[str, TensorInfo] = {}
    repeated = []
    with BackgroundPool(16 if source.revision else 1) as pool:
        for found in map(first_result, [pool.submit(read_shard, source, file) for file in shards]):
            if isinstance(found, Problem):
                problems.append(found)
                continue
            by_name = {tensor.name: tensor for tensor in found}
            repeated += sorted(by_name.keys() & tensors.keys())
            tensors |= by_name
            if len(tensors) > MAX_TENSORS:
                raise _too_many(source)
    if repeated:
        cause = f"More than one file holds {names_text(repeated, 3)}."
        problems.append(Problem("error", cause, "Remove the stale file.", code="tensor-repeated"))
    if listed:
        problems += _check_index(index, tensors, source)
    return tensors, problems


def _too_many(source: Source) -> InputError:
    cause = f"{source.name} is over the limit of {MAX_TENSORS:,} tensors."
    return InputError(cause, "Check its index.", code="too-many-tensors", where=source.name)


def _choose_shards(source: Source, listed: set[str]) -> tuple[list[str], list[Problem]]:
    """The shards that exist, with problems for missing shards and for other safetensors files."""
    present = {file for file in source.files if file.endswith(".safetensors") and "/" not in file}
    if listed:
        shards = listed | {file for file in present if "mtp" in file}
    else:
        shards = {file for file in present if not file.startswith(("consolidated", "adapter"))} or present
        for stem, count in {found.groups() for found in map(_NUMBERED_SHARD.fullmatch, shards) if found}:
            shards |= {f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)}
    if not shards:
        raise _no_weights(source)
    problems = []
    for file in sorted(present - shards):
        if file == SINGLE_SHARD:
            cause = f"{file} is not in the index, yet loaders read it instead."
            problems.append(Problem("error", cause, "Remove the stale one.", code="shard-stale", where=file))
        else:
            cause = f"{one_line(file)} is not one of the checkpoint's shards, so it is not quantized."
            problems.append(Problem("note", cause, code="not-a-shard", where=file))
    outside = {file for file in shards if file.startswith("/") or ".." in PurePosixPath(file).parts}
    for files, fault, remedy, code in (
        (outside, f"named in {INDEX} but outside the folder", "Repair the index.", "shard-outside"),
        (shards - outside - source.files.keys(), "missing", DOWNLOAD_AGAIN, "shard-missing"),
    ):
        if files:
            cause = f"{names_text(sorted(files), 8)} {'is' if len(files) == 1 else 'are'} {fault}."
            problems.append(Problem("error", cause, remedy, code=code, where=one_line(min(files))))
    return sorted((shards - outside) & source.files.keys()), problems


def _no_weights(source: Source) -> InputError:
    if any(file.endswith(_PICKLES) for file in source.files):
        fault = "pickle weights, which can run code when read"
        remedy = (
            "Convert them to safetensors first: load the model with transformers and call save_pretrained."
        )
    else:
        fault = "no .safetensors or .gguf file"
        remedy = "Name the folder that has config.json and the weights, or a GGUF file."
        steps = () if source.revision else Path(source.name).glob("checkpoint-[0-9]*")
        if last := max(steps, key=lambda path: (len(path.name), path.name), default=None):
            remedy = f"Name one of the training's checkpoints, such as the last: {one_line(str(last))}"
    return InputError(f"{source.name} holds {fault}.", remedy, code="no-safetensors", where=source.name)


def read_shard(source: Source, file: str) -> list[TensorInfo] | Problem:
    try:
        return parse_header(source.header(file), file, source.files[file])
    except ShardError as error:
        return error.problem_in(file)
    except OSError as error:
        cause = f"{one_line(file)} cannot be read: {error.strerror}."
        return Problem("error", cause, "Check its permissions.", code="source-unreadable", where=file)


def _check_index(index: dict[str, Any], tensors: dict[str, TensorInfo], source: Source) -> list[Problem]:
    listed: dict[str, str] = index["weight_map"]
    stored = {name: tensor.file for name, tensor in tensors.items()}
    readable, misplaced = set(stored.values()), defaultdict(list)
    for name, file in listed.items():
        if stored.get(name) != file and file in readable:
            misplaced[file].append(name)
    problems = []
    for file, names in misplaced.items():
        cause = f"{INDEX} puts {names_text(names, 3)} in {one_line(file)}, which lacks it."
        problems.append(Problem("error", cause, "Download both again.", code="index-wrong", where=INDEX))
    if unlisted := tensors.keys() - listed.keys():
        cause = f"{INDEX} does not list {names_text(sorted(unlisted), 3)}."
        problems.append(Problem("warning", cause, code="index-incomplete", where=INDEX))
    metadata = index.get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    # Writers disagree on whether total_size counts the headers, and on whether it is a number or its text.
    data_bytes = sum(tensor.size_bytes for tensor in tensors.values())
    sizes = (data_bytes, sum(source.files[file] for file in readable))
    agrees = total is None or total in sizes or str(total).strip() in map(str, sizes)
    if not agrees and not problems and readable >= set(listed.values()):
        cause = f"{INDEX} gives total_size {excerpt(total)}; the tensors take {data_bytes}."
        problems.append(Problem("warning", cause, code="index-size", where=INDEX))
    return problems
