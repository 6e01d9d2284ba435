"""Runs vLLM's own config parsing, model class, choice of kernels, weight loading and post-processing."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .fake_tensors import FakeTensorMode, provenance
from .vllm_platform import mock_gpu, mock_rank

Json = dict[str, Any]

_MAY_STAY_UNREAD = re.compile(r"vision|visual|mtp|inv_freq|weight_shape|position_ids")
"""Tensors that a correct load may skip. A vision tower is built only up to the layer that is used."""


def start(capability: float) -> Callable[[Path, Json, Json], None]:
    mock_gpu(capability)
    return load


def load(folder: Path, request: Json, report: Json) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    report["stage"] = "config"
    ranks = request["ranks"]
    config = EngineArgs(
        model=str(folder),
        tensor_parallel_size=ranks,
        kv_cache_dtype=request["kv_cache"],
        enforce_eager=True,
        skip_tokenizer_init=True,
    ).create_engine_config()
    loads = []
    with set_current_vllm_config(config):
        for rank in range(ranks):
            mock_rank(rank, ranks)
            config.compilation_config.static_forward_context.clear()
            loads.append(_load_rank(config, request, report))
        read = set().union(*(rank.read for rank in loads))
        text_config = config.model_config.hf_text_config
        unread = {name for name in request["tensors"].keys() - read if _is_wanted(name, text_config)}
        never_loaded = set().union(*(rank.never_loaded for rank in loads))
        report.update(
            stage="done",
            status="loads wrong" if unread or never_loaded else "loads",
            unread=sorted(unread),
            never_loaded=sorted(never_loaded),
            weight_bytes=max(rank.weight_bytes for rank in loads),
        )
        disputed = sorted(set().union(*(rank.disputed for rank in loads)))
        if disputed and report["status"] == "loads":
            doubt = f"it fills {disputed[0]}, yet its optional check for missing weights says otherwise"
            report.update(status="unknown", error=doubt)
        if request["context"]:
            report["kv_bytes"] = _cache_bytes(config, request["context"])


def _is_wanted(tensor: str, text_config: Any) -> bool:
    """Layers numbered past the model's depth are MTP layers, which only speculative decoding loads."""
    layer = re.search(r"layers\.(\d+)\.", tensor)
    predicts = layer and int(layer[1]) >= getattr(text_config, "num_hidden_layers", math.inf)
    return not (
        _MAY_STAY_UNREAD.search(tensor) or (predicts and getattr(text_config, "num_nextn_predict_layers", 0))
    )


def _load_rank(config: Any, request: Json, report: Json) -> SimpleNamespace:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    mode, outcome = FakeTensorMode(), SimpleNamespace()
    loader = DefaultModelLoader(config.load_config)

    def load_weights(model: Any, _: Any) -> None:
        report["stage"] = "load"
        loaded = model.load_weights(mode.checkpoint(request))
        parameters = dict(model.named_parameters())
        missing = {name for name, value in parameters.items() if provenance(value).unwritten_bytes > 0}
        untracked = _untracked(loader, model, loaded)
        fed = {
            name for name, value in parameters.items() if provenance(value).sources or name.endswith("_shape")
        }
        outcome.disputed = untracked & (fed - missing)
        missing |= untracked - fed
        storages = {id(provenance(value)): value.untyped_storage() for value in parameters.values()}
        outcome.never_loaded = {name for name in missing if _is_needed(model, name)}
        outcome.read = mode.read.union(*(provenance(value).sources for value in parameters.values()))
        outcome.weight_bytes = sum(storage.nbytes() for storage in storages.values())
        report.update(stage="process", layers=_layers(model))

    loader.load_weights = load_weights
    report["stage"] = "build"
    with mode:
        loader.load_model(config, config.model_config)
    return outcome


def _untracked(loader: Any, model: Any, loaded: set[str] | None) -> set[str]:
    """What vLLM's own check for missing weights finds. It is off for quantized models, unless asked for."""
    if loaded is None:
        return set()
    aliases = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(aliases[name]) for name in loaded if name in aliases}
    tied = {name for name, value in aliases.items() if id(value) in filled}
    try:
        loader.track_weights_loading(model, set(loaded) | tied, quantized=True)
    except ValueError as error:
        return set(str(error).split("'")[1::2])
    return set()


def _is_needed(model: Any, name: str) -> bool:
    """NVFP4 experts with 16-bit activations have input scales that nothing reads."""
    if not name.endswith("input_global_scale"):  # vLLM's check also names parts of parameters
        return True
    method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
    return not getattr(method, "use_a16", False)


def _layers(model: Any) -> dict[str, list[str]]:
    """Each layer that could be quantized, by the name that targets must match, with the tensors in it."""
    return {
        getattr(layer, "layer_name", None) or getattr(layer, "prefix", None) or name: sorted(
            set().union(*(provenance(value).sources for value in layer.parameters(recurse=False)))
        )
        for name, layer in model.named_modules()
        if getattr(layer, "quant_method", None)
    }


def _cache_bytes(config: Any, context: int) -> int:
    """Follow vLLM's own steps to the size of the KV cache that one sequence needs on each rank."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    # The context is set after loading, as vLLM does to fit it, so it cannot change whether the weights load.
    config.model_config.max_model_len = context
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    resolve_kv_cache_layout(config, [layouts], layers.values())
    groups = planning.get_global_kv_cache_groups(config, [layers])
    builder = planning.get_kv_cache_config_builder(config)
    return int(planning._max_memory_usage_bytes_from_groups(builder, config, groups))
