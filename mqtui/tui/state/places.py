"""Where there is something to open: earlier visits, folders, the Hub cache and the Hub."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from mqtui.atomic import write_atomically
from mqtui.checkpoint.addresses import PLUS
from mqtui.checkpoint.files import MANIFEST
from mqtui.errors import JobError
from mqtui.formats.ggml import GGUF
from mqtui.locations import data_folder, short_path
from mqtui.preset.model import expand
from mqtui.text import size_text

MOST_RECENT = 8
MOST_FILES = 200
MOST_RESULTS, MOST_GGUF_RESULTS = 20, 10
_QUANTIZED_TAGS = ("compressed-tensors", "awq", "gptq", "fp8", "mxfp4", "modelopt", "4-bit", "8-bit")


class Suggestion(NamedTuple):
    target: str
    """What to type to get there."""
    title: str
    remark: str = ""
    is_folder: bool = False
    """To be looked into rather than opened."""


class AppSettings(BaseModel):
    """What the app keeps between launches, apart from jobs."""

    version: Literal[1] = 1
    recent: list[str] = []
    theme: str | None = None
    serve: dict[str, str | int] | None = None
    """The last target, as a preset's table."""
    container: str | None = None

    @classmethod
    def load(cls) -> Self:
        try:
            return cls.model_validate_json(_settings_path().read_bytes())
        except (OSError, ValidationError):
            return cls()

    def store(self) -> None:
        with suppress(OSError, ValueError):  # losing these costs only convenience
            write_atomically(_settings_path(), self.model_dump_json())


def _settings_path() -> Path:
    return data_folder() / "app.json"


def remember(target: str) -> None:
    settings = AppSettings.load()
    settings.recent = list(dict.fromkeys([target, *settings.recent]))[:MOST_RECENT]
    settings.store()


def recent_places() -> list[Suggestion]:
    there = (
        target
        for target in AppSettings.load().recent
        if os.path.exists(target) or all(map(_may_be_there, target.split(PLUS)))  # noqa: PTH110
    )
    return [Suggestion(short_path(target), short_path(target)) for target in there]


def _may_be_there(name: str) -> bool:
    return not Path(name).is_absolute() or os.path.exists(name)  # noqa: PTH110  (never raises)


def folder_places(typed: str) -> list[Suggestion]:
    """What could complete a path: folders, presets and weight files."""
    parent, slash, start = typed.rpartition("/")
    prefix = parent + slash or "./"
    try:
        entries = sorted(os.scandir(expand(prefix)), key=lambda entry: entry.name.lower())
    except (OSError, ValueError):
        return []
    places = []
    if not start:
        above = os.path.normpath(expand(prefix) / "..")
        places.append(Suggestion(above.rstrip("/") + "/", "../", is_folder=True))
    for entry in entries:
        hidden = entry.name.startswith((".", "__")) and not start.startswith((".", "__"))
        if len(places) < MOST_FILES and not hidden and entry.name.lower().startswith(start.lower()):
            with suppress(OSError):
                places += _as_place(entry, prefix + entry.name)
    return places


def _as_place(entry: os.DirEntry[str], target: str) -> list[Suggestion]:
    if entry.is_dir():
        if entry.name.endswith(".mqtui-partial"):
            return []
        folder = Path(entry.path)
        is_safetensors = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
        if is_safetensors or ((folder / MANIFEST).exists() and any(folder.glob("*.gguf"))):
            return [Suggestion(target, entry.name, "checkpoint")]
        if (folder / "adapter_config.json").exists():
            return [Suggestion(target, entry.name, "adapter")]
        return [Suggestion(f"{target}/", f"{entry.name}/", is_folder=True)]
    remark = {".toml": "preset", ".safetensors": "weights", ".gguf": "GGUF"}.get(Path(entry.name).suffix)
    return [Suggestion(target, entry.name, remark)] if remark else []


def cached_places() -> list[Suggestion]:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repos = scan_cache_dir().repos
    except (CacheNotFound, OSError, ValueError):
        return []
    return [
        Suggestion(repo.repo_id, repo.repo_id, size_text(repo.size_on_disk))
        for repo in sorted(repos, key=lambda repo: repo.repo_id.lower())
        if repo.repo_type == "model"
        if any(
            file.file_name.endswith((".safetensors", ".gguf"))
            for revision in repo.revisions
            for file in revision.files
        )
    ]


def search_hub(query: str) -> list[Suggestion]:
    """The most downloaded matches, and then those in GGUF, from which nothing can be made.

    Raises `JobError` where the Hub does not answer.
    """
    import httpx2
    from huggingface_hub import HfApi

    try:
        models = {
            model.id: model
            for library, limit in (("safetensors", MOST_RESULTS), (GGUF, MOST_GGUF_RESULTS))
            for model in HfApi().list_models(
                search=query,
                filter=library,
                sort="downloads",
                limit=limit,
                expand=["downloads", "gated", "safetensors", "gguf", "tags"],
            )
        }
    except (httpx2.HTTPError, OSError, ValueError, TypeError, KeyError):
        raise JobError(
            "Hub search is unavailable.", "A full id, a URL or a path may still open.", code="hub-unreachable"
        ) from None
    places = []
    for model in models.values():
        stored = next((tag for tag in _QUANTIZED_TAGS if tag in (model.tags or ())), "unquantized")
        weights = model.safetensors.total if model.safetensors else None
        if model.gguf and not model.safetensors:
            stored, weights = "GGUF", model.gguf.get("total")
        size = _rounded(weights) if weights else "?"
        remark = f"{'gated' if model.gated else ''} {stored} {size:>6} {_rounded(model.downloads or 0):>6}↓"
        places.append(Suggestion(model.id, model.id, remark))
    return places


def _rounded(count: int) -> str:
    for limit, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= limit * 0.9995:
            return f"{count / limit:.3g}{suffix}"
    return str(count)
