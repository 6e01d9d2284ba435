"""The plot in docs/fit.md, drawn by `fit_quality.py --plot`."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


def draw(path, frontier, points, others) -> None:
    """`points` holds each budget's size, predicted KL and measured KL; `others`, results by name."""
    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes = figure.subplots()
    sizes, _, measured = zip(*points, strict=True)
    shown = [point for point in frontier if point["size_bytes"] <= 1.02 * max(sizes)]
    axes.plot(
        [point["size_bytes"] / 1e6 for point in shown],
        [point["cost"] for point in shown],
        label="fitted, predicted",
    )
    axes.plot([size / 1e6 for size in sizes], measured, "o", color="C0", label="fitted, measured")
    for (name, result), marker in zip(others.items(), "s^D", strict=True):
        axes.plot(result.size_bytes / 1e6, result.kl, marker, fillstyle="none", label=name)
    axes.set(xlabel="Size (MB)", ylabel="KL against the original (nats per token)", yscale="log")
    ticks = [step * 10.0**power for power in range(-4, 1) for step in (1, 2, 5)]
    low, high = axes.get_ylim()
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
