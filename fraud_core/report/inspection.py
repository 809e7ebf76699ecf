"""Printing a `DatasetInspection` to the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fraud_core.inspection import DatasetInspection
from fraud_core.report.formatting import sanitize_text


def print_inspection(inspection: DatasetInspection, console: Console | None = None) -> None:
    """Print the fraud rate, each column's type and role, and the diagnostics."""
    console = console or Console()

    def print_line(sentence: str, style: str = "") -> None:
        console.print(Text(sanitize_text(sentence), style), soft_wrap=True)

    title = f"{inspection.dataset.name}: {inspection.row_count:,} rows"
    if inspection.labelled_count:
        rate = inspection.fraud_count / inspection.labelled_count
        title += f", {inspection.fraud_count:,} frauds, fraud rate {rate:.2%}"
    print_line(title, "bold")

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Column", "Kind", "Role"):
        table.add_column(heading, overflow="fold")
    for heading in ("Distinct", "Blank"):
        table.add_column(heading, justify="right")
    for column in inspection.columns:
        table.add_row(
            Text(sanitize_text(column.name)),
            column.column_type,
            column.role,
            f"{column.distinct_count:,}",
            f"{column.null_count:,}",
            style={"feature": "", "left out": "yellow"}.get(column.role, "bold"),
        )
    console.print(table)

    if inspection.guessed_options:
        print_line(
            "Guessed from names and values, so check them: "
            f"{', '.join(inspection.guessed_options)}."
        )
    for diagnostic in inspection.diagnostics:
        prefix, style = ("Warning", "yellow") if diagnostic.is_warning else ("Note", "")
        print_line(f"{prefix}: {diagnostic.text}", style)
