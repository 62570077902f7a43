"""Draws the ratios that the benchmarks recorded."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def draw(ratios: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    rows = -(-len(ratios) // 2)
    figure = Figure(figsize=(10, 3.2 * rows), layout="constrained")
    figure.suptitle(f"Times as fast as the peer: {title}")
    for place, (group, own) in enumerate(ratios.items(), 1):
        axes = figure.add_subplot(rows, 2, place, title=group)
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in own.values()]
        axes.bar_label(
            axes.barh(list(own), list(own.values()), color=colours), fmt="%.1f", padding=2
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)
