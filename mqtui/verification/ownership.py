"""Which files in an output folder are still as mqtui wrote them. Only those may ever be replaced."""

import filecmp
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from mqtui.checkpoint.digests import cached_digest, file_sha256
from mqtui.checkpoint.files import ADAPTER_CARD, CARD, CONFIG, INDEX, MANIFEST, PRESET_AS_RUN, kept_name
from mqtui.checkpoint.gguf.files import is_gguf_name
from mqtui.checkpoint.gguf.header import parse_header as parse_gguf_header
from mqtui.checkpoint.headers import ShardError, parse_header
from mqtui.checkpoint.sources import LocalSource, Source, read_header
from mqtui.verification.card import SIGNATURE
from mqtui.verification.manifest import Manifest, read_manifest

_DISPOSABLE = (".DS_Store", "__pycache__")
"""These appear when a folder is merely viewed, or when the model in it is loaded."""
_SHARD_NAMES = ("model.safetensors", "model-?????-of-?????.safetensors")
_SAME_MOMENT_S = 2
"""The coarsest resolution of file times on any file system."""


def foreign_files(folder: Path, source: Source) -> list[str]:
    """The user's files that replacing the folder would delete. `source` is the replacing job's source."""
    if not folder.is_dir():
        return []
    if not (folder / MANIFEST).is_file():
        return sorted(path.name for path in folder.iterdir() if path.name not in _DISPOSABLE)
    manifest = read_manifest(folder)
    return list(_foreign_in(folder, "", lambda file: _is_own(folder, file, manifest, source)))


def _foreign_in(folder: Path, prefix: str, is_own: Callable[[str], bool]) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        file = prefix + path.name
        if path.name in _DISPOSABLE:
            continue
        if path.is_symlink() or not (path.is_dir() or (path.is_file() and is_own(file))):
            yield file
        elif path.is_dir() and (first := next(_foreign_in(path, f"{file}/", is_own), None)):
            yield first  # one file identifies the folder, which may hold thousands


def _is_own(folder: Path, file: str, manifest: Manifest | None, source: Source) -> bool:
    """Whether mqtui wrote the file. A config or shard that no longer parses counts, to allow a repair."""
    path = folder / file
    if file == MANIFEST or (file in (CONFIG, INDEX) and not _is_json(path)):
        return True
    if manifest is None:
        if path.parent == folder and any(map(path.match, _SHARD_NAMES)):
            return True
    elif checksums := [shard.sha256 for shard in manifest.shards if shard.file == file]:
        return not _is_shard(path) or cached_digest(file_sha256, path) in checksums
    elif manifest.files is not None:
        recorded = {(own.size_bytes, own.sha256) for own in manifest.files if own.file == file}
        return any(size == path.stat().st_size and digest == file_sha256(path) for size, digest in recorded)
    return _looks_written(folder, file, manifest, source)


def _looks_written(folder: Path, file: str, manifest: Manifest | None, source: Source) -> bool:
    """Judge without checksums, for a manifest that is damaged or that lists only shards."""
    path = folder / file
    # The manifest was written last, and side files were copied as they were.
    is_card = file == ADAPTER_CARD or (file == CARD and SIGNATURE.encode() in path.read_bytes())
    if is_card or file in (CONFIG, INDEX, PRESET_AS_RUN):
        return path.stat().st_mtime <= (folder / MANIFEST).stat().st_mtime + _SAME_MOMENT_S
    originals = [source.local_path(name) for name in source.files if file in (name, kept_name(name))]
    originals += [Path(manifest.source.address, file)] if manifest else []
    return any(
        original.is_file() and not original.samefile(path) and filecmp.cmp(original, path, shallow=False)
        for original in filter(None, originals)
    )


def _is_shard(path: Path) -> bool:
    try:
        if is_gguf_name(path.name):
            parse_gguf_header(
                partial(LocalSource(path.parent).read, path.name), path.name, path.stat().st_size
            )
        else:
            parse_header(read_header(path), path.name, path.stat().st_size)
    except ShardError:
        return False
    return True


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return True
