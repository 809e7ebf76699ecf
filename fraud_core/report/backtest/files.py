"""A backtest's result files, for `--out` and for MLflow's artifacts."""

from pathlib import Path

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from fraud_core.backtest_result import Backtest
from fraud_core.report import decision, plots
from fraud_core.report.backtest import summary
from fraud_core.report.backtest.text import render_backtest_markdown
from fraud_core.report.charts import GREY, render_chart, set_percent_ticks, set_time_axis
from fraud_core.report.formatting import METRICS, format_percent
from fraud_core.report.templating import render_template
from fraud_core.score.output import select_writer

PAGE_FILE, MARKDOWN_FILE = "backtest.html", "backtest.md"


def write_backtest(backtest: Backtest, output_directory: Path) -> None:
    """Write backtest.csv, the other tables, the predictions and the page.

    Args:
        backtest: The result of `backtest`.
        output_directory: It is created if missing. Files with the same names are replaced.

    Raises:
        OSError: `output_directory` is not writable.

    Example:
        >>> import tempfile
        >>> from fraud_core import load_dataset
        >>> from fraud_core.backtest import backtest
        >>> dataset = load_dataset("generated:ato?rows=8000", test_from=60, test_until=80)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_backtest(backtest(dataset, ["logistic"], period="10d"), Path(directory))
        ...     Path(directory, "backtest.csv").exists()
        True
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    tables = {
        "backtest.csv": backtest.table,
        "backtest_pooled.csv": backtest.leaderboard,
        "backtest_differences.csv": backtest.differences,
        "backtest_costs.csv": backtest.costs,
    }
    for name, table in tables.items():
        # The scores' writer escapes spreadsheet formulas, and `currency` holds values of the rows.
        with (path := output_directory / name).open("wb") as stream:
            select_writer(path)(iter([table]), stream)
    backtest.predictions.write_parquet(
        output_directory / "backtest_predictions.parquet",
        compression="snappy",
        metadata={"hindsight": str(backtest.dataset.hindsight).lower()},
    )
    (output_directory / MARKDOWN_FILE).write_text(render_backtest_markdown(backtest), "utf-8")
    (output_directory / PAGE_FILE).write_text(render_backtest_page(backtest), "utf-8")


def render_backtest_page(backtest: Backtest) -> str:
    diagnostics = summary.collect_diagnostics(backtest)
    return render_template(
        "backtest.html",
        backtest=backtest,
        recommended=backtest.results[backtest.recommended],
        summary=summary,
        decision=decision,
        plots=plots,
        plot_by_period=_plot_by_period,
        tables=summary.build_tables(backtest),
        warnings=[diagnostic for diagnostic in diagnostics if diagnostic.is_warning],
        notes=[diagnostic for diagnostic in diagnostics if not diagnostic.is_warning],
    )


def _plot_by_period(backtest: Backtest, key: str) -> Markup:
    """Return a line for each entry that has the metric `key`, with the recommended's interval."""

    def draw_chart(axes: Axes) -> None:
        starts = [result.period.start for result in backtest.periods]
        times = set_time_axis(axes, starts, backtest.dataset)
        for name in backtest.results:
            estimates = [result.results[name].metrics.get(key) for result in backtest.periods]
            rows = [(e.value, e.low, e.high) if e else (np.nan,) * 3 for e in estimates]
            values, lows, highs = np.array(rows).T
            style = plots.get_line_style(backtest, name)
            axes.plot(times, values, marker="o", markersize=3.5, **style)
            if name == backtest.recommended:
                axes.fill_between(times, lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        axes.axhline(0, color=GREY, linewidth=0.8)
        if METRICS[key].formatter is format_percent:
            set_percent_ticks(axes.yaxis)
        axes.set_ylabel(METRICS[key].title)

    return render_chart(draw_chart, f"{METRICS[key].title} of each model by period", left=0.18)
