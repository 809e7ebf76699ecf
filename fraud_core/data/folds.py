"""Cross-validation folds over the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fraud_core.data.split import Split

WINDOW_COUNT = 3
MAX_FOLD_FRACTION = 0.6  # Of a class. A period with more would leave too little to train on.
MIN_WINDOW_ROWS_PER_CLASS = 5  # Among a window's training rows.


@dataclass(frozen=True)
class Fold:
    """Two disjoint masks: the rows that a model is fitted on, and those that it then scores."""

    train_mask: np.ndarray
    validation_mask: np.ndarray


def iter_folds(fold_ids: np.ndarray) -> Iterator[Fold]:
    """Yield a fold for each distinct value of `fold_ids`, in ascending order."""
    for fold_id in np.flatnonzero(np.bincount(fold_ids)):
        yield Fold(train_mask=fold_ids != fold_id, validation_mask=fold_ids == fold_id)


def iter_validation_first_folds(split: Split, n_folds: int, seed: int) -> Iterator[Fold]:
    """Make `held` the first fold, so that its scores compare with those of any other model.

    The other folds partition the `fit` rows, and never train on a group that they score.
    """
    is_validation = np.isin(split.train, split.held, kind="table")
    yield Fold(train_mask=~is_validation, validation_mask=is_validation)
    if n_folds > 1:
        # At least two: a single fold would leave no row to train on.
        for fold in iter_folds(_assign_period_folds(split, max(n_folds - 1, 2), seed)):
            if (validation_mask := fold.validation_mask & ~is_validation).any():
                yield Fold(train_mask=fold.train_mask, validation_mask=validation_mask)


def iter_stratified_folds(split: Split, n_folds: int, seed: int) -> Iterator[Fold]:
    """Yield up to `n_folds` stratified folds over `split.train`. No group is divided."""
    return iter_folds(split.assign_folds(n_folds, seed)[split.train])


def list_validation_windows(split: Split, seed: int) -> list[Fold]:
    """Return up to `WINDOW_COUNT` folds for selecting settings. The first validates on `held`.

    Under a time split each trains only on rows that precede its validation rows: the others
    validate on the last quarters of `fit`, latest first.
    """
    first, *others = iter_validation_first_folds(split, 5, seed)
    if split.strategy == "time":
        quarters = np.full(len(split.train), 4)
        quarters[first.train_mask] = np.arange(len(split.fit)) * 4 // len(split.fit)
        others = [Fold(quarters < quarter, quarters == quarter) for quarter in (3, 2, 1)]
    labels = split.labels[split.train].astype(int)
    others = [
        fold
        for fold in others
        if np.bincount(labels[fold.train_mask], minlength=2).min() >= MIN_WINDOW_ROWS_PER_CLASS
        and labels[fold.validation_mask].any()
    ]
    return [first, *others][:WINDOW_COUNT]


def _assign_period_folds(split: Split, n_folds: int, seed: int) -> np.ndarray:
    """Return fold ids along `split.train` that, under a time split, are periods of `fit`.

    Fraud comes in campaigns, and a random fold would score a campaign with a model that has seen
    it. No group is divided, so a group that outlasts a period keeps its stratified random fold.
    """
    fold_ids = split.assign_folds(n_folds, seed)[split.train]
    if split.strategy != "time":
        return fold_ids
    groups = split.groups[split.train]
    first, last = np.full((2, groups.max() + 1), [[len(groups)], [0]])  # Each group's row range.
    np.minimum.at(first, groups, np.arange(len(groups)))
    np.maximum.at(last, groups, np.arange(len(groups)))
    period_length = len(split.fit) / n_folds
    periods = ((first + last) / 2 / period_length).clip(max=n_folds).astype(np.int8)
    # Groups in the period of `held` stay random too, so that each member trains on most of them.
    has_period = (last - first < period_length) & (periods < n_folds)
    period_ids = np.where(has_period[groups], periods[groups], fold_ids)
    is_fraud = split.labels[split.train] == 1
    counts = [np.bincount(period_ids[mask]) for mask in (is_fraud, ~is_fraud)]
    is_balanced = all(each.max() <= MAX_FOLD_FRACTION * each.sum() for each in counts)
    return period_ids if is_balanced else fold_ids
