"""The style of every chart, and headless rendering with matplotlib."""

import base64
import io
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.report.formatting import is_relative_time

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5cc6", "#8c6d31")
GREY = "#6b7480"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fraudflow",
    "text.parse_math": False,  # `$` in a user's text must not start mathtext.
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c3c9d1",
    "axes.labelcolor": "#39424e",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "grid.color": "#e9ecf0",
    "legend.frameon": False,
    "xtick.labelcolor": "#39424e",
    "ytick.labelcolor": "#39424e",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
}
_DATE_FORMATS = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%S"]
_STYLE_LOCK = threading.Lock()  # matplotlib's style is global, and runs may share a process.


def render_chart(
    draw: Callable[[Axes], object], alt: str, height: float = 3.4, left: float = 0.15
) -> Markup:
    """Return an image tag that holds a chart. `left` is the margin, as a fraction of the width."""
    svg = base64.b64encode(render_image(draw, "svg", height, left)).decode()
    return Markup('<img class="chart" alt="{}" src="data:image/svg+xml;base64,{}">').format(
        alt, svg
    )


def render_image(
    draw: Callable[[Axes], object],
    file_format: str,
    height: float = 3.4,
    left: float = 0.15,
    top_inches: float = 0.12,
) -> bytes:
    """Return a chart as the bytes of an SVG or PNG file."""
    with _STYLE_LOCK, matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, height))
        # Fixed margins, because a layout engine would draw everything twice.
        bottom, top = 0.55 / height, top_inches / height
        draw(figure.add_axes((left, bottom, 0.95 - left, 1 - bottom - top)))
        file = io.BytesIO()
        figure.savefig(file, format=file_format, dpi=130, metadata={"Date": None})
    return file.getvalue()


def set_time_axis(axes: Axes, times_us: list[int], dataset: DatasetConfig) -> list[Any]:
    """Label the x axis with local dates or day numbers, and return the times' coordinates."""
    if is_relative_time(min(times_us), dataset):
        axes.set_xlabel("Day")
        return [time / MICROSECONDS["d"] for time in times_us]
    zone = ZoneInfo(dataset.time_zone)
    locator = AutoDateLocator(zone, minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, zone, _DATE_FORMATS))
    return [datetime.fromtimestamp(time / MICROSECONDS["s"], UTC) for time in times_us]


def set_percent_ticks(axis: Axis) -> None:
    """Label an axis of fractions, linear or logarithmic, in per cent."""
    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(
        FuncFormatter(lambda fraction, _: f"{fraction * 100:.8f}".rstrip("0").rstrip(".") + "%")
    )
