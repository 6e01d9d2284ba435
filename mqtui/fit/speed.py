"""How fast a plan reads prompts on a CPU, and how fast one of its size has to.

llama.cpp multiplies Q4_K twice as fast as Q5_K and IQ4_XS, which lose less for their bytes. Left to itself,
a fit to Q4_K_M's size mixes those two, and has half of Q4_K_M's speed.
"""

from math import prod

import numpy as np

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.fit.allowed import AllowedChoices
from mqtui.fit.measurement import is_end, weight_shares
from mqtui.fit.options import FitOptions
from mqtui.fit.units import Unit
from mqtui.fit.writer import Assignment
from mqtui.formats.ggml import GGML_TYPES, GGUF
from mqtui.preset.model import Group, Preset
from mqtui.runtimes.gpus import find_memory

_TIMES = {"Q2_K": 1.35, "Q3_K": 1.94, "IQ4_XS": 2.24, "IQ4_NL": 1.16, "Q4_K": 1.0}
_TIMES |= {"Q5_0": 1.94, "Q5_K": 2.28, "Q6_K": 1.75, "Q8_0": 1.26}
"""With AVX2, from benchmarks/gguf_types.py."""
_UNQUANTIZED_TIME = 1.66
_HEAD_TYPE = GGML_TYPES["Q6_K"]  # in llama.cpp's mixes
_BITS, _LONGEST_TIMES = (4.35, 4.7, 4.9, 5.5), (2.4, 1.22, 1.22, 2.4)
"""Without its head, Q4_K_M has 4.75 to 4.85 bits a weight, and takes 1.1 times as long as Q4_K. The mixes
below and above it are as slow as any type."""


def weighs_speed(base: Preset, options: FitOptions) -> bool:
    """Whether the result is a GGUF file that may run on a CPU, and its types are left to the fit."""
    target = base.serve and base.serve.gpu
    return base.container == GGUF and not options.schemes and (not target or find_memory(target).is_ram)


class PromptTime:
    """Relative to the plan with the fastest type in every unit. Of a prompt, the head sees only one token."""

    def __init__(self, checkpoint: Checkpoint, allowed: AllowedChoices) -> None:
        body = [unit for unit in allowed if not is_end(unit.module_sets[0][0])]
        shares = weight_shares(checkpoint, [own for unit in body for own in unit.module_sets])
        self._delays: dict[tuple[Unit, Group], float] = {}
        for unit in body:
            share = sum(shares[first.name] for first, *_ in unit.module_sets)
            times = {choice: _time(choice) for choice in allowed[unit]}
            fastest = min(times.values())
            self._delays |= {(unit, choice): share * (time / fastest - 1) for choice, time in times.items()}
        heads = [unit for unit in allowed if any(own[0].role == "lm_head" for own in unit.module_sets)]
        head_weights = sum(map(_weight_count, heads))
        other_weights = sum(map(_weight_count, allowed)) - head_weights
        head_bytes = head_weights * (_HEAD_TYPE.block_bytes or 0) / _HEAD_TYPE.group_size
        self._sizes = [int(bits * other_weights / 8 + head_bytes) for bits in _BITS]
        self.strictest_size = self._sizes[1]

    def delay(self, assignment: Assignment) -> float:
        """The share of time that these choices add."""
        return sum(self._delays.get(pair, 0.0) for pair in assignment.items())

    def allows(self, assignment: Assignment, size_bytes: int) -> bool:
        """Whether it is nearly as fast as what llama.cpp's own mixes hold in so many bytes."""
        return 1 + self.delay(assignment) <= float(np.interp(size_bytes, self._sizes, _LONGEST_TIMES))


def _weight_count(unit: Unit) -> int:
    """A unit is one tensor, even where that serves as both the embedding and the head."""
    return sum(prod(module.shape) for module in unit.module_sets[0])


def _time(choice: Group) -> float:
    scheme = choice.target()
    return _TIMES.get(scheme.format if scheme else "", _UNQUANTIZED_TIME)
