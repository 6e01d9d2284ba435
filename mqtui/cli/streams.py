"""Standard streams that cannot fail a command: closed, full, without a reader, or in a narrow encoding."""

import io
import os
import select
import sys
from typing import Any, TextIO


class Outlet(io.FileIO):
    """It drops whatever follows a failed write, so that the work goes on and its exit code stays true."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        while self.failure is None:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:  # a pipe that its reader made non-blocking
                select.select([], [self], [])
            except OSError as error:
                self.failure = error
        return len(data)


def guard_streams() -> Outlet:
    """Returns the outlet of stdout."""
    # A closed stream's number would go to the next file opened, and a library's chatter into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    results = Outlet(1, "w", closefd=False)
    sys.stdout = _text_stream(results, sys.stdout)
    sys.stderr = _text_stream(Outlet(2, "w", closefd=False), sys.stderr)
    return results


def _text_stream(outlet: Outlet, replaced: TextIO | None) -> TextIO:
    encoding = replaced.encoding if replaced else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=True)
