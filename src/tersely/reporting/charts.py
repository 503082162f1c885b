"""The report's charts, as inline SVG. Each is small enough to be read on a phone."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from tersely.evaluation.statistics import Evaluation

Line = tuple[Sequence[float], Sequence[float]]

# Okabe and Ito's colours, which stay apart with any colour vision.
_COLOURS = ("#555555", "#0072b2", "#e69f00", "#cc79a7", "#d55e00", "#009e73", "#56b4e9", "#000000")
_MARKERS = "oDs^vPX"
_STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "grid.color": "#eeeeee",
    "svg.fonttype": "none",
    "svg.hashsalt": "tersely",
    "text.parse_math": False,
    "text.usetex": False,
}
_WIDTH, _HEIGHT, _LEGEND_ROW = 4.4, 2.7, 0.19
_LONGEST_LABEL = 48


@dataclass
class Chart:
    title: str
    svg: Markup = field(init=False)


def accuracy_and_length(
    measured: Mapping[str, Evaluation], goal: tuple[float, float] | None, measure: str
) -> Chart:
    """Plot accuracy against length. `goal` is the most tokens and the least accuracy that meet it."""
    chart = Chart(f"{measure.capitalize()} against length, 95% intervals")
    with _drawing(chart, "mean tokens", measure) as axes:
        for (label, result), colour, marker in zip(measured.items(), cycle(_COLOURS), cycle(_MARKERS)):
            x, y = result.mean_tokens, result.pass_at_1
            across, up = (
                np.abs(np.c_[list(ci)] - v)
                for ci, v in ((result.mean_tokens_ci, x), (result.pass_at_1_ci, y))
            )
            axes.errorbar(x, y, up, across, fmt=marker, color=colour, elinewidth=1, label=_label(label))
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        if goal:
            tokens, accuracy = goal
            axes.add_artist(
                Rectangle(
                    (0, accuracy), tokens, 2, color="#009e73", alpha=0.12, linewidth=0, label="the goal"
                )
            )
    return chart


def lines(title: str, across: str, up: str, series: Mapping[str, Line], *, doubling: bool = False) -> Chart:
    chart = Chart(title)
    with _drawing(chart, across, up) as axes:
        colours = _COLOURS[1:] if len(series) == 1 else _COLOURS
        for (label, (xs, ys)), colour in zip(series.items(), cycle(colours)):
            marker = "." if len(xs) <= 50 else ""
            axes.plot(xs, ys, color=colour, marker=marker, label=_label(label) if len(series) > 1 else None)
        if doubling:
            axes.set_xscale("log", base=2)
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        elif across == "step":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return chart


def histogram(lengths: Mapping[str, Sequence[int]]) -> Chart:
    chart = Chart("Lengths of the responses")
    with _drawing(chart, "tokens", "share of responses") as axes:
        longest = max(max(tokens) for tokens in lengths.values())
        edges = np.unique(np.geomspace(1, longest + 1, 36).round()) - 0.5
        for (label, tokens), colour in zip(lengths.items(), cycle(_COLOURS)):
            shares = np.histogram(tokens, edges)[0] / len(tokens)
            axes.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=_label(label))
        axes.set_xscale("log", base=2)
        axes.set_xlim(left=min(min(tokens) for tokens in lengths.values()) * 0.7 or 0.5)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    return chart


def _label(text: str) -> str:
    """Shorten a legend's label, and drop a leading underscore, for which matplotlib would hide it."""
    return ("…" + text[-_LONGEST_LABEL:] if len(text) > _LONGEST_LABEL else text).lstrip("_")


@contextmanager
def _drawing(chart: Chart, across: str, up: str) -> Iterator[Axes]:
    # The browser sets the text, so a glyph that matplotlib lacks is no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(layout="constrained")
        axes = figure.add_subplot(xlabel=across, ylabel=up)
        yield axes
        if up.startswith(("accuracy", "agreement", "share")):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        labels = axes.get_legend_handles_labels()[1]
        columns = 2 if all(len(label) < _LONGEST_LABEL / 2 for label in labels) else 1
        if labels:
            figure.legend(loc="outside lower center", ncols=columns, frameon=False)
        figure.set_size_inches(_WIDTH, _HEIGHT + _LEGEND_ROW * -(-len(labels) // columns))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    chart.svg = Markup(text.getvalue()[text.getvalue().index("<svg") :])
