"""One GPU's memory as a line: weights, cache, what is free, and the reserve."""

from textual.content import Content

from mqtui.runtimes.gpus import memory_text
from mqtui.runtimes.serving.figures import Serving
from mqtui.text import one_line
from mqtui.tui import looks

_LEAST_BAR_COLUMNS = 10


def memory_bar(serving: Serving, width: int) -> Content:
    """The parts differ in glyph as well as colour."""
    sequences, context = serving.target.sequences, serving.context
    tokens = f"{context // 1024}k" if context % 1024 == 0 or context > 100_000 else f"{context:,}"
    load = tokens if sequences == 1 else f"{sequences}×{tokens}"
    label = looks.plain(f"{one_line(serving.where).replace(' × ', '×')} {load} ", "bold")
    if not serving.gpu or serving.weights_bytes is None:
        is_wrong = any(problem.severity == "error" for problem in serving.problems)
        return label + looks.muted("see Problems (5)" if is_wrong else "no figures: w chooses the GPU")
    cache, free = serving.kv_bytes, serving.free_bytes
    figures = [
        looks.plain(f"weights {memory_text(serving.weights_bytes)}", "$text-primary"),
        looks.plain(f"cache {'?' if cache is None else memory_text(cache)}", "$text-accent"),
    ]
    if free is not None:
        outcome = ("free", "$text-success") if free >= 0 else ("short", "bold $text-error")
        figures.append(looks.plain(f"{memory_text(abs(free))} {outcome[0]}", outcome[1]))
    legend = Content(" ") + looks.dotted(figures)
    columns = max(_LEAST_BAR_COLUMNS, width - len(label) - len(legend))
    parts = [
        (serving.weights_bytes, "█", "$error" if serving.fits is False else "$primary"),
        (cache or 0, "▓", "$accent"),
        (max(0, (serving.room_bytes or 0) - (cache or 0)), "·", "$success"),
        (serving.reserve_bytes or 0, "░", "$foreground-muted"),
    ]
    total, so_far, bar = sum(size_bytes for size_bytes, _, _ in parts), 0, Content()
    for size_bytes, glyph, style in parts:
        so_far += size_bytes
        bar += looks.plain(glyph * (round(columns * so_far / total) - len(bar)), style)
    return Content.assemble(label, bar, legend).truncate(max(1, width), ellipsis=True)
