"""What vLLM must be told: to load the draft, and the kernels where its own choice would fail or be wrong."""

import json
from typing import NamedTuple

from mqtui.checkpoint.roles import text_config
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.formats.schemes import Scheme, make_scheme

_MXFP4A16 = make_scheme("mxfp4", 16, "group")
WEIGHTS_EXPERT_INPUTS = ("llama4", "llama4_text")
"""These apply the router's weight to an expert's input. Marlin and CUTLASS apply it again; Humming raises."""
DRAFT_TOKENS = 1
"""The tokens that the draft proposes at each step. An MTP block is trained to predict one."""
SPECULATIVE_FLAGS = (
    "--speculative-config",
    json.dumps({"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS}, separators=(",", ":")),
)


class KernelChoice(NamedTuple):
    environment: dict[str, str]
    flags: tuple[str, ...]


def lacks_usual_kernel(scheme: Scheme, generation: float | None) -> bool:
    """vLLM picks CUTLASS for int8 activations, which has none for Blackwell and raises at the first token."""
    return scheme.is_integer and scheme.bits == scheme.activation_bits == 8 and (generation or 0) >= 10.0


def _suits_triton(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.bits in (4, 8) and not scheme.scale_type


def kernel_choice(inventory: Inventory, generation: float | None, with_draft: bool = False) -> KernelChoice:
    """Without a `generation`, it has only the settings that cost nothing on a card that needs none."""
    flags = SPECULATIVE_FLAGS if with_draft else ()
    if inventory.matching.declared.is_foreign:
        return KernelChoice({}, flags)
    served = (inventory if with_draft else inventory.main).weights
    dense = {weights.scheme for weights in served if weights.scheme and not weights.is_routed}
    experts = {weights.scheme for weights in served if weights.is_routed}

    disabled = []
    if any(lacks_usual_kernel(scheme, generation) for scheme in dense):
        disabled.append("CutlassInt8ScaledMMLinearKernel")
    # On Blackwell, this kernel and CUTLASS's for experts round activations to 4 bits, whatever the config.
    if _MXFP4A16 in dense and (generation is None or generation >= 10.0):
        disabled.append("FlashInferMxFp4LinearKernel")
    if _MXFP4A16 in dense and generation in (None, 9.0):  # Hopper prefers it, and it rounds them to FP8
        disabled.append("HummingMxFp4LinearKernel")
    backend, activation = None, text_config(inventory.config).get("hidden_act", "silu")
    if inventory.model_type in WEIGHTS_EXPERT_INPUTS and any(map(_suits_triton, experts)):
        backend = "triton"
    elif experts == {_MXFP4A16} and generation == 10.0 and activation == "silu":
        backend = "deep_gemm"  # its activations are FP8: vLLM offers these experts nothing wider there
    environment = {"VLLM_DISABLED_KERNELS": ",".join(disabled)} if disabled else {}
    return KernelChoice(environment, ("--moe-backend", backend, *flags) if backend else flags)
