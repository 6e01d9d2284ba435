"""The samples that calibration and fit run on."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from mqtui.atomic import read_cache, write_cache
from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.identity import cache_key, cache_path
from mqtui.checkpoint.roles import text_config
from mqtui.data.documents import Document
from mqtui.data.drawing import drawn_chats
from mqtui.data.files import TRAINING
from mqtui.data.records import no_text
from mqtui.data.sampling import Shuffled, open_records
from mqtui.engine.calibration.rows import (
    Samples,
    builtin_records,
    image_row,
    require_known_tokens,
    take_samples,
)
from mqtui.engine.calibration.sampling import sample_rows
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.memory import memory_of, release_memory
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.blocks import Batch
from mqtui.engine.model.processor import Processor
from mqtui.engine.model.tower import TowerRunner
from mqtui.events import Note, Progress, Stage
from mqtui.plan.workload import check_self_sampling, text_shape
from mqtui.preset.model import Calibration
from mqtui.runtimes.serving.architecture import size_in

_SAMPLING_VERSION = 4  # in the cache's key; raise it whenever the same settings would give other text
_FEWEST_TOWER_ROWS = 8


def load_samples(
    reader: Reader, settings: Calibration, context: RunContext, folder: Path = Path()
) -> Samples:
    """A relative `settings.data` starts at `folder`.

    All the ranks must ask, and all get every row.
    """
    checkpoint = reader.checkpoint
    settings = affordable(checkpoint, settings, context)
    shape = text_shape(checkpoint, settings, reader.device.type == "cpu")
    if settings.is_sampled:
        return Samples(_self_sampled(reader, shape, settings, context))
    return context.ranks.by_leader(lambda: _from_text(checkpoint, settings, shape, folder, context))


def _from_text(
    checkpoint: Checkpoint, settings: Calibration, shape: tuple[int, int], folder: Path, context: RunContext
) -> Samples:
    (samples, length), name = shape, settings.data
    processor = _processor(checkpoint, context)
    documents: Iterable[Document]
    if settings.is_builtin:  # which is not the user's to repair
        documents = Shuffled(builtin_records(), settings.seed)
    else:
        given = Shuffled(
            open_records(name, TRAINING, samples, length, folder), settings.seed, processor.check
        )
        documents = filter(processor.check, given)
        if given.limit:
            context.emit(Note(message=f"The samples come from {given.limit} of {name}."))
    found = take_samples(documents, processor, shape, by_tokens=not settings.samples)
    count = found.tokens.numel() + sum(max(length, row["input_ids"].numel()) for row in found.images)
    if not count:
        raise no_text(name)
    require_known_tokens(name, found.tokens.tolist(), text_config(checkpoint.config).get("vocab_size", 2**31))
    if count < samples * length and (settings.samples or not settings.is_builtin):
        message = f"{name} holds {count:,} usable tokens of the {samples * length:,} wanted."
        if found.images:
            message = (
                f"{name} fills {len(found.tokens) + len(found.images):,} samples of the {samples:,} wanted."
            )
        context.emit(Note(message=message, severity="warning"))
    return found


def _processor(checkpoint: Checkpoint, context: RunContext) -> Processor:
    trusted = context.trust_remote_code
    return Processor(checkpoint, load_tokenizer(checkpoint, trusted), trusted)


def tower_rows(
    reader: Reader, images: list[Batch], settings: Calibration, context: RunContext
) -> list[Batch]:
    """The first of the images, or else drawn ones, until they have as many patches as the text has tokens."""
    checkpoint, rows = reader.checkpoint, list[Batch]()
    samples, length = text_shape(checkpoint, settings, reader.device.type == "cpu")
    tower, room = checkpoint.config["vision_config"], samples * length
    patch_values = (
        3 * (size_in(tower, "patch_size") or 14) ** 2 * (size_in(tower, "temporal_patch_size") or 1)
    )
    offered: Iterable[Batch] = images
    if not images:
        processor = _processor(checkpoint, context)
        offered = (image_row(chat, processor, length) for chat in drawn_chats(settings.seed))
    for row in offered:
        rows.append(row)
        room -= max(own.numel() for own in row.values()) // patch_values or 1
        if (room <= 0 and len(rows) >= _FEWEST_TOWER_ROWS) or len(rows) >= max(samples, _FEWEST_TOWER_ROWS):
            break
    return rows


def encoded_images(reader: Reader, images: list[Batch], context: RunContext) -> list[Batch]:
    """As the text's blocks take them, after the original tower."""
    if not images:
        return []
    rows: list[Batch] = []
    with TowerRunner.for_steps(reader, context.trust_remote_code) as tower:
        for row in tower.encoded(images):
            rows.append(row)
            context.emit(Progress(label="Encoding images", done=len(rows), total=len(images), unit="chats"))
    release_memory(reader.device)
    return rows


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
