"""Streaming through torch: on any device, and for sources that must be decoded, merged or rearranged."""

import itertools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch

from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.journal import Errors
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.io.transcode import repack, transcode
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer, naming_non_finite
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.engine.quantize.stacks import STACK_BYTES, encode_stack, stack_tasks
from mqtui.engine.tasks import Compute, Copy, Task
from mqtui.plan.entries import output_name
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded


class TensorWorker:
    """Safe to share between threads. Each gets a device, and on a GPU a stream of its own."""

    def __init__(
        self, plan: Plan, hardware: Hardware, path_of: Callable[[str], Path], output: Output
    ) -> None:
        self._plan, self._hardware, self._path_of, self._output = plan, hardware, path_of, output
        self._scales = SharedScales(plan)
        self._next_device = itertools.cycle(hardware.devices).__next__
        self._thread = threading.local()

    def stacks_of(self, tasks: list[Task]) -> Iterator[list[Task]]:
        return stack_tasks(tasks, STACK_BYTES.get(self._hardware.device.type, 0))

    def execute(self, tasks: list[Task]) -> Errors:
        """One task, or a stack of modules to quantize."""
        reader = self._reader()
        if isinstance(first := tasks[0], Copy):
            self._output.write_bytes([first.tensor.name], reader.span(*first).numpy().data, first.start_byte)
            return {}
        computes = cast(list[Compute], tasks)
        entry, modules = first.entry, [task.module for task in computes]
        if first.rows.start == 0 and "bias" in entry.outputs:
            for module in modules:
                self._output.write_rows(output_name(module, "bias"), reader.expert_bias(module))
        if not first.rows:
            return {}
        if entry.repacked:
            for parameter, (data, row) in repack(reader, entry, first.module, first.rows).items():
                self._output.write_rows(output_name(first.module, parameter), data, row)
            return {}
        with naming_non_finite(first.module):
            if entry.action != "quantize":
                self._decode(reader, first)
                return {}
            if len(modules) > 1:
                quantized, errors = encode_stack(reader, computes)
                self._output.write_stack(modules, quantized)
            else:
                encoded = self._quantize(reader, first)
                self._output.write_encoded(first.module, encoded, first.rows.start)
                errors = [(encoded.squared_error, encoded.squared_norm)]
        input_scale = entry.scheme and entry.scheme.input_scale_name
        if input_scale and first.rows.start == 0 and not entry.measured_scale:
            for module in modules:
                scale = torch.tensor([self._scales.inherited_input_scale(reader, module)])
                self._output.write_rows(output_name(module, input_scale), scale)
        return {module.name: sums for module, sums in zip(modules, errors, strict=True)}

    def _reader(self) -> Reader:
        if not hasattr(self._thread, "reader"):
            device = self._next_device()
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream(device))
            self._thread.reader = Reader(self._plan.checkpoint, self._hardware.backend, device, self._path_of)
        return cast(Reader, self._thread.reader)

    def _decode(self, reader: Reader, task: Compute) -> None:
        entry, module, rows, _ = task
        weight = reader.weight(module, rows, DTYPES[entry.outputs["weight"].dtype])
        reader.backend.amax(weight.reshape(-1, weight.shape[-1]))  # refuses NaN and infinity
        self._output.write_rows(output_name(module, "weight"), weight, rows.start)

    def _quantize(self, reader: Reader, task: Compute) -> Encoded:
        entry, module, rows, _ = task
        quantizer = Quantizer.planned(entry, reader.backend)
        if entry.transcoded:
            shared = self._scales.of(reader, module) if quantizer.codec.has_global_scale else MatrixScales()
            if lossless := transcode(reader, entry, module, rows, shared.global_scale):
                return lossless
        scales = self._scales.of(reader, module)
        return quantizer.encode(reader.weight(module, rows), scales=scales)
