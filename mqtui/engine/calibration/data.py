"""The tokens that calibration runs on."""

from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.identity import cache_key, cache_path
from mqtui.checkpoint.roles import text_config
from mqtui.engine.calibration.sampling import sample_rows
from mqtui.engine.calibration.text_files import MAX_RECORDS, Records, file_records, no_text
from mqtui.engine.calibration.texts import builtin_records, hub_records, require_known_tokens, token_rows
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import memory_of, release_memory
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.events import Note, Stage
from mqtui.plan.workload import check_self_sampling, text_shape
from mqtui.preset.model import Calibration, expand, names_data_set

_SAMPLING_VERSION = 4  # in the cache's key; raise it whenever the same settings would give other text


def load_tokens(reader: Reader, settings: Calibration, context: RunContext, folder: Path = Path()) -> Tensor:
    """Token ids [samples, sequence_length] on the CPU. A relative `settings.data` starts at `folder`.

    All the ranks must ask, and all get every row.
    """
    checkpoint = reader.checkpoint
    settings = affordable(checkpoint, settings, context)
    shape = text_shape(checkpoint, settings, reader.device.type == "cpu")
    if settings.is_sampled:
        return _self_sampled(reader, shape, settings, context)
    return context.ranks.by_leader(lambda: _from_text(checkpoint, settings, shape, folder, context))


def _from_text(
    checkpoint: Checkpoint, settings: Calibration, shape: tuple[int, int], folder: Path, context: RunContext
) -> Tensor:
    samples, length = shape
    path = expand(settings.data, folder)
    records: Records
    if settings.is_builtin:
        records = builtin_records()
    elif path.exists() or not names_data_set(settings.data):
        records = file_records(path, length)
    else:
        records = hub_records(settings.data, samples)
    if len(records) == MAX_RECORDS:
        message = f"The samples come from the first {MAX_RECORDS:,} records of {settings.data}."
        context.emit(Note(message=message))
    tokenizer = load_tokenizer(checkpoint, context.trust_remote_code)
    rows = token_rows(records, tokenizer, samples, length, settings.seed)
    if not rows:
        raise no_text(settings.data)
    require_known_tokens(settings.data, rows, text_config(checkpoint.config).get("vocab_size", 2**31))
    tokens, wanted = torch.tensor(rows), samples * length
    if tokens.numel() < wanted and (settings.samples or not settings.is_builtin):
        message = f"{settings.data} holds {tokens.numel():,} usable tokens of the {wanted:,} wanted."
        context.emit(Note(message=message, severity="warning"))
    return tokens


def affordable(checkpoint: Checkpoint, settings: Calibration, context: RunContext) -> Calibration:
    """With the built-in text, if the model cannot write its own here. All the ranks must ask."""
    if not settings.is_sampled:
        return settings
    device, ranks = context.hardware.device, context.ranks
    on_cpu = device.type == "cpu"
    total_bytes = memory_of(device).total_bytes // (ranks.local_count if on_cpu else 1)
    shape = text_shape(checkpoint, settings, on_cpu)
    own = check_self_sampling(checkpoint, shape, str(device), total_bytes)
    if not (shortage := next(chain(*ranks.gather(own)), None)):
        return settings
    context.emit(Note.of(shortage))
    return settings.on_builtin_text()


def _self_sampled(
    reader: Reader, shape: tuple[int, int], settings: Calibration, context: RunContext
) -> Tensor:
    checkpoint, device, ranks, seed = reader.checkpoint, reader.device, context.ranks, settings.seed
    may_join = settings.sequence_length is None  # a length that the user asked for is written in one piece
    facts = _SAMPLING_VERSION, shape, may_join, seed, device.type, ranks.count
    path = ranks.by_leader(lambda: cache_path("calibration", cache_key(checkpoint), facts))
    if cached := ranks.by_leader(lambda: read_cache(path)):
        return load(cached)["tokens"]
    context.emit(Stage(message="Sampling calibration text from the model"))
    tokens = sample_rows(reader, shape, may_join, seed, context)
    release_memory(device)
    if ranks.leads:
        write_cache(path, save({"tokens": tokens}))
    return tokens
