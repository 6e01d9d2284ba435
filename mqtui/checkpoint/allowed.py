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
# A submodel is a folder with its own model or tokenizer, such as a pooling stage or a vision tower.
_IN_SUBMODEL = re.compile(
    r"((cnn|lstm|wordembedding|\w+tokenizer)_)?config\.json"
    rf"|(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?|{_READ_BY_LOADERS.pattern}"
)
_KNOWN_SUBMODEL = re.compile(r"(speech|qformer|encoder|decoder|generator|question_encoder)_tokenizer")
# The source's own weights and their descriptions are never side files, though code often names them.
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
    is_in_stage = re.fullmatch(r"\d+_\w+", folder) and _IN_SUBMODEL.fullmatch(name)
    return bool(is_in_stage or _READ_BY_LOADERS.fullmatch(file))


def model_files(source: Source) -> set[str]:
    """The files that loaders read, and those that any settings or code refer to. config.json is left out."""
    others = {file for file in _visible(source) if not _OWN_WEIGHTS.fullmatch(file)}
    found = set(filter(_READ_BY_LOADERS.fullmatch, others))
    found |= _submodel_files(others, filter(_KNOWN_SUBMODEL.fullmatch, map(posixpath.dirname, others)))
    _require_module_list(source)
    others = {file for file in others if not _is_card_or_licence(file)}
    unread = [CONFIG, *found]
    while unread and (rest := others - found):  # most models on the Hub leave nothing to look for
        file = unread.pop()
        if file.endswith(".py"):
            named = named_in_code(file, _read(source, file), rest)
        elif file.endswith(("config.json", "_path.json", MODULE_LIST)):
            named = named_in_settings(file, _read(source, file))
        else:
            continue
        new = rest & (named | _submodel_files(others, named))
        found |= new
        unread += new
    return found


def cards_and_licences(source: Source) -> set[str]:
    """The licence, and the cards with the pictures that they show."""
    files = _visible(source)
    found = set(filter(_is_card_or_licence, files))
    for card in filter(KEPT_CARD.fullmatch, files):
        with suppress(MqtuiError):
            found |= files & pictures_in(_read(source, card))
    return found


def matching_files(source: Source, pattern: str) -> set[str]:
    """The files that a name, a folder or a glob selects. A hidden file must be named in full."""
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
    """Whether the Hub's cache keeps file contents here, for one repository or for all of them."""
    return folder.name == "blobs" and (
        folder.parent.name.startswith("models--") or any(folder.parent.glob("models--*"))
    )


def _is_card_or_licence(file: str) -> bool:
    return bool(KEPT_CARD.fullmatch(file) or _LICENCE.fullmatch(file))


def _is_hidden(file: str) -> bool:
    return "/." in f"/{file}"


def _visible(source: Source) -> set[str]:
    return {file for file in source.files if not _is_hidden(file)}


def _submodel_files(files: set[str], folders: Iterable[str]) -> set[str]:
    wanted = set(folders)
    inside = ((file, *posixpath.split(file)) for file in files)
    return {
        file
        for file, folder, name in inside
        if folder in wanted and _IN_SUBMODEL.fullmatch(name)
        if not (name.startswith("pytorch_model") and f"{folder}/model.safetensors" in files)
    }


def _read(source: Source, file: str) -> bytes:
    """Empty if the file is unavailable. If the model needs it, copying it reports the error later."""
    is_available = file in source.files and (not source.offline or source.local_path(file))
    with suppress(OSError):
        if is_available and source.files[file] <= MAX_CONFIG_BYTES:
            return source.fetch(file).read_bytes()
    return b""


def _require_module_list(source: Source) -> None:
    """With a damaged modules.json, a sentence-transformers model would silently lose its later stages."""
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
