"""Files that are either whole or absent, whatever happens while they are written or afterwards."""

import uuid
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_SEAL_BYTES = 16


def write_atomically(path: Path, content: str | bytes) -> None:
    """Any earlier file stays as it is until the new one is complete. Missing folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sealed(content: bytes) -> bytes:
    """The content behind its checksum."""
    return xxh3_64_hexdigest(content).encode() + content


def unsealed(stored: bytes) -> bytes | None:
    """The content, unless it has changed since it was sealed."""
    content = stored[_SEAL_BYTES:]
    return content if stored[:_SEAL_BYTES] == xxh3_64_hexdigest(content).encode() else None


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
