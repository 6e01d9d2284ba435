"""Runs vLLM's own config parsing, model class, choice of kernels, weight loading and post-processing."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .hollow import HollowMode, history
from .vllm_platform import pretend_gpu, pretend_rank

Json = dict[str, Any]

_SPARE = re.compile(r"vision|visual|mtp|inv_freq|weight_shape|position_ids")
"""Tensors that a sound load may leave unread. A tower is built only up to the layer that is used."""


def start(capability: float) -> Callable[[Path, Json, Json], None]:
    pretend_gpu(capability)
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
            pretend_rank(rank, ranks)
            config.compilation_config.static_forward_context.clear()
            loads.append(_load_rank(config, request, report))
        read = set().union(*(rank.read for rank in loads))
        text_config = config.model_config.hf_text_config
        unread = {name for name in request["tensors"].keys() - read if _is_wanted(name, text_config)}
        never_loaded = set().union(*(rank.never_loaded for rank in loads))
        fullest = max((rank.parameter_bytes for rank in loads), key=lambda sizes: sum(sizes.values()))
        report.update(
            stage="done",
            status="loads wrong" if unread or never_loaded else "loads",
            unread=sorted(unread),
            never_loaded=sorted(never_loaded),
            weight_bytes=sum(fullest.values()),
            parameter_bytes=fullest,
            kv_cache=config.cache_config.cache_dtype,
        )
        disputed = sorted(set().union(*(rank.disputed for rank in loads)))
        if disputed and report["status"] == "loads":
            doubt = f"it fills {disputed[0]}, yet its optional check for missing weights says otherwise"
            report.update(status="unknown", error=doubt)
        if request["context"]:
            report.update(_plan_cache(config, request["context"], request["batch_tokens"]))


def _is_wanted(tensor: str, text_config: Any) -> bool:
    """The layers past the last predict further tokens, and only speculative decoding loads them."""
    layer = re.search(r"layers\.(\d+)\.", tensor)
    predicts = layer and int(layer[1]) >= getattr(text_config, "num_hidden_layers", math.inf)
    return not (_SPARE.search(tensor) or (predicts and getattr(text_config, "num_nextn_predict_layers", 0)))


def _load_rank(config: Any, request: Json, report: Json) -> SimpleNamespace:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_inspection import collect_layer_backends

    mode, outcome = HollowMode(), SimpleNamespace()
    loader = DefaultModelLoader(config.load_config)

    def load_weights(model: Any, _: Any) -> None:
        report.update(stage="load", model=type(model).__name__)
        report["kernels"] = [str(vars(layer)) for layer in collect_layer_backends(model)]
        loaded = model.load_weights(mode.checkpoint(request))
        parameters = dict(model.named_parameters())
        missing = {name for name, value in parameters.items() if history(value).unwritten_bytes > 0}
        untracked = _untracked(loader, model, loaded)
        fed = {
            name for name, value in parameters.items() if history(value).sources or name.endswith("_shape")
        }
        outcome.disputed = untracked & (fed - missing)
        missing |= untracked - fed
        owners = {id(history(value)): name for name, value in parameters.items()}
        outcome.never_loaded = {name for name in missing if _is_needed(model, name)}
        outcome.read = mode.read.union(*(history(value).sources for value in parameters.values()))
        outcome.parameter_bytes = {
            name: parameters[name].untyped_storage().nbytes() for name in owners.values()
        }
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
            set().union(*(history(value).sources for value in layer.parameters(recurse=False)))
        )
        for name, layer in model.named_modules()
        if getattr(layer, "quant_method", None)
    }


def _plan_cache(config: Any, context: int, batch_tokens: int | None) -> Json:
    """The engine's own steps from a loaded model to the bytes that one sequence needs on each rank."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    # Set after loading, as vLLM's own fitting does, so that neither can change whether the weights load.
    config.model_config.max_model_len = context
    if batch_tokens:
        config.scheduler_config.max_num_batched_tokens = batch_tokens
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    resolve_kv_cache_layout(config, [layouts], layers.values())
    groups = planning.get_global_kv_cache_groups(config, [layers])
    plan = planning.get_kv_cache_config_builder(config), config, groups
    return {
        "kv_bytes": planning._max_memory_usage_bytes_from_groups(*plan),
        "kv_block_bytes": planning._pool_bytes_per_block_from_builder(*plan),
        "kv_groups": [
            {
                "kind": group.manager_cls.__name__.removesuffix("Manager"),
                "layers": len(group.layer_names),
                "block_size": group.block_size,
                "page_bytes": [spec.page_size_bytes for spec in group.kv_cache_specs.values()],
                "blocks": group.max_allocated_blocks_per_request(config),
            }
            for group in groups
        ],
    }
