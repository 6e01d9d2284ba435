"""The streaming worker. A run of tasks takes one read, one kernel call for like modules, and few writes.

A model of small experts has tens of thousands of tensors, so the Python for each only looks up its offsets.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mqtui.checkpoint.module import Module
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.journal import Errors
from mqtui.engine.io.output import Output, Part, column_order
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.io.transcode import inherited_input_scale, repack, transcode
from mqtui.engine.quantize.damage import damaged_weights, naming_non_finite
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.engine.tasks import TASK_BYTES, Compute, Convert, Copy, Task
from mqtui.plan.entries import ModulePlan, output_name
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import EncodedStack, NonFiniteError


class _Stack(NamedTuple):
    """The same rows of like modules. Rows are quantized independently, so stacking changes no byte."""

    entry: ModulePlan
    rows: range
    only: Module | None
    """Set for a module that cannot share a call: it has a scale per tensor, or ends in a partial block."""


class Worker:
    """Safe to share between threads. Each gets a device, and on a GPU a stream of its own."""

    def __init__(
        self, plan: Plan, hardware: Hardware, path_of: Callable[[str], Path], output: Output
    ) -> None:
        self._plan, self._backend, self._path_of, self._output = plan, hardware.backend, path_of, output
        self._scales = SharedScales(plan)
        self._quantizer = cache(lambda entry: Quantizer.planned(entry, hardware.backend))
        self._next_device = itertools.cycle(hardware.devices).__next__
        self._thread = threading.local()

    def execute(self, run: Sequence[Task]) -> Errors:
        reader, errors = self._reader(), Errors()
        copies = [task for task in run if isinstance(task, Copy)]
        parts = [
            (copy.tensor.name, copy.start_byte, data)
            for copy, data in zip(copies, reader.spans(copies), strict=True)
        ]
        parts += [self._converted(reader, task) for task in run if isinstance(task, Convert)]
        stacks: dict[_Stack, list[Module]] = defaultdict(list)
        for task in (task for task in run if isinstance(task, Compute)):
            if task.rows.start == 0:
                parts += self._beside_weight(reader, task)
            if not task.rows:
                continue
            if unrounded := self._without_rounding(reader, task):
                parts += unrounded
                errors |= {task.module.name: (0.0, 0.0)} if task.entry.transcoded else {}
            else:
                stacks[self._stack_of(task)].append(task.module)
        weights = reader.stacks(
            [(modules, stack.rows) for stack, modules in stacks.items()], self._thread.memory
        )
        for (stack, modules), own in zip(stacks.items(), weights, strict=True):
            encoded = self._encode(reader, stack.entry, modules, own)
            parts += self._output.encoded_parts(modules, encoded, stack.rows.start)
            errors |= {
                module.name: (error, norm)
                for module, (error, norm) in zip(modules, encoded.sums, strict=True)
            }
        self._output.write(parts)
        return errors

    def _reader(self) -> Reader:
        if not hasattr(self._thread, "reader"):
            device = self._next_device()
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream(device))
            self._thread.reader = Reader(self._plan.checkpoint, self._backend, device, self._path_of)
            self._thread.memory = self._thread.reader.host_memory(TASK_BYTES)
        return cast(Reader, self._thread.reader)

    def _converted(self, reader: Reader, task: Convert) -> Part:
        values = reader.tensor(task.tensor.name).float()
        if not values.isfinite().all():
            raise damaged_weights(task.module, task.tensor)
        return self._output.rows_part(task.tensor.name, values)

    def _beside_weight(self, reader: Reader, task: Compute) -> list[Part]:
        """An expert's part of a stacked bias, and an activation scale that the source has measured."""
        entry, module, rows, _ = task
        tensors = {"bias": reader.expert_bias(module)} if "bias" in entry.outputs else {}
        if rows and entry.scheme and entry.scheme.input_scale_name and not entry.measured_scale:
            tensors[entry.scheme.input_scale_name] = inherited_input_scale(reader, module)
        return [self._output.rows_part(output_name(module, name), data) for name, data in tensors.items()]

    def _without_rounding(self, reader: Reader, task: Compute) -> list[Part]:
        """Rows that are decoded, or whose stored codes are only laid out anew. Nothing for any others."""
        entry, module, rows, _ = task
        if not entry.scheme:
            weight = reader.weight(module, rows, DTYPES[entry.outputs["weight"].dtype])
            with naming_non_finite(module):
                self._backend.amax(weight.reshape(-1, weight.shape[-1]))
            return [self._output.rows_part(output_name(module, "weight"), weight, rows.start)]
        stored = None
        if entry.transcoded:
            global_scale = (
                self._scales.of(reader, module).global_scale if entry.scheme.has_global_scale else 1.0
            )
            stored = transcode(reader, entry, module, rows, global_scale)
        elif entry.repacked:
            stored = repack(reader, entry, module, rows)
        return self._output.encoded_parts([module], EncodedStack.of([stored]), rows.start) if stored else []

    def _stack_of(self, task: Compute) -> _Stack:
        quantizer = self._quantizer(task.entry)
        is_alone = quantizer.per_tensor or len(task.rows) % quantizer.codec.block_rows
        return _Stack(task.entry, task.rows, task.module if is_alone else None)

    def _encode(
        self, reader: Reader, entry: ModulePlan, modules: list[Module], weights: Tensor
    ) -> EncodedStack:
        quantizer, scales = self._quantizer(entry), [self._scales.of(reader, module) for module in modules]
        columns = column_order(self._plan, modules[0].name, weights.device)
        try:
            return self._backend.encode_many(
                weights if columns is None else weights[..., columns],
                quantizer.codec,
                [own.global_scale for own in scales],
                n_candidates=quantizer.n_candidates,
                tensor_scale=scales[0].tensor_scale,
            )
        except NonFiniteError:
            raise damaged_weights(
                modules[weights.isfinite().flatten(1).all(1).tolist().index(False)]
            ) from None
