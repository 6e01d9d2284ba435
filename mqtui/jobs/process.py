"""Start a worker process, relay its events, and explain its death if it sends no result."""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from mqtui.errors import JobError
from mqtui.events import Emit, Message, discard
from mqtui.jobs.record import json_line
from mqtui.jobs.redaction import redacted, without_secrets
from mqtui.jobs.request import Request, Result
from mqtui.jobs.wire import REPLIES, Failed, Finished, Reply

GRACE_S = 5.0
"""How long a cancelled worker may take to leave its work in order."""
INTERRUPTED = 130
_MAX_LINE_BYTES = 64_000_000
_STDERR_TAIL_BYTES = 8192
_STDERR_TAIL_LINES = 12


async def run_worker(
    request: Request[Result], emit: Emit = discard, messages: asyncio.Queue[Message] | None = None
) -> Result:
    """As `request.run`, in a subprocess. Cancelling this stops the worker, and waits until it is gone.

    The request is told whatever is put into `messages`.
    """
    try:
        # -P keeps a `kernels` or `mqtui` in the current folder from shadowing the installed packages.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "mqtui.jobs.worker"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            limit=_MAX_LINE_BYTES,
            start_new_session=True,
        )
    except OSError as error:
        cause = f"The worker could not start: {error.strerror}."
        raise JobError(cause, "Close other programs.", code="worker-not-started") from None
    assert process.stdin and process.stdout and process.stderr
    stderr_tail = asyncio.create_task(_tail(process.stderr))
    relay = asyncio.create_task(_relay(messages or asyncio.Queue(), process.stdin))
    try:
        process.stdin.write(json_line(request).encode())
        async for line in process.stdout:
            reply = _reply(line)
            if isinstance(reply, Finished):
                return request.parse_result(reply.result)
            if isinstance(reply, Failed):
                raise reply.error()
            if reply:
                emit(reply)
        raise _cause_of_death(await process.wait(), await stderr_tail)
    finally:
        relay.cancel()
        await _stop(process)
        stderr_tail.cancel()


async def _relay(messages: asyncio.Queue[Message], stdin: asyncio.StreamWriter) -> None:
    while True:
        stdin.write(json_line(await messages.get()).encode())


def _reply(line: bytes) -> Reply | None:
    try:
        content = json.loads(line)
    except ValueError:  # a killed worker's last line may be cut short
        return None
    is_kept = content["kind"] in ("stage", "note", "failed")
    return REPLIES.validate_python(redacted(content) if is_kept else content)


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while piece := await stream.read(_STDERR_TAIL_BYTES):
        kept = (kept + piece)[-_STDERR_TAIL_BYTES:]
    return kept.decode(errors="replace")


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), GRACE_S)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _cause_of_death(code: int, stderr: str) -> JobError:
    if code == -signal.SIGKILL:
        cause = "The worker was killed (SIGKILL), most often for lack of memory."
        return JobError(cause, "Close other programs, and try again.", code="worker-killed")
    if code in (INTERRUPTED, -signal.SIGTERM):
        return JobError("The worker was stopped from outside (SIGTERM).", "Try again.", code="interrupted")
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    lines = without_secrets(stderr).strip().splitlines()[-_STDERR_TAIL_LINES:]
    cause = "\n".join([f"The worker crashed ({how}). {lines[-1] if lines else ''}".strip(), *lines[:-1], ""])
    return JobError(cause, "Please report this, with what `mqtui doctor` prints.", code="internal-error")
