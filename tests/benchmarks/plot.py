"""Draws docs/internals/cost.png: the engine's cost against a map's size."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from tests.benchmarks.engine import round_seconds

SIZES = [10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000]

if __name__ == "__main__":
    turns = [[round_seconds(size) for size in SIZES] for _ in range(3)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(SIZES, [median / medians[0] for median in medians], marker="o")
    axes.set(title="A round with 100 changes", xlabel="subtasks", ylabel="time, against 10,000 subtasks")
    axes.set_ylim(bottom=0)
    axes.set_xticks(SIZES[::2], [f"{size:,}" for size in SIZES[::2]])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.savefig(Path(__file__).parents[2] / "docs/internals/cost.png", dpi=100)
