"""The tokens that calibration runs on."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.roles import text_config
from mqtui.engine.calibration.sampling import sample_rows
from mqtui.engine.calibration.texts import file_records, hub_records, token_rows
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import load_tokenizer
from mqtui.engine.model.loader import load_model
from mqtui.errors import InputError
from mqtui.events import Emit, Note, Stage, discard
from mqtui.locations import cache_folder
from mqtui.plan.memory import Footprint
from mqtui.preset.model import Calibration, expand

SELF = "self"
_CPU_SHAPE = (64, 256)
_GPU_SHAPE = (128, 1024)


def calibration_tokens(
    checkpoint: Checkpoint,
    reader: Reader,
    device: torch.device | str,
    settings: Calibration,
    *,
    folder: Path = Path(),
    emit: Emit = discard,
    trust_remote_code: bool = False,
) -> Tensor:
    """Token ids [samples, sequence_length] on the CPU. A relative `settings.data` starts at `folder`."""
    device = torch.device(device)
    samples, length = _shape(checkpoint, settings, device)
    if settings.data.strip().lower() == SELF:
        return _self_sampled(
            checkpoint, reader, device, (samples, length), settings.seed, emit, trust_remote_code
        )

    path = expand(settings.data, folder)
    if path.exists() or not _looks_like_data_set(settings.data):
        records = file_records(path, length)
    else:
        records = hub_records(settings.data, samples)
    rows = token_rows(records, load_tokenizer(checkpoint, trust_remote_code), samples, length, settings.seed)
    if not rows:
        raise InputError(f"{settings.data} holds no text. Give a file with some pages of text in it.")
    vocabulary = text_config(checkpoint.config).get("vocab_size", 2**31)
    if (stray := next((id_ for row in rows for id_ in row if not 0 <= id_ < vocabulary), None)) is not None:
        raise InputError(
            f"{settings.data} gives token {stray}, but the model has {vocabulary:,} tokens. "
            "Tokenize it with this model's tokenizer."
        )
    tokens = torch.tensor(rows)
    if tokens.numel() < samples * length:
        message = (
            f"{settings.data} holds {tokens.numel():,} usable tokens of the {samples * length:,} wanted."
        )
        emit(Note(message=message, severity="warning"))
    return tokens


def _shape(checkpoint: Checkpoint, settings: Calibration, device: torch.device) -> tuple[int, int]:
    samples, length = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    text = text_config(checkpoint.config)
    context = text.get("max_position_embeddings") or text.get("n_positions")
    if context and (settings.sequence_length or 0) > context:
        raise InputError(
            f"sequence_length = {settings.sequence_length} is past the model's {context:,} positions. "
            "Lower it."
        )
    return settings.samples or samples, settings.sequence_length or min(length, context or length)


def _looks_like_data_set(name: str) -> bool:
    owner, _, rest = name.partition("/")
    is_file_name = Path(rest).suffix.lower() in (".txt", ".json", ".jsonl", ".csv", ".parquet", ".md", ".gz")
    return owner[:1].isalnum() and bool(rest) and "/" not in rest and not is_file_name


def _self_sampled(
    checkpoint: Checkpoint,
    reader: Reader,
    device: torch.device,
    shape: tuple[int, int],
    seed: int,
    emit: Emit,
    trust_remote_code: bool,
) -> Tensor:
    source = checkpoint.source
    identity = [source.name, [source.stamp(file) for file in checkpoint.shards], checkpoint.config]
    key = hashlib.sha256(json.dumps([identity, shape, seed, device.type]).encode()).hexdigest()
    path = cache_folder() / "calibration" / f"{key}.safetensors"
    with suppress(OSError, SafetensorError):
        return load_file(path)["tokens"]
    emit(Stage(message="Sampling calibration text from the model"))
    tokenizer = load_tokenizer(checkpoint, trust_remote_code)
    model = load_model(checkpoint, reader, device, trust_remote_code=trust_remote_code)
    tokens = sample_rows(model, tokenizer, shape, seed, Footprint.of(checkpoint), emit)
    with suppress(OSError, SafetensorError):  # a read-only home costs only speed
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"tokens": tokens}, path)
    return tokens
