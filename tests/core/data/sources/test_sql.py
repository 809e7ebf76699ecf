"""Transactions, reports and lookups from SQLite and from a real PostgreSQL server."""

from datetime import UTC, datetime

import polars as pl
import pytest
import sqlalchemy
from polars.testing import assert_frame_equal

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw, read_raw_batches
from fraud_core.data.sources.factory import (
    compute_source_digest,
    open_source,
)
from fraud_core.data.sources.sql import reuse_query_results
from fraud_core.data.table import read_table
from fraud_core.errors import InputError, TransientError
from tests.support.payments import generate_payments
from tests.support.servers import run_postgresql
from tests.support.stack import find_free_ports

pytestmark = pytest.mark.integration

PAYMENTS = generate_payments(300)
TABLES = {
    "payments": PAYMENTS.drop("fraud"),
    "disputes": PAYMENTS.filter(fraud=1).select("payment", reported_at=pl.col("paid_at")),
    "shops": PAYMENTS.select("shop", region=pl.col("shop").str.tail(1) + "x").unique(),
}
ROLES = {"id": "payment", "time": "paid_at", "entities": "card", "label_delay": "2d"}
QUERIES = {
    "query": "select * from payments where paid_at < :as_of order by payment; ",
    "report_query": "select * from disputes -- all of them",
    "lookups": [{"query": "select * from shops", "on": "shop"}],
}


def create_engine(url):
    url = url.replace("postgresql:", "postgresql+psycopg2:")
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)


def execute_sql(url, statement):
    with create_engine(url).begin() as connection:
        connection.exec_driver_sql(statement)


def write_tables(url):
    for name, rows in TABLES.items():
        rows.to_pandas().to_sql(name, create_engine(url), index=False)
    return url


@pytest.fixture(scope="module")
def postgresql_url():
    with run_postgresql("warehouse") as (url,):
        yield write_tables(url)


@pytest.fixture(scope="module")
def sqlite_url(tmp_path_factory):
    return write_tables(f"sqlite:///{tmp_path_factory.mktemp('sql')}/my #1.db")


@pytest.fixture(params=["sqlite_url", "postgresql_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("as_of", [None, "2026-02-01T10:00"])
def test_a_database_gives_the_table_that_files_give(url, tmp_path, as_of):
    for name, rows in TABLES.items():
        rows.write_csv(tmp_path / f"{name}.csv")
    options = ROLES | {"as_of": as_of, "time_zone": "Asia/Tokyo"}
    from_files = load_dataset(
        tmp_path / "payments.csv",
        reports=tmp_path / "disputes.csv",
        lookups=[{"source": tmp_path / "shops.csv", "on": "shop"}],
        **options,
    )
    dataset = load_dataset(url, **options | QUERIES)

    table = read_table(dataset)

    assert_frame_equal(table.frame, read_table(from_files).frame)
    assert len(read_raw(dataset)) == len(table.frame)  # The database has applied the bound.
    assert (len(table.frame) < len(PAYMENTS)) == bool(as_of)


def test_a_numeric_time_is_bound_in_its_unit(url):
    query = "select payment from payments where payment < :as_of"
    assert len(read_raw(url, query=query, as_of=7, time_unit="h")) == 7


def test_a_large_result_is_streamed_and_an_empty_one_keeps_its_columns(url):
    query = "select a.*, b.shop from payments a cross join payments b"
    dataset = load_dataset(url, query=query)

    sizes = [len(batch) for _, batch in read_raw_batches(url, dataset, 40_000)]
    empty = read_raw(url, query=f"{query} where 1 = 0")

    assert sizes == [40_000, 40_000, 10_000]
    assert empty.is_empty() and empty.columns[-2:] == ["distance", "shop (duplicate 2)"]


def test_a_change_is_detected_but_not_seen_within_one_read(url):
    execute_sql(url, "create table counter as select 1 as n")
    dataset = load_dataset(url, query="select n from counter")

    with reuse_query_results():
        before = compute_source_digest(dataset), open_source(url, dataset).get_fingerprint()
        execute_sql(url, "update counter set n = 2")
        assert read_raw(dataset).item() == 1

    assert read_raw(dataset).item() == 2
    assert compute_source_digest(dataset) != before[0]
    assert open_source(url, dataset).get_fingerprint() != before[1]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from absent", "absent"),
        ("selec 1", "syntax error"),
        ("delete from shops returning *", "failed"),
        ("select * from shops where shop = :name", ":name|syntax error"),
        (None, "needs `query`"),
    ],
)
def test_an_invalid_query_gets_one_line_and_changes_nothing(url, query, message):
    with pytest.raises(InputError, match=message) as error:
        read_raw(url, query=query)
    assert "\n" not in str(error.value)
    assert len(read_raw(url, query="select * from shops")) == len(TABLES["shops"])


def test_sqlite_columns_may_mix_types(sqlite_url):
    query = "select 1 as a, 9007199254740993 as b, 1 as c union all select 2.5, 0.5, 'n/a'"
    assert read_raw(sqlite_url, query=query).rows() == [
        (1, "9007199254740993", "1"),
        (2.5, "0.5", "n/a"),
    ]


def test_a_sqlite_path_is_relative_to_the_dataset_file_and_never_created(tmp_path):
    (tmp_path / "a.toml").write_text('source = "sqlite:///absent.db"\nquery = "select 1"')
    with pytest.raises(InputError, match=f"Cannot open .*{tmp_path}/absent.db"):
        read_raw(tmp_path / "a.toml")
    assert not (tmp_path / "absent.db").exists()


def test_postgresql_types(postgresql_url):
    execute_sql(postgresql_url, "create type state as enum ('ok')")
    expected = {
        "12.340::numeric(9, 3)": 12.34,
        "4111111111111111111::numeric": "4111111111111111111",
        "0.1::real": 0.1,
        "12.5::money": 12.5,
        "'10.0.0.1'::inet": "10.0.0.1",
        f"'{'0' * 31}a'::uuid": "00000000-0000-0000-0000-00000000000a",
        "'{\"a\": 1}'::jsonb": '{"a": 1}',
        "'ok'::state": "ok",
        "'US'::char(4)": "US",
        "array[1, 2]": "[1,2]",
        "interval '1 hour'": 3600,
        "'infinity'::timestamp": None,
        "'2026-01-01 09:00+09'::timestamptz": datetime(2026, 1, 1, tzinfo=UTC),
        "'50%'": "50%",
    }
    rows = read_raw(postgresql_url, query=f"select {', '.join(expected)}")
    assert dict(zip(expected, rows.row(0), strict=True)) == expected


@pytest.mark.parametrize(
    ("query", "error_type"),
    [
        ("select shop::int from shops", InputError),
        ("select pg_terminate_backend(pg_backend_pid())", TransientError),
        ("select n, 1 / (200000 - n) from generate_series(1, 300000) as n", InputError),
        ("select nextval('ticket')", InputError),
    ],
)
def test_a_failure_while_reading_quotes_no_row(postgresql_url, query, error_type):
    execute_sql(postgresql_url, "create sequence if not exists ticket")
    with pytest.raises(error_type) as error:
        read_raw(postgresql_url, query=query)
    assert "shop-" not in str(error.value)


def test_the_password_is_not_stored_and_comes_from_the_driver(
    postgresql_url, tmp_path, monkeypatch
):
    password = sqlalchemy.make_url(postgresql_url).password
    url = f"{postgresql_url}?sslmode=disable&password={password}"
    dataset = load_dataset(url, **ROLES | QUERIES)
    stored = dataset.model_dump_json()
    saved = DatasetConfig.model_validate_json(stored)
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(password_file := tmp_path / "pgpass"))

    assert password not in stored + repr(dataset) and "sslmode=disable" in saved.source
    with pytest.raises(InputError, match="PGPASSWORD"):
        read_table(saved)
    with monkeypatch.context() as patch:
        patch.setenv("PGPASSWORD", password)
        assert read_table(saved).digest == compute_source_digest(dataset)
    password_file.write_text(f"*:*:*:me:{password}\n")
    password_file.chmod(0o600)
    assert len(read_raw(saved)) == len(PAYMENTS)


@pytest.mark.parametrize(
    ("location", "error_type"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/warehouse", InputError),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/warehouse", InputError),
        ("postgresql://me:hunter2/127.0.0.1/warehouse", InputError),
        ("postgresql+asyncpg://me:hunter2@127.0.0.1:{closed_port}/warehouse", TransientError),
        ("absent+driver://me:hunter2@127.0.0.1:{closed_port}/warehouse", InputError),
    ],
)
def test_a_connection_failure_hides_the_password(postgresql_url, location, error_type):
    port, (closed_port,) = sqlalchemy.make_url(postgresql_url).port, find_free_ports(1)
    with pytest.raises(error_type) as error:
        read_raw(location.format(port=port, closed_port=closed_port), query="select 1")
    assert "hunter2" not in str(error.value)
