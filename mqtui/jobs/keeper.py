"""The process that answers for one queued job, apart from any app and terminal.

It waits for the job's turn, runs a worker and records the end. One keeper a job means that each has the
environment of the app that asked for it, such as its token and visible GPUs, without that being stored.

    python -m mqtui.jobs.keeper STORE ID ATTEMPT    with the job's feed, locked, as its standard output
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from mqtui.atomic import write_atomically
from mqtui.errors import MqtuiError
from mqtui.events import Stage
from mqtui.jobs.process import run_worker
from mqtui.jobs.record import Record, json_line
from mqtui.jobs.recorder import LOOK_INTERVAL_S, Recorder
from mqtui.jobs.store import Store
from mqtui.jobs.wire import REQUESTS, Failed, Finished


def start_keeper(store: Store, record: Record, feed: FileIO) -> None:
    """The shell ends at once, so the keeper is no child of the app, and has a session of its own."""
    # -P keeps a `kernels` or `mqtui` in the current folder from shadowing the installed packages.
    keeper = [sys.executable, "-P", "-m", __name__, str(store.folder), record.id, str(record.attempt)]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *keeper],
        stdin=subprocess.DEVNULL,
        stdout=feed,
        stderr=feed,
        cwd=record.folder if record.folder and os.access(record.folder, os.X_OK) else None,
        start_new_session=True,
        check=True,
    )


def _await_turn(store: Store, id: str, attempt: int) -> Record | None:
    """None if the job is cancelled or removed meanwhile."""
    while True:
        with suppress(TimeoutError), store.locked():
            record = store.read(id)
            if record is None or (record.state, record.attempt) != ("queued", attempt):
                return None
            is_next = [first.id for first in store.active()[:1]] == [id]
            if is_next or record.pid is None:
                record.state, record.pid = "running" if is_next else "queued", os.getpid()
                store.save(record)
            if is_next:
                return record
        time.sleep(2 * LOOK_INTERVAL_S)


async def _run(store: Store, record: Record, recorder: Recorder) -> None:
    request = REQUESTS.validate_python(record.request)
    recorder.hear(Stage(message="Starting a worker"))
    worker = asyncio.create_task(run_worker(request, recorder.hear))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.cancel)
    while not worker.done():
        if not worker.cancelling() and (recorder.must_stop or not store.folder.exists()):
            recorder.hear(Stage(message="Stopping"))
            worker.cancel()
        await asyncio.wait([worker], timeout=LOOK_INTERVAL_S)

    def keep(ending: Finished | Failed) -> None:
        if record.is_awaited or request.keeps_result:
            with suppress(OSError):
                write_atomically(store.ending_path(record), json_line(ending))

    if not store.folder.exists():
        return
    if worker.cancelled():
        recorder.end("cancelled" if recorder.must_stop else "interrupted")
        return
    try:
        result = worker.result()
    except MqtuiError as error:
        keep(Failed.of(error))
        recorder.fail(error)
    else:
        keep(Finished(result=result))
        recorder.succeed(request.summary(result), request.outcome(result))


def main(folder: str, id: str, attempt: str) -> None:
    store = Store(Path(folder))
    if store.folder.exists() and (record := _await_turn(store, id, int(attempt))):
        asyncio.run(_run(store, record, Recorder(store, record, FileIO(os.dup(1), "a"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
