"""Files as people save them give the clean file's rows, in training and in scoring."""

import bz2
import csv
import functools
import gzip
import threading
import unicodedata
import zipfile
from datetime import UTC, timedelta, timezone
from http.server import HTTPServer, SimpleHTTPRequestHandler

import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw, read_raw_batches, read_raw_files
from fraud_core.data.format_resolution import parse_files
from fraud_core.data.parsing.layout import MAX_COLUMNS
from fraud_core.data.schema import MAX_VALUE_BYTES
from fraud_core.data.sources.factory import compute_source_digest
from fraud_core.data.table import read_table
from fraud_core.errors import InputError
from tests.support.saved_tables import (
    ROLES,
    format_csv,
    generate_payments,
    read_payments,
    write_file,
)

ROWS = generate_payments()
CLEAN = format_csv(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
NUMBERS = ("amount", "balance", "items")


def build_number_writer(write, **dialect):
    return format_csv(ROWS, dict.fromkeys(NUMBERS, write), **dialect)


def build_date_writer(day, clock=" %H:%M:%S"):
    return format_csv(
        ROWS, {"paid_at": lambda t: t.strftime(day + clock), "born": lambda d: d.strftime(day)}
    )


def build_time_writer(write):
    return format_csv(ROWS, {"paid_at": lambda time: write(time.replace(tzinfo=UTC))})


def format_in_random_zone(time):
    return time.astimezone(timezone(timedelta(minutes=30 * (time.second % 40 - 20))))


SPELLINGS = {
    "semicolons": format_csv(ROWS, delimiter=";"),
    "tabs": format_csv(ROWS, delimiter="\t"),
    "pipes": format_csv(ROWS, delimiter="|"),
    "quoted": format_csv(ROWS, quoting=csv.QUOTE_ALL),
    "spaced": format_csv(ROWS, delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "windows": "\N{BYTE ORDER MARK}" + format_csv(ROWS, lineterminator="\r\n"),
    "separator line": "sep=;\n" + format_csv(ROWS, delimiter=";"),
    "title": "Payments, January\n\nExported by,Risk\n" + CLEAN,
    "padded title": "Payments,,,,,,,,,,\n,,,,,,,,,,\n" + CLEAN,
    "group names": "Payment,,,,Customer,,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n1005,", "\n\n  \n,,,,,,,,,,\n1005,") + ",,,,,,,,,,\n\n",
    "header again": CLEAN.replace("\n1050,", f"\n{HEADER}\n1050,"),
    "total": CLEAN + "Total,,,9999.5,,,,,,,14\n",
    "footer": CLEAN + "\n(120 rows affected)\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in the header": HEADER + ",\n" + BODY,
    "names in words": HEADER.replace("_", " ").upper() + "\n" + BODY,
    "split accents": unicodedata.normalize("NFD", CLEAN),
    "decimal commas": build_number_writer(lambda n: str(n).replace(".", ","), delimiter=";"),
    "thousands commas": build_number_writer(lambda n: f"{n:,}"),
    "thousands points": build_number_writer(
        lambda n: f"{n:,}".translate({44: 46, 46: 44}), delimiter=";"
    ),
    "thousands spaces": build_number_writer(lambda n: f"{n:,}".translate({44: 0xA0, 46: 44})),
    "accounting": build_number_writer(lambda n: f"(${-n:,.2f})" if n < 0 else f"${n:,.2f}"),
    "currency after": build_number_writer(lambda n: f"{n} EUR".replace("-", "\N{MINUS SIGN}")),
    "exponents": build_number_writer(lambda n: f"{n:.12E}"),
    "whole floats": format_csv(ROWS, dict.fromkeys(("txn_id", "items", "fraud"), float)),
    "yes and no": format_csv(ROWS, dict.fromkeys(("is_new", "fraud"), lambda v: ("no", "YES")[v])),
    "day first": build_date_writer("%d/%m/%Y"),
    "month first": build_date_writer("%m/%d/%Y", " %I:%M:%S %p"),
    "dotted, short years": build_date_writer("%d.%m.%y"),
    "month names": build_date_writer("%A, %B %d, %Y"),
    "oracle dates": build_date_writer("%d-%b-%Y", " %I.%M.%S.000 %p"),
    "digits only": build_date_writer("%Y%m%d", "%H%M%S"),
    "mixed zones": build_time_writer(lambda t: format_in_random_zone(t).isoformat()),
    "zone names": build_time_writer(lambda t: f"{t - timedelta(hours=5):%d %b %Y %H:%M:%S} EST"),
    "some zones": build_time_writer(
        lambda t: format_in_random_zone(t) if t.day % 2 else f"{t:%Y/%m/%d %X}"
    ),
    "epoch seconds": build_time_writer(lambda t: int(t.timestamp())),
    "epoch milliseconds": build_time_writer(lambda t: int(t.timestamp()) * 10**3),
    "epoch nanoseconds": build_time_writer(lambda t: int(t.timestamp()) * 10**9),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read_payments(write_file(tmp_path_factory.mktemp("clean"), CLEAN))


def assert_reads_like(clean, source, **keys):
    table = read_payments(source, **keys)
    assert list(table.schema.column_types.values()) == list(clean.schema.column_types.values())
    assert table.frame.rows() == clean.frame.rows()
    assert table.diagnostics == []
    scored = parse_files(read_raw_files(source, table.dataset), clean.schema, clean.dataset)
    assert_frame_equal(scored, clean.frame, check_exact=True)


def test_the_clean_file_keeps_every_value(clean):
    first, last = clean.frame.row(0, named=True), clean.frame.row(-1, named=True)
    assert first["balance"] is None
    assert last["card"] == ROWS[-1]["card"]
    assert last["paid_at"] == ROWS[-1]["paid_at"].replace(tzinfo=UTC)
    assert clean.frame["amount"].to_list() == [row["amount"] for row in ROWS]
    assert clean.frame["country"].to_list() == [row["country"] for row in ROWS]
    assert clean.frame["_row"].to_list() == list(range(len(ROWS)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_value_formatting_does_not_change_the_table(clean, tmp_path, spelling):
    assert_reads_like(clean, write_file(tmp_path, SPELLINGS[spelling]))


@pytest.mark.parametrize(("name", "pack"), [("a.CSV.gz", gzip.compress), ("a.bz2", bz2.compress)])
def test_compressed(clean, tmp_path, name, pack):
    assert_reads_like(clean, write_file(tmp_path, pack(CLEAN.encode()), name))


@pytest.mark.parametrize(
    ("text", "first_row"),
    [
        (
            "agent,fraud\n" + "Mozilla (X11; Linux; x64),0\n" * 99,
            ("Mozilla (X11; Linux; x64)", "0"),
        ),
        ("Sums, May\namount;id;fraud\n" + "1,5;7;0\n" * 99, ("1,5", "7", "0")),
        ("tags\tfraud\n" + "a,b,c,d\t0\n" * 9, ("a,b,c,d", "0")),
    ],
    ids=range(3),
)
def test_a_sign_in_every_row_is_not_taken_for_the_separator(tmp_path, text, first_row):
    dataset = load_dataset(write_file(tmp_path, text))
    assert read_raw(dataset.source, dataset).row(0) == first_row


def test_a_zip_must_hold_one_table(clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "\0")
        archive.writestr("a.csv", CLEAN)
    assert_reads_like(clean, tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(InputError, match="holds 2 files"):
        read_payments(tmp_path / "a.zip")


def test_parquet(clean, tmp_path):
    types = {"card": pl.UInt64, "country": pl.Categorical, "amount": pl.Decimal(12, 2)}
    pl.DataFrame(ROWS).cast(types).write_parquet(tmp_path / "a [1].parquet")
    assert_reads_like(clean, tmp_path / "a [1].parquet")


def test_excel_with_a_title_and_a_cover_sheet(clean, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("Cover").write(0, 0, "Confidential")
        book.add_worksheet("Data").write(1, 1, "Payments")
        pl.DataFrame(ROWS).write_excel(book, "Data", position=(3, 1))
    assert_reads_like(clean, tmp_path / "a.xlsx")


def test_two_full_sheets_need_the_sheet_key(clean, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        pl.DataFrame(ROWS[:90]).write_excel(book, "Old")
        pl.DataFrame(ROWS).write_excel(book, "New")
    with pytest.raises(InputError, match=r"'Old', 'New'.*`sheet`"):
        read_payments(tmp_path / "a.xlsx")
    assert_reads_like(clean, tmp_path / "a.xlsx", sheet="new")


def test_a_directory_or_glob_of_daily_files(clean, tmp_path):
    write_file(tmp_path, format_csv(ROWS[:40]), "day-1.csv")
    write_file(tmp_path, "", "day-2.csv")
    reordered = [{k.upper(): v for k, v in reversed(row.items())} for row in ROWS[40:80]]
    write_file(tmp_path, format_csv(reordered, delimiter=";"), "day-3.csv")
    pl.DataFrame(ROWS[80:]).write_parquet(tmp_path / "day-4.parquet")
    write_file(tmp_path, "Daily exports", "README.md")
    write_file(tmp_path, "\0", "._day-1.csv")
    assert_reads_like(clean, tmp_path)
    assert_reads_like(clean, tmp_path / "day-*")

    write_file(tmp_path, "shop,city\na,b\n", "shops.csv")
    with pytest.raises(InputError, match=r"shops\.csv has other columns"):
        read_payments(tmp_path)


def test_partition_directories_become_columns(tmp_path):
    pl.DataFrame(ROWS).write_parquet(tmp_path / "lake", partition_by="country")
    for path in (tmp_path / "lake").rglob("*.parquet"):
        pl.read_parquet(path, hive_partitioning=False).drop("country").write_parquet(path)
    frame = read_payments(tmp_path / "lake").frame.sort("txn_id")
    assert frame["country"].to_list() == [row["country"] for row in ROWS]


def test_a_url_is_read_and_its_secret_is_never_shown(clean, tmp_path):
    write_file(tmp_path, gzip.compress(CLEAN.encode()), "a.csv.gz")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            assert_reads_like(clean, f"{site}/a.csv.gz?signature=hunter2")
            with pytest.raises(InputError, match=r"b\.csv cannot be fetched") as error:
                read_payments(f"{site}/b.csv?signature=hunter2")
        finally:
            server.shutdown()
    stored = load_dataset(f"{site}/a.csv?key=hunter2".replace("//", "//me:hunter2@"), **ROLES)
    assert "hunter2" not in str(error.value) + stored.model_dump_json()
    with pytest.raises(InputError, match="give the whole URL again"):
        read_table(DatasetConfig.model_validate_json(stored.model_dump_json()))


def test_another_encoding_needs_its_key(clean, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        path = write_file(tmp_path, CLEAN.encode(encoding))
        with pytest.raises(InputError, match="set `encoding`"):
            read_payments(path)
        assert_reads_like(clean, path, encoding=encoding)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", HEADER, "a header but no rows"),
        ("a.csv", HEADER + "\n", "a header but no rows"),
        ("a.csv", CLEAN[:-30], "line 121, has .* fields where the header has 11"),
        ("a.csv", CLEAN.replace("\n1003,", "\n1003,x,"), "line 5, has 12 fields"),
        ("a.csv", CLEAN.replace("\n1003,", "\nPage 2\n1003,"), "line 5, has 1 fields"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:900], "damaged"),
        ("a.parquet", CLEAN, "damaged"),
        ("a.xlsx", CLEAN, "damaged"),
        ("a.csv", ",".join(f"c{n}" for n in range(MAX_COLUMNS + 1)), "limit of 10,000 columns"),
        ("a.csv", CLEAN.replace("late", "x" * (MAX_VALUE_BYTES + 1), 1), "'note', row .*1,000,000"),
        ("a.csv", CLEAN.replace("late", "x" * 20 * 2**20, 1), "a row of more than 8 MB"),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line_without_its_cards(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_payments(write_file(tmp_path, content, name))
    assert "\n" not in str(error.value) and "111111" not in str(error.value)


def test_an_equal_or_ignored_duplicate_column_changes_nothing(clean, tmp_path):
    cards = ["card", *(row["card"] for row in ROWS)]
    lines = zip(CLEAN.splitlines(), cards, strict=True)
    assert_reads_like(clean, write_file(tmp_path, "".join(f"{a},{b}\n" for a, b in lines)))
    unequal = write_file(tmp_path, CLEAN.replace("born", "country", 1))
    with pytest.raises(InputError, match=r"named 'country'.*row 1.*`ignore`"):
        read_payments(unequal)
    assert len(read_payments(unequal, ignore="country").frame) == len(ROWS)


def test_batches_of_a_long_file_are_its_rows_in_order(tmp_path):
    frame = pl.DataFrame({"n": range(9000), "note": "two\nlines, " + "x" * 1000}).cast(pl.String)
    frame.write_csv(tmp_path / "a.csv")
    dataset = load_dataset(tmp_path / "a.csv")
    batches = [batch for _, batch in read_raw_batches(dataset.source, dataset, batch_size=4000)]
    assert [len(batch) for batch in batches] == [4000, 4000, 1000]
    assert_frame_equal(pl.concat(batches), frame)
    assert_frame_equal(read_raw(dataset.source, dataset), frame)


def test_the_digest_follows_the_bytes(tmp_path):
    dataset = load_dataset(tmp_path)
    digests = []
    for name, text in [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN),
        ("a.csv", CLEAN + "1"),
        ("b.csv", CLEAN),
    ]:
        write_file(tmp_path, text, name)
        digests.append(compute_source_digest(dataset))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
