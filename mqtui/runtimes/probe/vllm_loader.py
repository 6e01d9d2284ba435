"""Runs vLLM's own config parsing, model class, choice of kernels, weight loading and post-processing."""

import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from .fake_tensors import FakeTensorMode, provenance
from .triton_interpreter import multiplied_types
from .vllm_forward import logit_error, logits_of
from .vllm_platform import mock_gpu, mock_rank, one_humming_tuning

Json = dict[str, Any]

_MAX_ERROR = 0.05
"""In the logits. Computing in BF16 gives up to 0.035, and a swapped scale or a dropped sign 0.1 or more."""
_MAX_ROUNDED_ERROR = 0.08
"""Unlike the stand-ins, Triton's kernels multiply the rounded activations, which gives up to 0.055."""

_MAY_STAY_UNREAD = re.compile(r"vision|visual|inv_freq|weight_shape|position_ids")
"""Tensors that a correct load may skip. A vision tower is built only up to the layer that is used."""
_SHARED_WITH_THE_DRAFT = re.compile(r"embed_tokens|shared_head\.head")
"""An MTP head may store copies of these, which its draft model need not read."""


def start(capability: float) -> Callable[[Path, Json, Json], None]:
    mock_gpu(capability)
    return lambda folder, request, report: (compute if "shards" in request else load)(folder, request, report)


@cache
def _parser() -> Any:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def _engine_config(folder: Path, flags: list[str], **settings: Any) -> Any:
    from vllm.engine.arg_utils import EngineArgs

    if flags:
        defaults = vars(_parser().parse_args([]))
        given = vars(_parser().parse_args(flags))
        settings |= {name: value for name, value in given.items() if value != defaults[name]}
    arguments = EngineArgs(model=str(folder), enforce_eager=True, skip_tokenizer_init=True, **settings)
    return arguments.create_engine_config()


def compute(folder: Path, request: Json, report: Json) -> None:
    """Load the real weights, and compare the logits with the expected ones, until a sequence agrees."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.v1.worker.workspace import init_workspace_manager

    for number, shard in enumerate(request["shards"]):
        (folder / f"{number}.safetensors").symlink_to(shard)
    # An earlier load may have left fake tensors in these two.
    rotary_embedding._ROPE_DICT.clear()
    init_workspace_manager(torch.device("cpu"))
    mock_rank(0, 1)
    report["stage"] = "config"
    in_pytorch = {"custom_ops": ["none", "+quant_fp8"]}  # vLLM's own plain code for norms, RoPE and the like
    config = _engine_config(folder, request["flags"], compilation_config=in_pytorch)
    with set_current_vllm_config(config), one_humming_tuning():
        report["stage"] = "load"
        model = DefaultModelLoader(config.load_config).load_model(config, config.model_config)
        report["stage"] = "compute"
        expected, errors = load_file(request["expected"]), []
        multiplied_types.clear()
        for tokens, logits in zip(expected["tokens"], expected["logits"], strict=True):
            errors.append(logit_error(logits_of(model, config, tokens), logits))
            is_rounded = multiplied_types & {"fp8e4nv", "int8"}
            if errors[-1] <= (_MAX_ROUNDED_ERROR if is_rounded else _MAX_ERROR):
                report.update(stage="done", status="loads", logit_error=errors[-1])
                return
    reason = f"its logits differ from those of the decoded weights by {min(errors):.0%}"
    report.update(stage="done", status="loads wrong", error=reason, logit_error=min(errors))


def load(folder: Path, request: Json, report: Json) -> None:
    """Load fake tensors on each rank in turn."""
    from vllm.config import set_current_vllm_config

    report["stage"] = "config"
    ranks = request["ranks"]
    settings = {"tensor_parallel_size": ranks, "kv_cache_dtype": request["kv_cache"]}
    config = _engine_config(folder, request["flags"], **settings)
    loads, sizes = [], []
    with set_current_vllm_config(config):
        for rank in range(ranks):
            mock_rank(rank, ranks)
            config.compilation_config.static_forward_context.clear()
            loads += (outcomes := _load_rank(config, request, report))
            sizes.append(sum(size for own in outcomes for size in own.sizes.values()))
        read = set().union(*(own.read for own in loads))
        unread = {name for name in request["tensors"].keys() - read if _is_wanted(name, config)}
        never_loaded = set().union(*(own.never_loaded for own in loads))
        report.update(
            stage="done",
            status="loads wrong" if unread or never_loaded else "loads",
            unread=sorted(unread),
            never_loaded=sorted(never_loaded),
            weight_bytes=max(sizes),
        )
        disputed = sorted(set().union(*(own.disputed for own in loads)))
        if disputed and report["status"] == "loads":
            doubt = f"it fills {disputed[0]}, yet its optional check for missing weights says otherwise"
            report.update(status="unknown", error=doubt)
        if request["context"]:
            report["kv_bytes"] = _cache_bytes(config, request["context"])


def _is_wanted(tensor: str, config: Any) -> bool:
    """Only the draft model loads an MTP head, whose layers may be numbered past the model's depth."""
    text_config, layer = config.model_config.hf_text_config, re.search(r"layers\.(\d+)\.", tensor)
    is_past = layer and int(layer[1]) >= getattr(text_config, "num_hidden_layers", math.inf)
    is_mtp = "mtp" in tensor or (is_past and getattr(text_config, "num_nextn_predict_layers", 0))
    if is_mtp and (not config.speculative_config or _SHARED_WITH_THE_DRAFT.search(tensor)):
        return False
    return not _MAY_STAY_UNREAD.search(tensor)


def _load_rank(config: Any, request: Json, report: Json) -> list[SimpleNamespace]:
    """The outcome of the model, and then that of its draft if the flags ask for speculative decoding."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    mode, outcomes = FakeTensorMode(), []

    def load_weights(loader: Any, model: Any, _: Any) -> None:
        report["stage"] = "load"
        loaded = model.load_weights(mode.checkpoint(request))
        parameters = dict(model.named_parameters())
        missing = {name for name, value in parameters.items() if provenance(value).unwritten_bytes > 0}
        untracked = _untracked(loader, model, loaded)
        fed = {
            name for name, value in parameters.items() if provenance(value).sources or name.endswith("_shape")
        }
        storages = {id(provenance(value)): name for name, value in reversed(parameters.items())}
        outcome = SimpleNamespace(
            disputed=untracked & (fed - missing),
            never_loaded={name for name in missing | (untracked - fed) if _is_needed(model, name)},
            read=mode.read.union(*(provenance(value).sources for value in parameters.values())),
            sizes={name: parameters[name].untyped_storage().nbytes() for name in storages.values()},
        )
        outcomes.append(outcome)
        report.update(stage="process", layers=report.get("layers", {}) | _layers(model))

    def multiply(_: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
        """MLA decodes kv_b_proj as it loads, by multiplying it with an identity."""
        return x.new_zeros(len(x), layer.output_size_per_partition)

    report["stage"] = "build"
    with (
        mode,
        patch.object(compressed_tensors.CompressedTensorsLinearMethod, "apply", multiply),
        patch.object(DefaultModelLoader, "load_weights", load_weights),
    ):
        model = DefaultModelLoader(config.load_config).load_model(config, config.model_config)
        if config.speculative_config:
            from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

            report["stage"] = "build"
            draft = load_eagle_model(model, config)
            _forget_shared(outcomes[-1], draft, model)
    return outcomes


def _forget_shared(outcome: SimpleNamespace, draft: Any, model: Any) -> None:
    """Once the draft has loaded, vLLM replaces its embedding and its output head by the model's."""
    modules = set(model.modules())
    names = draft.named_modules(remove_duplicate=False)
    shared = tuple(f"{name}." for name, module in names if module in modules)
    outcome.never_loaded = {name for name in outcome.never_loaded if not name.startswith(shared)}
    outcome.disputed = {name for name in outcome.disputed if not name.startswith(shared)}
    outcome.sizes = {name: size for name, size in outcome.sizes.items() if not name.startswith(shared)}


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
