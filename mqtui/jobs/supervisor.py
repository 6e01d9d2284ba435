"""The process that owns one queued job, independently of any app and terminal.

It waits for the job's turn, runs a worker and records the result. Each job has its own supervisor, which
inherits the environment of the app that queued it, so the token and the visible GPUs need not be stored.

    python -m mqtui.jobs.supervisor DATA_FOLDER ID ATTEMPT    with the job's locked event log as stdout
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
from typing import Any

from mqtui.errors import MqtuiError
from mqtui.events import Stage
from mqtui.jobs.database import DatabaseError
from mqtui.jobs.process import run_worker
from mqtui.jobs.record import JobRecord
from mqtui.jobs.recorder import POLL_INTERVAL_S, Recorder
from mqtui.jobs.request import Request
from mqtui.jobs.store import Store
from mqtui.jobs.wire import REQUESTS, Failed, Finished

_LOCK_TIMEOUT_S = 7 * 24 * 3600
"""Giving up on a locked database would lose a finished job's result, and nobody waits for this process."""


def start_supervisor(store: Store, record: JobRecord, log: FileIO) -> None:
    """The shell exits at once, so the supervisor is not a child of the app, and has a session of its own."""
    # -P keeps a `kernels` or `mqtui` in the current folder from shadowing the installed packages.
    command = [sys.executable, "-P", "-m", __name__, str(store.folder), record.id, str(record.attempt)]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd=record.folder if record.folder and os.access(record.folder, os.X_OK) else None,
        start_new_session=True,
        check=True,
    )


def _await_turn(store: Store, id: str, attempt: int) -> JobRecord | None:
    """Mark the job as running once it is first in the queue. None if it is cancelled or removed meanwhile."""
    while store.path.exists():
        with suppress(DatabaseError), store.transaction(write=True):
            record = store.read(id)
            if record is None or (record.state, record.attempt) != ("queued", attempt):
                return None
            if [first.id for first in store.queue()[:1]] == [id]:
                record.state = "running"
                store.save(record)
                return record
        time.sleep(2 * POLL_INTERVAL_S)
    return None


async def _run(store: Store, record: JobRecord, recorder: Recorder) -> None:
    request: Request[Any] = REQUESTS.validate_python(record.request)
    recorder.on_event(Stage(message="Starting a worker"))
    worker = asyncio.create_task(run_worker(request, recorder.on_event))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.cancel)
    while not worker.done():
        if not worker.cancelling() and (recorder.must_stop or not store.folder.exists()):
            recorder.on_event(Stage(message="Stopping"))
            worker.cancel()
        await asyncio.wait([worker], timeout=POLL_INTERVAL_S)
    if not store.folder.exists():
        return
    if worker.cancelled():
        recorder.end("cancelled" if recorder.must_stop else "interrupted")
        return
    keeps_result = record.is_awaited or request.keeps_result
    try:
        result = worker.result()
    except MqtuiError as error:
        recorder.fail(error, Failed.of(error) if keeps_result else None)
    else:
        finished = Finished(result=result.model_dump()) if keeps_result else None
        recorder.succeed(request.summary(result), request.outcome(result), finished)


def main(folder: str, id: str, attempt: str) -> None:
    store = Store(Path(folder), _LOCK_TIMEOUT_S)
    if record := _await_turn(store, id, int(attempt)):
        asyncio.run(_run(store, record, Recorder(store, record, FileIO(os.dup(1), "a"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
