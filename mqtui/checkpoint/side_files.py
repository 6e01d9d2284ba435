"""The files that travel with a checkpoint's weights: which the model needs, and which stay behind.

Only names and sizes decide, with config.json and modules.json, so nothing large is downloaded to find out.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from mqtui.checkpoint.adapter import ADAPTER_WEIGHTS
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CONFIG, MANIFEST, PRESET_AS_RUN, QUANTIZATION_FILES
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, MqtuiError, Problem
from mqtui.text import names_text

MAX_UNKNOWN_BYTES = 50_000_000
"""A larger file of no known kind is taken for weights."""
MODULE_LIST = "modules.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

Kind = Literal["needed", "optional", "doubtful", "unwanted"]

# Tensors that a model's own code can read, so that only the name tells an extra part from a copy.
_TENSORS = re.compile(r"\.(safetensors|bin|pth?|ckpt|np[yz]|pkl|pickle)$")
_EXPORT = re.compile(
    r"\.(ggu?f|ggml|llamafile|onnx(_data)?(_\d+)?|ort|h5|hdf5|keras|pb|tflite|litertlm|task|msgpack|ot|nemo|pt[e2l]"
    r"|mlmodelc?|mlpackage|engine|plan|trt|pdi?params|pdmodel|distcp|mnn|rknn|rkllm|dlc|torchscript"
    r"|data-\d+-of-\d+)(\.data|\.part\w+)?(/|$)|(^|/)openvino_"
)
_ARCHIVE = re.compile(r"\.(tar|t?gz|zip|7z|xz|zst)$")
_COPY = re.compile(r"pytorch_model|model\b|consolidated|adapter_model|original|checkpoint|global_step")
_TRAINING = re.compile(
    r"(optimizer|scheduler|scaler|rng_state\w*|training_args)\.(pth?|bin)$|trainer_(state|log)|runs/|wandb/"
    r"|.*\.tfevents\.|.*\.log$"
)
_EXTRA_PART = re.compile(
    r"head|linear|dense|projec|classifier|embedding|spk|speaker|voice|codec|vocoder|tokenizer|lora|mel_|stats"
)
_VOCABULARY = re.compile(r"vocab|merges|\.(model(\.v\d+)?|spm|tiktoken|codes)$")
_SETTINGS = re.compile(
    r"tokenizer(_config)?\.json|special_tokens_map|added_tokens|chat_template|generation_config|processor"
    r"|normalizer|tekken|sentence_\w+_config|config_sentence_transformers"
)
_TOKENIZER = re.compile(r"tokenizer|special_tokens_map|added_tokens|chat_template|tekken")
# These describe the source's weights, or are written anew.
_STALE = (CONFIG, MANIFEST, PRESET_AS_RUN, "recipe.yaml", "quantization_config.json", *QUANTIZATION_FILES)


@dataclass(frozen=True)
class SideFiles:
    needed: list[str]
    """Tokenizer, processor, code and extra weights."""
    optional: list[str]
    """The model card, licence, pictures and whatever else is small."""
    doubtful: list[str]
    """Left out as weights, though their names do not show that they are a copy."""


def side_files(checkpoint: Checkpoint) -> SideFiles:
    sorter = _Sorter(checkpoint)
    kinds = {file: sorter.kind(file) for file in checkpoint.source.files}

    def of_kind(wanted: Kind) -> list[str]:
        return sorted(file for file, kind in kinds.items() if kind == wanted)

    return SideFiles(of_kind("needed"), of_kind("optional"), of_kind("doubtful"))


def fetch_side_files(checkpoint: Checkpoint) -> tuple[dict[str, Path], list[Problem]]:
    """Where each file to copy is, and what stays behind that the user may miss."""
    source, files = checkpoint.source, side_files(checkpoint)
    require_cached(source, files.needed)
    paths = {file: source.fetch(file) for file in files.needed}
    if adapter := checkpoint.adapter:
        require_cached(adapter.source, [ADAPTER_WEIGHTS, *adapter.side_files])
        paths |= {file: adapter.source.fetch(file) for file in adapter.side_files}
    for file in files.optional:
        with suppress(MqtuiError):
            path = source.local_path(file) if source.offline else source.fetch(file)
            if path and os.access(path, os.R_OK):
                paths[file] = path
    problems = []
    if absent := [file for file in files.optional if file not in paths]:
        why = "not cached" if source.offline else "not readable"
        problems.append(
            Problem(
                "note",
                f"Left out, as {why} and not needed to run the model: {names_text(absent)}.",
                code="side-files-unavailable",
                where=absent[0],
            )
        )
    if files.doubtful:
        problems.append(
            Problem(
                "warning",
                f"Left out, as weights in another form: {names_text(files.doubtful)}.",
                "Copy any that the model needs into the output.",
                code="side-files-left-out",
                where=files.doubtful[0],
            )
        )
    if source.offline and not any(re.search("tokenizer|vocab|processor", file) for file in files.needed):
        problems.append(
            Problem(
                "warning",
                f"The Hub cannot be reached, and no tokenizer or processor of {source.name} is cached.",
                "If it has one, run the job again when you are online.",
                code="tokenizer-not-cached",
                where=source.name,
            )
        )
    return paths, problems


def tokenizer_folder(checkpoint: Checkpoint) -> Path:
    """Where the tokenizer's files are, once fetched. An adapter's own tokenizer comes before its base's."""
    paths, _ = fetch_side_files(checkpoint)
    return (
        paths[TOKENIZER_CONFIG] if _has_own_tokenizer(checkpoint) else checkpoint.source.fetch(CONFIG)
    ).parent


def _has_own_tokenizer(checkpoint: Checkpoint) -> bool:
    files = checkpoint.adapter.side_files if checkpoint.adapter else []
    return TOKENIZER_CONFIG in files and ("tokenizer.json" in files or any(map(_VOCABULARY.search, files)))


def require_cached(source: Source, files: list[str]) -> None:
    """Refuse at once what could only fail later: needing a download while offline."""
    if missing := [file for file in files if source.offline and not source.local_path(file)]:
        raise InputError(
            f"You are offline, and {source.name} needs files that are not cached: {names_text(missing)}.",
            "Check the network and HF_HUB_OFFLINE, or use a local folder.",
            code="not-cached",
            where=missing[0],
        )


class _Sorter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files, self._shards = checkpoint.source.files, set(checkpoint.shards)
        self._weight_bytes = checkpoint.size_bytes
        self._config_text = json.dumps(checkpoint.config)
        self._parts = _module_folders(checkpoint.source)
        self._replaced = set(checkpoint.adapter.side_files if checkpoint.adapter else ())
        if _has_own_tokenizer(checkpoint):  # a leftover of the base's, such as its template, would win
            self._replaced |= {
                file for file in self._files if _TOKENIZER.match(file) or _VOCABULARY.search(file)
            }
        self._exports = {_top(file) for file in self._files if _EXPORT.search(file.lower())}
        holders = {_top(file) for file in self._files if "/" in file and is_weights(file)}
        self._parts |= {folder for folder in holders - self._exports if self._is_extra_part(folder)}
        self._weight_folders = holders - self._parts

    def kind(self, file: str) -> Kind:
        name, top = file.lower(), _top(file)
        if file in self._shards or file in _STALE or file in self._replaced or file.startswith("."):
            return "unwanted"
        if _EXPORT.search(name) or _TRAINING.match(name):
            return "unwanted"
        if top in self._parts:
            twin = file.replace("pytorch_model.bin", "model.safetensors")
            return "unwanted" if twin != file and twin in self._files else "needed"
        if name.endswith(".index.json") or (file == "params.json" and CONFIG in self._files):
            return "unwanted"  # each describes weights that stay behind
        if _TENSORS.search(name) and not _COPY.match(name) and top not in self._exports:
            return "needed" if file == top and self._is_extra_part(file) else "doubtful"
        if _TENSORS.search(name) or top in self._weight_folders:
            return "unwanted"
        if self._is_read_by_loaders(file):
            return "needed"
        return "doubtful" if _ARCHIVE.search(name) or self._files[file] > MAX_UNKNOWN_BYTES else "optional"

    def _is_extra_part(self, top: str) -> bool:
        """Whether a file or folder of weights holds a part of the model that the shards lack."""
        if _COPY.match(top.lower()):
            return False
        size_bytes = sum(size for file, size in self._files.items() if _top(file) == top)
        is_small = size_bytes <= max(self._weight_bytes / 2, MAX_UNKNOWN_BYTES)
        return self._is_named(top) or (is_small and bool(_EXTRA_PART.search(top.lower())))

    def _is_named(self, name: str) -> bool:
        """Some value in config.json is this path, or leads into it."""
        return bool(re.search(rf'[ \[]"(\./)?{re.escape(name)}(/|"(?!:))', self._config_text))

    def _is_read_by_loaders(self, file: str) -> bool:
        name = file.lower()
        if name.endswith(".py"):
            return '"auto_map"' in self._config_text
        if _VOCABULARY.search(name):  # tokenizer.json holds the same
            return "tokenizer.json" not in self._files or self._files[file] > MAX_UNKNOWN_BYTES
        return file == MODULE_LIST or bool(_SETTINGS.search(name)) or self._is_named(file)


def _top(file: str) -> str:
    return file.partition("/")[0]


def is_weights(file: str) -> bool:
    return bool(_TENSORS.search(file.lower()) or _EXPORT.search(file.lower()))


def _module_folders(source: Source) -> set[str]:
    """The folders of a sentence-transformers model's pooling, dense and other stages."""
    if MODULE_LIST not in source.files:
        return set()
    require_cached(source, [MODULE_LIST])
    try:
        paths = [
            PurePosixPath(module["path"]) for module in json.loads(source.fetch(MODULE_LIST).read_bytes())
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{MODULE_LIST} in {source.name} is not a list of modules with a path each.",
            "Repair or download it.",
            code="module-list-damaged",
            where=MODULE_LIST,
        ) from None
    return {path.parts[0] for path in paths if path.parts}
