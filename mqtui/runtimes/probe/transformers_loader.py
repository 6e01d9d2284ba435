"""Runs transformers' `from_pretrained`, then generates a token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from .fake_tensors import FakeTensorMode

Json = dict[str, Any]

_AUDIO_FRAMES = 3000  # Whisper takes exactly 30 seconds


def start(_capability: float) -> Callable[[Path, Json, Json], None]:
    return load


def load(folder: Path, request: Json, report: Json) -> None:
    report["stage"] = "config"
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    report["stage"] = "load"
    with FakeTensorMode() as mode:
        model, notes = model_class.from_pretrained(
            None, config=config, state_dict=dict(mode.checkpoint(request)), output_loading_info=True
        )
        report["stage"] = "process"
        _generate(model)
    never_loaded, unread = sorted(notes["missing_keys"]), sorted(notes["unexpected_keys"])
    status = "loads wrong" if never_loaded or unread else "loads"
    report.update(stage="done", status=status, never_loaded=never_loaded, unread=unread)


@torch.no_grad()
def _generate(model: Any) -> None:
    """transformers decompresses weights in the first forward pass, so wrong shapes show only then."""
    inputs = torch.ones(1, 2, dtype=torch.long)
    if model.main_input_name == "input_features":
        inputs = torch.ones(1, model.config.num_mel_bins, _AUDIO_FRAMES, dtype=model.dtype)
    if model.can_generate():
        model.generate(inputs, max_new_tokens=1, do_sample=False)
    else:
        model(inputs)
