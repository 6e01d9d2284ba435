"""From what a user types to a source: a path, a Hub id or a Hub URL."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mqtui.checkpoint.adapter_settings import ADAPTER_CONFIG
from mqtui.checkpoint.files import CONFIG, INDEX
from mqtui.checkpoint.gguf.files import is_gguf_name, one_file_of
from mqtui.checkpoint.sources import LocalSource, Source
from mqtui.errors import InputError
from mqtui.locations import PATH_ALIAS
from mqtui.preset.model import expand
from mqtui.text import excerpt

PLUS = " + "
"""Joins a base and its adapter into one address."""
_HUB_FILE = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)(?:@([^\s/]+))?/(.+\.gguf)(?:@(\S+))?", re.ASCII | re.IGNORECASE
)


def split_adapter(text: str, folder: Path = Path()) -> tuple[str, str | None]:
    """Split `BASE + ADAPTER`. A path may itself hold " + ", so the split whose sides exist is chosen."""

    def exists(part: str) -> bool:
        return os.path.exists(expand(part.strip(), folder))  # noqa: PTH110

    if PLUS not in text or exists(text):
        return text, None
    pieces = text.split(PLUS)
    splits = [(PLUS.join(pieces[:count]), PLUS.join(pieces[count:])) for count in range(1, len(pieces))]
    return max(splits, key=lambda sides: sum(map(exists, sides)))


def open_source(text: str, revision: str | None = None, folder: Path = Path()) -> Source:
    """Open a path (relative ones start at `folder`), a Hub id or a Hub URL."""
    text = text.strip()
    if not text:
        raise InputError(
            "No checkpoint is named.",
            "Give a Hub id, a Hub URL, a folder or a file.",
            code="no-source",
            options=("model",),
        )
    path = expand(text, folder)
    if os.path.exists(path):  # noqa: PTH110  (Path.exists raises on overlong names)
        if revision and revision != "main":
            raise _unused_revision(revision, f"{text} is on this disk, where it has no revisions")
        is_adapter = path.name == "adapter_model.safetensors" and (path.parent / ADAPTER_CONFIG).exists()
        if is_adapter or path.name in (CONFIG, INDEX, ADAPTER_CONFIG):
            path = path.parent
        elif is_gguf_name(path.name) and path.is_file():
            return one_file_of(LocalSource(path.parent.resolve()), path.name)
        return LocalSource(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if PATH_ALIAS.fullmatch(text):
        raise InputError(
            f"{text} stands for a local model of whoever made the checkpoint, and is not found here.",
            "Name the model's folder or Hub id.",
            code="source-not-found",
            where=text,
            options=("model",),
        )
    repo, named_revision, file = _parse_hub_address(text, path)
    if revision and named_revision not in (None, revision):
        raise _unused_revision(revision, f"{text} names another")

    from mqtui.checkpoint.hub import open_hub  # the Hub client is slow to import

    source = open_hub(repo, named_revision or revision, file or CONFIG)
    return one_file_of(source, file) if file else source


def _unused_revision(revision: str, reason: str) -> InputError:
    cause = f"The revision {excerpt(revision)} cannot be used: {reason}."
    return InputError(cause, "Leave it out.", code="revision-unused", where="revision", options=("revision",))


def _parse_hub_address(text: str, path: Path) -> tuple[str, str | None, str | None]:
    """The repository, and any revision and GGUF file in it."""
    if re.match(r"(https?://|(www\.)?(huggingface|hf)\.co/)", text):
        url = urlsplit(text if "://" in text else f"https://{text}")
        own_hub = urlsplit(os.environ.get("HF_ENDPOINT", "")).hostname
        found = re.fullmatch(
            r"/([\w.-]+(?:/[\w.-]+)??)(?:/(?:tree|blob|resolve|commit)/(refs/pr/\d+|[^/]+)(.*))?/?",
            url.path,
        )
        if not found or url.hostname not in ("huggingface.co", "www.huggingface.co", "hf.co", own_hub):
            raise InputError(
                "That URL is not a model on the Hub.",
                "Use https://huggingface.co/ORG/NAME.",
                code="not-a-hub-url",
            )
        file = unquote(found[3] or "").removeprefix("/")
        return found[1], unquote(found[2]) if found[2] else None, file if is_gguf_name(file) else None
    if found := _HUB_FILE.fullmatch(text.removeprefix("hf://")):
        return found[1], found[2] or found[4], found[3]
    found = re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", text.removeprefix("hf://"), re.ASCII)
    if not found or text.endswith((".safetensors", ".toml", ".gguf", ".bin")):
        raise InputError(
            f"{path} does not exist.",
            "Give a folder, a .safetensors or .gguf file, or a Hub id (org/name or org/name/file.gguf).",
            code="source-not-found",
            where=str(path),
        )
    return found[1], found[2], None
