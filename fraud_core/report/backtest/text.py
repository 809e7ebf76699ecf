"""A backtest for a terminal, and in Markdown for Prefect's and MLflow's pages."""

from rich.console import Console
from rich.text import Text

from fraud_core.backtest_result import Backtest
from fraud_core.report.backtest import summary
from fraud_core.report.formatting import escape_markdown, format_estimate
from fraud_core.report.markdown import render_markdown_diagnostics, render_markdown_table
from fraud_core.report.terminal import (
    create_table,
    format_cell,
    print_diagnostics,
    print_line,
)


def print_backtest(backtest: Backtest, console: Console | None = None) -> None:
    console = console or Console()
    console.print()
    print_line(console, f"{backtest.dataset.name}: {summary.describe_periods(backtest)}", "bold")
    for result_table in summary.build_tables(backtest).values():
        # A table by period has a column for each model, which leaves no width for intervals.
        has_intervals = result_table.headings[0] != "Period"
        table = create_table(result_table.headings, has_intervals)
        for row in result_table.rows:
            texts = [Text(cell) if isinstance(cell, str) else format_cell(*cell) for cell in row]
            table.add_row(*(text if has_intervals else text.split()[0] for text in texts))
        console.print()
        print_line(console, result_table.title, "bold")
        console.print(table)
    console.print()
    print_line(console, summary.describe_selection(backtest), "bold green")
    for sentence in summary.describe_findings(backtest):
        print_line(console, sentence)
    print_diagnostics(console, summary.collect_diagnostics(backtest))


def render_backtest_markdown(backtest: Backtest) -> str:
    sentences = [summary.describe_selection(backtest), *summary.describe_findings(backtest)]
    parts = [
        f"## Backtest of {escape_markdown(backtest.dataset.name)}",
        f"{summary.describe_periods(backtest)}. Brackets hold 95% intervals.",
        "\n".join(f"- {escape_markdown(sentence)}" for sentence in sentences),
        render_markdown_diagnostics(
            d for d in summary.collect_diagnostics(backtest) if d.is_warning
        ),
    ]
    for table in summary.build_tables(backtest).values():
        rows = (
            [escape_markdown(c) if isinstance(c, str) else format_estimate(*c) for c in row]
            for row in table.rows
        )
        headings = list(map(escape_markdown, table.headings))
        parts += [f"### {escape_markdown(table.title)}", render_markdown_table(headings, rows)]
    return "\n\n".join(filter(None, parts)) + "\n"
