"""Reading one file by its format. Delimited text stays text; the other formats keep their types."""

import csv
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.parsing.delimited import read_delimited
from fraud_core.data.sources.json_lines import JSON_LINES_SUFFIXES, read_json_lines
from fraud_core.data.sources.location import SourceFile
from fraud_core.data.sources.workbook import read_workbook
from fraud_core.errors import FraudflowError, InputError, classify_remote_error

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".psv", ".tab")
JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")

_PARQUET_MAGIC = re.compile(rb"PAR1[^ -~\t\r\n]")  # A CSV header can start with PAR1 too.
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNSUPPORTED_MAGIC = {
    "ORC": rb"ORC[^ -~]",
    "Avro": rb"Obj\x01",
    "Arrow IPC": rb"ARROW1",
    "SQLite": rb"SQLite format 3",
    "PDF": rb"%PDF-",
    "HTML or XML": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|\?xml)",
}
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*(?:"(?:[^"\\]|\\.)*"\s*:|\})|\s*\[\s*[\[\]]')
_HEAD_BYTES = 1024


def read_file(
    file: SourceFile, dataset: DatasetConfig, rows: int | None = None
) -> Iterator[pl.DataFrame]:
    """Yield a file's rows in chunks with the same columns and dtypes; nothing if it is empty.

    With `rows`, memory use does not grow with the file, except for a workbook or a JSON array.
    A repeated column name is made distinct, as `duplicates` describes.
    """
    with translate_read_errors(file), file.ensure_local() as local:
        with local.open() as stream:
            head = stream.read(_HEAD_BYTES)
        for name, magic in _UNSUPPORTED_MAGIC.items():
            if re.match(magic, head):
                raise InputError(
                    f"{file.name} is {name}, which is not read: "
                    "export the table as CSV, Parquet, JSON Lines or Excel"
                )
        text = head.decode(dataset.encoding, "ignore").removeprefix("\N{BYTE ORDER MARK}")
        if _PARQUET_MAGIC.match(head) or file.suffix in PARQUET_SUFFIXES:
            from fraud_core.data.sources.parquet import read_parquet  # Importing Arrow is slow.

            yield from read_parquet(local, rows)
        elif head.startswith(_WORKBOOK_MAGIC) or file.suffix in EXCEL_SUFFIXES:
            yield from read_workbook(local, dataset)
        elif _JSON_START.match(text) or file.suffix in JSON_SUFFIXES:
            yield from read_json_lines(local, dataset)
        else:
            yield from read_delimited(local, dataset)


@contextmanager
def translate_read_errors(file: SourceFile) -> Iterator[None]:
    """Convert read failures to one-line errors. Libraries' own messages may quote a row."""
    try:
        yield
    except FraudflowError:
        raise
    except UnicodeError:
        raise InputError(
            f"{file.name} is not text in the stated `encoding`: save it as UTF-8, "
            'or set `encoding`, for example to "cp1252" or "utf-16"'
        ) from None
    except (FileNotFoundError, PermissionError, ConnectionError, TimeoutError) as error:
        cause = type(error).__name__
        message = f"{file.name} cannot be opened ({cause}): check `source`"
        raise classify_remote_error(error)(message) from None
    except (
        *(OSError, EOFError, ValueError, NotImplementedError, csv.Error, pl.exceptions.PolarsError),
        *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    ):
        raise InputError(
            f"{file.name} is damaged, truncated, or not in the format of its suffix: "
            "export it again as CSV, Parquet, JSON Lines or Excel"
        ) from None
