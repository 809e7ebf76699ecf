"""JSON Lines, Parquet and workbooks give their values with no digit lost."""

import gzip
import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlsxwriter

from fraud_core.data.describe import load_dataset
from fraud_core.data.duplicates import drop_duplicate_columns, rename_duplicate_columns
from fraud_core.data.sources import json_lines
from fraud_core.data.sources.discovery import list_files
from fraud_core.data.sources.readers import read_file
from fraud_core.errors import InputError
from tests.support.saved_tables import write_file

UUID = uuid.UUID("f47ac10b-58cc-4372-a567-0e02b2c3d479")
INSTANT = datetime(2026, 1, 31, 14, 30, tzinfo=UTC)
RECORDS = [{"id": n, "amount": n + 0.5, "fraud": n == 1} for n in range(3)]
JSON_TEXT = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


def read_frame(path, rows=None, **keys):
    dataset = load_dataset(path, **keys)
    (file,) = list_files(dataset.source, dataset)
    return pl.concat(read_file(file, dataset, rows))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_TEXT),
        ("a.json", "\ufeff\n" + JSON_TEXT.replace("\n", "\r\n \r\n")),
        ("a.csv", JSON_TEXT),
        ("firehose-1", gzip.compress(JSON_TEXT.encode())),
        ("a.ndjson.zst", pa.compress(JSON_TEXT.encode(), "zstd", asbytes=True)),
        ("a.json", json.dumps(RECORDS, indent=2)),
    ],
    ids=range(6),
)
def test_json_is_read_under_any_name(tmp_path, name, content):
    assert read_frame(write_file(tmp_path, content, name)).to_dicts() == RECORDS


@pytest.mark.parametrize("values_per_chunk", [1, 1000])
def test_json_types_are_decided_for_the_whole_file(tmp_path, monkeypatch, values_per_chunk):
    monkeypatch.setattr(json_lines, "_VALUES_PER_CHUNK", values_per_chunk)
    records = [
        {"card": 2**64 + 1, "long": 2**53 + 1, "amount": 5, "code": 51, "items": [1, "é"]},
        {},
        {"card": 7, "long": 0.5, "amount": 1.234, "code": "051", "items": {"a": None}, "late": 1},
    ]
    frame = read_frame(write_file(tmp_path, "\n".join(map(json.dumps, records)), "a.jsonl"))
    assert frame.rows() == [
        ("18446744073709551617", "9007199254740993", 5.0, "51", '[1,"é"]', None),
        (None,) * 6,
        ("7", "0.5", 1.234, "051", '{"a":null}', 1),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON_TEXT + '{"id": 4111111111111111, "am', "line 4, is not a complete JSON object"),
        (JSON_TEXT + "[1]\n", "line 4, is not a complete JSON object"),
        (json.dumps(RECORDS[0], indent=1), "line 1, is not a complete JSON object"),
        (json.dumps(RECORDS, indent=1)[:-9], "line 15, is not a complete JSON object"),
        ('{"a":' * 100_000, "line 1, is not a complete JSON object"),
        ("[[1, 2], [3, 4]]", "JSON array whose items are not objects"),
        (json.dumps({"count": 3, "data": RECORDS}), "one nested JSON document"),
        (json.dumps({f"k{n}": 1 for n in range(10_001)}), "limit of 10,000 columns"),
    ],
    ids=range(8),
)
def test_other_json_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_frame(write_file(tmp_path, content, "a.json"))
    assert "4111" not in str(error.value)


def test_skip_keys_apply_to_json_lines(tmp_path):
    path = write_file(tmp_path, f'// export\n{JSON_TEXT}{{"count": 3}}\n', "a.jsonl")
    assert read_frame(path, skip_rows=1, skip_footer=1).to_dicts() == RECORDS


UUIDS = pa.array([UUID.bytes, None], pa.uuid())
OFFSET_TIMES = pa.array([INSTANT, None], pa.timestamp("ms", "+05:30"))
PARQUET_COLUMNS = {
    "uuid": (UUIDS, str(UUID)),
    "json": (pa.array(['{"a":1}', None], pa.json_()), '{"a":1}'),
    "bool8": (pa.array([1, None], pa.int8()).cast(pa.bool8()), True),
    "binary": (pa.array([UUID.bytes, None], pa.binary(16)), UUID.bytes),
    "decimal32": (pa.array([Decimal("1.25"), None], pa.decimal32(5, 2)), Decimal("1.25")),
    "decimal256": (pa.array([Decimal(10**45 + 1), None], pa.decimal256(76, 0)), str(10**45 + 1)),
    "float16": (pa.array([1.5, None], pa.float16()), 1.5),
    "uint64": (pa.array([2**64 - 1, None], pa.uint64()), 2**64 - 1),
    "dictionary": (pa.array(["US", None]).dictionary_encode(), "US"),
    "offset": (OFFSET_TIMES, INSTANT),
    "zone": (pa.array([INSTANT, None], pa.timestamp("us", "Europe/Paris")), INSTANT),
    "date": (pa.array([date(2026, 1, 31), None]), date(2026, 1, 31)),
    "time": (pa.array([time(14, 30), None], pa.time32("s")), time(14, 30)),
    "duration": (pa.array([timedelta(hours=2), None], pa.duration("s")), timedelta(hours=2)),
    "null": (pa.nulls(2), None),
    "list": (pa.array([[1, 2], None]), [1, 2]),
    "struct": (pa.array([{"a": "x"}, None]), {"a": "x"}),
    "nested uuid": (pa.ListArray.from_arrays([0, None, 1], UUIDS), f'["{UUID}"]'),
    "nested offset": (
        pa.StructArray.from_arrays([OFFSET_TIMES], ["at"], mask=pa.array([False, True])),
        '{"at":"2026-01-31 20:00:00+05:30"}',
    ),
}


@pytest.mark.parametrize("rows", [None, 1])
@pytest.mark.parametrize("name", PARQUET_COLUMNS)
def test_parquet_logical_types(tmp_path, name, rows):
    array, expected = PARQUET_COLUMNS[name]
    pyarrow.parquet.write_table(pa.table({name: array}), tmp_path / "000000_0")
    assert read_frame(tmp_path / "000000_0", rows)[name].to_list() == [expected, None]


def test_parquet_from_other_engines(tmp_path):
    times = [datetime(2026, 1, 31, 14, 30), datetime(9999, 12, 31)]
    pyarrow.parquet.write_table(
        pa.table({"id": UUIDS, "at": times}),
        tmp_path / "a.parquet",
        store_schema=False,
        use_deprecated_int96_timestamps=True,
    )
    assert read_frame(tmp_path / "a.parquet").rows() == [(str(UUID), times[0]), (None, times[1])]


@pytest.mark.parametrize(
    ("content", "name"), [(b"ORC\n\x03", "ORC"), (b"Obj\x01", "Avro"), (b"<html>a,b", "HTML")]
)
def test_other_formats_are_refused_by_name(tmp_path, content, name):
    with pytest.raises(InputError, match=f"is {name}.* not read"):
        read_frame(write_file(tmp_path, content, "part-0"))


@pytest.mark.parametrize("header", ["PAR1,PAR2", "[Date],[Amount]", "{id},BZh9", "ORC,PK"])
def test_a_csv_header_is_not_taken_for_magic_bytes(tmp_path, header):
    assert read_frame(write_file(tmp_path, f"{header}\n1,2\n")).columns == header.split(",")


def write_workbook(path, columns, **options):
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        formats = {time: "hh:mm:ss", datetime: "yyyy-mm-dd hh:mm"}
        for column, (name, values) in enumerate(columns.items(), 1):
            for row, value in enumerate([name, *values], 1):
                if str(value).startswith("#"):
                    sheet.write_formula(row, column, "=NA()", None, value)
                else:
                    style = book.add_format({"num_format": formats.get(type(value), "General")})
                    sheet.write(row, column, value, style)
    return path


@pytest.mark.parametrize("date_1904", [False, True])
def test_workbook_cells(tmp_path, date_1904):
    day = datetime(2026, 1, 31, 14, 30)
    columns = {
        "clock": [time(0, 0), time(23, 59, 59), None],
        "clock or text": [time(9, 5), "n.a.", "#REF!"],
        "amount": [0.1234567890123, "#NAME?", 3],
        "mixed": [1.2345678901e-5, "007", 123456789012345],
        "day": [day, time(0, 0), day],
        "country": ["NA", "NA", "NA"],
    }
    frame = read_frame(write_workbook(tmp_path / "a.xlsx", columns, date_1904=date_1904))
    assert frame.to_dict(as_series=False) == columns | {
        "clock or text": ["09:05:00", "n.a.", None],
        "amount": [0.1234567890123, None, 3.0],
        "mixed": ["0.000012345678901", "007", "123456789012345"],
        "day": [day, None, day],
    }


def test_number_cells_among_text_follow_the_decimal_key(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"id": ["a", "b"], "amount": [1.234, "1.234"]})
    assert read_frame(path, decimal=",")["amount"].to_list() == ["1,234", "1.234"]


def test_a_short_sheet_that_continues_the_table_needs_the_sheet_key(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        pl.DataFrame(RECORDS * 20).write_excel(book, "Part 1")
        pl.DataFrame(RECORDS).write_excel(book, "Part 2")
    with pytest.raises(InputError, match="`sheet`"):
        read_frame(tmp_path / "a.xlsx")


def test_an_empty_sheet_is_never_chosen(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("Empty")
        pl.DataFrame(RECORDS).write_excel(book, "Payments")
    assert read_frame(tmp_path / "a.xlsx").to_dicts() == RECORDS


def test_duplicate_columns_get_distinct_names_in_every_format(tmp_path):
    table = pa.Table.from_arrays([pa.array(["1"]), pa.array(["2"])], ["a", "a"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    write_file(tmp_path, "a,a\n1,2\n", "a.csv")
    write_file(tmp_path, '{"a": "1", "a": "2"}', "a.jsonl")
    for path in tmp_path.iterdir():
        assert read_frame(path).to_dicts() == [{"a": "1", "a (duplicate 2)": "2"}]
    names = ["a", "a", "a (duplicate 2)"]
    assert rename_duplicate_columns(names) == ["a", "a (duplicate 3)", "a (duplicate 2)"]


def test_duplicate_columns_are_refused_only_if_used_and_unequal(tmp_path):
    raw = read_frame(write_file(tmp_path, "a,b,a,b\n1,x,1,x\n2,y, 2,z\n"))
    assert drop_duplicate_columns(raw, lambda name: name == "a").rows() == [("1", "x"), ("2", "y")]
    with pytest.raises(InputError, match=r"'b'.*row 2.*`ignore`"):
        drop_duplicate_columns(raw, lambda name: True)
