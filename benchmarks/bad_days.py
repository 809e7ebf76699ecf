"""Feed faults and attacks, applied to one day of a raw table."""

from datetime import date

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig

# Each fault, and the check that should detect it.
LABEL_CORRUPTIONS = {
    "flipped labels": "flipped_labels",
    "blank labels": "missing_labels",
    "all labels zero": "no_frauds",
}
ROW_CORRUPTIONS = {
    "amounts in cents": "changed_unit",
    "a column gone empty": "empty_column",
    "a day loaded twice": "repeated_rows",
    "a feed that stopped": "feed_stopped",
}
# Each attack, and its rows as a multiple of the day's ordinary rows. None is a data fault.
ATTACKS = {
    "card testing": 2,
    "a fraud wave": 1.5,
    "a flood of new accounts": 15,
    "one merchant and amount": 4,
    "declined attempts": 3,
    "attempts with no merchant": 6,
}


def inject_fault(rows: pl.DataFrame, dataset: DatasetConfig, name: str, day: date) -> pl.DataFrame:
    on_day = pl.col(dataset.time).dt.date() == day
    if name == "a day loaded twice":
        return pl.concat([rows, rows.filter(on_day)])
    if name == "a feed that stopped":
        return rows.filter(~on_day)
    column, value = {
        "flipped labels": (dataset.label, 1 - pl.col(dataset.label)),
        "blank labels": (dataset.label, None),
        "all labels zero": (dataset.label, 0),
        "amounts in cents": (dataset.amount, (100 * pl.col(dataset.amount)).round()),
        "a column gone empty": (dataset.entities[-1], None),
    }[name]
    return rows.with_columns(pl.when(on_day).then(value).otherwise(column).alias(column))


def add_attack(rows: pl.DataFrame, dataset: DatasetConfig, name: str, day: date) -> pl.DataFrame:
    """Return `rows` with an attack of `ATTACKS` added on `day`, sized by that day's row count."""
    time, amount, account, merchant = dataset.time, dataset.amount, *dataset.entities[:2]
    ordinary = rows.filter(pl.col(time).dt.date() == day)
    rng = np.random.default_rng(day.toordinal())
    row_count = round(ATTACKS[name] * ordinary.height)
    attack = ordinary[rng.integers(ordinary.height, size=row_count)]
    new_ids = 10**6 * day.toordinal() + pl.int_range(pl.len())
    small_amounts = pl.Series(rng.uniform(0.5, 2, row_count).round(2))
    changes = {
        "card testing": {amount: small_amounts},
        "a fraud wave": {amount: 3 * pl.col(amount)},
        "a flood of new accounts": {account: new_ids, dataset.label: pl.lit(0)},
        "one merchant and amount": {merchant: pl.first(merchant), amount: pl.lit(1.0)},
        "declined attempts": {amount: small_amounts, dataset.label: pl.lit(None)},
        "attempts with no merchant": {account: new_ids, merchant: pl.lit(None)},
    }[name]
    seconds = pl.Series(rng.integers(86_400, size=row_count))
    common = {
        dataset.id: new_ids,
        time: pl.col(time).dt.truncate("1d") + pl.duration(seconds=seconds),
        dataset.label: pl.lit(1),
    }
    return pl.concat([rows, attack.with_columns(**common | changes).cast(rows.schema)])
