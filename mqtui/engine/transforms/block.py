"""What a transform is given to work on, and what it reports."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.model.step import Step
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.quantize.quantizer import Quantizer


class LoadedBlock(NamedTuple):
    streamed: StreamedModel
    """Gives the block's parameters by their names in the checkpoint, to be changed in place."""
    step: Step
    """Runs the block on the calibration text."""
    linears: Mapping[str, nn.Linear]
    quantizers: Mapping[str, Quantizer]
    """For those of the linear layers that the plan quantizes."""
    ranks: Ranks
    """Each runs the transform on its own text, and all must arrive at the same weights."""


class Transformed(NamedTuple):
    tensors: list[str]
    """Every tensor that has changed."""
    skipped: list[str]
    """The modules that were planned to change, but whose change would have altered the block's function."""


Work = Callable[[Any, LoadedBlock], Transformed]
"""It gets what the transform's planner gave, and changes one block."""
