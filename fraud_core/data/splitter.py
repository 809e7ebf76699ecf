"""Assignment of rows to the training, validation and test parts of a `Split`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.split import SPLIT_BOUND_OPTIONS
from fraud_core.data.column_names import quote_text
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME, WEIGHT
from fraud_core.data.groups import assign_group_quantiles, group_rows
from fraud_core.data.maturity import find_mature_rows, get_labels_at
from fraud_core.data.ordering import find_first_occurrences
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.report_coverage import require_report_coverage
from fraud_core.data.split import Split, SplitStrategy
from fraud_core.data.split_checks import (
    MIN_GROUPS_FOR_FOLDS,
    require_both_classes,
    require_enough_frauds,
    require_enough_groups,
    require_mature_rows,
)
from fraud_core.errors import DoesNotApply, InputError

VALIDATION_FRACTION = 0.2
MIN_FRAUD_GROUPS = 5  # Where `held` consists of whole groups, so that its 20% include a fraud.
MIN_ACCOUNTS = 20  # With fewer, whole accounts cannot make up a given fraction of the rows.
_SEED = 0  # A split belongs to the dataset, so models with other seeds still share their rows.


def build_split(frame: pl.DataFrame, dataset: DatasetConfig, content: Sequence[str] = ()) -> Split:
    """Split rows that are in canonical order. Rows equal in `content` form one group."""
    labels = _get_labels(frame)
    is_labelled = ~np.isnan(labels)
    if dataset.train_column:
        is_labelled &= frame[dataset.train_column].is_not_null().to_numpy()
    is_mature = find_mature_rows(frame, dataset)
    require_mature_rows(frame, dataset, is_mature, is_labelled)
    is_usable = is_labelled & is_mature
    require_both_classes(labels[is_usable], dataset)
    require_report_coverage(frame, dataset, is_labelled)
    groups = group_rows(frame, dataset, content)
    strategy = _choose_strategy(frame, dataset, is_usable)

    is_test = np.zeros(frame.height, bool)
    if dataset.train_column:
        is_test = ~frame[dataset.train_column].fill_null(True).to_numpy()
    elif strategy == "time":
        is_test = frame[TIME].to_numpy() >= _get_test_start(frame, dataset, is_usable)
    else:
        # An entity split is not stratified: an account's assignment must not depend on its labels.
        strata = labels[is_usable] if strategy == "random" else np.zeros(is_usable.sum())
        clusters = np.arange(frame.height) if strategy == "random" and dataset.account else groups
        is_test[is_usable] = (
            assign_group_quantiles(clusters[is_usable], strata, _SEED) < dataset.test_fraction
        )

    is_train = is_usable & ~is_test
    is_test &= is_usable
    test_start = None
    if TIME in frame:
        times = frame[TIME].to_numpy()
        if strategy == "time" and is_test.any():
            test_start = int(times[is_test][0])
            if dataset.test_from is not None:
                test_start = to_epoch_us(dataset.test_from, dataset)
            is_train &= times < test_start
        if dataset.train_from is not None:
            is_train &= times >= to_epoch_us(dataset.train_from, dataset)
        if dataset.test_until is not None:
            is_test &= times < to_epoch_us(dataset.test_until, dataset)
    if dataset.blocked_from is not None:
        is_test &= ~_is_blocked(frame, dataset, to_epoch_us(dataset.blocked_from, dataset))

    train, test = np.flatnonzero(is_train), np.flatnonzero(is_test)
    split = build_split_from_indices(frame, strategy, train, test, groups, test_start)
    n_frauds = int(labels[is_test].sum())
    if n_frauds in (0, len(split.test)):
        raise DoesNotApply(
            f"The {len(split.test):,} test rows hold {n_frauds:,} frauds, and a test needs both "
            "classes: raise test_fraction or move test_from"
        )
    return split


def build_split_from_indices(
    frame: pl.DataFrame,
    strategy: SplitStrategy,
    train: np.ndarray,
    test: np.ndarray,
    groups: np.ndarray,
    test_start: int | None = None,
) -> Split:
    """Return the split with these training and test indices, cutting `held` from training.

    A time split trains on the labels as known at `test_start`, by default the first test row's
    time. Rows of `train` that were immature then are excluded.
    """
    known_labels = _get_labels(frame)
    if strategy == "time" and len(test):
        cutoff = frame[TIME][int(test[0])] if test_start is None else test_start
        known_labels = get_labels_at(frame, cutoff)
        train = train[~np.isnan(known_labels[train])]
    labels = np.full(frame.height, np.nan, np.float32)
    labels[train] = known_labels[train]
    late_fraud_count = int(np.sum(_get_labels(frame)[train] != labels[train]))
    require_enough_frauds(labels[train], late_fraud_count)
    require_enough_groups(labels[train], groups[train], MIN_GROUPS_FOR_FOLDS)

    is_validation = (
        _mark_latest_rows(frame[TIME].to_numpy()[train], labels[train])
        if strategy == "time"
        else None
    )
    if is_validation is None:
        clusters = groups[train]
        if strategy != "entity" and np.count_nonzero(np.bincount(clusters)) < MIN_ACCOUNTS:
            clusters = train  # The test rows share these few accounts with training as well.
        require_enough_groups(labels[train], clusters, MIN_FRAUD_GROUPS)
        is_validation = (
            assign_group_quantiles(clusters, labels[train], _SEED + 1) < VALIDATION_FRACTION
        )
    for part in (train[is_validation], train[~is_validation]):
        if len(np.unique(labels[part])) < 2:
            raise DoesNotApply(
                "The training rows cannot be cut into two parts that each hold both classes: "
                "bring frauds and legitimate rows from more accounts"
            )
    weights = frame[WEIGHT].fill_null(1).to_numpy() if WEIGHT in frame else np.ones(frame.height)
    return Split(
        strategy, train[~is_validation], train[is_validation], test, labels, weights, groups
    )


def _get_labels(frame: pl.DataFrame) -> np.ndarray:
    return frame[LABEL].cast(pl.Float32).to_numpy()


def _has_enough_accounts(accounts: pl.Series) -> bool:
    """Return whether there are `MIN_ACCOUNTS` accounts. Each null counts as one account."""
    return accounts.drop_nulls().n_unique() + accounts.null_count() >= MIN_ACCOUNTS


def _choose_strategy(
    frame: pl.DataFrame, dataset: DatasetConfig, is_usable: np.ndarray
) -> SplitStrategy:
    has_time = TIME in frame
    bound_options = [key for key in SPLIT_BOUND_OPTIONS if getattr(dataset, key) is not None]
    if not has_time and (bound_options or dataset.split == "time"):
        key = bound_options[0] if bound_options else 'split = "time"'
        raise InputError(f"{key} needs the time of each row: name its column with `time`")
    if dataset.split == "entity" and not dataset.account:
        raise InputError('split = "entity" needs an account column: name it with `entities`')
    if dataset.train_column:
        return _infer_strategy(frame.filter(is_usable), dataset.train_column, dataset.account)
    strategy = dataset.split or ("time" if has_time else "entity" if dataset.account else "random")
    if (
        strategy == "entity"
        and dataset.account
        and not _has_enough_accounts(frame[dataset.account])
    ):
        if dataset.split:
            raise InputError(
                f'split = "entity" needs {MIN_ACCOUNTS} accounts, and '
                f"{quote_text(dataset.account)} has fewer: name the account first in `entities`, "
                "or choose another split"
            )
        strategy = "random"
    if strategy != "time" and dataset.test_from is not None:
        raise InputError(
            f'test_from cuts by time, but split is "{strategy}": remove one of the two'
        )
    return strategy


def _infer_strategy(frame: pl.DataFrame, train_column: str, account: str | None) -> SplitStrategy:
    is_train = frame[train_column].to_numpy()
    if is_train.all() or not is_train.any():
        raise InputError(f"train_column {train_column!r} needs both training and test rows")
    if TIME in frame:
        times = frame[TIME].to_numpy()
        if times[is_train][-1] <= times[~is_train][0]:
            return "time"
    if account:
        accounts = find_first_occurrences(frame[account])
        if not np.isin(accounts[~is_train], accounts[is_train]).any():
            return "entity"
    return "random"


def _get_test_start(frame: pl.DataFrame, dataset: DatasetConfig, is_usable: np.ndarray) -> int:
    if dataset.test_from is not None:
        return to_epoch_us(dataset.test_from, dataset)
    times = frame[TIME].to_numpy()[is_usable]
    if dataset.train_from is not None:
        times = times[times >= to_epoch_us(dataset.train_from, dataset)]
    if dataset.test_until is not None:
        times = times[times < to_epoch_us(dataset.test_until, dataset)]
    if not len(times):
        raise InputError("No labelled row lies between train_from and test_until: widen them")
    return int(times[int(len(times) * (1 - dataset.test_fraction))])


def _is_blocked(frame: pl.DataFrame, dataset: DatasetConfig, since: int) -> np.ndarray:
    """Mark rows whose account had a fraud since `since` that was known when their day began."""
    if not dataset.account or KNOWN_AT not in frame:
        raise InputError("blocked_from needs accounts and a delay: set entities and label_delay")
    accounts = find_first_occurrences(frame[dataset.account])
    frauds = np.flatnonzero((_get_labels(frame) == 1) & (frame[TIME].to_numpy() >= since))
    blocked_at = np.full(frame.height, np.iinfo(np.int64).max)
    np.minimum.at(blocked_at, accounts[frauds], frame[KNOWN_AT].gather(frauds).to_numpy())
    local_time = frame[TIME].cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(dataset.time_zone)
    return blocked_at[accounts] < local_time.dt.truncate("1d").dt.epoch("us").to_numpy()


def _mark_latest_rows(times: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Mark the latest rows, or return None if no time leaves both classes on each side."""
    fraud_times = times[labels == 1]
    start = times[int(len(times) * (1 - VALIDATION_FRACTION))]
    # Fraud is bursty: keep between 10% and 50% of the frauds for validation.
    start = np.clip(
        start, fraud_times[len(fraud_times) // 2], fraud_times[len(fraud_times) * 9 // 10]
    )
    is_validation = times >= start
    both_classes = all(
        len(np.unique(labels[part])) == 2 for part in (is_validation, ~is_validation)
    )
    return is_validation if both_classes and is_validation.mean() <= 0.5 else None
