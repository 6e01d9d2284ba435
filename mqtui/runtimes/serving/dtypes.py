"""The dtype that vLLM runs a model in."""

_UNSTABLE_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


def runs_in_fp32(model_type: str, generation: float | None) -> bool:
    """Turing has no BF16, and vLLM forbids FP16 for some families. Everything else runs in 16 bits."""
    return generation == 7.5 and model_type in _UNSTABLE_IN_FP16
