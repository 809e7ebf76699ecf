"""A specialist's baseline: generic point-in-time aggregates, a few obvious columns and LightGBM.

It shares fraudflow's typed table and split, and none of its feature or model code.
"""

from collections.abc import Iterator, Mapping
from itertools import permutations

import lightgbm
import numpy as np
import polars as pl

from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.prepare import Prepared

WINDOW_SECONDS = (60, 600, 3_600, 86_400, 7 * 86_400, 30 * 86_400, 100 * 365 * 86_400)
PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.04,
    "num_leaves": 31,
    "feature_fraction": 0.5,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "cat_smooth": 30,
    "max_bin": 127,
    "num_threads": 1,
    "verbose": -1,
}


def predict_test_rows(
    prepared: Prepared, columns: pl.DataFrame, derived: Mapping[str, pl.Expr]
) -> np.ndarray:
    """Select the tree count on the validation rows, refit on all training rows, and score."""
    frame, split = prepared.frame, prepared.split
    features = [*columns, *frame.select(**derived)] if derived else list(columns)
    if TIME in frame.columns:
        features += iter_history_features(prepared)
    is_category = [not (each.dtype.is_numeric() or each.dtype.is_temporal()) for each in features]
    matrix = np.column_stack(
        [
            (each.cast(pl.String).rank("dense") if flag else each).cast(pl.Float32).to_numpy()
            for each, flag in zip(features, is_category, strict=True)
        ]
    )

    def build_dataset(indices: np.ndarray) -> lightgbm.Dataset:
        categories = np.flatnonzero(is_category).tolist()
        return lightgbm.Dataset(
            matrix[indices], split.labels[indices], categorical_feature=categories
        )

    pilot = lightgbm.train(
        PARAMETERS,
        build_dataset(split.fit),
        num_boost_round=1500,
        valid_sets=[build_dataset(split.held)],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    tree_count = round(1.15 * pilot.best_iteration)  # The refit has more rows.
    booster = lightgbm.train(PARAMETERS, build_dataset(split.train), tree_count)
    return booster.predict(matrix[split.test])


def iter_history_features(prepared: Prepared) -> Iterator[pl.Series]:
    """Yield velocity, amounts, known fraud rates and pair counts, from strictly earlier events."""
    frame, dataset = prepared.frame, prepared.dataset
    times = frame[TIME]
    amounts = frame[dataset.amount].cast(pl.Float64) if dataset.amount else None
    keys = {name: frame[name].cast(pl.String) for name in dataset.entities}
    ones = pl.ones(frame.height, eager=True)
    # Only a time split keeps the labels of validation and test rows out of earlier rows' features.
    has_labels = KNOWN_AT in frame.columns and prepared.split.strategy == "time"
    yield times.cast(pl.Datetime("us")).dt.hour()

    pairs = [(name, name) for name in keys]
    for first, second in permutations(keys, 2):
        if keys[second].is_in(keys[first].implode()).mean() > 0.5:  # One set of accounts.
            pairs.append((first, second))
    for event_name, query_name in pairs:
        event_keys, query = keys[event_name], (keys[query_name], times)
        counts = sum_in_windows(event_keys, times, ones, *query)
        yield from counts
        if amounts is not None:
            totals = sum_in_windows(event_keys, times, amounts, *query)
            for total, count in zip(totals, counts, strict=True):
                yield from (total / count, amounts * count / total)
        if has_labels:
            frauds, labelled = (
                sum_in_windows(event_keys, frame[KNOWN_AT], values, *query)
                for values in (frame[LABEL], frame[LABEL].is_not_null())
            )
            yield from (fraud / count for fraud, count in zip(frauds, labelled, strict=True))
    for first, second in permutations(keys.values(), 2):
        pair = first + "\0" + second
        pair_count = sum_before(pair, times, ones, pair, times)
        yield from (pair_count, sum_before(first, times, pair_count == 0, first, times))


def sum_in_windows(
    keys: pl.Series, times: pl.Series, values: pl.Series, query_keys: pl.Series, ends: pl.Series
) -> list[pl.Series]:
    """Return `sum_before`, limited to each of `WINDOW_SECONDS`."""
    total, *earlier_totals = (
        sum_before(keys, times, values, query_keys, ends - seconds * 1_000_000)
        for seconds in (0, *WINDOW_SECONDS)
    )
    return [total - earlier for earlier in earlier_totals]


def sum_before(
    keys: pl.Series, times: pl.Series, values: pl.Series, query_keys: pl.Series, ends: pl.Series
) -> pl.Series:
    """Sum `values` over each query key's events strictly before its end. `ends` is sorted."""
    events = pl.DataFrame({"key": keys, "time": times, "value": values.cast(pl.Float64)})
    events = events.drop_nulls().sort("time").with_columns(pl.col("value").cum_sum().over("key"))
    joined = pl.DataFrame({"key": query_keys, "time": ends - 1}).join_asof(
        events, on="time", by="key", check_sortedness=False
    )
    return joined["value"].fill_null(0)
