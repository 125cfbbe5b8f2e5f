"""Draws whole models' times as bars."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import machine, milliseconds


def draw(panels: Mapping[str, Mapping[str, float]], batch: int, path: Path) -> None:
    """One panel for each model, with a bar for each contender's seconds."""
    keys = list(next(iter(panels.values())))
    labels = [key.replace("ours", "acl.accelerate").replace("XLA", "jax.jit") for key in keys]
    colors = ["#1a73e8" if key.startswith("ours") else "#b0b6bd" for key in keys]
    figure = Figure((2.3 * len(panels) + 2, 0.3 * len(keys) + 1), dpi=130, layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, times) in zip(grid, panels.items(), strict=True):
        bars = axes.barh(labels, [times[key] * 1e3 for key in keys], color=colors)
        axes.bar_label(bars, [milliseconds(times[key]) for key in keys], padding=3)
        axes.set(title=name, xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    grid[0].invert_yaxis()
    caption = f"Milliseconds per call at batch {batch}, in float32 unless stated. {machine()}"
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path)
