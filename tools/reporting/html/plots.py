"""The page's plots, as inline SVG whose colours come from the page's style. They show no text from a log."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, PercentFormatter

from ..tables import Report

# Stand-ins, which become CSS variables so that the plots follow the light or dark theme.
_COLOURS = {
    name: f"#00000{number}"
    for number, name in enumerate(("accent", "second", "soft", "text", "muted", "line"), 1)
}
_ACCENT, _SECOND, _SOFT, _TEXT, _MUTED, _LINE = _COLOURS.values()
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 10,
    "text.usetex": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _MUTED),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _LINE),
}

_LEAST_SHARE = 0.01  # of a position's drafts; a bin with less would draw the eye to noise

Rows = Sequence[dict[str, Any]]


def plot(key: str, report: Report) -> str:
    """The plot of the section with this key, if it has one."""
    if key not in _PLOTS:
        return ""
    with rc_context({**_STYLE, "svg.hashsalt": key}):
        figure = Figure(figsize=(4.8, 2.7), layout="constrained")
        _PLOTS[key](figure.subplots(), report)
        output = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(output, format="svg", transparent=True, metadata=no_metadata)
    svg = output.getvalue()
    svg = svg[svg.index("<svg") :]
    # Left out: ids that would repeat from plot to plot, and what HTML or the page's style supplies.
    svg = re.sub(r'(?<=<g) id="[^"]*"| xmlns(:xlink)?="[^"]*"|font-family:[^;"]*;?|<style.*</style>', "", svg)
    for name, stand_in in _COLOURS.items():
        svg = svg.replace(f": {stand_in}", f": var(--{name})")
    return svg


def _speed(axes: Axes, report: Report) -> None:
    name = "speedup" if report["costs"] else "accepted_length"
    rows = [row for row in report["by_verify_length"] if row[name] is not None]
    chosen = report["recommendation"]["verify_length"]
    colours = [_ACCENT if chosen in (None, row["verify_length"]) else _SOFT for row in rows]
    _bars(axes, rows, name, [str(row["verify_length"]) for row in rows], colours)
    axes.axhline(1, color=_SECOND, linewidth=1.2, linestyle="--", label="plain decoding")
    axes.set(xlabel="Drafts verified")
    axes.yaxis.set_major_formatter(FormatStrFormatter("%gx" if report["costs"] else "%g"))
    _legend(axes)


def _positions(axes: Axes, report: Report) -> None:
    rows = report["by_position"]
    places = [row["position"] for row in rows]
    for name, colour in (("acceptance", _ACCENT), ("survival", _SECOND)):
        values, low, high = _spread(rows, name)
        axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(places, values, "o-", color=colour, markersize=4, label=name, clip_on=False)
    axes.set(xlabel="Draft position", xticks=places)
    _as_percent(axes)
    _legend(axes)


def _contexts(axes: Axes, report: Report) -> None:
    rows = report["by_context"]
    labels = [f"{row['from'] >> 10}k" if row["from"] >> 10 else str(row["from"]) for row in rows]
    _bars(axes, rows, "accepted_length", [f"{label}+" for label in labels])
    axes.set(xlabel="Context, in tokens", ylabel="Accepted length")
    axes.tick_params(axis="x", rotation=45 * (len(rows) > 8))


def _margins(axes: Axes, report: Report) -> None:
    rows = report["by_margin"]
    _bars(axes, rows, "acceptance", [f"{row['from']:g}+" for row in rows])
    axes.set(xlabel="Margin", ylabel="Acceptance")
    _as_percent(axes)


def _calibration(axes: Axes, report: Report) -> None:
    """The first and last positions, since more curves than that cannot be told apart."""
    axes.plot([0, 1], [0, 1], color=_MUTED, linewidth=0.8, linestyle=":")
    trial = report["calibration_with_file"]
    rows = trial or report["calibration"]
    for row, colour in zip(rows[:: max(len(rows) - 1, 1)], (_ACCENT, _SECOND), strict=False):
        bins = [each for each in row["bins"] if each["drafts"] >= _LEAST_SHARE * row["drafts"]]
        predicted = [each["predicted"] for each in bins]
        values, low, high = _spread(bins, "observed")
        axes.fill_between(predicted, low, high, color=colour, alpha=0.15, linewidth=0)
        label = f"draft {row['position']}{', with the file' if trial else ''}"
        axes.plot(predicted, values, "o-", color=colour, markersize=4, label=label, clip_on=False)
    axes.set(xlabel="Predicted survival", ylabel="Observed", xlim=(0, 1))
    axes.tick_params(axis="x", pad=7)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _as_percent(axes)
    _legend(axes)


def _bars(axes: Axes, rows: Rows, name: str, labels: list[str], colours: str | list[str] = _ACCENT) -> None:
    _, low, high = spread = _spread(rows, name)
    axes.bar(range(len(rows)), spread[0], 0.62, color=colours, tick_label=labels)
    axes.vlines(range(len(rows)), low, high, color=_TEXT, linewidth=1.2)
    slack = 0.6 + max(0, 4 - len(rows)) / 2  # or a lone bar would fill the plot
    axes.set_xlim(-slack, len(rows) - 1 + slack)


def _spread(rows: Rows, name: str) -> np.ndarray:
    """Values, lower ends and upper ends; NaN where there are none."""
    return (
        np.array([[row[name], *(row[f"{name}_interval"] or (None, None))] for row in rows], float)
        .reshape(-1, 3)
        .T
    )


def _as_percent(axes: Axes) -> None:
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


_PLOTS: dict[str, Callable[[Axes, Report], None]] = {
    "speed": _speed,
    "positions": _positions,
    "contexts": _contexts,
    "margins": _margins,
    "calibration": _calibration,
}
