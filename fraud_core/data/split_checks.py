"""Checks that a table has enough mature rows, frauds and groups to be split."""

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import TIME
from fraud_core.data.maturity import get_export_time, to_local_date
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.errors import DoesNotApply, InputError

MIN_TRAINING_FRAUDS = 10
MIN_GROUPS_FOR_FOLDS = 2  # Per class: every fold must leave both classes to train on.


def require_mature_rows(
    frame: pl.DataFrame, dataset: DatasetConfig, is_mature: np.ndarray, is_labelled: np.ndarray
) -> None:
    """Raise if the table, or the test rows that the dataset names, are all immature."""
    if is_mature.all():
        return
    subject, is_candidate = "row", np.ones(frame.height, bool)
    if dataset.train_column:
        subject = "test row of `train_column`"
        is_candidate = is_labelled & ~frame[dataset.train_column].fill_null(True).to_numpy()
    elif dataset.test_from is not None:
        subject = "row from `test_from` on"
        is_candidate = frame[TIME].to_numpy() >= to_epoch_us(dataset.test_from, dataset)
    if is_candidate.any() and not is_mature[is_candidate].any():
        export_date = to_local_date(get_export_time(frame, dataset), dataset)
        raise InputError(
            f"No {subject} is older than label_delay ({dataset.label_delay}) on {export_date}, so "
            "no label is final: use earlier rows, or set `as_of` to the time at which the labels "
            "were exported"
        )


def require_both_classes(labels: np.ndarray, dataset: DatasetConfig) -> None:
    if (n_frauds := int(labels.sum())) in (0, len(labels)):
        raise InputError(
            f"The label {dataset.label!r} has one class only ({n_frauds:,} frauds in "
            f"{len(labels):,} rows with a final label): bring both frauds and legitimate rows"
        )


def require_enough_frauds(labels: np.ndarray, late_fraud_count: int) -> None:
    if not len(labels):
        raise DoesNotApply(
            "No row is left to train on before the test: bring a longer span, or check "
            "train_from, test_from and label_delay"
        )
    fraud_count = int(labels.sum())
    if min(fraud_count, len(labels) - fraud_count) < MIN_TRAINING_FRAUDS:
        fix = "bring more rows"
        if late_fraud_count:
            fix += (
                f", or check `report_time` and `label_delay`, since {late_fraud_count:,} more "
                "frauds were reported after the test began"
            )
        raise DoesNotApply(
            f"Too few frauds or legitimate rows for the folds: the {len(labels):,} training rows "
            f"hold {fraud_count:,} frauds, and each class needs {MIN_TRAINING_FRAUDS}: {fix}"
        )


def require_enough_groups(labels: np.ndarray, groups: np.ndarray, min_fraud_groups: int) -> None:
    minimums = (("frauds", 1, min_fraud_groups), ("legitimate rows", 0, MIN_GROUPS_FOR_FOLDS))
    for class_name, label, minimum in minimums:
        if (group_count := np.count_nonzero(np.bincount(groups[labels == label]))) < minimum:
            raise DoesNotApply(
                f"Too few {class_name} for the folds: all in training belong to {group_count} "
                f"accounts or repeated rows, and the folds need {minimum}: bring rows of more "
                "accounts, or check that the first of `entities` is the account"
            )
