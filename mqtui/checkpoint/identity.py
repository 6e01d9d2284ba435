"""What makes a model this model: its weights, adapter, config, tokenizer, chat template and code.

Hashing the weights would delay every start. So `identity` has their headers, and their data is known by the
digests in a manifest, or by the files' times in a cache.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.digests import digests_of
from mqtui.checkpoint.files import CONFIG
from mqtui.locations import cache_folder


def digest_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def file_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """The digest of every file that a local model needs, except its shards."""
    source = checkpoint.source
    if source.revision:
        return {}
    files = (checkpoint.side_files | ({CONFIG} & source.files.keys())) - set(checkpoint.shards)
    return digests_of(source, sorted(files))


def identity(checkpoint: Checkpoint) -> str:
    """A hash of the model. It does not depend on a local model's path."""
    source, adapter = checkpoint.source, checkpoint.adapter and checkpoint.adapter.identity()
    if source.revision:
        return digest_of(source.name, source.revision, adapter)
    if checkpoint.gguf:
        return digest_of(checkpoint.gguf.header)
    headers = {file: hashlib.sha256(source.header(file)).hexdigest() for file in checkpoint.shards}
    return digest_of(file_digests(checkpoint), headers, adapter)


def cache_key(checkpoint: Checkpoint) -> str:
    """Changes with anything in the model or in the libraries that could change what running it gives."""
    source = checkpoint.source
    versions = [version(package) for package in ("mqtui", "torch", "transformers")]
    return digest_of(versions, identity(checkpoint), source.name, [*map(source.stamp, checkpoint.shards)])


def cache_path(cache: str, *facts: object) -> Path:
    return cache_folder() / cache / digest_of(*facts)
