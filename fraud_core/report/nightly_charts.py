"""The charts of the retraining history page, with one point per day."""

from collections.abc import Callable, Sequence
from functools import partial

import matplotlib.dates
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from fraud_core.evaluation.estimate import Estimate
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.drift import LARGE_DRIFT_PSI
from fraud_core.report.charts import COLOURS, GREY, render_chart


def render_history_charts(runs: Sequence[RetrainRecord]) -> dict[str, Markup]:
    """A day with several runs shows the last one that has the metric."""
    runs = sorted(runs, key=lambda run: run.day)
    plots: dict[str, Callable[[Axes], None]] = {
        "performance": partial(
            _plot_estimates, runs, lambda run: run.performance.get("average_precision"), None
        ),
        "calibration": partial(
            _plot_estimates, runs, lambda run: run.performance.get("mean_ratio"), 1
        ),
        "gain": partial(_plot_estimates, runs, _get_challenger_gain, 0),
        "drift": partial(_plot_drift, runs),
    }
    return {name: render_chart(plot, f"Each run's {name}", 2.6) for name, plot in plots.items()}


def _get_challenger_gain(run: RetrainRecord) -> Estimate | None:
    return run.gate.difference.get("average_precision") if run.gate else None


def _plot_estimates(
    runs: Sequence[RetrainRecord],
    get_estimate: Callable[[RetrainRecord], Estimate | None],
    reference_value: float | None,
    axes: Axes,
) -> None:
    points = {run.day: estimate for run in runs if (estimate := get_estimate(run))}
    values, lows, highs = np.reshape([(e.value, e.low, e.high) for e in points.values()], (-1, 3)).T
    days = matplotlib.dates.date2num(list(points))
    axes.vlines(days, lows, highs, color=COLOURS[0], alpha=0.25, linewidth=4)
    axes.plot(days, values, "o-", color=COLOURS[0], markersize=3.5)
    _format_axes(axes, runs, reference_value)


def _plot_drift(runs: Sequence[RetrainRecord], axes: Axes) -> None:
    lines = {
        "Scores": {run.day: run.score_drift for run in runs if run.score_drift is not None},
        "Column with the largest drift": {
            run.day: max(run.column_drift.values()) for run in runs if run.column_drift
        },
    }
    for label, points in lines.items():
        days = matplotlib.dates.date2num(list(points))
        axes.plot(days, list(points.values()), "o-", markersize=3.5, label=label)
    axes.set_ylim(0, 1.35 * max(axes.get_ylim()[1], LARGE_DRIFT_PSI))
    axes.legend(loc="upper left", ncols=2, frameon=True, framealpha=1, edgecolor="white")
    _format_axes(axes, runs, LARGE_DRIFT_PSI)


def _format_axes(axes: Axes, runs: Sequence[RetrainRecord], reference_value: float | None) -> None:
    if reference_value is not None:
        axes.axhline(reference_value, color=GREY, linewidth=1, linestyle="--")
    for run in runs:
        if run.promoted or run.is_failure:
            colour = COLOURS[2] if run.promoted else COLOURS[5]
            axes.axvline(matplotlib.dates.date2num(run.day), color=colour, linewidth=1)
    first, last = matplotlib.dates.date2num([runs[0].day, runs[-1].day])
    axes.set_xlim(first - 1, last + 1)
    axes.set_xticks(np.arange(first, last + 1, (last - first) // 5 + 1))
    axes.xaxis.set_major_formatter(matplotlib.dates.DateFormatter("%b %d"))
