"""Which GGUF files of a source are one model, and their headers taken together."""

import re
from collections import defaultdict
from copy import copy
from functools import partial
from pathlib import PurePosixPath

from mqtui.checkpoint.background import BackgroundPool, first_result
from mqtui.checkpoint.files import MANIFEST, PRESET_AS_RUN, read_json
from mqtui.checkpoint.gguf.header import MAGIC, MAX_ENTRIES, Header, parse_header
from mqtui.checkpoint.headers import DOWNLOAD_AGAIN, ShardError
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, Problem
from mqtui.text import counted, did_you_mean, names_text, one_line, size_text

SUFFIX = ".gguf"
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# A vision encoder and an importance matrix are GGUF files too. A model's name may say "imatrix" as well.
_NO_MODEL = re.compile(r".*mmproj|(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)
_MOST_LISTED = 60


class SeveralModels(InputError):
    choices: dict[str, int]
    """The address of each with its size in bytes, the smallest first."""


def is_gguf_name(file: str) -> bool:
    return file.lower().endswith(SUFFIX)


def model_name(file: str) -> str:
    """The file's name without its folder, split number and suffix."""
    name = PurePosixPath(file).name
    if found := _SPLIT.fullmatch(name):
        return found[1]
    return name[: -len(SUFFIX)] if is_gguf_name(name) else name


def splits_of(file: str) -> list[str]:
    """All the files of the model that this one is a part of, whether or not they exist."""
    if not (found := _SPLIT.fullmatch(file)) or not int(found[2]):
        return [file]
    stem, count, suffix = found.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def _first_split(file: str) -> str:
    found = _SPLIT.fullmatch(file)
    return f"{found[1]}-00001-of-{found[2]}{found[3]}" if found and int(found[2]) else file


def _models_in(source: Source) -> dict[str, list[str]]:
    """The files that each model has, under the name of its first."""
    models = defaultdict(list)
    for file in source.files:
        if is_gguf_name(file) and not _NO_MODEL.match(PurePosixPath(file).name):
            models[_first_split(file)].append(file)
    return models


def one_file_of(source: Source, file: str) -> Source:
    """One GGUF model of a folder or a repository, as a source of its own."""
    present = [split for split in splits_of(file) if split in source.files]
    if file not in present:
        hint = did_you_mean(file, models := _models_in(source))
        cause = f"{source.name} has no file {one_line(file)}."
        remedy = hint or (_choices(source, models) if models else "Check the name.")
        raise InputError(cause, remedy, code="source-not-found", where=f"{source.name}/{file}")
    narrowed = copy(source)
    narrowed.name = f"{source.name.removesuffix('/')}/{present[0]}"
    records = [MANIFEST, PRESET_AS_RUN] if _is_in_manifest(source, present[0]) else []
    narrowed.files = {name: source.files[name] for name in (*present, *records) if name in source.files}
    return narrowed


def _is_in_manifest(source: Source, file: str) -> bool:
    """Another file may have been put into the folder of one of mqtui's outputs."""
    try:
        return any(shard["file"] == file for shard in read_json(source, MANIFEST)["shards"])
    except (InputError, KeyError, TypeError):
        return False


def gguf_model(source: Source) -> str | None:
    """The first file of the source's GGUF model. A source that has safetensors files too is read by those."""
    files = [file for file in source.files if file not in (MANIFEST, PRESET_AS_RUN)]
    if any(file.endswith(".safetensors") and "/" not in file for file in files):
        return None
    if len(files) == 1 and source.name.endswith(f"/{files[0]}") and not is_gguf_name(files[0]):
        return files[0] if source.read(files[0], 0, len(MAGIC)) == MAGIC else None  # as Ollama keeps them
    if len(models := _models_in(source)) > 1:
        cause = f"{source.name} holds {len(models)} GGUF models."
        error = SeveralModels(cause, _choices(source, models), code="several-gguf-files", where=source.name)
        error.choices = _sizes(source, models)
        raise error
    # Any other GGUF file is opened too, since its header tells best what it is.
    return next(iter(models), None) or next(map(_first_split, filter(is_gguf_name, files)), None)


def _sizes(source: Source, models: dict[str, list[str]]) -> dict[str, int]:
    sizes = sorted((sum(map(source.files.__getitem__, files)), min(files)) for files in models.values())
    return {f"{source.name}/{file}": size for size, file in sizes}


def _choices(source: Source, models: dict[str, list[str]]) -> str:
    lines = [f"{size_text(size):>10}  {one_line(name)}" for name, size in _sizes(source, models).items()]
    rest = [f"and {len(lines) - _MOST_LISTED:,} more"] if len(lines) > _MOST_LISTED else []
    return "\n".join(["Name one of these:", *lines[:_MOST_LISTED], *rest])


def read_model(source: Source, first: str) -> Header | list[Problem]:
    """The first file's keys with the tensors of all the splits, or what is wrong with the files."""
    files = splits_of(first)
    if missing := [file for file in files if file not in source.files]:
        cause = f"{names_text(missing, 8)} {'is' if len(missing) == 1 else 'are'} missing."
        return [Problem("error", cause, DOWNLOAD_AGAIN, code="shard-missing", where=one_line(missing[0]))]
    with BackgroundPool(8 if source.revision else 1) as pool:
        whole, tensors = None, []
        for number, task in enumerate([pool.submit(_read_split, source, file, first) for file in files]):
            if isinstance(header := first_result(task), Problem):
                return [header]
            whole = whole or header
            tensors += header.tensors
            claimed = header.keys.get("split.no", 0), header.keys.get("split.count") or 1
            if claimed != (number, len(files)) or len(tensors) > MAX_ENTRIES:
                return [_wrong_split(files[number], f"is not split {number + 1} of {len(files)} by its keys")]
    assert whole
    names = {tensor.name for tensor in tensors}
    if not len(names) == len(tensors) == whole.keys.get("split.tensors.count", len(tensors)):
        return [_wrong_split(first, f"does not belong with {counted(len(files) - 1, 'other split')} here")]
    return whole._replace(tensors=tensors)


def _read_split(source: Source, file: str, first: str) -> Header | Problem:
    try:
        header = parse_header(partial(source.read, file), file, source.files[file])
    except ShardError as error:
        return error.problem_in(file)
    keys = {key: value for key, value in header.keys.items() if file == first or key.startswith("split.")}
    return header._replace(keys=keys)


def _wrong_split(file: str, fault: str) -> Problem:
    remedy = "Keep all the splits of one model in one folder, under the names that they were published with."
    return Problem("error", f"{one_line(file)} {fault}.", remedy, code="split-wrong", where=file)
