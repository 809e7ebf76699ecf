"""Columns get the right kind, and rows to score are typed as the training rows were."""

import pickle
import random
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import ColumnType
from fraud_core.data.files import read_raw
from fraud_core.data.parsing.numbers import to_numbers
from fraud_core.data.parsing.times import to_epoch_us, to_times
from fraud_core.data.schema import Schema, parse_rows
from fraud_core.data.table import build_table
from fraud_core.errors import InputError
from tests.support.saved_tables import (
    format_csv,
    generate_payments,
    read_columns,
    read_payments,
    write_file,
)

PLAIN = DatasetConfig(name="table", source="table.csv", label="fraud")
COLUMNS = {
    "price": (ColumnType.NUMBER, lambda n: n * 1.5 if n % 7 else "inf"),
    "visits": (ColumnType.NUMBER, lambda n: n % 13 if n % 5 else "NA"),
    "amount_paid": (ColumnType.NUMBER, lambda n: n * 3),
    "share": (ColumnType.NUMBER, lambda n: f"{n / 4}%"),
    "verified": (ColumnType.NUMBER, lambda n: ("N", "y", None)[n % 3]),
    "clock": (ColumnType.NUMBER, lambda n: f"{n % 24}:{n % 60:02}"),
    "distance": (ColumnType.NUMBER, lambda n: f"{n / 4} km"),
    "enormous": (ColumnType.NUMBER, lambda n: f"{n}e300"),
    "infinite": (ColumnType.NUMBER, lambda n: "-inf"),
    "constant": (ColumnType.CATEGORY, lambda n: "same"),
    "children": (ColumnType.CATEGORY, lambda n: ("0", "1", "2", "3", "4+")[n % 5]),
    "range": (ColumnType.CATEGORY, lambda n: ("none", "3 to 4", "more than 30 days")[n % 3]),
    "sex": (ColumnType.CATEGORY, lambda n: "FM"[n % 2]),
    "version": (ColumnType.CATEGORY, lambda n: f"1.{n % 3 + 1}.1{n % 4}"),
    "pan": (ColumnType.HIGH_CARDINALITY, lambda n: 4_111_111_111_111_111_111 + n),
    "postal": (ColumnType.HIGH_CARDINALITY, lambda n: f"{n * 37:05}"),
    "merchant_id": (ColumnType.HIGH_CARDINALITY, lambda n: n % 100),
    "device": (ColumnType.HIGH_CARDINALITY, lambda n: f"D{n * 7919:x}"),
    "joined": (ColumnType.DATE, lambda n: date(2020, 1, 1) + timedelta(days=n) if n % 9 else None),
    "signup_time": (ColumnType.DATE, lambda n: 1_700_000_000 + n * 999),
    "message": (ColumnType.TEXT, lambda n: f"Call now to claim prize {n}"),
    "diary": (
        ColumnType.TEXT,
        lambda n: f"2026-01-05 10:{n % 60:02} called the customer about {n}",
    ),
    "chinese": (ColumnType.TEXT, lambda n: f"请立即回电领取您的奖金{n}"),
    "link": (
        ColumnType.URL,
        lambda n: (f"https://a.example/{n}", f"site{n}.com", f"b.org/{n}")[n % 3],
    ),
    "mail": (ColumnType.EMAIL, lambda n: f"user{n}@example.com"),
    "address": (ColumnType.IP, lambda n: f"192.168.100.{n % 250}" if n % 4 else f"2001:db8::{n:x}"),
    "nothing": (ColumnType.EMPTY, lambda n: None if n % 2 else "NULL"),
}


@pytest.fixture(scope="module")
def all_types_table(tmp_path_factory):
    columns = {name: [write(n) for n in range(300)] for name, (_, write) in COLUMNS.items()}
    return read_columns(tmp_path_factory.mktemp("kinds"), **columns)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return read_payments(
        write_file(tmp_path_factory.mktemp("trained"), format_csv(generate_payments())),
        label_delay="2d",
    )


@pytest.mark.parametrize("name", COLUMNS)
def test_column_type(all_types_table, name):
    assert all_types_table.schema.column_types[name] == COLUMNS[name][0]


def test_values(all_types_table):
    row = all_types_table.frame.row(105, named=True)
    assert (row["price"], row["visits"], row["nothing"]) == (None, None, None)
    assert (row["share"], row["verified"], row["clock"]) == (0.2625, 0, 9.75)
    assert (row["pan"], row["postal"]) == ("4111111111111111216", "03885")
    assert row["distance"] == 26.25
    assert row["address"] == "192.168.100.105"
    assert row["signup_time"].timestamp() == 1_700_000_000 + 105 * 999


def test_row_order_does_not_change_column_types():
    # Near the line between codes and text, where a sample of the first rows would decide.
    values = [f"code{n}" for n in range(1500)] + [f"a b c d e f {n}" for n in range(1500)]
    schemas = []
    for order in (values, values[::-1], random.Random(0).sample(values, len(values))):
        schemas.append(build_table(pl.DataFrame({"x": order, "fraud": 0}), PLAIN).schema)
    assert schemas[0] == schemas[1] == schemas[2]


def test_odd_parquet_types_are_read():
    raw = pl.DataFrame(
        {
            "tags": [["a"], ["b", "c"], None],
            "wait": [timedelta(minutes=1), None, timedelta(hours=1)],
            "at": [datetime(2026, 1, 1, 6, 30).time()] * 3,
            "void": [None] * 3,
            "ratio": [float("nan"), float("-inf"), 0.5],
            "_time": [1.5, 2.5, 3.5],
            "^a.*$": [1, 2, 3],
            "fraud": [True, False, None],
        }
    )
    frame = build_table(raw, PLAIN).frame
    assert frame["wait"].to_list() == [60, None, 3600]
    assert frame["at"].to_list() == [6.5] * 3
    assert frame["ratio"].to_list() == [None, None, 0.5]
    assert frame["_label"].to_list() == [1, 0, None]
    assert frame["tags"].n_unique() == 3
    assert "_time" not in frame and frame["_time_"].sum() == 7.5 and frame["^a.*$_"].sum() == 6


def test_a_few_words_among_numbers_are_missing_now_and_when_scoring(tmp_path):
    table = read_columns(tmp_path, income=["refused", *(n * 1.5 for n in range(99))])
    assert table.frame["income"].head(2).to_list() == [None, 0]
    assert "'income' has text where a number belongs" in table.diagnostics[0].text
    assert "refused" not in table.schema.model_dump_json()
    schema = Schema.model_validate_json(table.schema.model_dump_json())
    typed = parse_rows(pl.DataFrame({"income": ["Refused", "3"]}), schema, table.dataset)
    assert typed["income"].to_list() == [None, 3]
    with pytest.raises(InputError, match="'income', row 1: text"):
        parse_rows(pl.DataFrame({"income": ["lots"]}), schema, table.dataset)


@pytest.mark.parametrize(
    ("values", "key", "readings"),
    [
        (["1,234", "12"], "decimal", {".": 1234, ",": 1.234}),
        (
            ["03/04/2026", "05/04/2026"],
            "date_order",
            {"dmy": datetime(2026, 4, 3, tzinfo=UTC), "mdy": datetime(2026, 3, 4, tzinfo=UTC)},
        ),
    ],
)
def test_an_ambiguous_column_names_the_key_that_settles_it(tmp_path, values, key, readings):
    with pytest.raises(InputError, match=f"'x', row 1: .*`{key}`") as error:
        read_columns(tmp_path, x=values)
    assert values[0] not in str(error.value)
    for value, expected in readings.items():
        assert read_columns(tmp_path, {key: value}, x=values).frame["x"][0] == expected
    assert read_columns(tmp_path, {"ignore": "x"}, x=values).frame.height == 2


def test_another_column_and_then_the_schema_settle_an_ambiguous_date(tmp_path):
    table = read_columns(tmp_path, a=["03/04/2026"] * 2, b=["03/04/2026", "12/25/2026"])
    assert table.frame["a"][0].month == 3
    later = pl.DataFrame({"a": ["05/06/2026"], "b": ["07/08/2026"]})
    assert parse_rows(later, table.schema, table.dataset)["b"][0].month == 7


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2026-01-01", None], "row 2: the time is missing"),
        (["2026-01-01", "2026-02-30"], "row 2: cannot parse the date"),
        (["13/01/2026", "01/15/2026", "01/02/2026"], "row 3: .*ambiguous.*`date_order`"),
        (["2026-01-01", "0000-00-00 00:00:00"], "row 2: the time is missing or a placeholder"),
        (["2026-01-01-10.00.00"], "row 1: .*`time_format`"),
        (["10:00:00"], "time of day with no date"),
        (["2026-01-01 10:00 IST"], "row 1: .* is unknown or ambiguous"),
        ([0, 86_400], "set `time_unit`"),
    ],
)
def test_a_bad_time(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        read_columns(tmp_path, {"time": "t"}, t=values)


def test_times_with_no_zone_are_in_the_dataset_zone():
    paris = PLAIN.model_copy(update={"time_zone": "Europe/Paris"})
    values = ["2026-07-01 12:00", "2026-03-29 02:30", "2026-10-25 02:30", "2026-07-01T12:00Z"]
    values += ["2026-07-01 12:00 America/New_York", "Wed Jul 01 12:00:00 2026"]
    times = to_times(pl.Series(values), paris)
    assert [f"{t:%H:%M}" for t in times] == ["10:00", "01:30", "00:30", "12:00", "16:00", "10:00"]
    assert to_epoch_us(datetime(2026, 7, 1, 12), paris) == times.to_physical()[0]
    assert to_epoch_us(1.5, PLAIN.model_copy(update={"time_unit": "d"})) == 36 * 3600 * 10**6


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=30), st.sampled_from(".,"))
def test_any_amount_survives_grouping(cents, mark):
    separators = {44: 46, 46: 44} if mark == "," else {}
    numbers, others = to_numbers(
        pl.Series([f"{n / 100:,.2f}".translate(separators) for n in cents])
    )
    assert numbers.to_list() == [n / 100 for n in cents] and not len(others)


def test_rounded_cards_are_refused(tmp_path):
    with pytest.raises(InputError, match="'card', row 2: a spreadsheet has rounded"):
        read_columns(tmp_path, {"entities": "card"}, card=["12", "4.11111E+15"])
    floats = pl.DataFrame({"card": [4.111111111111111e18], "fraud": [0]})
    with pytest.raises(InputError, match=r"'card', row 1: .*lost digits"):
        build_table(floats, PLAIN.model_copy(update={"entities": ("card",)}))


def test_a_row_of_text_is_typed_alone_as_in_its_table(tmp_path, trained):
    # Alone, 04/01/2026 and 1.234 are ambiguous, so only the saved formats give the table's values.
    spell = dict.fromkeys(
        ("amount", "balance", "items"), lambda n: f"{n:,}".translate({44: 46, 46: 44})
    )
    spell |= {"paid_at": lambda time: f"{time:%d/%m/%Y %T}", "born": lambda day: f"{day:%d/%m/%Y}"}
    table = read_payments(
        write_file(tmp_path, format_csv(generate_payments(), spell, delimiter=";")),
        label_delay="2d",
    )
    raw = read_raw(table.dataset.source, table.dataset)
    schema = Schema.model_validate_json(table.schema.model_dump_json())
    rows = [parse_rows(raw[index], schema, table.dataset, index) for index in range(20)]
    assert_frame_equal(pl.concat(rows), trained.frame.head(20), check_exact=True)


def test_scoring_takes_new_categories_other_columns_and_no_label(trained):
    raw = (
        pl.DataFrame(generate_payments(3))
        .drop("fraud", "txn_id")
        .with_columns(country=pl.lit("PE"), x=1)
    )
    raw = raw.select(reversed(raw.columns)).rename(str.upper)
    typed = parse_rows(raw, trained.schema, trained.dataset)
    assert typed.schema == trained.frame.schema
    assert typed["country"].to_list() == ["PE"] * 3 and typed["_label"].null_count() == 3
    assert (typed["_known_at"] - typed["_time"]).to_list() == [2 * 86_400 * 10**6] * 3


def test_scoring_names_a_missing_column_unless_the_model_does_without(trained):
    raw = pl.DataFrame(generate_payments(3)).drop("balance")
    with pytest.raises(InputError, match="no column 'balance'"):
        parse_rows(raw, trained.schema, trained.dataset)
    typed = parse_rows(raw, trained.schema.select(["amount"]), trained.dataset)
    assert typed.columns == ["amount", "_row", "_time", "_label", "_known_at"]


@pytest.mark.parametrize("text", ["lots", "yes", "12:30", "1.2.3", "4111111111111111x"])
def test_scoring_names_the_column_and_row_of_text_among_numbers(trained, text):
    raw = pl.DataFrame(generate_payments(3)).with_columns(items=pl.Series(["1", "2", text]))
    with pytest.raises(InputError, match="'items', row 1,003: text") as error:
        parse_rows(raw, trained.schema, trained.dataset, first_row=1000)
    assert text not in str(error.value)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_a_column_named_like_a_pattern_is_typed_again_for_scoring():
    raw = pl.DataFrame({"^x$": [f"{n}.5" for n in range(20)], "fraud": ["0", "1"] * 10})
    table = build_table(raw, PLAIN)
    assert_frame_equal(parse_rows(raw, table.schema, table.dataset), table.frame)
