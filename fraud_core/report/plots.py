"""The charts of a comparison."""

from itertools import cycle
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fraud_core.backtest_result import Backtest
from fraud_core.comparison import INCUMBENT, Comparison
from fraud_core.evaluation.curves import compute_precision_over_time
from fraud_core.report.charts import (
    COLOURS,
    GREY,
    render_chart,
    render_image,
    set_percent_ticks,
    set_time_axis,
)

MAX_CURVE_POINTS = 400  # Longer curves are downsampled.
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}


def assign_colours(comparison: Comparison | Backtest) -> dict[str, str]:
    """Return each result's colour. The recommended model always has the first."""
    others = [name for name in comparison.results if name != comparison.recommended]
    by_name = dict(zip(others, cycle(COLOURS[1:])))
    return by_name | {comparison.recommended: COLOURS[0], INCUMBENT: GREY}


def plot_differences(comparison: Comparison | Backtest, metric: str, title: str) -> Markup:
    others = [name for name in comparison.results if name != comparison.recommended]

    def draw_chart(axes: Axes) -> None:
        for position, name in enumerate(others):
            difference = comparison.difference(name, comparison.recommended, metric)
            colour = assign_colours(comparison)[name]
            axes.plot(
                [difference.low, difference.high], [position, position], color=colour, linewidth=2.5
            )
            axes.plot(
                difference.value, position, "o", color=colour, markersize=7, markeredgecolor="white"
            )
        axes.axvline(0, color=COLOURS[0], linewidth=1)
        titles = [comparison.results[name].title.partition(" (")[0] for name in others]
        labels = titles if len(set(titles)) == len(titles) else others
        axes.set_yticks(range(len(others)), labels)
        axes.set(ylim=(len(others) - 0.4, -0.6), xlabel=f"Difference in {title}")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))

    return render_chart(
        draw_chart, f"Paired differences in {title}", 0.9 + 0.32 * len(others), left=0.3
    )


def plot_precision_recall(comparison: Comparison) -> Markup:
    def draw_chart(axes: Axes) -> None:
        for name, curve in comparison.curves.items():
            recall = curve.recall
            indices = np.unique(np.searchsorted(recall, np.linspace(1e-9, 1, MAX_CURVE_POINTS)))
            axes.plot(
                recall[indices],
                curve.frauds[indices] / curve.alerts[indices],
                **get_line_style(comparison, name),
            )
        axes.set(xlim=(0, 1), ylim=(0, None), xlabel="Fraud caught (recall)")
        axes.set_ylabel("Alerts that are fraud (precision)")
        set_percent_ticks(axes.xaxis)
        set_percent_ticks(axes.yaxis)

    return render_chart(draw_chart, "Precision against recall for each model")


def plot_roc(comparison: Comparison) -> Markup:
    rates = np.geomspace(np.clip(1 / len(comparison.test_set), 1e-4, 1e-2), 1, MAX_CURVE_POINTS)

    def draw_chart(axes: Axes) -> None:
        axes.plot(rates, rates, **_REFERENCE_LINE_STYLE)
        for name, curve in comparison.curves.items():
            axes.plot(
                rates,
                np.interp(rates, curve.fpr, curve.recall),
                **get_line_style(comparison, name),
            )
        axes.set(xscale="log", xlim=(rates[0], 1), ylim=(0, 1.02), ylabel="Fraud caught (recall)")
        axes.set_xlabel("Legitimate rows flagged (FPR)")
        set_percent_ticks(axes.xaxis)
        set_percent_ticks(axes.yaxis)

    return render_chart(draw_chart, "ROC curve of each model, on a logarithmic false-positive axis")


def plot_reliability(comparison: Comparison) -> Markup:
    def draw_chart(axes: Axes) -> None:
        _draw_reliability(axes, comparison, list(comparison.models), comparison.recommended)

    return render_chart(
        draw_chart, "Observed against predicted fraud rate for each model", left=0.17
    )


def plot_calibration_map(comparison: Comparison, name: str) -> Markup:
    return render_chart(
        lambda axes: _draw_reliability(axes, comparison, [name], name),
        f"Observed against predicted fraud rate for {comparison.results[name].title}",
        height=4.2,
        left=0.17,
    )


def render_calibration_png(comparison: Comparison, name: str) -> bytes:
    """Return one model's reliability diagram as a PNG file."""
    hindsight = " (hindsight data)" if comparison.dataset.hindsight else ""
    title = f"{comparison.results[name].title}\nCalibration on the test rows{hindsight}"

    def draw_chart(axes: Axes) -> None:
        _draw_reliability(axes, comparison, [name], name)
        axes.set_title(title, fontsize=10)

    return render_image(draw_chart, "png", height=4.4, left=0.17, top_inches=0.55)


def plot_precision_over_time(comparison: Comparison) -> Markup | None:
    """Return the recommended model's average precision by period, if the rows allow it."""
    periods = compute_precision_over_time(
        comparison.test_set, comparison.results[comparison.recommended].scores
    )
    if not periods:
        return None

    def draw_chart(axes: Axes) -> None:
        times = set_time_axis(axes, list(periods), comparison.dataset)
        values, lows, highs = np.array([(p.value, p.low, p.high) for p in periods.values()]).T
        axes.fill_between(times, lows, highs, color=COLOURS[0], alpha=0.15, linewidth=0)
        axes.plot(times, values, "o-", color=COLOURS[0], markersize=4)
        axes.set(ylim=(0, None), ylabel="Average precision")

    return render_chart(
        draw_chart, "Average precision of the recommended model over the test period"
    )


def _draw_reliability(
    axes: Axes, comparison: Comparison, names: list[str], highlighted: str
) -> None:
    """Draw the models `names`, on axes that fit every model so that their maps can be compared."""
    curves = comparison.reliability_curves
    for name in names:
        bins, line = curves[name], get_line_style(comparison, name, highlighted)
        axes.plot(bins.predicted, bins.observed, marker="o", markersize=3.5, **line)
        if name == highlighted:
            axes.vlines(bins.predicted, bins.low, bins.high, color=line["color"], linewidth=1)
    rates = np.concatenate([[bins.predicted, bins.low, bins.high] for bins in curves.values()], 1)
    lowest, highest = rates.min(), rates.max()
    # Whole decades, so that each axis has at least two labels.
    low = 10 ** np.floor(np.log10(max(lowest, 1e-7)))
    limits = (low, max(1.2 * highest, 12 * low))
    axes.plot(limits, limits, **_REFERENCE_LINE_STYLE)
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    axes.set(xlabel="Predicted fraud rate", ylabel="Observed fraud rate")
    set_percent_ticks(axes.xaxis)
    set_percent_ticks(axes.yaxis)


def get_line_style(
    comparison: Comparison | Backtest, name: str, highlighted: str | None = None
) -> dict[str, Any]:
    is_highlighted = name == (highlighted or comparison.recommended)
    return {
        "color": assign_colours(comparison)[name],
        "linewidth": 2.2 if is_highlighted else 1.1,
        "zorder": 3 if is_highlighted else 2,
        "linestyle": "--" if name == INCUMBENT else "-",
    }
