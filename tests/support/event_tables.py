"""Small typed tables with many ties and nulls, and specs of every type."""

import numpy as np
import polars as pl
from hypothesis import strategies as st

from fraud_core.config.aggregates import AggregateConfig
from fraud_core.data.column_types import KNOWN_AT, LABEL, ROW, TIME, ColumnType
from fraud_core.features.build import build_model_input, sort_canonically
from fraud_core.features.catalog import stateless
from fraud_core.features.catalog.baselines import build_running_statistics
from fraud_core.features.catalog.calendar import HOUR, WEEKDAY
from fraud_core.features.catalog.core import CoreOptions, build_core_specs
from fraud_core.features.catalog.custom import build_custom_spec
from fraud_core.features.catalog.entity import Entity
from fraud_core.features.expression import Column, GroupValue, Key
from fraud_core.features.hashing import combine_hashes, hash_keys
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.selection.history_candidates import HistoryRoles, generate_history_specs

DAY = 86_400_000_000
DELAY_DAYS = 2
SCHEMA = {
    "card": pl.String,
    "shop": pl.String,
    "amount": pl.Float64,
    "channel": pl.String,
    TIME: pl.Int64,
    LABEL: pl.Int8,
    KNOWN_AT: pl.Int64,
}
CUSTOM_AGGREGATES = [
    AggregateConfig(
        name=f"{function} {column} {by} {window}",
        function=function,
        column=column,
        by=by,
        window=window,
    )
    for function, column in [
        *((name, "amount") for name in ("sum", "mean", "std", "min", "max", "last")),
        *((name, "channel") for name in ("count", "count_distinct", "last")),
        *(("count_distinct", "amount"), ("count", None), ("time_since_last", None)),
    ]
    for by, window in [(("card",), "3d"), (("shop", "channel"), None)]
]


def draw_rows(days=st.integers(0, 9), max_size=30):  # noqa: B008
    """Few cards and few days, so that shared histories and tied times are common."""
    row = st.tuples(
        st.sampled_from(["a", "b", None]),
        st.sampled_from(["x", "y", "a"]),
        st.none() | st.floats(-50, 10_000),
        st.sampled_from(["web", "pos", None]),
        days,
        st.sampled_from([0, 1, None]),
    )
    return st.lists(row, min_size=2, max_size=max_size)


def create_table(rows, delay_days=DELAY_DAYS):
    typed = [(*row[:4], row[4] * DAY, row[5], (row[4] + delay_days) * DAY) for row in rows]
    return pl.DataFrame(typed, schema=SCHEMA, orient="row").with_row_index(ROW)


def create_options(delay_days=DELAY_DAYS, currency=None):
    return CoreOptions(
        entities=("card", "shop"),
        amount="amount",
        currency=currency,
        numeric_columns=("amount",),
        log_scaled_columns=("amount",),
        categorical_columns=("channel",),
        labelled_entities=("card", "shop"),
        label_delay_us=delay_days * DAY,
    )


def build_custom_specs():
    return [build_custom_spec(c, c.column == "amount", False) for c in CUSTOM_AGGREGATES]


def build_candidate_specs(delay_days=DELAY_DAYS):
    """Return every type of candidate. `amount` also serves as the declined flag and coordinates."""
    sample = create_table([(*ids, 1.0, None, 0, 0) for ids in ("ax", "ay", "bx") * 2])
    sample = sample.with_columns(channel=pl.Series(["a@x", "a@x", "a@x", "b@y", "b@y", "b@y"]))
    roles = HistoryRoles(("channel",), (), "amount", ("amount", "amount"), ("card", "shop"))
    amount = stateless.Quantity("amount", Column("amount"), "amount")
    shop = Entity("shop", (Key("shop", part="prefix_2"),))
    hashes = combine_hashes([hash_keys(["x", "y"], "prefix_2")])
    level = GroupValue.from_values(shop.by, hashes, np.array([1.0, 2.0]))
    history_specs = generate_history_specs(sample, create_options(delay_days), roles)
    running = build_running_statistics(shop, amount.expression, 1.0)
    return [
        *(spec for spec in history_specs if spec.name != "card: share of rows with this channel"),
        *stateless.build_peer_specs(amount, "shop", level, level),
        *stateless.build_peer_specs(amount, "shop prefix", *running),
        stateless.build_ratio_spec(amount.divide_by(amount)),
        stateless.build_code_order_spec("channel", 36),
        stateless.build_equality_spec("card", "shop"),
        stateless.build_key_spec(["amount", "channel"], ()),
    ]


def create_plan(delay_days=DELAY_DAYS, currency=None, extra_specs=(), time_zone="UTC"):
    options = create_options(delay_days, currency)
    return FeaturePlan(
        inputs={"amount": ColumnType.NUMBER, "channel": ColumnType.CATEGORY},
        entities=options.entities,
        amount="amount",
        currency=currency,
        has_time=True,
        time_zone=time_zone,
        specs=[HOUR, WEEKDAY, *build_core_specs(options), *extra_specs],
    )


def compute_batch_features(frame, plan):
    """Return the features in the order of the ROW column."""
    ordered = sort_canonically(frame, plan)
    values = build_model_input(ordered, plan).features[np.argsort(ordered[ROW].to_numpy())]
    return pl.DataFrame(values, schema=plan.features, orient="row")
