"""Scoring of a file with a model named by directory or MLflow URI. It does not import Prefect."""

import contextlib
from typing import Any

from fraud_core.score import Scorer, ScoringSummary, score_file
from fraud_core.score.history import History
from fraud_core.score.scorer import format_version
from fraud_core.serving.event_log import open_existing_log
from fraud_core.serving.log_reader import extend_history
from fraud_core.utils.progress import ProgressCallback
from fraud_core.utils.tracebacks import redact_errors
from tasks.tracking.model_download import fetch_model


def score_file_with_model(
    model: str,
    file: str,
    output_path: str,
    *,
    reasons: bool = True,
    event_log: str | None = None,
    progress: ProgressCallback = lambda fraction_done, message: None,
    **options: Any,
) -> ScoringSummary:
    """Write the scored rows of `file` to `output_path`. `options` are the `Scorer`'s.

    Rows that are missing between the history and `file` are taken from the event log.
    """
    with redact_errors(), fetch_model(model) as (directory, registered_uri):
        scorer = Scorer.load(directory, **options)

        def fill_gap(history: History) -> History:
            if (log := open_existing_log(scorer.bundle.dataset.name, event_log)) is None:
                return history
            with contextlib.closing(log):
                return extend_history(history, scorer.parser, log)

        return score_file(
            scorer,
            file,
            output_path,
            version=format_version(scorer.bundle, registered_uri),
            reasons=reasons,
            fill_gap=fill_gap,
            progress=progress,
        )
