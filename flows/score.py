"""The flow behind score/batch."""

import logging
from typing import Literal

from prefect import flow

from flows.parameters import require_absolute_paths
from tasks.progress import show_progress
from tasks.scoring import score_file_with_model

logger = logging.getLogger(__name__)


@flow(name="score")
def score(
    model: str,
    file: str,
    out: str,
    history: str | None = None,
    no_history: bool = False,
    allow_stale: bool = False,
    reasons: bool = True,
    date_order: Literal["dmy", "mdy"] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    time_format: str | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
) -> dict[str, int]:
    """Score a table, and return how many rows got each decision.

    Args:
        model: A model's directory, or models:/NAME@champion.
        file: The rows to score: an absolute path, a glob or a URL.
        out: Absolute path of the .csv or .parquet file to write.
        history: Earlier rows, if not those of the source that the model was trained on.
        no_history: The file is its own only history.
        allow_stale: Score although the history ends long before the rows.
        reasons: Give the top three reasons for each flagged row.
        date_order: How to read a date such as 03/04/2026.
        decimal: The decimal mark, where 1,234 is ambiguous.
        encoding: Text encoding of the file.
        sheet: Sheet of an Excel workbook.
        time_format: strftime format of the time column.
        skip_rows: Number of lines above the header.
        skip_footer: Number of lines below the last row.
    """
    inputs = {"model": model, "file": file, "history": history}
    local_inputs = {name: path for name, path in inputs.items() if path and ":" not in path}
    require_absolute_paths(**local_inputs, out=out)
    with show_progress("Scoring") as progress:
        summary = score_file_with_model(
            model,
            file,
            out,
            reasons=reasons,
            progress=progress,
            history=history,
            no_history=no_history,
            allow_stale=allow_stale,
            date_order=date_order,
            decimal=decimal,
            encoding=encoding,
            sheet=sheet,
            time_format=time_format,
            skip_rows=skip_rows,
            skip_footer=skip_footer,
        )
    logger.info(str(summary))
    return summary.decision_counts
