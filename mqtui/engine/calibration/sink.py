"""Where calibration's results go. Every rank arrives at them, and rank 0 writes them."""

from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.hardware.ranks import Ranks
from mqtui.engine.io.output import Output
from mqtui_kernels.codec import Encoded


class Sink:
    def __init__(self, output: Output, ranks: Ranks) -> None:
        self._output, self.ranks = output, ranks

    def write_module(self, module: Module, encoded: Encoded) -> None:
        if self.ranks.leads:
            self._output.write_module(module, encoded)

    def write_tensor(self, name: str, data: Tensor) -> None:
        if self.ranks.leads:
            self._output.write_tensor(name, data)

    def abandon(self) -> None:
        self._output.abandon()

    def commit(self, key: str) -> None:
        """Only once every rank is here; and none goes on before the record is durable."""
        self.ranks.gather(None)
        self.ranks.by_leader(lambda: self._output.commit(key))
