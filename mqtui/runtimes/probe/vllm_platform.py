"""vLLM's CUDA platform on a machine without a GPU: tensors stay on the CPU, and compiled code is mocked."""

import importlib.util
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from transformers.utils.import_utils import is_torchvision_available

from . import vllm_kernels
from .triton_interpreter import speed_up, support_narrow_floats

_COMPILED = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm100",
    "cuda",
    "cuda.bindings",
    "cuda.bindings.driver",
    "humming.ops.bench",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
)
_TORCHVISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
_NEED_A_DEVICE = ("vllm.v1.attention.backends.mla.cutlass_mla", "flashinfer", "deep_gemm")
"""These are hidden, so that vLLM chooses among the back ends that can be set up without one."""
_LARGE_TILES = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 512, "BLOCK_SIZE_K": 256}


class _Operators(SimpleNamespace):
    """Any operator exists, but calling one that was not given raises."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, MagicMock(side_effect=RuntimeError(f"no mock for {name}")))


def _patch(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def mock_gpu(capability: float) -> None:
    """Call once, before vLLM is imported."""
    major, minor = divmod(round(capability * 10), 10)
    gpu = SimpleNamespace(
        name="mock",
        index=0,
        major=major,
        minor=minor,
        sm_major=major,
        sm_version=10 * major + minor,
        is_ppu=False,
        is_integrated=False,
        total_memory=80 << 30,
        multi_processor_count=132,
        sm_count=132,
        max_registers_per_sm=1 << 16,
        max_threads_per_sm=2048,
        max_smem_size=227 << 10,
        l2_cache_size=40 << 20,
        memory_bandwidth_gbps=2000,
        tensorcore_tops=dict.fromkeys(("float16", "bfloat16", "int8", "int4", "float8e4m3"), 300),
    )
    _hide_compiled_modules()
    _patch_torch(gpu)
    _patch_vllm(major, minor)
    _patch_humming(gpu)


def mock_rank(rank: int, ranks: int) -> None:
    """Loading needs no communication, so the ranks take turns in this process."""
    from vllm.distributed import parallel_state

    collectives = dict.fromkeys(("all_reduce", "all_gather", "gather"), lambda tensor, *_, **__: tensor)
    alone = MagicMock(rank=0, rank_in_group=0, world_size=1)
    together = MagicMock(rank=rank, rank_in_group=rank, world_size=ranks, **collectives)
    _patch(parallel_state, _PP=alone, _DP=alone, _DCP=alone, _PCP=alone)
    _patch(parallel_state, _TP=together, _EP=together, _WORLD=together)


def one_humming_tuning() -> Any:
    """A context in which Humming is tuned for one batch size. For all of them, that takes seconds a layer."""
    from humming import tune

    tuning = tune._get_heuristics_config
    return patch.object(
        tune,
        "_get_heuristics_config",
        lambda layer, rows, *rest: (
            tuning(layer, rows, *rest) if rows else [[0, 1 << 30, tuning(layer, 64, *rest)]]
        ),
    )


def _hide_compiled_modules() -> None:
    is_torchvision_available()  # transformers caches this answer, so ask before torchvision is mocked
    missing = () if importlib.util.find_spec("torchvision") else _TORCHVISION
    modules: dict[str, Any] = sys.modules
    for name in (*_COMPILED, *missing):
        modules[name] = MagicMock(bf16x3_router_gemm=lambda x, weight: x.float() @ weight.T)
    modules.setdefault("xgrammar", MagicMock())  # only a server needs the real one, and imports it first
    modules.update(dict.fromkeys(_NEED_A_DEVICE))


def _patch_torch(gpu: SimpleNamespace) -> None:
    _patch(torch.cuda, Stream=MagicMock, Event=MagicMock, device=lambda _: nullcontext())
    _patch(torch.cuda, get_device_properties=lambda *_: gpu, current_device=lambda: 0)
    _patch(torch.cuda, get_device_capability=lambda *_: (gpu.major, gpu.minor))
    _patch(
        torch.cuda,
        is_current_stream_capturing=lambda: False,
        current_stream=MagicMock(),
        set_stream=MagicMock(),
    )
    _patch(torch, Event=MagicMock)
    _patch(torch.Tensor, cuda=lambda tensor, *_, **__: tensor)
    for name in ("empty_cache", "max_memory_allocated", "current_device_index", "synchronize"):
        setattr(torch.accelerator, name, lambda *_, **__: 0)

    register_fake = torch.library.register_fake

    def register_unless_compiled(op: Any, *arguments: Any, **named: Any) -> Any:
        return (lambda function: function) if "_C::" in str(op) else register_fake(op, *arguments, **named)

    _patch(torch.library, register_fake=register_unless_compiled)
    # The five thresholds are assumed: the real answers are compiled in.
    operators = _Operators(
        cutlass_scaled_mm_supports_fp8=lambda sm: sm >= 89,
        cutlass_scaled_mm_supports_block_fp8=lambda sm: sm >= 90,
        cutlass_scaled_mm_supports_fp4=lambda sm: sm >= 100,
        cutlass_group_gemm_supported=lambda sm: 90 <= sm < 120,
        mxfp4_experts_quant_supported=lambda sm: 100 <= sm < 120,
        **vllm_kernels.STAND_INS,
    )
    for operator in vars(operators).values():
        operator.default = operator
    _patch(torch.ops, _C=operators, _moe_C=operators)


def _patch_vllm(major: int, minor: int) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    answers = {
        "device_type": "cpu",
        "dispatch_key": "CPU",
        "device_count": classmethod(lambda _: 64),
        "get_device_capability": classmethod(lambda _, device_id=0: DeviceCapability(major, minor)),
        "is_pin_memory_available": classmethod(lambda _: False),
        "is_arch_support_pdl": classmethod(lambda _: False),
    }
    _patch(vllm.platforms, _current_platform=type("MockPlatform", (NonNvmlCudaPlatform,), answers)())

    from vllm.triton_utils import HAS_TRITON, triton

    def triton_config(kwargs: Any, num_warps: int = 4, num_stages: int = 3, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages)

    if HAS_TRITON:
        support_narrow_floats()
        speed_up()
    else:
        _patch(triton, Config=triton_config)

    from vllm.config import model as model_config
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.models import registry
    from vllm.model_executor.models.transformers import multimodal
    from vllm.v1.attention.ops import shardq
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    usual_tiles = (
        fused_moe.get_default_config
    )  # Triton's interpreter takes about as long for a tile of any size
    _patch(fused_moe, get_default_config=lambda *args: usual_tiles(*args) | _LARGE_TILES)
    _patch(fused_moe, should_moe_wna16_use_cuda=lambda *_, **__: False)  # its Triton twin takes its place
    # The Transformers back end would ask the model's processor, which has no part in loading weights.
    _patch(model_config, processor_has_attr=lambda *_, **__: False)
    _patch(multimodal.MultiModalProcessingInfo, _get_supported_modalities=lambda _: ["image"])
    _patch(registry, _run_in_subprocess=lambda function: function())  # a child would lack the mocks
    _patch(sparse_attn_indexer, has_deep_gemm=lambda: True)  # only its forward pass calls DeepGEMM
    _patch(shardq, ShardQWorkspace=MagicMock())  # memory that ranks share, for the forward pass


def _patch_humming(gpu: SimpleNamespace) -> None:
    """Humming's checks and its reference decoder run; its repacking, which is compiled, does not."""
    from humming import device, ops, transform

    _patch(device.current_device, _value=gpu)
    _patch(device.DeviceInfo, __new__=lambda _, index=None: gpu)
    _patch(
        ops,
        convert_weight=lambda weight, *_, check_only=False, **__: torch.tensor(0) if check_only else weight,
        unpack_weight=vllm_kernels.unpack,
        dequant_weight=vllm_kernels.minifloats,
        humming_gemm=vllm_kernels.humming_gemm,
        process_input=vllm_kernels.humming_process_input,
    )
    _patch(transform, transform_humming_tensors=lambda *args, **_: transform.check_and_pad_tensors(*args))
