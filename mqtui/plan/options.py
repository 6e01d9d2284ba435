"""What fits on a GPU or in RAM: the model as it is, and in each of the usual presets."""

import math
from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import errors_in
from mqtui.formats.format import COMPRESSED_TENSORS
from mqtui.plan.plan import resolve
from mqtui.preset.files import bundled_presets, load_preset, usual_presets
from mqtui.preset.model import Preset, Serve
from mqtui.runtimes.gpus import find_gpu
from mqtui.runtimes.serving.assessment import assess
from mqtui.text import size_text

OPTION_HEADINGS = ("Preset", "Size", "Fits", "Longest context")

_FIRST_FP8_GPU, _FIRST_FP4_GPU = 8.9, 10.0


class Option(NamedTuple):
    preset: str | None
    """A bundled preset, or None for the model as it is."""
    size_bytes: int
    fits: bool | None
    """With the target's context. It is None where memory cannot be estimated."""
    max_context: int | None

    @property
    def cells(self) -> tuple[str, str, str, str]:
        fits = {True: "yes", False: "no", None: "unknown"}[self.fits]
        context = f"{self.max_context:,}" if self.max_context else ""
        return self.preset or "(as it is)", size_text(self.size_bytes), fits, context


def what_fits(checkpoint: Checkpoint, base: Preset) -> list[Option]:
    """Largest first, for the base's container, GPU and runtimes.

    Presets that fail are left out. If the model is in that container already, so are those that save nothing.
    """
    options, most_bytes = [], math.inf
    if checkpoint.gguf or base.container == checkpoint.container:
        stored = assess(checkpoint, Inventory.stored(checkpoint), base.serve or Serve())
        options.append(Option(None, checkpoint.size_bytes, stored.fits, stored.max_context))
        most_bytes = 0.95 * checkpoint.size_bytes
        if checkpoint.source_problems or not stored.gpu:
            return options
    bundled, own = bundled_presets(), {"serve": base.serve, "runtimes": base.runtimes}
    for name in _usual_presets(base):
        plan = resolve(checkpoint, load_preset(bundled[name]).model_copy(update=own))
        if plan.serving and not errors_in(plan.problems) and plan.tensor_bytes < most_bytes:
            options.append(Option(name, plan.size_bytes, plan.serving.fits, plan.serving.max_context))
    return sorted(options, key=lambda option: -option.size_bytes)


def _usual_presets(base: Preset) -> list[str]:
    """Floating-point formats are listed only for the cards that multiply in them."""
    usual, is_for_vllm = usual_presets(base.container), base.container == COMPRESSED_TENSORS
    generation = (is_for_vllm and base.serve and base.serve.gpu and find_gpu(base.serve.gpu).generation) or 0
    names = ["fp8" if generation >= _FIRST_FP8_GPU else usual.lossless, *usual.narrower]
    return names + ["nvfp4"] * (generation >= _FIRST_FP4_GPU)
