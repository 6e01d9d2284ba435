"""Read, quantize and write on a pool of threads. No shard, and no large tensor, is ever held whole."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from mqtui.checkpoint.background import first_result
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io.downloads import Downloads
from mqtui.engine.io.journal import Errors, Record
from mqtui.engine.io.output import Output
from mqtui.engine.tasks import Batch, Task, runs_of
from mqtui.engine.worker import Worker
from mqtui.events import Emit, Progress
from mqtui.plan.plan import Plan

BATCHES_AHEAD = 2
MAX_CPU_THREADS = 32
THREADS_PER_GPU = 4  # each has its own stream, so one computes while the others read, transfer and write

_Submitted = tuple[list[Task], Future[Errors]]


class Streamer:
    def __init__(self, plan: Plan, hardware: Hardware, downloads: Downloads, output: Output) -> None:
        self._hardware, self._downloads, self._output = hardware, downloads, output
        self._worker = Worker(plan, hardware, downloads.path, output)

    def run(self, batches: list[Batch], done_bytes: int, label: str, emit: Emit) -> None:
        total_bytes = done_bytes + sum(batch.size_bytes for batch in batches)
        emit(Progress(label=label, done=done_bytes, total=total_bytes))
        files = list(dict.fromkeys(file for batch in batches for file in sorted(batch.files)))
        last_use = {file: batch for batch in batches for file in batch.files}
        pool = ThreadPoolExecutor(self._thread_count(), "quantize")
        waiting, under_way = deque(batches), deque[tuple[Batch, list[_Submitted]]]()
        try:
            while waiting or under_way:
                current = under_way[0][0] if under_way else waiting[0]
                self._downloads.prefetch(files[: max(map(files.index, current.files)) + 2])
                while waiting and len(under_way) <= BATCHES_AHEAD:
                    batch = waiting.popleft()
                    runs = [(run, pool.submit(self._worker.execute, run)) for run in runs_of(batch.tasks)]
                    under_way.append((batch, runs))
                batch, results = under_way.popleft()
                record = Record()
                for tasks, result in results:
                    for module, sums in first_result(result).items():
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
        if self._hardware.device_names != ("cpu",):
            return THREADS_PER_GPU * len(self._hardware.device_names)
        process = psutil.Process()
        cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
        return min(cores + 1, MAX_CPU_THREADS)  # the spare one works while another waits for the disk
