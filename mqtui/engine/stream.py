"""Read, quantize and write on a pool of threads. No shard, and no large tensor, is ever held whole."""

import itertools
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import psutil
import torch

from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.journal import Record
from mqtui.engine.io.output import Output
from mqtui.engine.io.reader import Reader
from mqtui.engine.io.tensor_files import DTYPES
from mqtui.engine.io.transcode import repack, transcode
from mqtui.engine.quantize.quantizer import MatrixScales, Quantizer, naming_non_finite
from mqtui.engine.quantize.shared_scales import SharedScales
from mqtui.engine.quantize.stacks import STACK_BYTES, encode_stack, stack_tasks
from mqtui.engine.tasks import Batch, Compute, Copy, Task
from mqtui.events import Emit, Progress
from mqtui.plan.entries import output_name
from mqtui.plan.plan import Plan
from mqtui_kernels.codec import Encoded

BATCHES_AHEAD = 2
MAX_CPU_THREADS = 32
THREADS_PER_GPU = 4  # each has its own stream, so one computes while the others read, transfer and write

Errors = dict[str, tuple[float, float]]
"""By module, the squared error and the squared norm of the rows that were quantized."""


class Streamer:
    def __init__(self, plan: Plan, hardware: Hardware, downloads: Downloads, output: Output) -> None:
        self._plan, self._hardware, self._downloads, self._output = plan, hardware, downloads, output
        self._scales = SharedScales(plan)
        self._next_device = itertools.cycle(hardware.devices).__next__
        self._thread = threading.local()

    def run(self, batches: list[Batch], done_bytes: int, label: str, emit: Emit) -> None:
        total_bytes = done_bytes + sum(batch.size_bytes for batch in batches)
        emit(Progress(label=label, done=done_bytes, total=total_bytes))
        files = list(dict.fromkeys(file for batch in batches for file in sorted(batch.files)))
        last_use = {file: batch for batch in batches for file in batch.files}
        pool = ThreadPoolExecutor(self._thread_count(), "quantize", self._start_thread)
        waiting, under_way = deque(batches), deque[tuple[Batch, list[tuple[list[Task], Future[Errors]]]]]()
        stack_bytes = STACK_BYTES.get(self._hardware.device.type, 0)
        try:
            while waiting or under_way:
                current = under_way[0][0] if under_way else waiting[0]
                self._downloads.prefetch(files[: max(map(files.index, current.files)) + 2])
                while waiting and len(under_way) <= BATCHES_AHEAD:
                    batch = waiting.popleft()
                    stacks = stack_tasks(batch.tasks, stack_bytes)
                    submitted = [(tasks, pool.submit(self._execute, tasks)) for tasks in stacks]
                    under_way.append((batch, submitted))
                batch, results = under_way.popleft()
                record = Record()
                for tasks, result in results:
                    for module, sums in result.result().items():
                        record.add_error(module, *sums)
                    done_bytes += sum(task.size_bytes for task in tasks)
                    emit(Progress(label=label, done=done_bytes, total=total_bytes))
                self._output.commit(batch.key, record)
                for file in batch.files:
                    if last_use[file] is batch:
                        self._downloads.drop(file)
        except BaseException:
            self._downloads.close(keep_files=True)  # releases the threads that wait for a shard
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _thread_count(self) -> int:
        if self._hardware.device.type != "cpu":
            return THREADS_PER_GPU * len(self._hardware.devices)
        process = psutil.Process()
        cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
        return min(cores + 1, MAX_CPU_THREADS)  # the spare one works while another waits for the disk

    def _start_thread(self) -> None:
        device = self._next_device()
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
        self._thread.reader = Reader(
            self._plan.checkpoint, self._hardware.backend, device, self._downloads.path
        )

    def _execute(self, tasks: list[Task]) -> Errors:
        """One task, or a stack of modules to quantize."""
        reader: Reader = self._thread.reader
        if isinstance(first := tasks[0], Copy):
            self._output.write_bytes([first.tensor.name], reader.span(*first), first.start_byte)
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
