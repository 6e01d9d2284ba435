"""The processes of queued jobs, which are no children of the test that started them."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil
import pytest

from mqtui.jobs.queue import JobQueue
from mqtui.locations import data_folder


def supervisors(history=None):
    """Those of this test's own data folder, whose path is on their command line."""
    own = {"mqtui.jobs.supervisor", str(history.parent if history else data_folder())}
    return [
        process for process in psutil.process_iter(["cmdline"]) if own <= set(process.info["cmdline"] or ())
    ]


def workers(history=None):
    found = []
    for supervisor in supervisors(history):
        with suppress(psutil.Error):
            found += supervisor.children()
    return found


@contextmanager
def prelude(folder, module, code):
    """Run the code at the start of every `python -m MODULE` that begins within the block."""
    folder.mkdir()
    script = folder / "sitecustomize.py"
    script.write_text(f"import os, sys, time\nif {module!r} in sys.orig_argv:\n    {code}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        try:
            yield
        finally:
            script.unlink()


def workers_held(folder):
    """They wait as they start. A tiny job could otherwise be over before a busy machine has shown it."""
    return prelude(folder, "mqtui.jobs.worker", "while os.path.exists(__file__): time.sleep(0.05)")


def stop_jobs(history):
    if any((history / "live").glob("*.events")):
        for process in [*supervisors(history), *workers(history)]:
            with suppress(psutil.Error):
                process.kill()


@asynccontextmanager
async def serving():
    """A queue as an app has it."""
    queue = JobQueue()
    task = asyncio.create_task(queue.serve())
    yield queue
    task.cancel()
    queue.detach()


async def until(condition):
    async with asyncio.timeout(240):
        while not (found := condition()):
            await asyncio.sleep(0.1)
    return found
