"""llama.cpp, and so Ollama and LM Studio, which are built on it.

Any mix of ggml's types loads, so there is little to check: planning refuses the families that it lacks.
"""

from mqtui.checkpoint.matching import SORTED
from mqtui.formats.ggml import GGUF
from mqtui.runtimes.runtime import Runtime

LLAMA_CPP = Runtime(
    "llama.cpp",
    lambda: "b9222",
    basis="tried",
    priority=SORTED,
    gpus=(),
    model_checks=(),
    quantization_checks=(),
    container=GGUF,
)
