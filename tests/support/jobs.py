"""The processes of queued jobs, which are no children of the test that started them."""

import asyncio
from contextlib import asynccontextmanager, suppress

import psutil

from mqtui.jobs.queue import JobQueue
from mqtui.jobs.store import Store


def keepers(history=None):
    """Those of this test's own history, whose path is on their command line."""
    own = {"mqtui.jobs.keeper", str(Store(history).folder)}
    return [
        process for process in psutil.process_iter(["cmdline"]) if own <= set(process.info["cmdline"] or ())
    ]


def workers(history=None):
    found = []
    for keeper in keepers(history):
        with suppress(psutil.Error):
            found += keeper.children()
    return found


def stop_jobs(history):
    if any((history / "live").glob("*.events")):
        for process in [*keepers(history), *workers(history)]:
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
            await asyncio.sleep(0.05)
    return found
