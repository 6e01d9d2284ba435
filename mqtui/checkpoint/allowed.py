"""The files of a source that may leave it, beside its weights. What no rule here allows stays behind."""

import json
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from mqtui.checkpoint.files import CONFIG, KEPT_CARD, MAX_CONFIG_BYTES
from mqtui.checkpoint.references import named_in_code, named_in_settings, pictures_in
from mqtui.checkpoint.sources import Source
from mqtui.errors import InputError, MqtuiError

MODULE_LIST = "modules.json"

VOCABULARY = re.compile(
    r"(vocab(-src|-tgt)?|(entity|target)_vocab|byte_maps|emoji|word_(pronunciation|shape))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|(source|target)\.spm|[\w.-]+\.tiktoken"
    r"|(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\d\w*)?"
)
TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|chat_template|tekken|normalizer)\.json"
    rf"|(chat_template|additional_chat_templates/[^/]+)\.jinja|{VOCABULARY.pattern}"
)
# What transformers, vLLM and sentence-transformers look for by name.
_READ_BY_LOADERS = re.compile(
    r"(generation|(video_pre|pre)?processor|audio_tokenizer|router|sentence_[\w-]+)_config\.json"
    r"|(modules|config_sentence_transformers|alphabet|speaker_embeddings_path)\.json"
    r"|custom_generate/(generate\.py|requirements\.txt)"
    r"|language_model/(attrs\.json|unigrams\.txt|[\w-]*(gram|lm)[\w-]*\.(arpa|bin))"
    rf"|(colbert_linear|sparse_linear|spk_dict)\.pt|(value_head|(mm_)?projector)\.(safetensors|bin)|{TOKENIZER.pattern}"
)
# A part is a folder with a model or a tokenizer of its own, such as a stage or a vision tower.
_IN_PART = re.compile(
    r"((cnn|lstm|wordembedding|\w+tokenizer)_)?config\.json"
    rf"|(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?|{_READ_BY_LOADERS.pattern}"
)
_KNOWN_PART = re.compile(r"(speech|qformer|encoder|decoder|generator|question_encoder)_tokenizer")
# The model's own weights, in any form, and what describes them. Code often spells these names.
_OWN_WEIGHTS = re.compile(
    r"(pytorch_model|model|consolidated|adapter_model)([.-][\w.-]*)?\.(safetensors|bin|pth?|index\.json)"
    r"|((adapter|hf_quant|quant|quantize|quantization)_)?config\.json|params\.json"
    r"|(original|onnx|checkpoint[-_\d]*|global_step\d*)/.*"
)
_LICENCE = re.compile(
    r"((model|code|open_source|third_party)[_-])?(licen[cs]es?|notices?|copying|use_policy)"
    r"([_.-](model|code|weights?|agreement|mit|gemma|qwen|(apache|llama)[-\d.]*))?(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|np[yz]|pkl|pickle|ggu?f|ggml|llamafile|onnx(_data)?(_\d+)?|ort|h5|hdf5|keras|pb"
    r"|tflite|litertlm|task|msgpack|ot|nemo|pt[e2l]|mlmodelc?|mlpackage|engine|plan|trt|pdi?params|pdmodel|distcp"
    r"|mnn|rknn|rkllm|dlc|torchscript|data-\d+-of-\d+)(\.data|\.part\w+)?(/|$)",
    re.IGNORECASE,
)


def is_weights(file: str) -> bool:
    return bool(_WEIGHTS.search(file))


def is_read_by_loaders(file: str) -> bool:
    folder, name = posixpath.split(file)
    return bool(
        _READ_BY_LOADERS.fullmatch(file) or (re.fullmatch(r"\d+_\w+", folder) and _IN_PART.fullmatch(name))
    )


def model_files(source: Source) -> set[str]:
    """What loaders read, and what that and the model's code refer to in turn, but for the config."""
    others = {file for file in _visible(source) if not _OWN_WEIGHTS.fullmatch(file)}
    found = set(filter(_READ_BY_LOADERS.fullmatch, others))
    found |= _in_parts(others, filter(_KNOWN_PART.fullmatch, {posixpath.dirname(file) for file in others}))
    _require_module_list(source)
    others = {file for file in others if not _is_paper(file)}
    unread = [CONFIG, *found]
    while unread and (rest := others - found):  # most models on the Hub leave nothing to look for
        file = unread.pop()
        if file.endswith(".py"):
            named = named_in_code(file, _read(source, file), rest)
        elif file.endswith(("config.json", "_path.json", MODULE_LIST)):
            named = named_in_settings(file, _read(source, file))
        else:
            continue
        new = rest & (named | _in_parts(others, named))
        found |= new
        unread += new
    return found


def paper_files(source: Source) -> set[str]:
    """The licence, and the cards with the pictures that they show."""
    files = _visible(source)
    found = set(filter(_is_paper, files))
    for card in filter(KEPT_CARD.fullmatch, files):
        with suppress(MqtuiError):
            found |= files & pictures_in(_read(source, card))
    return found


def matching_files(source: Source, pattern: str) -> set[str]:
    """By a name, a folder or a glob. A hidden file must be named in full."""
    pattern = posixpath.normpath(pattern)
    paths = map(PurePosixPath, _visible(source))
    found = {
        str(path) for path in paths if any(fnmatchcase(str(part), pattern) for part in (path, *path.parents))
    }
    return found | ({pattern} & source.files.keys())


def leads_out(source: Source, file: str) -> bool:
    """Whether a link leads out of a local source, or to a hidden file. The Hub's cache is made of links."""
    if source.revision:
        return False
    path = source.fetch(file)
    folder, target = path.parents[file.count("/")], path.resolve()
    if target.is_relative_to(folder):
        inner = target.relative_to(folder)
        return _is_hidden(inner.as_posix()) and not inner.is_relative_to(".git/annex/objects")
    return not any(map(_is_blob_store, target.parents))


def _is_blob_store(folder: Path) -> bool:
    """A repository's own, or the one that a cache's repositories share."""
    return folder.name == "blobs" and (
        folder.parent.name.startswith("models--") or any(folder.parent.glob("models--*"))
    )


def _is_paper(file: str) -> bool:
    return bool(KEPT_CARD.fullmatch(file) or _LICENCE.fullmatch(file))


def _is_hidden(file: str) -> bool:
    return "/." in f"/{file}"


def _visible(source: Source) -> set[str]:
    return {file for file in source.files if not _is_hidden(file)}


def _in_parts(files: set[str], folders: Iterable[str]) -> set[str]:
    wanted = set(folders)
    inside = ((file, *posixpath.split(file)) for file in files)
    return {
        file
        for file, folder, name in inside
        if folder in wanted and _IN_PART.fullmatch(name)
        if not (name.startswith("pytorch_model") and f"{folder}/model.safetensors" in files)
    }


def _read(source: Source, file: str) -> bytes:
    """Nothing of a file that cannot be had. If the model needs it, copying it will say so."""
    is_at_hand = file in source.files and (not source.offline or source.local_path(file))
    with suppress(OSError):
        if is_at_hand and source.files[file] <= MAX_CONFIG_BYTES:
            return source.fetch(file).read_bytes()
    return b""


def _require_module_list(source: Source) -> None:
    """Without it, a sentence-transformers model would silently lose its pooling and dense stages."""
    try:
        for module in json.loads(_read(source, MODULE_LIST) or "[]"):
            PurePosixPath(module["path"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{MODULE_LIST} in {source.name} is not a list of modules with a path each.",
            "Repair or download it.",
            code="module-list-damaged",
            where=MODULE_LIST,
        ) from None
