"""Draws the picture that leads the performance page."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ggbench.reports import colours

DTYPES = "f32", "f16"
_BAR = 0.38  # of a row's height


class Shares(NamedTuple):
    """One case's shares of its ceiling."""

    ours: float
    theirs: float
    peer: str


def draw(works: Mapping[str, Mapping[str, Shares]], path: Path) -> None:
    """Draw a panel for each dtype, and in it a pair of bars for each work."""
    figure = Figure((10, 1 + 0.42 * len(works)), layout="constrained")
    panels = figure.subplots(1, len(DTYPES), sharex=True, sharey=True)
    for axes, dtype in zip(panels, DTYPES, strict=True):
        for row, by_dtype in enumerate(works.values()):
            if shares := by_dtype.get(dtype):
                _bar(axes, row - _BAR / 2, shares.ours, "ours", colours.of_dtype(dtype))
                _bar(axes, row + _BAR / 2, shares.theirs, shares.peer, "#9ca3af")
        axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set_title(dtype, loc="left")
        axes.set_xlabel("share of the best copy or read")
        axes.set_xlim(0, 1.25)
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_yticks(range(len(works)), list(works))
        axes.set_ylim(len(works) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _bar(axes: Axes, y: float, share: float, name: str, colour: str) -> None:
    axes.barh(y, share, _BAR, color=colour)
    axes.text(share, y, f" {share:.0%} {name}", va="center", fontsize="small")
