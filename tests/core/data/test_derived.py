"""`[derived]` expressions read one row, and give the same value in training and in scoring."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import LABEL, TIME, ColumnType
from fraud_core.data.describe import load_dataset
from fraud_core.data.enrichment.tokens import FUNCTIONS, NUMERIC_FUNCTIONS, TEXT_FUNCTIONS
from fraud_core.data.format_resolution import parse_batch
from fraud_core.data.table import build_table
from fraud_core.errors import InputError

ROWS = pl.DataFrame(
    {
        "id": ["p1", "p2", "p3"],
        "paid_at": ["2026-03-01 23:30:00", "2026-03-02 10:00:00", "2026-03-03 10:00:00"],
        "Signup At": ["2026-02-28 23:30:00", "2026-03-02 09:00:00", None],
        "price": ["1,200.50", "30", "8"],
        "quantity": ["2", "0", "4"],
        "mcc": ["5999", "0742", "5411"],
        "issuer": ["478205", "486553", "502315"],
        "email": ["a@x.example", "B@Y.example", "c@x.example"],
        "is_new": ["Y", "N", "N"],
        "status": ["approved", "declined", "Approved"],
        "outcome": ["chargeback", "none", "refund"],
        "fraud": ["1", "0", "0"],
    }
)
ROLES = {"label": "fraud", "id": "id", "time": "paid_at", "declined": "status"}


def build_derived(derived, rows=ROWS, **options):
    return build_table(rows, load_dataset("rows.csv", derived=derived, **ROLES | options))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("price / quantity", [600.25, None, 2]),
        ("PRICE / nullif(quantity, 0) -- per unit", [600.25, None, 2]),
        ("status = 'declined'", [0, 1, 0]),
        ("status not in ('Declined')", [1, 0, 1]),
        ("case status when 'approved' then 5 else 6 end", [5, 6, 5]),
        ("is_new and quantity > 1", [1, 0, 0]),
        ("not is_new or is_new = 'N' or is_new is false", [0, 1, 1]),
        ("if(is_new, 3, 4)", [3, 4, 4]),
        ("mcc in (5999, 742)", [1, 1, 0]),
        ("mcc between 700 and 5500", [0, 1, 1]),
        ("mcc = '0742'", [0, 1, 0]),
        ("left(issuer, 2) || '-' || mcc", ["47-5999", "48-0742", "50-5411"]),
        ("cast(issuer as text)", ["478205", "486553", "502315"]),
        ("issuer like '4%'", [1, 1, 0]),
        ("split_part(email, '@', 2)", ["x.example", "y.example", "x.example"]),
        ('(paid_at - "Signup At") / 3600', [24, 1, None]),
        ("paid_at > signup_at + interval '2 hours'", [1, 0, None]),
        ("paid_at >= '2026-03-02 10:00'", [0, 1, 1]),
        ("extract(hour from paid_at)", [23, 10, 10]),
        ("outcome = '\\' or outcome = ') select ''' or outcome = '''x'''", [0, 0, 0]),
    ],
)
def test_an_expression_gives_the_same_values_for_a_table_and_for_single_rows(expression, expected):
    table = build_derived({"x": expression}, time_zone="Asia/Tokyo")

    schema = table.schema.select(["x"])
    singles = [parse_batch(row, schema, table.dataset)["x"][0] for row in ROWS.iter_slices(1)]

    assert table.frame["x"].to_list() == singles == expected


@pytest.mark.parametrize(
    "expression",
    ["a / b", "a / 7", "a / -(3 * 7)", "a / sqrt(7)", "a % 0.7", "mod(a, 0.7)", "pow(a, 3)"],
)
def test_arithmetic_is_bit_identical_for_a_single_row(expression):
    rows = pl.DataFrame(np.random.default_rng(0).lognormal(size=(40, 2)), ["a", "b"])
    dataset = load_dataset("rows.csv", derived={"x": expression})
    table = build_table(rows, dataset)

    singles = [parse_batch(row, table.schema, dataset)["x"][0] for row in rows.iter_slices(1)]

    assert singles == table.frame["x"].to_list()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("price - (select 1)", "SELECT gives a subquery"),
        ("price in (from other)", "FROM gives a subquery"),
        ("price in (select a from read_csv('other.csv'))", "subquery"),
        ("price || read_parquet('other.parquet')", "'read_parquet' is not allowed"),
        ('price + "sum"(price)', "no column 'sum'"),
        ("price / avg(price)", "'avg' is not allowed"),
        ("abs(price) over (partition by mcc)", "OVER gives a window function"),
        ("lag(price)", "'lag' is not allowed"),
        ("price * random()", "'random' is not allowed"),
        ("now() - paid_at", "'now' is not allowed"),
        ("CURRENT_DATE - paid_at", "the current time"),
        ("price; drop table payments", "';' at character 6"),
        ("'price'", "reads no column"),
        ("(" * 13 + "price" + ")" * 13, "nests deeper"),
        (" + ".join(["price"] * 200), "300 operations"),
        ("prize * 2", "no column 'prize'.*did you mean 'price'"),
        ("price +", "not valid SQL"),
        ("price = 'dear'", "'price' is read as a number"),
        ("lower(status) = 'declined'", "'status' is read as a Boolean"),
        ("email = price", "not valid SQL for these columns"),
        ("cast(email as int)", "TRY_CAST"),
        ("fraud * 2", "reads 'fraud', the `label`"),
        ("x + 1", "computed from one another"),
    ],
)
def test_an_invalid_expression_is_refused_without_a_value(expression, message):
    with pytest.raises(InputError, match=message) as error:
        build_derived({"x": expression})
    assert "`derived" in str(error.value) and "example" not in str(error.value)


def test_every_allowed_function_runs_and_is_documented():
    arguments = dict.fromkeys(NUMERIC_FUNCTIONS, "quantity") | dict.fromkeys(
        TEXT_FUNCTIONS, "email"
    )
    for names, text in {
        "atan2 div mod pow power coalesce ifnull nullif greatest least": "quantity, 2",
        "left right substr substring": "email, 2",
        "concat starts_with ends_with strpos regexp_like regexp_extract": "email, 'x'",
        "replace regexp_replace": "email, 'x', 'y'",
        "concat_ws": "'-', email, mcc",
        "split_part": "email, '@', 1",
        "cast try_cast": "quantity as double precision",
        "if": "is_new, 1, 2",
        "date_part": "'hour', paid_at",
        "datediff": "'day', signup_at, paid_at",
        "extract": "dow from paid_at",
        "strftime": "paid_at, '%H'",
    }.items():
        arguments |= dict.fromkeys(names.split(), text)
    derived = {f"f_{name}": f"{name}({arguments.get(name, 'paid_at')})" for name in FUNCTIONS}
    derived |= {"f_pi": "pi() * price", "f_date": "paid_at::date"}

    table = build_derived(derived)

    assert all(table.frame[name].count() for name in derived)
    manual = (Path(__file__).parents[3] / "docs" / "enrichment.md").read_text()
    assert set(re.findall(r"\w+", manual)) >= FUNCTIONS


def test_a_derived_column_cannot_replace_a_raw_one():
    with pytest.raises(InputError, match=r"`derived\.Price` is taken"):
        build_derived({"Price": "quantity"})


def test_derived_columns_take_roles_and_read_one_another_and_ignored_columns():
    derived = {
        "total": "unit * quantity * quantity",
        "unit": "price / 2",
        "bank": "left(issuer, 1)",
        "shifted": "paid_at + interval '1 hour'",
    }
    roles = {"amount": "total", "entities": "bank", "time": "shifted", "ignore": "price,issuer"}

    table = build_derived(derived, **roles)

    assert table.frame["total"].to_list() == [2401, 0, 64]
    assert table.schema.column_types["bank"] == ColumnType.HIGH_CARDINALITY
    assert table.frame[TIME][0] == datetime(2026, 3, 2, 0, 30, tzinfo=UTC).timestamp() * 1e6
    assert list(table.schema.select(["total"]).raw_column_types) == ["price", "quantity"]


def test_columns_that_reveal_an_outcome_are_no_features_and_may_be_absent():
    derived = {
        "is_fraud": "outcome = 'chargeback'",
        "is_refund": "outcome = 'refund'",
        "was_declined": "status = 'declined'",
        "domain": "split_part(email, '@', 2)",
    }
    table = build_derived(derived, label="is_fraud", protected="email")

    later = parse_batch(ROWS.drop("outcome", "status"), table.schema, table.dataset)

    assert table.frame[LABEL].to_list() == [1, None, 0]
    assert not {"outcome", *derived} & set(table.candidate_columns)
    assert any("reveal `label`: 'outcome', 'is_refund'" in d.text for d in table.diagnostics)
    assert later[LABEL].null_count() == later["was_declined"].null_count() == 3


def test_the_id_is_required_if_a_feature_is_derived_from_it():
    table = build_derived({"series": "left(id, 1)"})
    with pytest.raises(InputError, match="no column 'id'"):
        parse_batch(ROWS.drop("id"), table.schema, table.dataset)


def test_the_filter_of_an_aggregate_is_a_hidden_column():
    def build_filter(where):
        aggregate = {"name": "n", "function": "count", "by": "email", "where": where}
        return build_derived({}, aggregates=[aggregate])

    table = build_filter("status = 'declined'")
    (name,) = table.dataset.row_filters

    assert table.frame[name].to_list() == [0, 1, 0] and name not in table.candidate_columns
    assert parse_batch(ROWS.drop("status"), table.schema, table.dataset)[name].null_count() == 3
    for where in ("fraud = 1", "price + 1", "max(price) > 1"):
        with pytest.raises(InputError, match="the `where` of the aggregate 'n'"):
            build_filter(where)
