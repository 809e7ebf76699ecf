"""The tables of the peer comparison, and the columns that each peer gets."""

from pathlib import Path

import polars as pl

from benchmarks.common import get_data_directory, load_article_dataset, load_handbook_dataset
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import ROW, TIME
from fraud_core.data.describe import load_dataset
from fraud_core.data.sources import ato_article
from fraud_core.prepare import Prepared


def load_standard_datasets() -> dict[str, DatasetConfig]:
    directory = get_data_directory() / "own"
    return {
        "fraud_oracle": load_dataset(directory / "fraud_oracle.csv.gz", label="FraudFound_P"),
        "fraudecom": load_dataset("fdb:fraudecom"),
        "sms_spam": load_dataset(directory / "sms_spam.csv.gz", label="kind", positive="spam"),
        "ccfraud": load_dataset("fdb:ccfraud"),
        "article": load_article_dataset(),
        "handbook": load_handbook_dataset(),
    }


def load_dataset_files(directory: Path) -> dict[str, DatasetConfig]:
    """Return every dataset file of `directory`. `payments` also gets its customers and location."""
    customers = {"source": str(directory / "payments" / "customers.csv.gz"), "on": "customer_id"}
    options = {"payments": {"lookups": [customers], "latitude": "lat", "longitude": "lon"}}
    return {
        file.stem: load_dataset(file, **options.get(file.stem, {}))
        for file in sorted(directory.glob("*.toml"))
    }


def select_peer_columns(name: str, prepared: Prepared) -> pl.DataFrame:
    """Return an AutoML peer's inputs. It builds no history, so it gets published features."""
    frame = prepared.frame
    if name == "article":
        rows = ato_article.add_lookahead_columns(pl.read_parquet(prepared.dataset.source))
        return rows[frame[ROW]].select(
            *ato_article.NUMERIC_COLUMNS, *ato_article.CATEGORICAL_COLUMNS
        )
    if name == "handbook":
        return build_handbook_features(frame)
    columns = select_raw_columns(prepared)
    if prepared.plan.has_time:
        return columns.with_columns(hour=frame[TIME].cast(pl.Datetime("us")).dt.hour())
    return columns


def select_raw_columns(prepared: Prepared) -> pl.DataFrame:
    """Return the table's columns that pass the leakage screen, and its entities."""
    return prepared.frame[list(dict.fromkeys([*prepared.plan.inputs, *prepared.dataset.entities]))]


def get_specialist_columns(name: str) -> dict[str, pl.Expr]:
    """Return the columns that a specialist would derive from the table `name` at first sight."""
    if name == "customs":
        code = pl.col("HS6 Code").cast(pl.String).str.zfill(6)
        prefixes = {f"code_{length}": code.str.head(length) for length in (2, 4)}
        unit_price = pl.col("Item Price") / pl.col("Net Mass")
        return {"code": code.cast(pl.Float64), "unit_price": unit_price, **prefixes}
    if name == "acquirer":
        return {"issuer": pl.col("card_number").cast(pl.String).str.head(6)}
    if name == "sales":  # It has no time, so a peer group is all of its rows. No label is read.
        quantity, value = pl.col("Quant").log(), pl.col("Val").log()
        return {
            f"{measure}_{group}_{statistic}": expression.over(group)
            for measure, values in {"price": value - quantity, "q": quantity, "v": value}.items()
            for group in ("Prod", "ID")
            for statistic, expression in {
                "deviation": values - values.median(),
                "spread": values.quantile(0.75) - values.quantile(0.25),
            }.items()
        }
    return {}


def build_handbook_features(frame: pl.DataFrame) -> pl.DataFrame:
    times = pl.col("TX_DATETIME")

    def sum_in_window(values: pl.Expr, days: int, entity: str) -> pl.Expr:
        return values.rolling_sum_by(times, f"{days}d").over(entity)

    one, amount, fraud = pl.col("one"), pl.col("TX_AMOUNT"), pl.col("TX_FRAUD")
    features = [amount, times.dt.weekday() >= 6, times.dt.hour() <= 6]
    for days in (1, 7, 30):
        count = sum_in_window(one, days, "CUSTOMER_ID")
        matured, frauds = (
            sum_in_window(values, days + 7, "TERMINAL_ID") - sum_in_window(values, 7, "TERMINAL_ID")
            for values in (one, fraud)
        )
        features += [count, sum_in_window(amount, days, "CUSTOMER_ID") / count]
        features += [matured, (frauds / matured).fill_nan(0)]
    named = {f"f{index}": feature for index, feature in enumerate(features)}
    return frame.with_columns(one=1.0).select(**named)
