"""The order of a retraining run's stages. The library runs them directly, and the flow as tasks."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from fraud_core.benchmark import train_models
from fraud_core.config.dataset import DatasetConfig
from fraud_core.errors import (
    DoesNotApply,
    FraudflowError,
    InputError,
    TrainingError,
    TransientError,
)
from fraud_core.models.catalog import validate_model_settings
from fraud_core.nightly import stages as library
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.continuity import find_latest_as_of
from fraud_core.nightly.cron import get_due_times
from fraud_core.nightly.issues import describe_issues
from fraud_core.nightly.promotion_manager import PromotionManager
from fraud_core.nightly.run import RetrainRun
from fraud_core.nightly.serving_monitor import monitor_serving
from fraud_core.nightly.snapshot import TableSnapshot
from fraud_core.nightly.stages import ChampionEvaluation, GateDecision, ValidatedData
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Job, train

Trainer = Callable[[Job], ArtifactRef]


@dataclass(frozen=True)
class RetrainStages:
    """The functions that `run_night` calls, in order. Training comes after `build_features`."""

    load_table: Callable[[RetrainRun], TableSnapshot] = library.load_table
    validate_data: Callable[[RetrainRun, TableSnapshot], ValidatedData] = library.validate_data
    build_features: Callable[[RetrainRun, ValidatedData], ArtifactRef] = library.build_features
    monitor_champion: Callable[
        [RetrainRun, ValidatedData, ArtifactRef | None], ChampionEvaluation
    ] = library.monitor_champion
    monitor_serving: Callable[[RetrainRun, ValidatedData, ChampionEvaluation], None] = (
        monitor_serving
    )
    evaluate_gate: Callable[
        [RetrainRun, ValidatedData, ArtifactRef, ArtifactRef, ChampionEvaluation], GateDecision
    ] = library.evaluate_gate
    register_model: Callable[[RetrainRun, GateDecision], str] = library.register_model
    promote_model: Callable[[RetrainRun, str], RetrainRecord] = library.promote_model


def require_retrainable(dataset: DatasetConfig) -> None:
    """Raise InputError if the options of `dataset` rule out retraining. It reads no rows."""
    if dataset.hindsight:
        raise InputError(
            f"{dataset.name} holds hindsight columns, so its models can never be promoted: "
            "retrain on columns that are known at payment time"
        )
    if dataset.time and dataset.label_delay is None:
        raise InputError(
            f"{dataset.name} has no label_delay, so immature rows would count as legitimate: set "
            'it to the time until a label is final, such as "7d", or to "0d"'
        )
    get_due_times(dataset.schedule, dataset.time_zone, datetime.now(UTC))
    validate_model_settings(dataset)


def run_night(
    dataset: DatasetConfig,
    manager: PromotionManager,
    models: Sequence[str] = (),
    *,
    trainer: Trainer = train,
    threads: int | None = None,
    accept_source: bool = False,
    stages: RetrainStages | None = None,
) -> RetrainRecord:
    """Validate the data, train a challenger, and promote it if it passes the gate.

    Args:
        dataset: The table. The run uses what was known at its `as_of`, by default now.
        manager: The model's registry and audit log, from `steward_of`.
        models: Models to train, of which the most complex is the challenger. By default, the
            champion's, with the champion's settings.
        trainer: Runs one training job. By default, in this process.
        threads: Threads for training. By default, every core.
        accept_source: The source replaces the champion's table, although their rows differ.
        stages: Replacements for the library's stage functions, such as Prefect tasks.

    Returns:
        The run's record, which is in the audit log. Two runs change nothing and are not logged:
        one whose `as_of` precedes the latest run's, which is "kept", and one whose table does not
        match the champion's, which is "failed".

    Raises:
        InputError: An option is invalid, or the model's first run cannot use its table. A later
            run that fails is logged and returned, with the outcome "failed".
        TransientError: The first run cannot reach its table, or the audit log cannot be written.

    Example:
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from fraud_core import FolderRegistry, load_dataset, steward_of
        >>> source = "generated:ato-stream?accounts=500"
        >>> dataset = load_dataset(source, name="example", as_of="2026-03-15", gate_window="21d")
        >>> with steward_of(FolderRegistry(dataset.name, Path(mkdtemp()))) as manager:
        ...     run_night(dataset, manager, ["logistic"]).summary
        'Version 1 is now the champion.'
    """
    require_retrainable(dataset)
    run, stages = RetrainRun(dataset, manager, models, accept_source), stages or RetrainStages()
    record, latest = run.record, find_latest_as_of(manager.log.runs)
    if dataset.as_of is not None and latest and record.as_of < latest:
        record.outcome = "kept"
        record.reason = (
            f"Nothing was run or logged: `as_of` is before the latest run's ({latest:%F %R} UTC), "
            "so the champion may have trained on later rows. Replay under another `name`."
        )
        return record
    try:
        version = _run_stages(run, stages, trainer, threads)
    except Exception as error:
        if isinstance(error, InputError | TransientError) and not manager.log.entries:
            raise  # A mistyped command must not start a model's log.
        # Another library's message might quote a row, so only its type is logged.
        cause = find_reportable_cause(error)
        record.outcome = "failed"
        record.reason = f"The run could not finish: {cause or type(error).__name__}"
        if run.is_verified:  # A failure about another table must not enter this model's log.
            with contextlib.suppress(OSError):  # The disk may be what failed.
                manager.log.append_failure(record)
        if cause is None:
            raise
        return record
    record.seconds = round(time.perf_counter() - run.started_at, 1)
    if version:
        return stages.promote_model(run, version)
    manager.append_entry(record)
    return record


def find_reportable_cause(error: BaseException | None) -> BaseException | None:
    """Return the FraudflowError or OSError, such as a full disk, that `error` is or wraps."""
    while error and not isinstance(error, FraudflowError | OSError):
        error = error.__cause__
    return error


def _run_stages(
    run: RetrainRun, stages: RetrainStages, trainer: Trainer, threads: int | None
) -> str | None:
    """Set the outcome and reason of `run.record`, and return the version of a winner."""
    record = run.record
    run.load_champion()
    data = stages.validate_data(run, stages.load_table(run))
    prepared, challenger, skip_reason = None, None, data.skip_reason
    if not data.validation.new_issues and not skip_reason:
        try:
            prepared = stages.build_features(run, data)
            challenger = _train_challenger(run, prepared, trainer, threads)
        except DoesNotApply as error:
            skip_reason = str(error)
    champion = stages.monitor_champion(run, data, prepared)
    stages.monitor_serving(run, data, champion)

    if issues := describe_issues(data.validation.new_issues):
        record.outcome, record.reason = "bad", f"The data is invalid. {'. '.join(issues)}."
        return None
    if not (prepared and challenger):
        record.outcome, record.reason = "kept", f"{skip_reason}."
        return None
    decision = stages.evaluate_gate(run, data, prepared, challenger, champion)
    record.outcome, record.reason = decision.outcome, decision.reason
    return None if decision.outcome == "kept" else stages.register_model(run, decision)


def _train_challenger(
    run: RetrainRun, prepared: ArtifactRef, trainer: Trainer, threads: int | None
) -> ArtifactRef:
    trained, skipped = train_models(
        prepared,
        run.specs,
        Store(),
        threads=threads,
        trainer=lambda job: trainer(run.add_champion_settings(job)),
    )
    for model in skipped:
        raise (TrainingError if model.failed else DoesNotApply)(f"{model.name}: {model.reason}")
    return trained[-1].ref
