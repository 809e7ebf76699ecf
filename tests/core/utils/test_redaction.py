"""URL redaction, and the messages and names that depend on it."""

from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraud_core.data.describe import load_dataset
from fraud_core.errors import InputError
from fraud_core.utils.redaction import REDACTED, redact_url
from fraud_core.utils.tracebacks import (
    UnexpectedError,
    format_error,
    format_traceback,
    redact_errors,
)

CARD_NUMBER = "4111111111111111"
# "*" stands for REDACTED.
REDACTED_URLS = {
    "https://hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:hunter2@host.test:8443/a.csv": "https://*@host.test:8443/a.csv",
    "https://me:p@hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:p/hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:12/hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:p?hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:p#hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "https://me:p hunter2::x@[::1]:80/a.csv": "https://*@[::1]:80/a.csv",
    "https://base/64hunter2@host.test/a.csv": "https://*@host.test/a.csv",
    "HTTPS://host.test/a.csv?hunter2": "HTTPS://host.test/a.csv?*",
    "https://host.test/a.csv#hunter2": "https://host.test/a.csv#*",
    "https://host.test/a.csv?id=a@b.test&sig=hunter2": "https://host.test/a.csv?*",
    "https://me:p@host.test/a.csv?id=a@b.test&sig=hunter2": "https://*",
    "https://host.test/a.csv?next=x::s3://hunter2": "https://host.test/a.csv?*",
    "s3://key:se/hunter2@bucket/part-?.csv": "s3://*@bucket/part-?.csv",
    "s3://bucket/part-?.csv?X-Amz-Signature=hunter2": "s3://bucket/part-?.csv?*",
    "s3://bucket/a.csv#hunter2": "s3://bucket/a.csv#*",
    "gs://bucket/a.csv?a-hunter2": "gs://bucket/a.csv?*",
    "abfs://box/a.csv?sig=hunter2": "abfs://box/a.csv?*",
    "abfs://box/exports/?sv=1&sig=a/hunter2": "abfs://box/exports/?*",
    "sftp://hunter2@host/a.csv": "sftp://*@host/a.csv",
    "postgresql+psycopg2://me:hunter2@db/x?password=hunter2": "postgresql+psycopg2://*@db/x?*",
    "tls://me:hunter2@scheduler:8786": "tls://*@scheduler:8786",
    "simplecache::https://hunter2@h.test/a.csv?hunter2": "simplecache::https://*@h.test/a.csv?*",
    "zip://a?.csv::ftp://me:hunter2@host/a.zip": "zip://a?.csv::ftp://*@host/a.zip",
}


@pytest.mark.parametrize("url", REDACTED_URLS)
def test_redacts_user_information_query_and_fragment(url):
    expected = REDACTED_URLS[url].replace("*", REDACTED)
    assert redact_url(url) == expected
    assert redact_url(expected) == expected
    is_database = url.startswith("postgresql")
    dataset = load_dataset(url, **({"query": "select 1"} if is_database else {"reports": url}))
    assert "hunter2" not in dataset.model_dump_json()


@pytest.mark.parametrize(
    "source",
    [
        "/data/me@work/part-?.csv",
        "generated:ato?rows=1000&seed=1",
        "s3://bucket/day=2026-01-0?/hour=1/part-??.parquet",
        "s3://bucket/2026-0?-01_payments.csv",
        "s3://bucket/202?0101/*.xls?",
        "s3://bucket/ann@example.test/batch#1.csv",
        "file:///data/me@work/a.csv",
        "hf://datasets/team/cards@main/a.parquet",
        "abfss://exports@account.dfs.core.windows.net/a.csv",
        "https://host.test/cards@2/a.csv",
        "http://127.0.0.1:8000/cards@2/a.csv",
        "zip://*.csv::s3://bucket/a.zip",
    ],
)
def test_keeps_a_source_without_secrets_usable(source):
    assert redact_url(source) == source


@settings(max_examples=200)
@given(
    prefix=st.sampled_from(["https", "s3", "ftp", "simplecache::http", "zip://*.csv::sftp"]),
    password_parts=st.lists(st.sampled_from([*"/@?#:=&.%[] 7", "SECRET"]), max_size=8),
    query_parts=st.lists(st.sampled_from([*"/@?#:=&.", "SECRET"]), max_size=6),
)
def test_no_part_of_a_password_or_query_survives(prefix, password_parts, query_parts):
    url = f"{prefix}://me:{''.join(password_parts)}@host.test/a.csv?sig={''.join(query_parts)}"
    assert "SECRET" not in redact_url(url) + load_dataset(url).name


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("https://me:p/hunter2@host.test/cards.csv.gz?sig=a/b", "cards"),
        ("s3://bucket/cards/*.parquet", "cards"),
        ("https://me:p/hunter2@host.test", "table"),
    ],
)
def test_a_dataset_is_named_after_the_path_of_its_url(source, expected_name):
    assert load_dataset(source).name == expected_name


def test_an_input_error_redacts_the_urls_in_its_message():
    error = InputError("Cannot read https://hunter2@host.test/a.csv?sig=hunter2: see s3://b/c.")
    expected = f"Cannot read https://{REDACTED}@host.test/a.csv?{REDACTED}: see s3://b/c."
    assert str(error) == expected


@pytest.mark.parametrize("as_type", [str, Path])
def test_a_dataset_file_url_is_refused_without_its_secret(as_type):
    with pytest.raises(InputError, match="must be a local path") as error:
        load_dataset(as_type("https://hunter2@host.test/cards.toml"))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "rows",
    [
        [{"card": CARD_NUMBER}],
        f"card,amount\n{CARD_NUMBER},1.5\n",
    ],
    ids=["records", "csv-text"],
)
def test_rows_in_place_of_a_path_are_refused_and_not_quoted(rows):
    for arguments in ({"data": rows}, {"data": "a.csv", "reports": rows}):
        with pytest.raises(InputError, match="path") as error:
            load_dataset(**arguments)
        assert CARD_NUMBER not in str(error.value)


def raise_chained_error():
    try:
        pl.Series([f"x{CARD_NUMBER}"]).cast(pl.Int64)
    except pl.exceptions.PolarsError as error:
        raise KeyError(CARD_NUMBER) from error


def test_a_traceback_has_types_and_frames_but_no_values(monkeypatch):
    with pytest.raises(KeyError) as error:
        raise_chained_error()
    text = format_traceback(error.value)
    assert all(word in text for word in ("InvalidOperationError", "KeyError", "raise_chained_err"))
    assert CARD_NUMBER not in text

    monkeypatch.setenv("FRAUDFLOW_DEBUG", "1")
    assert format_traceback(error.value).count(CARD_NUMBER) == 2


def test_a_system_error_keeps_its_message_without_url_secrets():
    error = OSError("No route to https://hunter2@host.test/a\nsecond line")
    assert format_error(error) == f"OSError: No route to https://{REDACTED}@host.test/a"


def test_redact_errors_replaces_only_unexpected_exceptions():
    with pytest.raises(UnexpectedError, match="KeyError") as error, redact_errors():
        raise_chained_error()
    assert CARD_NUMBER not in str(error.getrepr(style="native"))
    with pytest.raises(InputError, match="bad key"), redact_errors():
        raise InputError("bad key")
