"""The leaderboard for a terminal or a log."""

import io
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fraud_core.comparison import MAIN_METRICS, Comparison
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.no_prior_fraud import SUBSET_METRICS
from fraud_core.report import decision, leaderboard, no_prior_fraud, summary
from fraud_core.report.formatting import (
    METRICS,
    UNDEFINED,
    Formatter,
    format_interval,
    sanitize_text,
)


def print_leaderboard(comparison: Comparison, console: Console | None = None) -> None:
    """Print the table, the recommendation and the notes."""
    console = console or Console()
    console.print()
    hindsight = " (hindsight data)" if comparison.dataset.hindsight else ""
    print_line(
        console,
        f"{comparison.dataset.name}{hindsight}: {summary.describe_test_set(comparison)}",
        "bold",
    )
    console.print(_build_leaderboard(comparison))
    if len(comparison.results) > 1 and no_prior_fraud.list_metrics(comparison):
        print_line(console, f"On the {no_prior_fraud.describe_rows(comparison)}:", "bold")
        titles = {key: METRICS[overall].title for overall, key in SUBSET_METRICS.items()}
        console.print(_build_table(comparison, titles))
    print_line(
        console, f"* Recommended: {comparison.results[comparison.recommended].title}", "bold green"
    )
    for sentence in [summary.describe_selection(comparison), *summary.describe_ranking(comparison)]:
        print_line(console, sentence)
    print_line(console, f"Decision rule: {decision.describe_rule(comparison.policy)}")
    print_diagnostics(console, summary.collect_diagnostics(comparison))


def render_text(print_to: Callable[[Console], None]) -> str:
    """Return what `print_to` prints, without colour."""
    file = io.StringIO()
    print_to(Console(file=file, width=110, color_system=None))
    return file.getvalue()


def print_line(console: Console, sentence: str, style: str = "") -> None:
    console.print(Text(sanitize_text(sentence), style), soft_wrap=True)


def print_diagnostics(console: Console, diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        prefix, style = ("Warning", "yellow") if diagnostic.is_warning else ("Note", "")
        print_line(console, f"{prefix}: {diagnostic.text}", style)


def create_table(headings: Sequence[str], has_intervals: bool = True) -> Table:
    """Return an empty table with a column of labels, then columns for `format_cell`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column(
        Text.assemble(headings[0], ("\n95% interval" * has_intervals, "dim")), overflow="fold"
    )
    for heading in headings[1:]:
        table.add_column(Text(heading.replace(" ", "\n", 1)), justify="right", overflow="fold")
    return table


def format_cell(estimate: Estimate | None, formatter: Formatter) -> Text:
    """Return a value above its interval."""
    if estimate is None:
        return Text(UNDEFINED)
    interval = format_interval(estimate, formatter)
    # The compact form cannot wrap, and its hyphen would be ambiguous beside a sign.
    if not set(interval) & set("+-,"):
        interval = interval.replace(" to ", "-")
    return Text.assemble(formatter(estimate.value), "\n", (interval, "dim"))


def _build_leaderboard(comparison: Comparison) -> Table:
    metrics = list(MAIN_METRICS)
    table = _build_table(comparison, {key: METRICS[key].title for key in metrics}, show_times=True)
    if published := leaderboard.format_published_results(comparison, metrics):
        table.add_section()
        table.add_row("Published:", style="dim")
    for system, published_values in published.items():
        table.add_row(Text(system), *published_values, style="dim")
    return table


def _build_table(comparison: Comparison, titles: dict[str, str], show_times: bool = False) -> Table:
    """Return a row for each result and a column for each metric in `titles`."""
    table = create_table(["Model", *titles.values(), *["Fit"] * show_times])
    for result in leaderboard.rank_results(comparison):
        values = [format_cell(result.metrics.get(key), METRICS[key].formatter) for key in titles]
        if show_times:
            values.append(Text(leaderboard.format_times(comparison, result.name)[0]))
        is_recommended = result.name == comparison.recommended
        table.add_row(
            result.name + " *" * is_recommended, *values, style="bold" if is_recommended else None
        )
    return table
