"""Summary statistics of each day of a table. They hold no raw value."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any

import polars as pl
from pydantic import BaseModel, Field

from fraud_core.data.column_types import LABEL
from fraud_core.data.currency import normalize_currencies
from fraud_core.features.hashing import hash_values

DAY = "_day"  # Date: the day that a row belongs to.
MATURE = "_mature"  # Boolean: the row is old enough for its label to be final.
_CHECKSUM_MODULUS = 2**16  # Too small to recover an account from the checksum of a one-row day.


class ColumnStatistics(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    non_null_count: Annotated[int, Field(alias="filled")]
    distinct_count: Annotated[int, Field(alias="distinct")]
    # Mean and deviation of ln|x| over the non-zero numbers. A change of unit shifts the mean,
    # and an outlier hardly does.
    log_mean: Annotated[float | None, Field(alias="magnitude")] = None
    log_std: Annotated[float | None, Field(alias="spread")] = None


class DailyStatistics(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    day: date
    row_count: Annotated[int, Field(alias="rows")]
    # Rows with the id, or else the whole content, of an earlier row.
    duplicate_count: Annotated[int, Field(alias="repeats")]
    mature_count: Annotated[int, Field(alias="mature")]
    labelled_count: Annotated[int, Field(alias="labelled")]  # Mature rows with a label.
    mature_fraud_count: Annotated[int, Field(alias="mature_frauds")]
    fraud_count: Annotated[int, Field(alias="frauds")]  # Includes reported immature rows.
    columns: dict[str, ColumnStatistics]
    amounts: dict[str, ColumnStatistics] = {}  # By currency, where the dataset names that column.
    negative_fraction: float | None = None  # Of the nonzero amounts.
    account_checksum: int | None = None  # Distinguishes two tables with the same statistics.


def compute_daily_statistics(
    frame: pl.DataFrame,
    columns: Sequence[str],
    id_column: str | None,
    *,
    account: str | None = None,
    amount: str | None = None,
    currency: str | None = None,
) -> list[DailyStatistics]:
    """Return a summary of each day that has rows, in order.

    `frame` holds `columns`, DAY, MATURE, and LABEL with null for every label not yet known.
    """
    content = pl.struct(name for name in columns if name != id_column).hash()
    repeated = ~content.is_first_distinct()
    if id_column:
        repeated |= ~pl.col(id_column).is_first_distinct() & pl.col(id_column).is_not_null()
    mature, fraud = pl.col(MATURE), pl.col(LABEL) == 1
    account_hashes = pl.Series(hash_values(frame[account])).cast(pl.UInt64) if account else None
    signed = pl.lit(frame[amount]) if amount else pl.lit(None, pl.Float64)
    is_negative = pl.when(signed != 0).then(signed < 0)
    totals = (
        frame.select(
            DAY, MATURE, LABEL, repeated=repeated, account=account_hashes, negative=is_negative
        )
        .group_by(pl.col(DAY).alias("day"))
        .agg(
            row_count=pl.len(),
            duplicate_count=pl.col("repeated").sum(),
            mature_count=mature.sum(),
            labelled_count=(mature & pl.col(LABEL).is_not_null()).sum(),
            mature_fraud_count=(mature & fraud).sum(),
            fraud_count=fraud.sum(),
            negative_fraction=pl.mean("negative"),
            account_checksum=pl.sum("account") % _CHECKSUM_MODULUS if account else pl.lit(None),
        )
        .sort("day")
    )
    by_column = {name: _summarize_groups(frame.select(DAY, value=frame[name])) for name in columns}
    amounts: dict[date, dict[str, ColumnStatistics]] = defaultdict(dict)
    if amount and currency:
        codes = normalize_currencies(frame[currency]).fill_null("")
        by_currency = _summarize_groups(frame.select(DAY, currency=codes, value=frame[amount]))
        for (day, code), statistics in by_currency.items():
            amounts[day][code] = statistics
    return [
        DailyStatistics(
            **total,
            columns={name: days[total["day"],] for name, days in by_column.items()},
            amounts=amounts[total["day"]],
        )
        for total in totals.iter_rows(named=True)
    ]


def _summarize_groups(table: pl.DataFrame) -> dict[tuple[Any, ...], ColumnStatistics]:
    """Return the statistics of the column "value", keyed by the values of the other columns."""
    value, keys = pl.col("value"), [name for name in table.columns if name != "value"]
    statistics = {"non_null_count": value.count(), "distinct_count": value.drop_nulls().n_unique()}
    if table.schema["value"].is_float():
        table = table.with_columns(log_value=pl.when(value != 0).then(value.abs().log()))
        # Rounded, so that a column with one value a day does not reveal that value.
        statistics["log_mean"] = pl.col("log_value").mean().round(2)
        statistics["log_std"] = pl.col("log_value").std().round(2)
    groups = table.group_by(keys).agg(**statistics).sort(keys).iter_rows(named=True)
    return {tuple(map(group.get, keys)): ColumnStatistics(**group) for group in groups}
