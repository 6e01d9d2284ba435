"""Put printed commands through `vllm serve`'s own parser and start-up checks, on a mocked card.

It runs in vLLM's interpreter, beside a copy of the probe. Each JSON line that it reads names a function
here and its arguments, and it prints a line with the result.
"""

import json
import os
import shlex
import sys
import traceback
from unittest import mock

from probe.vllm_platform import mock_gpu, mock_rank

QUERIES = [0.0007, 0.003, -0.3, 1.7, 23.0, -600.0]


def start(command, name, memory_bytes, builds=False, capability=(10, 0)):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    words = shlex.split(command)
    environment = dict(word.split("=", 1) for word in words[1 : words.index("vllm")])
    card = {"get_device_name": lambda *_: name, "get_device_total_memory": lambda *_: memory_bytes}
    card["get_device_capability"] = staticmethod(lambda device_id=0: DeviceCapability(*capability))
    with mock.patch.dict(os.environ, environment), mock.patch.multiple(type(current_platform), **card):
        arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(words[words.index("serve") + 1 :])
        arguments.model, arguments.skip_tokenizer_init = arguments.model_tag, True
        validate_parsed_serve_args(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
        _check_multimodal_budget(config)
        return {
            "tokens": config.scheduler_config.max_num_batched_tokens,
            "sequences": config.scheduler_config.max_num_seqs,
            "fits_context_itself": config.model_config.original_max_model_len == -1,
            "runner": config.model_config.runner_type,
            "draft_tokens": config.num_speculative_tokens,
        } | (_layers(config) if builds else {})


def _check_multimodal_budget(config):
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.v1.core.encoder_cache_manager import compute_mm_encoder_budget

    if config.model_config.is_multimodal_model and config.model_config.is_mm_prefix_lm:
        info = MULTIMODAL_REGISTRY.get_processing_info(config.model_config)
        counts = dict.fromkeys(info.supported_mm_limits, 1)
        tokens = info.get_mm_max_tokens_per_item(config.model_config.max_model_len, counts)
        compute_mm_encoder_budget(config.scheduler_config, tokens)


def _layers(config):
    """What the model's layers use, with FlashInfer and DeepGEMM present as `pip install vllm` leaves them."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.kernels.linear.mxfp4 import flashinfer
    from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.object(flashinfer, "has_flashinfer_cutedsl", lambda: True),
        mock.patch.object(deep_gemm_moe, "is_deep_gemm_supported", lambda: True),
        torch.device("cpu"),
    ):
        layers = list(initialize_model(config).modules())
    dense = (getattr(getattr(layer, "scheme", None), "kernel", None) for layer in layers)
    experts = (getattr(getattr(layer, "quant_method", None), "experts_cls", None) for layer in layers)
    kernels = sorted({own.__name__ for own in (*map(type, filter(None, dense)), *filter(None, experts))})
    attention = next((layer for layer in layers if getattr(layer, "query_quant", None)), None)
    queries = (
        attention and attention.query_quant.forward_native(torch.tensor([QUERIES]), attention._q_scale)[0]
    )
    return {"kernels": kernels, "queries": attention and (QUERIES, queries[0].float().tolist())}


def requantization_error(folder):
    """The share of the first fused set's FP8 codes that loading them changes."""
    import torch
    from safetensors.torch import load_file
    from vllm.model_executor.layers.quantization.utils import w8a8_utils

    def round_(weight, scale):
        return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    stored, names = (
        load_file(f"{folder}/model.safetensors"),
        [f"model.layers.0.self_attn.{own}_proj" for own in "qkv"],
    )
    parts = [stored[f"{name}.weight"] for name in names]
    scales = torch.cat([stored[f"{name}.weight_scale"].float() for name in names])
    with mock.patch.object(w8a8_utils.ops, "scaled_fp8_quant", round_):
        _, loaded = w8a8_utils.requantize_with_max_scale(torch.cat(parts), scales, [*map(len, parts)])
    return {"changed": float((loaded.float() != torch.cat(parts).float()).float().mean())}


def kv_cache_bytes(**measured):
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    return {"bytes": measure_kv_cache_bytes(**measured)}


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    mock_gpu(float(sys.argv[1]))
    mock_rank(0, 1)
    for request in map(json.loads, sys.stdin):
        try:
            reply = globals()[request.pop("function")](**request)
        except (Exception, SystemExit) as error:
            reply = {"error": "".join(traceback.format_exception(error, limit=-3))}
        print(json.dumps(reply), file=replies)
