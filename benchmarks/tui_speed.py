"""How long the terminal app keeps a user waiting.

    python benchmarks/tui_speed.py

The app runs as a process of its own in a pseudo-terminal. Each time lasts from its launch, or from a
key, until the expected text has arrived at the terminal.
"""

import argparse
import os
import pty
import re
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import tiny, twins
from support.commands import group, plan, quantize, write_preset
from support.jobs import stop_jobs

from mqtui.jobs import library
from mqtui.jobs.history import load_jobs
from mqtui.jobs.store import Store

ESCAPES = re.compile(rb"\x1b\[[0-9;?<>=$ ]*[A-Za-z]")
UP, DOWN, RIGHT, LEFT, END = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D", "\x1b[F"
ENTER, BACKSPACE, RUN, LIBRARY = "\r", "\x7f", "\x12", "\x0c"
PATIENCE_S = 120
THINKING_S = 0.4


class Terminal:
    def __init__(self, descriptor: int, started_at: float) -> None:
        self._descriptor, self._since = descriptor, started_at

    def wait_for(self, text: str) -> float:
        """Seconds since the launch or the last key."""
        received = b""
        while text.encode() not in ESCAPES.sub(b"", received):
            if time.perf_counter() - self._since > PATIENCE_S:
                raise TimeoutError(f"{text!r} never appeared")
            received += self._read()
        return time.perf_counter() - self._since

    def press(self, keys: str, expected: str) -> float:
        until = time.perf_counter() + THINKING_S
        while time.perf_counter() < until:
            self._read()
        self._since = time.perf_counter()
        os.write(self._descriptor, keys.encode())
        return self.wait_for(expected)

    def _read(self) -> bytes:
        ready, _, _ = select.select([self._descriptor], [], [], 0.02)
        return os.read(self._descriptor, 1 << 16) if ready else b""


@contextmanager
def launched(size: tuple[int, int], *arguments: Path, data: Path | None = None) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, size[::-1])
    with tempfile.TemporaryDirectory() as home:
        settings = {"XDG_DATA_HOME": str(data or home), "XDG_CACHE_HOME": home, "HF_HUB_OFFLINE": "1"}
        settings |= {"TERM": "xterm-256color", "COLUMNS": str(size[0]), "LINES": str(size[1])}
        started_at = time.perf_counter()
        command = [sys.executable, "-m", "mqtui", *arguments]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with subprocess.Popen(command, env=os.environ | settings, cwd=home, **streams) as process:
            try:
                yield Terminal(ours, started_at)
            finally:
                process.kill()
                stop_jobs(Path(data or home, "mqtui/history"))
                os.close(ours)
                os.close(theirs)


def launch_times(size: tuple[int, int], expected: str, *arguments: Path) -> list[float]:
    times = []
    for _ in range(5):
        with launched(size, *arguments) as terminal:
            times.append(terminal.wait_for(expected))
    return times


def edit_times(size: tuple[int, int], twin: Path) -> dict[str, list[float]]:
    """The experts' group goes from int4 to int8 and back, which changes the size in the headline."""
    attention = group("attention", "W8A8")
    experts = [group("moe", "W4A16", group_size=32), group("moe", "W8A16")]
    narrow, wide = (f"{plan(twin, each, attention).bits_per_weight:.2f} overall" for each in experts)
    preset = write_preset(twin.with_name("edit.toml"), experts[0], attention, model=str(twin))
    with launched(size, preset) as terminal:
        terminal.wait_for(narrow)
        terminal.press("2", "Delete")
        terminal.press(ENTER, "modules: ")
        changes = [terminal.press(*step) for step in [(RIGHT, wide), (LEFT, narrow)] * 10]
        terminal.press(UP, "with commas")
        terminal.press(END + ", layers.*.attn.wo_a", "modules: ")
        selector, typed = "layers.*.attn.wo_a", []
        for letter in "bcdefghijk":  # each key makes a new glob, which has to be matched against every name
            selector += letter
            typed.append(terminal.press(letter, selector + "'"))
        terminal.press(BACKSPACE * (len(selector) + 2) + DOWN, "quarter of the size")
        terminal.press(RIGHT, wide)
        terminal.press(ENTER, "Delete")
        undos = [terminal.press(*step) for step in [("u", narrow), ("U", wide)] * 10]
    return {
        "A choice in the group editor, on the twin": changes,
        "A key in its selector, on the twin": typed,
        "Undo or redo, on the twin": undos,
    }


def key_times(size: tuple[int, int], model: Path) -> dict[str, list[float]]:
    """The job samples calibration text for far longer than the keys take."""
    busy = group("mlp", "W4A16", method="gptq")
    preset = write_preset(model.with_name("job.toml"), busy, model=str(model), calibration={"samples": 10**5})
    steps = [("6", "version = "), ("4", "Role")] * 10
    with launched(size, preset) as terminal:
        terminal.wait_for("Modules")
        idle = [terminal.press(*step) for step in steps]
        terminal.press(RUN, "processor")
        terminal.press(ENTER, "Sampling text")
        working = [terminal.press(*step) for step in steps]
        terminal.press("7", "Sampling text")
    return {"Switching tabs, with no job": idle, "Switching tabs, while a job calibrates": working}


def library_times(size: tuple[int, int], model: Path) -> dict[str, list[float]]:
    """A thousand results, each with its folder and its job, and the first opening in a new app."""
    data = model.with_name("data")
    os.environ["XDG_DATA_HOME"] = str(data)
    first = quantize(model, model.with_name("result-0"), group("mlp", "W8A8"))
    (entry,), (job,) = library.load_entries(), load_jobs()
    for number in range(1, 1000):
        output = model.with_name(f"result-{number}")
        shutil.copytree(first, output, copy_function=os.link)
        library.save_entries(entry.model_copy(update={"path": output}))
        Store().save(job.model_copy(update={"id": f"{number:032x}"}))
    launches, openings, sorts = [], [], []
    for _ in range(5):
        with launched(size, data=data) as terminal:
            launches.append(terminal.wait_for("Hub id, URL"))
            openings.append(terminal.press(LIBRARY, "1,000 results"))
            sorts.append(terminal.press("s", "Result▾"))
    return {
        "First paint, with 1,000 jobs in the history": launches,
        "Opening a library of 1,000 results": openings,
        "Sorting it": sorts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", nargs=2, type=int, default=(160, 48), metavar=("COLUMNS", "ROWS"))
    parser.add_argument("--library", action="store_true", help="time only the library")
    arguments = parser.parse_args()
    size = tuple(arguments.size)
    with tempfile.TemporaryDirectory() as folder:
        llama = tiny.save("llama", Path(folder, "llama"))
        times = library_times(size, llama)
        if not arguments.library:
            twin = twins.deepseek_v4_flash(Path(folder, "DeepSeek-V4-Flash"))
            times |= {
                "First paint": launch_times(size, "Hub id, URL"),
                "Launch to the twin's tree": launch_times(size, "layers ×43", twin),
                **edit_times(size, twin),
                **key_times(size, llama),
            }
    print(f"| At {size[0]}×{size[1]} | Median | Slowest | Runs |\n|---|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {statistics.median(own) * 1000:.0f} ms | {max(own) * 1000:.0f} ms | {len(own)} |")


if __name__ == "__main__":
    main()
