"""Files that are either whole or absent, whatever happens while they are written or afterwards."""

import os
import re
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_SEAL_BYTES = 16


def write_atomically(path: Path, content: str | bytes) -> None:
    """An earlier file stays until the new one is whole, which takes its permissions. Folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(0o600 if (replaces := path.exists()) else 0o666)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if replaces:
            copy_access(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy_access(old: Path, new: Path) -> None:
    """Mode, group and access lists. Some file systems have none to set."""
    theirs, own = old.stat(), new.stat()
    with suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new, ns=(own.st_atime_ns, own.st_mtime_ns))
        if theirs.st_gid != own.st_gid:
            new.chmod(theirs.st_mode & ~stat.S_IRWXG)  # and so it stays, if the group is not the user's
            os.chown(new, -1, theirs.st_gid)
            new.chmod(theirs.st_mode)


def sealed(content: bytes) -> bytes:
    """The content behind its checksum."""
    return xxh3_64_hexdigest(content).encode() + content


def unsealed(stored: bytes) -> bytes | None:
    """The content, unless it has changed since it was sealed."""
    content = stored[_SEAL_BYTES:]
    return content if stored[:_SEAL_BYTES] == xxh3_64_hexdigest(content).encode() else None


def is_cached(path: Path) -> bool:
    """Whether `write_cache` wrote the file, or was killed at it. Caches name their files by a digest."""
    with suppress(OSError):
        if (
            re.fullmatch(r"[0-9a-f]{40,64}(\.json|\.tokens)?|\.[0-9a-f]{32}\.draft", path.name)
            and not path.is_symlink()
        ):
            with path.open("rb") as stream:
                return bool(re.fullmatch(rb"[0-9a-f]{%d}" % _SEAL_BYTES, stream.read(_SEAL_BYTES)))
    return False


def write_cache(path: Path, content: bytes) -> None:
    """Keep what could be made again. A read-only or full home costs only that."""
    with suppress(OSError):
        write_atomically(path, sealed(content))


def read_cache(path: Path) -> bytes | None:
    """What `write_cache` kept; none if it is absent, unreadable or damaged."""
    try:
        return unsealed(path.read_bytes())
    except OSError:
        return None
