"""A value's value depends on the saved formats, and on one decision for its whole file."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.format_resolution import parse_batch, parse_files
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.schema import Schema, normalize_identifiers, parse_rows
from fraud_core.data.table import build_table
from fraud_core.errors import InputError

MOMENT = datetime(2026, 2, 1, 0, 25, 58, tzinfo=UTC)
ID = UUID("10e824d1-c85c-4d32-ae65-70c1bc3fa9fb")


def build_from_columns(*files, **keys):
    dataset = DatasetConfig(name="table", source="table.csv", **keys)
    return build_table([pl.DataFrame(columns) for columns in files], dataset)


def parse_column(values, **keys):
    return build_from_columns({"x": values}, **keys).frame["x"].to_list()


def parse_later_rows(table, values, is_file=False):
    raw = pl.DataFrame({"x": values})
    schema = Schema.model_validate_json(table.schema.model_dump_json())
    parse_values = parse_files if is_file else parse_batch
    return parse_values([raw] if is_file else raw, schema, table.dataset)["x"].to_list()


RAW_VALUES = {
    "number": [
        "1.234",
        "1,234",
        "12.5",
        "12,5",
        "1.234,5",
        "1,234.5",
        "7",
        "$3",
        "4 DR",
        "NA",
        None,
    ],
    "date": [
        *("03/04/2026", "25/04/2026", "04/25/2026", "03.04.2026", "2026-04-03", "20260403", None),
        *("2026-04-03 10:00:00", "2026-04-03 10:00:00.1234567", "2026-04-03T10:00:00+02:00"),
        *("03/04/2026 10:00", "03/04/26", "03/04/2026 10:00:07"),
        *("1775210400", "1775210400000", "46115.5", "00000000", "9999-12-31", "26-04-03"),
    ],
    "code": ["7", "007", "7.0", "12.345", "12,345", "12345", "NA", " a ", str(ID), ID.hex, None],
}
FORMATS = st.builds(
    ColumnFormat,
    decimal=st.sampled_from([None, ".", ",", "mixed"]),
    date_order=st.sampled_from([None, "dmy", "mdy", "mixed"]),
    negative_marker=st.sampled_from(["DR", "CR"]),
    width=st.sampled_from([None, 1, 3]),
    group_separator=st.sampled_from([None, "", ","]),
    uuid_style=st.sampled_from([None, "dashed"]),
    na_values=st.sampled_from([None, ("NA",), ("", "NA")]),
    **{name: st.just(()) for name in ("placeholders", "currencies", "legitimate_values")},
    **{name: st.just(False) for name in ("is_time_of_day", "is_duration", "is_nested")},
    unit=st.none(),
)


@pytest.mark.parametrize("kind", RAW_VALUES)
@given(column_format=FORMATS, data=st.data())
def test_a_value_never_depends_on_its_batch(kind, column_format, data):
    schema = Schema(column_types={"x": kind}, formats={"x": column_format})
    dataset = DatasetConfig(name="table", source="table.csv", time_zone="Europe/Paris")

    def parse_values(function, raw_values):
        raw = pl.DataFrame({"x": raw_values}, schema={"x": pl.String})
        try:
            return function(raw, schema, dataset)["x"].to_list()
        except InputError:
            return None

    raw_values = data.draw(st.lists(st.sampled_from(RAW_VALUES[kind]), min_size=2, max_size=4))
    alone = [parse_values(parse_rows, [cell]) for cell in raw_values]
    repeat_count = data.draw(st.sampled_from([1, 10]))  # Short and long columns take other paths.
    expected = None if None in alone else [values[0] for values in alone] * repeat_count
    assert parse_values(parse_rows, raw_values * repeat_count) == expected
    assert parse_values(parse_batch, raw_values * repeat_count) in (expected, None)


def test_each_column_has_its_decimal_separator():
    table = build_from_columns({"x": ["51.574", "0.5"], "y": ["1.234", "12,5"]})
    later = parse_files([pl.DataFrame({"x": ["1.234"], "y": ["2,5"]})], table.schema, table.dataset)
    assert table.frame["x", "y"].row(0) == (51.574, 1234)
    assert later["x", "y"].row(0) == (1.234, 2.5)
    with pytest.raises(InputError, match=r"'z', row 1: .*`decimal`"):
        build_from_columns({"x": ["0.5"], "y": ["12,5"], "z": ["1.234"]})


@pytest.mark.parametrize(
    ("training", "later", "key", "expected"),
    [
        (["1,234.5"], ["1,234", "12,5"], "decimal", 1.234),
        (["1.234,5"], ["1.234", "12.5"], "decimal", 1.234),
        (
            ["25/04/2026"],
            ["03/04/2026", "03/25/2026"],
            "date_order",
            datetime(2026, 3, 4, tzinfo=UTC),
        ),
    ],
)
def test_a_file_may_override_a_saved_format_and_a_batch_may_not(training, later, key, expected):
    table = build_from_columns({"x": training})
    assert parse_later_rows(table, later, is_file=True)[0] == expected
    with pytest.raises(InputError, match=f"row 1: .*`{key}`"):
        parse_later_rows(table, later)


def test_an_explicit_key_wins_over_the_column():
    table = build_from_columns({"x": ["1.234", "12.5"]}, decimal=",")
    assert table.frame["x"].to_list() == [1234, 12.5] and table.diagnostics[0].is_warning
    assert parse_later_rows(table, ["1.234", "12.5"]) == [1234, 12.5]
    with pytest.raises(InputError, match=r"row 2: .*`date_order`"):
        parse_column(["03/04/2026", "03/25/2026"], date_order="dmy")


def test_a_format_1_schema_keeps_its_values():
    saved = {"kinds": {"x": "number", "id": "code", "day": "date"}, "decimal": ",", "flags": []}
    saved |= {"date_order": "mdy", "units": {"x": "km"}, "clocks": [], "placeholders": {}}
    raw = {
        "x": ["1.234 km", None],
        "id": ["12,345", "07.0000"],
        "day": ["03/04/2026", "9999-12-31"],
    }
    dataset = DatasetConfig(name="table", source="table.csv")
    typed = parse_rows(pl.DataFrame(raw), Schema.model_validate(saved), dataset)
    assert typed["x", "id"].rows() == [(1234, "12345"), (None, "07.0000")]
    assert typed["day"].dt.date().to_list() == [date(2026, 3, 4), date(9999, 12, 31)]


@pytest.mark.parametrize(
    "values", [["12.345", "12,345", "12345"], ["007", "7"], ["12.000", "12", "1.345", "1345"]]
)
def test_identifiers_of_one_file_stay_distinct(values):
    table = build_from_columns({"x": values}, entities="x")
    assert table.frame["x"].to_list() == values
    assert [parse_later_rows(table, [value], is_file=True)[0] for value in values] == values


INTEGER_FORMS = [
    [1644],
    [1644.0],
    pl.Series([Decimal(1644)], dtype=pl.Decimal(38, 10)),
    *(["1644"], ["00001644"], ["1644.0000000000"], ["1,644"]),
]
UUID_FORMS = [[str(ID)], [str(ID).upper()], [ID.hex], [f"{{{ID}}}"], [ID.bytes]]


@pytest.mark.parametrize("forms", [INTEGER_FORMS, UUID_FORMS], ids=["integer", "uuid"])
def test_identifiers_match_across_forms(forms):
    for training in forms:
        table = build_from_columns({"x": training}, id="x")
        expected = table.frame["x"].to_list()
        for later in forms:
            assert normalize_identifiers(pl.Series(later), table.schema, "x").to_list() == expected
            assert parse_later_rows(table, later, is_file=True) == expected
    assert (
        build_from_columns(*({"x": form} for form in forms), entities="x").frame["x"].n_unique()
        == 1
    )


@pytest.mark.parametrize(
    ("training", "later"),
    [(["007", "7"], [7]), (["1.10", "1.1"], [1.1]), (["+49", "a"], [49]), (["1"], [2.0**60])],
)
def test_a_number_that_may_have_lost_its_text_is_refused(training, later):
    with pytest.raises(InputError, match=r"row 1: .*as text"):
        parse_later_rows(build_from_columns({"x": training}, entities="x"), later)


def test_a_spreadsheet_error_is_missing():
    assert parse_column(["#NAME?", "web", "pos"]) == [None, "web", "pos"]
    assert parse_column(["#NAME?", "2.5"], amount="x") == [None, 2.5]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["61.03 DR", "12.50 CR", "3.00DR"], [61.03, -12.5, 3]),
        (["61.03", "12.50 Cr"], [61.03, -12.5]),
        (["61.03 DR", "12.50"], [-61.03, 12.5]),
        (["AED 1,234.50", "AED -3.00", "-AED 4.00"], [1234.5, -3, -4]),
        (["1.234,50 TRY", "3,00- TRY", "(4,00 TRY)"], [1234.5, -3, -4]),
        (["Rs. 1,23,456.50", "Rs.7"], [123_456.5, 7]),
        (["R 12.50", "R3.00"], [12.5, 3]),
        (["900 IDR", "12 idr"], [900, 12]),
        (["€12.50", "3.00 EUR"], [12.5, 3]),
    ],
)
@pytest.mark.parametrize("keys", [{"amount": "x"}, {}], ids=["amount", "feature"])
def test_a_currency_or_marker_beside_a_number(values, expected, keys):
    assert parse_column(values, **keys) == expected


def test_an_amount_may_have_any_one_unit_and_a_code_is_no_amount():
    assert parse_column(["Bs. 12.50", "-Bs. 3"], amount="x") == [12.5, -3]
    assert parse_column(["12 pts", "-3 pts"], amount="x") == [12, -3]
    assert parse_column(["R123", "TOP10"]) == ["R123", "TOP10"]
    with pytest.raises(InputError, match="row 2: text"):
        parse_column(["500", "12k"], amount="x")


def test_amounts_in_several_currencies_need_the_currency_key():
    amounts = ["12 USD", "900 JPY"]
    with pytest.raises(InputError, match="`currency`"):
        parse_column(amounts, amount="x")
    for training, later in ((["$1"], amounts[1:]), (["1"], amounts)):
        with pytest.raises(InputError, match="`currency`"):
            parse_later_rows(build_from_columns({"x": training}, amount="x"), later)
    table = build_from_columns({"x": amounts, "unit": ["USD", "JPY"]}, amount="x", currency="unit")
    assert table.frame["x"].to_list() == [12, 900]


@pytest.mark.parametrize(
    "values",
    [
        ["20240327", "00000000", "99991231"],
        [20240327, 0, 99991231],
        ["2024-03-27", "0000-00-00", "0001-01-01", "1900-01-01", "9999-12-31 23:59:59"],
        ["27.03.2024", "00.00.0000", "31.12.9999"],
        [date(2024, 3, 27), date(1753, 1, 1), date(9999, 12, 31)],
        ["45378", "0"],
    ],
)
def test_placeholder_dates_are_missing(values):
    first, *others = build_from_columns({"created_date": values}).frame["created_date"]
    assert first == datetime(2024, 3, 27, tzinfo=UTC) and not any(others)


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        ("46054.01803240741", {}),
        ("46054,01803240741", {}),
        (46054.01803240741, {"time_unit": "d"}),
        ("2026-02-01-00.25.58.000000", {"time_format": "%Y-%m-%d-%H.%M.%S.%f"}),
        ("2026-02-01-01:25:58 ", {"time_format": "%Y-%m-%d-%H:%M:%S", "time_zone": "CET"}),
        ("Feb 01 2026 12:25:58:000AM", {"time_format": "%b %d %Y %I:%M:%S:%f%p"}),
        ("26/02/01 01:25:58 +0100", {"time_format": "%y/%m/%d %H:%M:%S %z"}),
        (1022026002558, {"time_format": "%d%m%Y%H%M%S"}),
    ],
)
def test_serial_dates_and_time_format(value, keys):
    table = build_from_columns({"x": [value]}, time="x", **keys)
    assert table.frame["x"].to_list() == [MOMENT]
    assert parse_later_rows(table, [MOMENT.isoformat()]) == [MOMENT]


def test_time_format_has_the_meaning_of_strptime_and_is_never_reinterpreted():
    time_format = "%Y-%m-%d-%H.%M.%S.%f"
    table = build_from_columns({"x": ["2026-02-01-00.25.58.5"]}, time_format=time_format)
    assert table.frame["x"].to_list() == [MOMENT + timedelta(seconds=0.5)]
    with pytest.raises(InputError, match=r"row 2: .*`time_format`"):
        parse_column(["2026-01-02", "2026-01-13"], time="x", time_format="%Y-%d-%m")
    with pytest.raises(ValueError, match="strptime"):
        DatasetConfig(name="table", source="table.csv", time_format="%Y-%Q")


@pytest.mark.parametrize("time_format", ["%y-%m-%d %H:%M", "%y/%m/%d", "%Y%m%d%H", "%y%m%d%H%M"])
def test_a_time_that_may_start_with_the_year_needs_time_format(time_format):
    expected = [datetime(2026, 2, day, tzinfo=UTC) for day in range(1, 21)]
    values = [moment.strftime(time_format) for moment in expected]
    with pytest.raises(InputError, match="`time_format`"):
        parse_column(values, time="x")
    assert parse_column(values, time="x", time_format=time_format) == expected
    for layout in ("%d/%m/%y", "%s"):
        values = [moment.strftime(layout) for moment in expected]
        assert parse_column(values, time="x")[0].year == 2026


def test_an_old_serial_date_needs_a_date_name():
    frame = build_from_columns({"born": [25_569], "session_time": [25_569]}).frame
    assert frame["born", "session_time"].row(0) == (datetime(1970, 1, 1, tzinfo=UTC), 25_569)


def test_a_counter_in_days_is_no_serial_date():
    table = build_from_columns({"x": [0.5, 40_000.0]}, time="x", time_unit="d")
    assert table.frame["_time"].to_list() == [43_200 * 10**6, 40_000 * 86_400 * 10**6]
    assert to_epoch_us(0.5, table.dataset) == table.frame["_time"][0]


@pytest.mark.parametrize(
    ("parts", "keys"),
    [
        (("2026-02-01", "00:25:58"), {}),
        (("01/31/2026", "4:25:58 PM", "PST"), {}),
        (("01.02.2026 00:00:00", "01:25:58", "Europe/Paris"), {}),
        ((date(2026, 2, 1), time(1, 25, 58)), {"time_zone": "CET"}),
        ((datetime(2026, 2, 1), datetime(1899, 12, 31, 0, 25, 58)), {}),
        ((date(2026, 2, 1), timedelta(minutes=25, seconds=58)), {}),
        (("20260201", "002558"), {}),
        ((46054, 0.018032407407), {}),
        (("01022026", "00.25.58"), {"time_format": "%d%m%Y %H.%M.%S"}),
    ],
)
def test_a_time_in_several_columns(parts, keys):
    columns = dict(zip(["Date, local", "Time", "Zone"], ([part] for part in parts), strict=False))
    table = build_from_columns(columns, time=list(columns), **keys)
    assert list(table.schema.column_types) == [table.dataset.time]
    assert table.frame[table.dataset.time].to_list() == [MOMENT]
    dataset = DatasetConfig.model_validate_json(table.dataset.model_dump_json())
    assert parse_batch(pl.DataFrame(columns), table.schema, dataset).equals(table.frame)
    with pytest.raises(InputError, match="no column 'Time'"):
        parse_batch(pl.DataFrame(columns).drop("Time"), table.schema, dataset)


def test_a_time_column_may_have_a_comma_and_a_clock_may_lose_its_zeros():
    assert build_from_columns({"Paid, UTC": [MOMENT]}, time="Paid, UTC").dataset.time == "Paid, UTC"
    table = build_from_columns(
        {"Date": ["20260201"], "Time": ["002558"], "DateTime": [1]}, time="Date,Time"
    )
    later = pl.DataFrame({"Date": [20260201], "Time": [2558], "DateTime": [1]})
    assert parse_batch(later, table.schema, table.dataset)["Date,Time"].to_list() == [MOMENT]


def test_an_excel_time_of_day_is_hours_and_a_duration_is_seconds():
    assert parse_column([datetime(1899, 12, 31, 6, 30)]) == [6.5]
    table = build_from_columns({"x": [timedelta(hours=1)]})
    assert parse_later_rows(table, ["2 days 01:00:00", "1 days"]) == [176_400, 86_400]


def test_daily_files_may_differ_in_dtypes_zones_formats_and_columns():
    local = MOMENT.replace(tzinfo=None) + timedelta(hours=1)
    table = build_from_columns(
        {"t": [local], "x": [1.234], "card": [2**62 + 1]},
        {"t": [MOMENT], "x": [Decimal("1.234")], "card": [7.0], "extra": [1]},
        {"t": ["01/02/2026 01:25:58", "25/02/2026"], "x": ["1,234", "2,5"], "card": ["007", "8"]},
        {"t": ["02/01/2026 01:25:58", "02/25/2026"], "x": ["1.234", "2.5"], "card": ["7", "8"]},
        time="t",
        time_zone="CET",
        entities="card",
    )
    frame = table.frame[[0, 1, 2, 4]]
    assert frame["t", "x"].rows() == [(MOMENT, 1.234)] * 4
    assert frame["card"].to_list() == [str(2**62 + 1), "007", "007", "007"]
    assert frame["extra"].to_list() == [None, 1, None, None]


def parse_labels(values, **keys):
    return build_from_columns({"x": values}, label="x", **keys).frame["_label"].to_list()


@pytest.mark.parametrize("reasons", [["fraudulent"], ["fraudulent", "duplicate", "not_received"]])
def test_blank_labels_beside_dispute_reasons_need_missing_label(reasons):
    values, labelled = [*reasons, *[None] * 5, "unknown"], [1, 0, 0][: len(reasons)]
    with pytest.raises(InputError, match="missing_label"):
        parse_labels(values, positive="fraudulent")
    for missing_label, missing in (("legitimate", 0), ("unknown", None)):
        labels = parse_labels(values, positive="fraudulent", missing_label=missing_label)
        assert labels == [*labelled, *[missing] * 5, None]


def test_blank_labels_beside_a_legitimate_value_are_unknown():
    assert parse_labels(["fraud", "ok", *[None] * 5], positive="fraud") == [1, 0, *[None] * 5]


def test_a_file_with_no_label_column_is_not_legitimate():
    files = {"x": [1, None], "y": [1, 2]}, {"y": [3]}
    table = build_from_columns(*files, label="x", missing_label="legitimate")
    assert table.frame["_label"].to_list() == [1, 0, None]


def test_several_legitimate_values():
    values = ["fraud", "abuse", "legit", "safe", "not_fraud", "pending"]
    assert parse_labels(values, positive="fraud,abuse") == [1, 1, 0, 0, 0, None]
    assert parse_labels(["1", "0", "2"], positive="1", negative=[0, 2]) == [1, 0, 0]
    assert parse_labels(pl.Series([Decimal(1), Decimal(0)], dtype=pl.Decimal(38, 10))) == [1, 0]
    with pytest.raises(InputError, match=r"row 4: .*`negative`"):
        parse_labels(values, positive="fraud,abuse", negative="legit")
