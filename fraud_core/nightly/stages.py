"""The stages of a retraining run. `night.py` orders them, and each can run as a task."""

import logging
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from fraud_core.data.column_types import LABEL, ROW, TIME
from fraud_core.data.groups import group_rows
from fraud_core.data.report_coverage import require_report_coverage
from fraud_core.data.table import TypedTable, read_table
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.models.bundle import ModelBundle
from fraud_core.nightly import continuity
from fraud_core.nightly.attacks import find_fraud_waves
from fraud_core.nightly.audit_log import RetrainOutcome, RetrainRecord
from fraud_core.nightly.daily_statistics import DAY
from fraud_core.nightly.gate import (
    MIN_FRAUDS,
    MetricEstimates,
    evaluate_challenger,
    evaluate_first_model,
    select_finite_estimates,
)
from fraud_core.nightly.input_changes import InputChanges
from fraud_core.nightly.monitoring import ModelEvaluator, ReferenceProfile
from fraud_core.nightly.promotion import choose_outcome
from fraud_core.nightly.run import RetrainRun
from fraud_core.nightly.snapshot import TRAINING_ROWS, TableSnapshot, summarize_period, to_day_count
from fraud_core.nightly.validation import ValidationResult, validate_snapshot
from fraud_core.prepare import Prepared, prepare_table
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Trained

logger = logging.getLogger(__name__)

REPORTED_DRIFT_COUNT = 10


@dataclass(frozen=True)
class ValidatedData:
    snapshot: TableSnapshot
    validation: ValidationResult
    training_table: TypedTable | None = None  # None if there are new issues.
    skip_reason: str | None = None  # Why no challenger can be evaluated on valid data.


@dataclass(frozen=True)
class ChampionEvaluation:
    evaluator: ModelEvaluator | None = None  # None if there is no champion, or no valid row.
    metrics: MetricEstimates | None = None  # On the gate window, with the bootstrap replicates.


@dataclass(frozen=True)
class GateDecision:
    outcome: RetrainOutcome
    reason: str
    trained: Trained
    prepared: Prepared
    profile: ReferenceProfile | None  # The challenger's, if it won.


def load_table(run: RetrainRun) -> TableSnapshot:
    """Read the table. Raise InputError if its `as_of` or `source` does not continue the log."""
    record, dataset = run.record, run.dataset
    is_future = continuity.is_future_dated(record)
    previous_source = continuity.get_previous_source(run.log, run.champion)
    has_other_query = run.champion is not None and run.champion.dataset.query != dataset.query
    reference = None
    if continuity.should_compare_tables(record, previous_source, run.log, has_other_query):
        pending = None if run.champion else run.manager.registry.get_alias_version("challenger")
        reference = run.load_profile(pending) if pending else run.profile
    # A redacted URL is compared by content on every run, and its outages must still be logged.
    is_same_source = previous_source == record.source and not has_other_query
    run.is_verified = not is_future and (not reference or is_same_source)

    table = read_table(dataset.model_copy(update={"as_of": record.as_of if dataset.time else None}))
    snapshot = TableSnapshot.from_table(table, run.as_of_us, run.log.runs)
    record.row_count, record.data_digest = table.frame.height, table.digest
    record.feed_lag_us = snapshot.feed_lag
    logger.info(f"{dataset.name}: {record.row_count:,} rows as of {record.as_of:%F %R} UTC")

    run.is_verified = False
    if is_future:
        continuity.require_rows_until_as_of(record)
    if reference:
        days = snapshot.daily_statistics
        continuity.require_same_table(record, days, previous_source, reference.days)
    run.is_verified = True
    return snapshot


def validate_data(run: RetrainRun, snapshot: TableSnapshot) -> ValidatedData:
    """Check every day, and whether the valid days can evaluate a challenger."""
    reference_days = run.profile.days if run.profile else None
    inputs = run.champion.plan.columns if run.champion else []
    validation = validate_snapshot(snapshot, run.log, reference_days, inputs)
    run.record.issues, run.record.new_issues = validation.issues, validation.new_issues
    if validation.new_issues:
        return ValidatedData(snapshot, validation)
    table = snapshot.build_training_table(validation.issues)
    return ValidatedData(snapshot, validation, table, _find_skip_reason(run, snapshot, table.frame))


def build_features(run: RetrainRun, data: ValidatedData) -> ArtifactRef:
    """Split the valid rows at the gate window, screen their columns and build their features."""
    assert data.training_table is not None
    ref = prepare_table(data.training_table, Store(), data.snapshot.build_split)
    prepared = run.open_prepared(ref)
    # Check the valid days from the first training row on, except those that were accepted.
    accepted = [issue.day for issue in run.log.accepted_issues if not issue.invalidates_rows]
    is_checked = data.snapshot.is_mature & pl.col(LABEL).is_not_null()
    is_checked &= ~pl.col(DAY).is_in(pl.lit(accepted, pl.List(pl.Date)))
    is_checked &= pl.int_range(pl.len()) >= int(prepared.split.train[0])
    mask = prepared.frame.select(is_checked).to_series().to_numpy()
    require_report_coverage(prepared.frame, prepared.dataset, mask)
    return ref


def monitor_champion(
    run: RetrainRun, data: ValidatedData, prepared: ArtifactRef | None
) -> ChampionEvaluation:
    """Record the champion's drift on the newest rows, and its metrics on the gate window."""
    record, snapshot, validation = run.record, data.snapshot, data.validation
    if not run.champion or not record.champion:
        return ChampionEvaluation()
    table: Prepared | pl.DataFrame
    if prepared:
        table = run.open_prepared(prepared)
        frame = table.frame
    else:  # Rows with new issues stay, so that their drift is reported.
        table = frame = snapshot.exclude_issues(validation.issues, validation.new_issues)
    if frame.is_empty():
        return ChampionEvaluation()
    evaluator = ModelEvaluator(run.champion, table)
    if not run.profile and not validation.new_issues:
        run.profile = _build_missing_profile(evaluator, validation)
        run.save_profile(record.champion, run.profile)
    if run.profile:
        window = timedelta(max(to_day_count(run.dataset.gate_window), 1))
        newest = frame.filter(pl.col(DAY) > pl.max(DAY) - window)[ROW]
        record.score_drift, drifts = run.profile.compute_drift(evaluator, newest)
        record.column_drift, record.feature_drift = (
            dict([item for item in drifts.items() if item[0] in names][:REPORTED_DRIFT_COUNT])
            for names in (run.champion.plan.inputs, run.champion.plan.features)
        )

    rows = _drop_champion_training_rows(run, frame.filter(snapshot.get_evaluation_mask(frame)))
    if rows.is_empty():
        return ChampionEvaluation(evaluator)
    evaluation_set = EvaluationSet.from_frame(rows, group_rows(rows, snapshot.dataset))
    metrics = evaluator.compute_metrics(evaluation_set)
    record.evaluation_period = summarize_period(rows)
    record.performance = select_finite_estimates(metrics)
    return ChampionEvaluation(evaluator, metrics)


def evaluate_gate(
    run: RetrainRun,
    data: ValidatedData,
    prepared_ref: ArtifactRef,
    trained_ref: ArtifactRef,
    champion: ChampionEvaluation,
) -> GateDecision:
    """Evaluate the challenger on the gate window, and choose the run's outcome."""
    record, dataset, valid_days = run.record, data.snapshot.dataset, data.validation.valid_days
    prepared, trained = run.open_prepared(prepared_ref), Trained.open(trained_ref)
    training, rows = prepared.frame[prepared.split.train], prepared.frame[prepared.split.test]
    record.model, record.training_period = trained.name, summarize_period(training)
    challenger = ModelEvaluator(ModelBundle.load(trained.bundle_folder), prepared)
    evaluation_set = EvaluationSet.from_frame(rows, group_rows(rows, dataset))
    metrics = challenger.compute_metrics(evaluation_set)
    if run.champion:
        assert champion.metrics is not None
        record.gate = evaluate_challenger(
            evaluation_set, metrics, champion.metrics, dataset.min_gain
        )
        record.inputs = InputChanges.from_models(run.champion, challenger.bundle)
        if run.profile and data.snapshot.has_time:
            first, last = run.profile.last_training_day, record.training_period.last
            waves = find_fraud_waves(valid_days)
            record.fraud_waves = [day for day in waves if first < day <= last]
    else:
        record.gate = evaluate_first_model(evaluation_set, metrics)
    outcome, reason = choose_outcome(
        record, dataset, trained.policy, run.champion, run.profile, run.log
    )
    profile = None
    if outcome != "kept":
        profile = ReferenceProfile.from_evaluator(challenger, training, valid_days)
    return GateDecision(outcome, reason, trained, prepared, profile)


def register_model(run: RetrainRun, decision: GateDecision) -> str:
    """Register the winner with its profile, and return its version. It is idempotent."""
    assert decision.profile is not None
    registry = run.manager.registry
    version = registry.register_version(decision.trained, decision.prepared, decision.reason)
    run.manager.load_version(version)  # The registered files must load before an alias moves.
    run.save_profile(version, decision.profile)
    return version


def promote_model(run: RetrainRun, version: str) -> RetrainRecord:
    """Log the run, then make `version` the champion or the challenger. It is idempotent."""
    run.record.version = version
    run.manager.append_entry(run.record)
    return run.record


def _find_skip_reason(run: RetrainRun, snapshot: TableSnapshot, frame: pl.DataFrame) -> str | None:
    record = run.record
    settings = run.dataset.model_dump_json(exclude={"as_of", "schedule"}) + run.specs[-1].name
    matured = frame.filter(snapshot.is_mature).drop(ROW).hash_rows()
    record.training_digest = f"{matured.append(pl.Series([settings]).hash()).sum():016x}"
    finished = [earlier for earlier in run.log.runs if not earlier.is_failure]
    if finished and finished[-1].training_digest == record.training_digest:
        return f"No new data has matured since the run of {finished[-1].day}"

    rows = frame.filter(snapshot.get_evaluation_mask(frame))
    fraud_count = int(rows[LABEL].sum())
    if rows.height:
        record.evaluation_period = summarize_period(rows)
    if min(fraud_count, rows.height - fraud_count) < MIN_FRAUDS:
        return (
            f"Too few frauds to evaluate on: the {rows.height:,} newest matured rows hold "
            f"{fraud_count:,}, and each class needs {MIN_FRAUDS}: wait, or widen gate_window"
        )
    if _drop_champion_training_rows(run, rows).height < rows.height:
        return (
            "No new data to evaluate on: the champion may have trained on the newest matured rows"
        )
    return None


def _drop_champion_training_rows(run: RetrainRun, rows: pl.DataFrame) -> pl.DataFrame:
    """Return those of the gate window's `rows` on which the champion cannot have trained."""
    if not run.champion:
        return rows
    if TIME in rows and run.champion.trained_until is not None:
        return rows.filter(pl.col(TIME) > run.champion.trained_until)
    return rows if run.log.find_training_run(run.record.champion) else rows.clear()


def _build_missing_profile(
    evaluator: ModelEvaluator, validation: ValidationResult
) -> ReferenceProfile:
    """Profile an externally registered champion on those of its training rows that remain."""
    training = evaluator.frame
    if TIME in training and (until := evaluator.bundle.trained_until) is not None:
        earlier = training.filter(pl.col(TIME) <= until)
        training = earlier if earlier.height else training.head(TRAINING_ROWS)
    return ReferenceProfile.from_evaluator(
        evaluator, training.tail(TRAINING_ROWS), validation.valid_days
    )
