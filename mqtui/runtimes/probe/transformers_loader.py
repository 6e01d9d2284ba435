"""Runs transformers' `from_pretrained`, and has it decompress the weights as its first forward pass would."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from .hollow import HollowMode

Json = dict[str, Any]


def start(_capability: float) -> Callable[[Path, Json, Json], None]:
    return load


def load(folder: Path, request: Json, report: Json) -> None:
    report["stage"] = "config"
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    report.update(stage="load", model=model_class.__name__)
    with HollowMode() as mode:
        model, notes = model_class.from_pretrained(
            None, config=config, state_dict=dict(mode.checkpoint(request)), output_loading_info=True
        )
        report["stage"] = "process"
        for hook in list(model._forward_pre_hooks.values()):
            hook(model, ())
    misshapen = _misshapen(model, model_class, folder)
    never_loaded = sorted({*notes["missing_keys"], *misshapen})
    report.update(
        stage="done",
        status="loads wrong" if never_loaded or notes["unexpected_keys"] else "loads",
        never_loaded=never_loaded,
        unread=sorted(notes["unexpected_keys"]),
    )


def _misshapen(model: Any, model_class: Any, folder: Path) -> list[str]:
    """transformers does not check the shapes of a quantized model's parameters, so this does."""
    with torch.device("meta"):
        dense = model_class._from_config(transformers.AutoConfig.from_pretrained(folder))
    shapes = {name: value.shape for name, value in dense.named_parameters()}
    return [name for name, value in model.named_parameters() if value.shape != shapes.get(name, value.shape)]
