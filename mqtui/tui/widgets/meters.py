"""Progress bars."""

import time
from datetime import timedelta

from textual.content import Content

from mqtui.events import Progress
from mqtui.text import size_text
from mqtui.tui import looks

_SETTLING_S = 1.0


class Meters:
    """Draws progress events as bars, with the rate and the time left."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}

    def draw(self, progress: Progress, width: int) -> Content:
        share, in_bytes = min(1.0, progress.done / max(1, progress.total)), progress.unit == "bytes"
        started_at, done_before = self._starts.setdefault(progress.label, (time.monotonic(), progress.done))
        facts = [f"{progress.done:,}/{progress.total:,} {progress.unit}"]
        if in_bytes:
            facts = [f"{share:.0%} of {size_text(progress.total)}"]
        if (elapsed_s := time.monotonic() - started_at) > _SETTLING_S and progress.done > done_before:
            rate = (progress.done - done_before) / elapsed_s
            facts += [f"{size_text(int(rate))}/s"] if in_bytes else []
            facts.append(f"{timedelta(seconds=round((progress.total - progress.done) / rate))} left")
        label, tail = looks.plain(f"{progress.title} "), looks.muted(f" {' · '.join(facts)}")
        room = max(4, width - len(label) - max(len(tail), 44))
        full = round(share * room)
        return Content.assemble(label, ("━" * full, "$primary"), ("━" * (room - full), "$panel"), tail)
