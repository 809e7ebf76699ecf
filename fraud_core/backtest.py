"""The order of a backtest's stages: features once, then training and evaluation by period."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fraud_core.backtest_result import Backtest, PeriodResult, pool_periods
from fraud_core.benchmark import BenchmarkStages, train_models, validate_training_options
from fraud_core.comparison import SkippedModel
from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.stage_options import SPLIT_OPTIONS, copy_options
from fraud_core.data.column_types import TIME
from fraud_core.data.periods import (
    Period,
    build_first_split,
    build_period_split,
    parse_period,
    plan_periods,
    retype_text_columns,
    to_local_time,
)
from fraud_core.data.stored_table import open_table
from fraud_core.errors import DoesNotApply, InputError
from fraud_core.features.leakage.screening import get_content_columns
from fraud_core.models.catalog import choose_models, validate_model_settings
from fraud_core.prepare import Prepared, replace_split, split_table, store_table
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Trained

logger = logging.getLogger(__name__)

DEFAULT_PERIOD = "14d"
DEFAULT_TEST_FRACTION = 0.5  # A benchmark's 0.2 would often be a single period.


@dataclass(frozen=True)
class PeriodPlan:
    """The periods that have test rows, and the inputs of `build_features`."""

    periods: list[Period]
    table: ArtifactRef
    split: ArtifactRef  # It trains before the first period, and tests on all of them.
    content_columns: list[str]


def split_periods(
    table: ArtifactRef, dataset: DatasetConfig, period: str, store: Store
) -> PeriodPlan:
    """Cut `table` into periods. Without `test_from`, start later if training needs more rows."""
    loaded = open_table(table.fetch())
    frame, options = loaded.frame, copy_options(loaded.dataset, dataset, SPLIT_OPTIONS)
    times = frame[TIME].to_numpy()
    is_fraction_set = "test_fraction" in dataset.model_fields_set
    test_fraction = dataset.test_fraction if is_fraction_set else DEFAULT_TEST_FRACTION
    periods = plan_periods(frame, options, period, test_fraction)
    while True:
        row_count = int(np.searchsorted(times, periods[0].start))
        retyped = retype_text_columns(loaded, row_count)
        content_columns = get_content_columns(replace(retyped, frame=frame.head(row_count)))
        try:
            split = build_first_split(frame, options, periods, content_columns)
            break
        except DoesNotApply:
            if dataset.test_from is not None or len(periods) == 1:
                raise
            periods = periods[1:]
    if retyped.schema != loaded.schema:
        table = store_table(retyped, store)
    test_times = times[split.test]
    periods = [each for each in periods if len(test_times[each.select_indices(test_times)])]
    split_ref = split_table(table, dataset, store, lambda frame: split)
    return PeriodPlan(periods, table, split_ref, content_columns)


@dataclass(frozen=True)
class BacktestStages(BenchmarkStages):
    """The functions that `backtest` calls. `split_periods` replaces `preparation.split_table`."""

    split_periods: Callable[[ArtifactRef, DatasetConfig, str, Store], PeriodPlan] = split_periods
    pool_periods: Callable[
        [Prepared, str, list[PeriodResult], list[Trained], list[SkippedModel]], Backtest
    ] = pool_periods


def validate_backtest_options(dataset: DatasetConfig, period: str) -> None:
    """Raise InputError for options that no table could satisfy. It reads no row."""
    parse_period(period)
    validate_model_settings(dataset)
    if dataset.time is None:
        raise InputError("A backtest needs the time of each row: name its column with `time`")


def backtest(
    dataset: DatasetConfig,
    models: Sequence[str] = (),
    *,
    period: str = DEFAULT_PERIOD,
    seed: int = 0,
    store: Store | None = None,
    threads: int | None = None,
    stages: BacktestStages | None = None,
) -> Backtest:
    """Retrain `models` at the start of each period on the labels known then, and test on it.

    Args:
        dataset: The table. `test_from` and `test_until` bound the periods.
        models: Model names, or ["all"]. By default, the quick ones.
        period: The length of a period, such as "14d" or "12h".
        seed: The seed of every model.
        store: Where features and models are cached. By default, in FRAUDFLOW_HOME.
        threads: The thread count of each model. By default, every core.
        stages: Replacements for the stages, such as Prefect tasks.

    Returns:
        Each model's metrics and costs, by period and pooled.

    Raises:
        InputError: The table has no `time`, `period` is invalid, or no model can be trained.

    Example:
        >>> from fraud_core import load_dataset
        >>> dataset = load_dataset("generated:ato?rows=8000", test_from=60, test_until=80)
        >>> backtest(dataset, ["logistic"], period="10d").table.height
        2
    """
    validate_backtest_options(dataset, period)
    validate_training_options(seed, threads)
    specs, store, stages = choose_models(models), store or Store(), stages or BacktestStages()
    plan = stages.split_periods(
        stages.preparation.load_table(dataset, store), dataset, period, store
    )
    prepared = Prepared.open(
        stages.preparation.build_features(plan.table, plan.split, dataset, store)
    )
    stages.on_prepared(prepared)

    results: list[PeriodResult] = []
    skipped: list[SkippedModel] = []
    for number, current in enumerate(plan.periods, 1):
        start = to_local_time(current.start, dataset)
        logger.info(f"Period {number} of {len(plan.periods)}, from {start:%Y-%m-%d %H:%M}")
        if number == 1:
            times = prepared.frame[TIME].to_numpy()[prepared.split.test]
            split = replace(prepared.split, test=prepared.split.test[current.select_indices(times)])
        else:
            split = build_period_split(
                prepared.frame, prepared.dataset, current, prepared.split, plan.content_columns
            )
        period_ref = replace_split(prepared.ref, split, store)
        # The first period's models score every period, which measures their decay.
        trained, period_skipped = train_models(
            prepared.ref if number == 1 else period_ref,
            specs,
            store,
            seed=seed,
            threads=threads,
            trainer=stages.train_model,
        )
        comparison = stages.evaluate_models(Prepared.open(period_ref), trained, period_skipped)
        result = PeriodResult.from_comparison(current, comparison)
        if number == 1:
            frozen_models = trained
            seconds = pl.col("score_seconds") * len(split.test) / len(prepared.split.test)
            result = replace(result, leaderboard=result.leaderboard.with_columns(seconds))
        else:
            period_skipped = [
                replace(model, reason=f"in period {number}: {model.reason}")
                for model in period_skipped
            ]
        results.append(result)
        skipped += period_skipped
        specs = [model.spec for model in trained]
    return stages.pool_periods(prepared, period, results, frozen_models, skipped)
