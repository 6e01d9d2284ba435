"""The plot in docs/accuracy.md, drawn by `per_byte.py --plot`."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


def draw(path, results, curves):
    """`curves` names the cases that each line joins. Every other case is a point."""
    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes = figure.subplots()
    points = {case: (result["size_bytes"] / 1e6, result["mean"]) for case, result in results.items()}
    for label, cases in curves.items():
        axes.plot(
            *zip(*(points.pop(case) for case in cases if case in points), strict=True), "o-", label=label
        )
    for (case, point), marker in zip(points.items(), "s^vDPX*<>", strict=False):
        axes.plot(*point, marker, fillstyle="none", label=case)
    axes.set(xlabel="Decoder matrices (MB)", ylabel="KL against the original (nats a token)", yscale="log")
    low, high = axes.get_ylim()
    ticks = [
        tick for power in range(-4, 1) for step in (1, 2, 5) if low <= (tick := step * 10.0**power) <= high
    ]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
