"""What fits on a GPU: the model as it is, and in each of the usual presets."""

from typing import NamedTuple

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.containers.compressed_tensors.inventory import Inventory
from mqtui.errors import errors_in
from mqtui.plan.plan import resolve
from mqtui.preset.files import bundled_presets, load_preset
from mqtui.preset.model import Preset, Serve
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
    """Largest first, for the base's GPU and runtimes. Presets that fail or save nothing are left out."""
    stored = assess(checkpoint, Inventory.stored(checkpoint), base.serve or Serve())
    options = [Option(None, checkpoint.size_bytes, stored.fits, stored.max_context)]
    if not stored.gpu:
        return options
    bundled = bundled_presets()
    for name in _usual_presets(stored.gpu.generation or 0):
        preset = load_preset(bundled[name]).model_copy(
            update={"serve": base.serve, "runtimes": base.runtimes}
        )
        plan = resolve(checkpoint, preset)
        if plan.serving and not errors_in(plan.problems) and plan.tensor_bytes < 0.95 * checkpoint.size_bytes:
            options.append(Option(name, plan.size_bytes, plan.serving.fits, plan.serving.max_context))
    return sorted(options, key=lambda option: -option.size_bytes)


def _usual_presets(generation: float) -> list[str]:
    """Floating-point formats are listed only for the cards that multiply in them."""
    names = ["fp8" if generation >= _FIRST_FP8_GPU else "w8a16", "int6", "int5", "int4", "int3"]
    return names + ["nvfp4"] * (generation >= _FIRST_FP4_GPU)
