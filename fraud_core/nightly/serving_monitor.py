"""The stage of a retraining run that evaluates the scoring service's event log."""

import contextlib
import logging
from datetime import timedelta

import polars as pl

from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.errors import FraudflowError
from fraud_core.nightly.live_performance import (
    compare_shadow,
    label_answers,
    measure_live_performance,
)
from fraud_core.nightly.logged_answers import AnswerMatcher
from fraud_core.nightly.monitoring import ModelEvaluator
from fraud_core.nightly.run import RetrainRun
from fraud_core.nightly.serving_report import ServingReport
from fraud_core.nightly.skew import measure_skew
from fraud_core.nightly.snapshot import TableSnapshot, to_day_column, to_day_count
from fraud_core.nightly.stages import ChampionEvaluation, ValidatedData
from fraud_core.serving.event_log import open_existing_log
from fraud_core.serving.event_log.base import EventLog
from fraud_core.serving.log_reader import read_answers, read_logged_labels
from fraud_core.utils.tracebacks import format_error

logger = logging.getLogger(__name__)


def monitor_serving(run: RetrainRun, data: ValidatedData, champion: ChampionEvaluation) -> None:
    """Record training-serving skew, live performance and the shadow model's. It never raises."""
    try:
        if not champion.evaluator or not (log := open_existing_log(run.dataset.name)):
            return
        with contextlib.closing(log):
            report = _evaluate_log(log, data, champion.evaluator)
    except Exception as error:  # Monitoring must not stop retraining.
        message = str(error) if isinstance(error, FraudflowError) else format_error(error)
        report = ServingReport(error=message)
    run.record.serving = report
    has_warning = report.error or (report.skew and report.skew.has_mismatches)
    for line in report.format_lines():
        logger.log(logging.WARNING if has_warning else logging.INFO, line)


def _evaluate_log(log: EventLog, data: ValidatedData, champion: ModelEvaluator) -> ServingReport:
    snapshot, matcher = data.snapshot, AnswerMatcher(log, champion.bundle)
    if (answers := _read_recent_answers(log, snapshot)).is_empty():
        return ServingReport()
    quarantined_days = {issue.day for issue in data.validation.issues}
    labelled = label_answers(answers, read_logged_labels(log), matcher, snapshot, quarantined_days)
    return ServingReport(
        answer_count=len(answers),
        skew=measure_skew(answers, matcher, champion),
        live=measure_live_performance(labelled, snapshot),
        shadow=compare_shadow(answers, labelled, snapshot),
    )


def _read_recent_answers(log: EventLog, snapshot: TableSnapshot) -> pl.DataFrame:
    """Return the answers from the gate window to `as_of`, with DAY; all if that window has none."""
    dataset = snapshot.dataset
    if not snapshot.has_time:  # A position is the time of arrival.
        return read_answers(log).with_columns(to_day_column(pl.col("position"), dataset))
    first_day = snapshot.last_mature_day - timedelta(max(to_day_count(dataset.gate_window), 1) - 1)
    for since_time in (to_epoch_us(first_day, dataset), None):
        answers = read_answers(log, since_time).filter(pl.col("event_time") < snapshot.as_of)
        answers = answers.with_columns(to_day_column(pl.col("event_time"), dataset))
        if len(answers.filter(snapshot.is_mature)):
            break
    return answers
