"""The app's side of a worker: start it, hear it out, and explain its death if it leaves no word."""

import asyncio
import os
import re
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from pydantic import ValidationError

from mqtui.events import Emit, discard
from mqtui.jobs.messages import REPLIES, Ending, Failed, Finished, Request

GRACE_S = 5.0
"""How long a cancelled worker may take to leave its work in order."""
INTERRUPTED = 130
_MAX_LINE_BYTES = 64_000_000
_STDERR_TAIL_BYTES = 8192
_STDERR_TAIL_LINES = 12
_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=\?)[\w-]+=[^\s'\"]+")


def without_secrets(text: str) -> str:
    """Other libraries' messages can hold a Hub token or a signed URL, and the history keeps them."""
    token = os.environ.get("HF_TOKEN", "").strip()
    return _SECRETS.sub("[hidden]", text.replace(token, "[hidden]") if token else text)


async def run_worker(request: Request, emit: Emit = discard) -> Ending:
    """Cancelling this coroutine stops the worker, and waits until it is gone."""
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
        return Failed(message=f"The worker could not start: {error.strerror}. Close other programs.")
    assert process.stdin and process.stdout and process.stderr
    last_words = asyncio.create_task(_tail(process.stderr))
    try:
        process.stdin.write(request.model_dump_json().encode() + b"\n")
        async for line in process.stdout:
            with suppress(ValidationError):  # a killed worker's last line may be cut short
                reply = REPLIES.validate_json(line)
                if isinstance(reply, Finished):
                    return reply
                if isinstance(reply, Failed):
                    return Failed(message=without_secrets(reply.message))
                emit(reply)
        return Failed(message=without_secrets(_cause_of_death(await process.wait(), await last_words)))
    finally:
        await _stop(process)
        last_words.cancel()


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


def _cause_of_death(code: int, stderr: str) -> str:
    if code == -signal.SIGKILL:
        return "The worker was killed (SIGKILL), most often for lack of memory. Finished work is kept."
    if code in (INTERRUPTED, -signal.SIGTERM):
        return "The worker was stopped from outside (SIGTERM). Finished work is kept."
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    lines = stderr.strip().splitlines()[-_STDERR_TAIL_LINES:]
    return "\n".join([f"The worker crashed ({how}). {lines[-1] if lines else ''}".strip(), *lines[:-1]])
