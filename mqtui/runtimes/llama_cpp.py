"""llama.cpp, and so Ollama and LM Studio, which are built on it.

Any mix of ggml's types loads, so there is little to check: planning refuses the families that it lacks.
"""

from collections.abc import Sequence

from mqtui.checkpoint.matching import SORTED
from mqtui.formats.ggml import GGUF
from mqtui.runtimes.runtime import Runtime
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.serving.llama_cpp import CHECKPOINTS, LlamaCppCache
from mqtui.text import shell_text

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


def server_command(model: Sequence[str], serving: Serving) -> str:
    """`model` has the flags that name the file.

    By default the server would take the model's whole context, four slots, and up to 8 GiB of RAM for old
    prompts. No laptop has that to spare.
    """
    sequences = serving.target.sequences
    words = ["--ctx-size", str(serving.context * sequences), "--parallel", str(sequences)]
    if not serving.gpu or serving.gpu.is_ram:
        words += ["--cache-ram", "0"]
    if isinstance(serving.cache, LlamaCppCache) and serving.cache.needs_checkpoints:
        words += ["--ctx-checkpoints", str(CHECKPOINTS)]
    return shell_text(["llama-server", *model, *words])
