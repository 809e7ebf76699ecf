"""A source resolves to every file that may hold rows, locally and over HTTP."""

import asyncio
import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.data.sources import remote
from fraud_core.data.sources.discovery import (
    compute_file_digest,
    get_file_fingerprint,
    get_partition_columns,
    list_files,
)
from fraud_core.errors import FraudflowError, InputError, TransientError
from tests.support.saved_tables import write_file

TEXT = "id,amount\n1,2.5\n"

pytestmark = pytest.mark.integration


def create_files(directory, *names):
    for name in names:
        write_file(directory, TEXT, name)


def find_files(source, **keys):
    dataset = load_dataset(source, **keys)
    return list_files(dataset.source, dataset)


def find_names(source, **keys):
    return [file.name for file in find_files(source, **keys)]


def read_source(source):
    dataset = load_dataset(source)
    return read_raw(dataset.source, dataset)


def test_a_directory_gives_every_file_that_may_hold_rows(tmp_path):
    parts = ["000000_0", "1.csv", "2.txt", "3.jsonl.gz", "4.dat", "5.csv.001", "_day=1/6.csv"]
    others = ["README", "notes.txt", "a.toml", "manifest.json", "_SUCCESS", "_temporary/0/a.csv"]
    create_files(tmp_path / "table", *parts, *others, ".1.csv.crc", "~$a.xlsx")
    write_file(tmp_path / "table", "10:00:00,123 INFO Export started\n", "export.log")
    create_files(tmp_path / "elsewhere", "7.csv")
    (tmp_path / "table/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "table/loop").symlink_to(tmp_path / "table")
    assert find_names(tmp_path / "table") == [*parts[:-1], "6.csv", "7.csv"]
    assert find_names(tmp_path / "table/*") == [*parts[:-1], "6.csv"]
    assert find_names(tmp_path / "table/**/*.csv")[:2] == ["1.csv", "6.csv"]


@pytest.mark.parametrize(
    "name", ["2.csv.bak", "2.csv.part", "2.orc", "2.log", "_2.csv", "_old/2.csv"]
)
def test_a_file_that_may_not_be_a_part_is_refused(tmp_path, name):
    write_file(tmp_path, TEXT, "1.csv")
    write_file(tmp_path, "id,amount,fraud\n2,1.5,0\n", name)
    with pytest.raises(InputError, match=f"{name} may hold rows"):
        find_files(tmp_path)
    assert find_names(tmp_path / "1*.csv") == ["1.csv"]


def test_short_documents_beside_a_table_are_not_parts(tmp_path):
    create_files(tmp_path, "1.csv", "2.txt")
    write_file(tmp_path, "id: the payment\namount: gross, in USD\nfraud: 0 or 1\n", "columns.txt")
    write_file(tmp_path, '{\n "job": 12,\n "rows": 1\n}\n', "job.json")
    write_file(tmp_path, "1\n", "1.csv.ctl")
    write_file(tmp_path, '[\n {\n  "id": 1,\n  "amount": 2.5\n }\n]\n', "3.json")
    assert find_names(tmp_path) == ["1.csv", "2.txt", "3.json"]


def test_reports_inside_the_directory_are_not_parts(tmp_path):
    create_files(tmp_path, "1.csv", "disputes/a.csv")
    for reports in ("disputes", "disputes/*.csv", "disputes/a.csv"):
        assert find_names(tmp_path, reports=tmp_path / reports) == ["1.csv"]


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
@pytest.mark.parametrize("source", ["", "*", "t", "t/data/day=1", "t/**/*.parquet", "*/data/day=*"])
def test_a_table_with_a_transaction_log_is_refused_by_name(tmp_path, marker, name, source):
    create_files(tmp_path / "t", marker, "data/day=1/a.parquet")
    with pytest.raises(InputError, match=name):
        find_files(tmp_path / source)


def test_partition_values_come_from_directories_that_the_source_does_not_state(tmp_path):
    create_files(
        tmp_path, "run=1/day=1/k=a%3Db/a.csv", "run=1/day=10/k=__HIVE_DEFAULT_PARTITION__/a.csv"
    )
    source = str(tmp_path / "run=1/day=1*")
    columns = [get_partition_columns(file, source) for file in find_files(source)]
    assert columns == [{"day": "1", "k": "a=b"}, {"day": "10", "k": ""}]


def test_the_fingerprint_of_a_local_file_follows_its_size_and_time(tmp_path):
    (file,) = find_files(write_file(tmp_path, TEXT))
    before = get_file_fingerprint(file)
    assert get_file_fingerprint(file) == before
    os.utime(file.path, (1, 1))
    assert get_file_fingerprint(file) != before


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        is_redirect = self.path == "/redirect.csv"
        self.send_response(302 if is_redirect else self.server.status)
        headers = {"Location": "/a%7E.csv?sig=%2F"} if is_redirect else self.server.headers
        for name, value in ({"Content-Length": len(self.server.body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "_copies", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.headers, server.status, server.body = [], {}, 200, TEXT.encode()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_downloads(server):
    return [path for method, path in server.requests if method == "GET"]


def test_a_signed_url_is_sent_byte_for_byte(server):
    target = "/a%2Fb/../c%7E.csv?sig=a%2Fb%3D%3d+c&t=10%3A00::x&k=[1]"
    for path in (target, "/redirect.csv", "/my file é.csv"):
        assert read_source(server.url + path).rows() == [("1", "2.5")]
    assert list_downloads(server) == [
        *(target, "/redirect.csv", "/a%7E.csv?sig=%2F", "/my%20file%20%C3%A9.csv")
    ]


def test_proxy_variables_are_honoured(server, monkeypatch):
    # The server is its own proxy: only a proxied request has the whole URL as its target.
    monkeypatch.setenv("HTTP_PROXY", server.url)
    read_source(f"{server.url}/a.csv")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    read_source(f"{server.url}/a.csv")
    assert list_downloads(server) == [f"{server.url}/a.csv", "/a.csv"]


def test_only_an_idle_connection_times_out(server):
    (file,) = find_files(f"{server.url}/a.csv")
    future = asyncio.run_coroutine_threadsafe(file.filesystem.set_session(), file.filesystem.loop)
    timeout = future.result().timeout
    assert (timeout.total, timeout.sock_read) == (None, remote.READ_TIMEOUT_SECONDS)


def test_an_unchanged_file_is_downloaded_once(server):
    server.headers = {"ETag": '"1"'}
    (file,) = find_files(url := f"{server.url}/a.csv")
    before = get_file_fingerprint(file)
    assert list_downloads(server) == []
    assert compute_file_digest(file) == compute_file_digest(file)
    assert read_source(url).rows() == [("1", "2.5")]
    assert len(list_downloads(server)) == 1

    server.headers, server.body = {"ETag": '"2"'}, b"id,amount\n1,3.5\n"
    assert get_file_fingerprint(file) != before
    assert read_source(url).rows() == [("1", "3.5")]


def test_a_file_without_a_version_is_never_stale(server):
    (file,) = find_files(url := f"{server.url}/a.csv")
    before = get_file_fingerprint(file)
    assert read_source(url).rows() == [("1", "2.5")]
    assert len(list_downloads(server)) == 1
    server.body = b"id,amount\n1,3.5\n"
    assert read_source(url).rows() == [("1", "3.5")]
    assert get_file_fingerprint(file) != before


def test_an_expired_copy_is_deleted(server, monkeypatch):
    (file,) = find_files(f"{server.url}/a.csv")
    with file.ensure_local(is_last_use=False) as local:
        assert Path(local.path).parent.stat().st_mode & 0o077 == 0
    monkeypatch.setattr(remote, "_COPY_LIFETIME_SECONDS", -1)
    remote.get_file_version(file.filesystem, file.path)
    assert not local.filesystem.exists(local.path)


def test_transport_compression_and_failures(server):
    server.headers, server.body = {"Content-Encoding": "gzip"}, gzip.compress(TEXT.encode())
    assert read_source(f"{server.url}/a.csv.gz").rows() == [("1", "2.5")]
    server.headers, server.body = {"Content-Length": 999}, TEXT.encode()
    with pytest.raises(TransientError, match="cannot be fetched"):
        read_source(f"{server.url}/a.csv")
    server.status = 403
    with pytest.raises(InputError, match=r"^a\.csv cannot be fetched \(HTTP 403\)"):
        read_source(f"{server.url}/a.csv?sig=secret")


@pytest.mark.parametrize(
    ("status", "error_type"),
    [(503, TransientError), (429, TransientError), (404, InputError), (403, InputError)],
)
def test_a_failed_download_is_transient_only_if_a_retry_may_succeed(server, status, error_type):
    server.status = status
    with pytest.raises(FraudflowError, match="cannot be fetched") as raised:
        read_source(f"{server.url}/a.csv")
    assert raised.type is error_type


def test_a_refused_connection_is_transient(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(TransientError, match="cannot be fetched"):
        read_source(f"{server.url}/a.csv")
