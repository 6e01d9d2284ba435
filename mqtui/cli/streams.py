"""Standard streams that cannot fail a command: closed, full, without a reader, or in a narrow encoding."""

import io
import os
import sys
from typing import Any, TextIO


class GuardedStream(io.FileIO):
    """A stream that drops all output after a failed write, so the work goes on and its exit code is true."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return os.write(self.fileno(), data)
            except OSError as error:
                self.failure = error
        return len(data)


def guard_streams() -> GuardedStream:
    """Replace stdout and stderr. Returns stdout's raw stream, which knows whether a write failed."""
    # A closed stream's number would go to the next file opened, and a library's messages into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    results = GuardedStream(1, "w", closefd=False)
    sys.stdout = _text_stream(results, sys.stdout)
    sys.stderr = _text_stream(GuardedStream(2, "w", closefd=False), sys.stderr)
    return results


def _text_stream(raw: GuardedStream, replaced: TextIO | None) -> TextIO:
    os.set_blocking(raw.fileno(), True)  # a parent process may have made its pipe non-blocking
    encoding = replaced.encoding if replaced else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)
