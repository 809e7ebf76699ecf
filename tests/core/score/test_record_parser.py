import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraud_core.errors import InputError
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.frames import to_frame
from fraud_core.score.parser import RowParser
from fraud_core.score.record_parser import RecordParser
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

TABLE = generate_payments().with_columns(
    postcode=(pl.col("card") % 40).cast(pl.String).str.zfill(5),
    email=pl.format("user{}@example.com", pl.col("card") % 70),
    is_new=pl.col("payment") % 3 == 0,
    opened=pl.col("paid_at").dt.date() - pl.duration(days=pl.col("card") % 90),
    status=pl.when(pl.col("payment") % 50 == 0).then(pl.lit("declined")).otherwise(pl.lit("no")),
)
EVENT = TABLE.with_columns(pl.col("paid_at", "opened").cast(pl.String)).row(-1, named=True)
VALUES = [
    *(None, True, False, 0, 1, 7, -7, 2**53 + 1, 2**70, 7.0, 1.5, 1e300, float("nan")),
    *(float("inf"), 1_772_000_000, 1_772_000_000_000, [1], {"a": 1}),
    *(
        "",
        " ",
        "7",
        "007",
        "00007",
        "-7",
        "7.0",
        "1.500",
        "1,500",
        "12,5",
        "1e3",
        " 7",
        "\u0667",
        "7\n",
    ),
    *("NA", "null", "unknown", "yes", "declined", "web", "Web ", "café", "USER1@Example.com"),
    *("4111 1111 1111 0001", "2026-03-01", "2026-03-01 10:00:00", "2026-03-01T10:00:00.25Z"),
    *("2026-03-01T10:00:00+05:30", "2026-03-29 02:30:00", "2026-10-25 02:30:00", "03/04/2026"),
    *("2026-02-30", "2026-03-01T24:00:00", "2026-03-01T10:00:60", "1900-01-01", "9999-12-31"),
]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    options = ROLES | {"time_zone": "Europe/Berlin", "declined": "status"}
    options["keep"] = ("postcode", "email", "opened")
    prepared = prepare_frame(TABLE, directory, **options)
    trained = train_models_locally(prepared, directory / "store", ["logistic"])
    return ModelBundle.load(trained["logistic"].bundle_folder)


def assert_same_result(parser, record_parser, fields):
    try:
        typed = parser.parse_frame(to_frame([fields], parser.schema))
    except InputError:
        with pytest.raises(InputError):
            record_parser.parse_record(fields)
        return
    record = record_parser.parse_record(fields)
    expected = typed[parser.history_columns].row(0, named=True)
    assert {name: record[name] for name in expected} == expected, fields


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_every_value_in_every_column_parses_as_in_a_frame(bundle, options):
    parser = RowParser(bundle, options)
    record_parser = RecordParser(parser)
    assert {"postcode", "email", "opened", "is_new"} <= set(parser.history_columns)
    for name in ["amount", "paid_at"] if options else EVENT:
        for value in VALUES:
            assert_same_result(parser, record_parser, EVENT | {name: value})


@pytest.mark.parametrize("unit", [None, "s", "h"])
def test_a_numeric_time_parses_as_in_a_frame_and_builds_none(bundle, unit, monkeypatch):
    parser = RowParser(bundle)
    parser.dataset = parser.dataset.model_copy(update={"time_unit": unit})
    record_parser = RecordParser(parser)
    seconds = [680_000_000, 1_772_000_000, 1_772_000_000.1234565, 3_999_999_999]
    scaled = [value * scale for value in seconds for scale in (1, 10**3, 10**6, 10**9)]
    for value in [*scaled, 0, -1, 7, 1.5, 46_000, 20260301, 20260301100000, True, float("nan")]:
        assert_same_result(parser, record_parser, EVENT | {"paid_at": value})
    monkeypatch.setattr("fraud_core.score.record_parser.to_frame", None)
    record_parser.parse_record(EVENT | {"paid_at": 400_000 if unit else 1_772_000_001})


def test_a_time_in_two_columns_parses_as_in_a_frame_and_builds_none(bundle, monkeypatch):
    parser = RowParser(bundle)
    schema = parser.saved_schema.select(set(parser.schema.column_types) - {"opened"})
    schema = schema.replace_formats(
        {"paid_at": schema.get_format("paid_at").replace(date_order="dmy")}
    )
    parser.set_schema(schema.model_copy(update={"time_columns": ("date", "clock")}))
    record_parser = RecordParser(parser)
    record_parser._columns = columns = [n for n in parser.history_columns if n != "opened"]
    monkeypatch.setattr(RowParser, "history_columns", columns)
    event = {name: value for name, value in EVENT.items() if name not in ("paid_at", "fraud")}
    for date in ("2026-03-29", "2026-02-30", "03/04/2026", "02/13/2026", "25.10.26", 46_000, None):
        for clock in ("00:00:00", "02:30", "23:59:59", "24:00", "9:05 PM", 930, None):
            assert_same_result(parser, record_parser, event | {"date": date, "clock": clock})
    monkeypatch.setattr("fraud_core.score.record_parser.to_frame", None)
    record = record_parser.parse_record(event | {"date": "03/04/2026", "clock": "10:15"})
    assert record["paid_at"].isoformat() == "2026-04-03T08:15:00+00:00"


@pytest.fixture(scope="module")
def parsers(bundle):
    parser = RowParser(bundle)
    return parser, RecordParser(parser)


@settings(max_examples=100)
@given(st.sets(st.sampled_from(list(EVENT)), max_size=3), st.sets(st.sampled_from(list(EVENT))))
def test_omitted_and_respelled_fields_parse_as_in_a_frame(parsers, omitted, respelled):
    fields = {
        name.upper() if name in respelled else name: EVENT[name] for name in EVENT.keys() - omitted
    }
    assert_same_result(*parsers, fields)


def test_a_plain_event_builds_no_frame(parsers, monkeypatch):
    _, record_parser = parsers
    event = {name: value for name, value in EVENT.items() if name not in ("fraud", "status")}
    record_parser.parse_record(event)
    monkeypatch.setattr("fraud_core.score.record_parser.to_frame", None)
    changes = {"payment": 9999, "amount": 3.25, "paid_at": "2026-03-02T10:00:00Z", "shop": "new"}
    assert record_parser.parse_record(event | changes)["payment"] == "9999"
