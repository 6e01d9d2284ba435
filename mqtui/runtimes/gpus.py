"""NVIDIA's generations of GPU, by compute capability."""

from mqtui.formats.schemes import Scheme

GENERATIONS = {
    7.5: "Turing",
    8.0: "Ampere",
    8.9: "Ada",
    9.0: "Hopper",
    10.0: "Blackwell",
    12.0: "Blackwell RTX",
}


def gpu_name(capability: float) -> str:
    return f"{GENERATIONS[capability]} ({capability})"


def native_capability(scheme: Scheme) -> float:
    """The first GPUs that multiply in the scheme's own activations. Older ones run it weight-only."""
    if not scheme.activations or scheme.activations.type == "int":
        return min(GENERATIONS)
    if scheme.scale_type:
        return 10.0
    return 9.0 if scheme.block or scheme.is_integer else 8.9
