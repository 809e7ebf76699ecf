"""FDB's sets, on small files made from their headers, and on the real ones at hand."""

import gzip
from datetime import datetime, timedelta
from pathlib import Path

import kagglehub
import numpy as np
import pandas as pd
import polars as pl
import pytest
from kagglehub.exceptions import UnauthenticatedError
from requests.exceptions import ChunkedEncodingError

from fraud_core.data.column_types import ColumnType
from fraud_core.data.describe import load_dataset
from fraud_core.data.sources.fdb import get_published_results, list_local_fdb_datasets
from fraud_core.data.table import read_table
from fraud_core.errors import InputError, TransientError

CCFRAUD = "Time,V1,Amount,Class\n" + "".join(f"{n},0.5,{n}.25,{n % 2}\n" for n in range(10))


@pytest.fixture(autouse=True)
def no_kaggle(monkeypatch):
    def reject_download(handle, path=None, *, force_download=False, output_dir=None):
        raise UnauthenticatedError

    monkeypatch.setattr(kagglehub, "dataset_download", reject_download)
    monkeypatch.setattr(kagglehub, "competition_download", reject_download)


@pytest.fixture
def write_fdb_file(tmp_path, monkeypatch):
    """Save columns as one of a set's files, where FRAUDFLOW_DATA points."""
    monkeypatch.setenv("FRAUDFLOW_DATA", str(tmp_path))

    def write_fdb_file(path, columns):
        (tmp_path / "fdb" / path).parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(columns).write_csv(tmp_path / "fdb" / path)

    return write_fdb_file


def read_dataset(key):
    return read_table(load_dataset(f"fdb:{key}"))


def count_rows(frame):
    parts = (frame.filter(pl.col("is_train") == part) for part in (True, False))
    return [count for part in parts for count in (len(part), part["_label"].sum())]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("ccfraud", [227_845, 417, 56_962, 75]),
        ("fraudecom", [24_151, 2_585, 6_038, 282]),
        ("sparknov", [5_039, 22, 2_145, 11]),
        ("fakejob", [399, 3, 100, 4]),
        ("twitterbot", [40, 10, 10, 3]),
    ],
)
def test_real_files_split_as_fdb_does(shared_data, monkeypatch, key, expected):
    monkeypatch.setenv("FRAUDFLOW_DATA", str(shared_data))
    table = read_dataset(key)
    assert count_rows(table.frame) == expected
    is_whole = key == "ccfraud"
    assert bool(get_published_results(table.dataset, expected[2])) == is_whole
    assert any("is a sample" in note.text for note in table.diagnostics) != is_whole
    assert table.dataset.name.endswith("-sample") != is_whole
    assert get_published_results(table.dataset, expected[2] - 1) == []


@pytest.mark.parametrize(
    ("key", "file", "n_rows", "in_train", "first_test"),
    [
        ("fakejob", "fake_job_postings.csv", 17_880, [5736, 7106], [9, 14]),
        ("twitterbot", "twitter_human_bots_dataset.csv", 37_438, [20963, 6331], [1, 9]),
        ("vehicleloan", "train.csv", 233_154, [8976, 76007], [0, 5]),
        ("malurl", "malicious_phish.csv", 651_191, [167113, 387680], [5, 37]),
    ],
)
def test_random_splits_begin_as_in_the_fdb_notebook(
    write_fdb_file, key, file, n_rows, in_train, first_test
):
    dataset = load_dataset(f"fdb:{key}")
    roles = filter(None, (dataset.id, dataset.amount, "x"))
    write_fdb_file(f"{key}/{file}", dict.fromkeys(roles, np.arange(n_rows)) | {dataset.label: 0})
    is_train = read_dataset(key).frame["is_train"]
    assert is_train.gather(in_train).all()
    assert (~is_train).arg_true().head(2).to_list() == first_test


def test_sparknov_draws_its_test_rows_as_pandas_does(write_fdb_file):
    rng = np.random.default_rng(0)
    parts = []
    for name, start, n_rows in (("fraudTrain", 1, 500), ("fraudTest", 25, 21_000)):
        # Ties, and days that the shift merges.
        hours = np.sort(rng.integers(0, 240, n_rows)).tolist()
        times = [str(datetime(2020, 6, start) + timedelta(hours=hour)) for hour in hours]
        ids = [f"{name}{n}" for n in range(n_rows)]
        columns = {"trans_date_trans_time": times, "trans_num": ids}
        rest = {"cc_num": 4 * 10**18 + 1, "merchant": "fraud_A", "amt": 1.5, "is_fraud": 0}
        write_fdb_file(f"sparknov/{name}.csv", {"": 0} | columns | rest | {"unix_time": 1})
        parts.append(pd.DataFrame(columns))
    stack = pd.concat(parts, ignore_index=True)
    shifted = pd.to_datetime(stack["trans_date_trans_time"]) + pd.DateOffset(months=20)
    stack["text"] = shifted.dt.strftime("%Y-%m-%dT%H:%M:%SZ").astype(object)
    stack = stack.sort_values("text")
    drawn = stack[stack.index >= 500].sample(20_000, random_state=1)

    table = read_dataset("sparknov")
    assert set(table.frame.filter(~pl.col("is_train"))["trans_num"]) == set(drawn["trans_num"])
    assert table.frame["is_train"].null_count() == 1000
    assert table.frame["cc_num"][0] == "4000000000000000001"
    assert list(table.candidate_columns) == ["merchant", "amt"]


def test_ieeecis_joins_identities_and_builds_its_customer(write_fdb_file):
    ids = np.arange(2_987_000, 2_987_020)
    transactions = {"TransactionID": ids, "isFraud": ids % 2, "TransactionDT": 86_400 + ids % 100}
    transactions |= {"TransactionAmt": 9.5, "card1": 13926, "addr1": [315.0, None] * 10, "D1": 14.0}
    write_fdb_file("ieeecis/train_transaction.csv", transactions | {"V1": 1.0, "V62": 2.0})
    write_fdb_file(
        "ieeecis/train_identity.csv",
        {"TransactionID": ids[[3]], "DeviceType": "mobile", "id_03": 0},
    )
    table = read_dataset("ieeecis")
    assert table.frame["customer"].head(2).to_list() == ["13926.0_315.0_-13.0", "13926.0_nan_-13.0"]
    assert table.frame["DeviceType"].is_not_null().arg_true().to_list() == [3]
    assert table.frame["is_train"].to_list() == [True] * 19 + [False]
    assert list(table.candidate_columns) == [
        "TransactionAmt",
        "card1",
        "addr1",
        "V62",
        "DeviceType",
    ]


def test_ipblock_joins_its_test_labels_and_drops_what_fdb_made_up(write_fdb_file):
    made_up = {"EVENT_TIMESTAMP": "2022-01-01T00:00:00Z", "ENTITY_ID": "e", "dummy_cat": "d"}
    train = {"ip": ["1.1.1.1", "2.2.2.2"], "EVENT_LABEL": [0, 1], "EVENT_ID": ["a", "b"]}
    write_fdb_file("ipblock/train.csv", train | made_up)
    write_fdb_file(
        "ipblock/test.csv", {"ip": ["3.3.3.3", "4.4.4.4"], "EVENT_ID": ["c", "d"]} | made_up
    )
    write_fdb_file("ipblock/test_labels.csv", {"EVENT_LABEL": [0, 1], "EVENT_ID": ["d", "c"]})
    table = read_dataset("ipblock")
    assert table.frame["_label"].to_list() == [0, 1, 1, 0]
    assert table.frame["is_train"].to_list() == [True, True, False, False]
    assert table.candidate_columns == {"ip": ColumnType.IP} and "_time" not in table.frame


def test_vehicleloan_in_another_spelling(write_fdb_file):
    columns = {"UniqueID": [1, 2], "disbursed_amount": 9, "Date.of.Birth": "01-06-91"}
    columns |= {
        "DisbursalDate": "03-08-18",
        "AVERAGE.ACCT.AGE": "1yrs 4mon",
        "loan_default": [0, 1],
    }
    write_fdb_file("vehicleloan/train.csv", columns)
    row = read_dataset("vehicleloan").frame.row(0, named=True)
    assert (row["AVERAGE.ACCT.AGE"], f"{row['Date.of.Birth']:%F}") == (16, "1991-06-01")
    assert "DisbursalDate" not in row


def test_malurl_has_three_kinds_of_fraud(write_fdb_file):
    types = ["benign", "phishing", "malware", "defacement"]
    write_fdb_file(
        "malurl/malicious_phish.csv", {"url": [f"{t}.example/a" for t in types], "type": types}
    )
    assert read_dataset("malurl").frame["_label"].to_list() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("ccfraud", r"creditcard\.csv.*kaggle\.com/datasets/mlg-ulb/creditcardfraud"),
        ("ieeecis", r"train_transaction\.csv.*competitions/ieee-fraud-detection.*join"),
        ("ipblock", r"train\.csv.*20220607\.zip"),
    ],
)
def test_a_missing_file_error_names_its_origin_and_directory(
    write_fdb_file, tmp_path, key, message
):
    with pytest.raises(InputError, match=message) as error:
        read_dataset(key)
    assert str(tmp_path / "fdb" / key) in str(error.value)


def test_a_dataset_is_downloaded_once_and_then_local(monkeypatch):
    calls = []

    def download_file(handle, path=None, *, force_download=False, output_dir=None):
        calls.append((handle, path))
        Path(output_dir, path).write_text(CCFRAUD)
        return str(Path(output_dir, path))

    monkeypatch.setattr(kagglehub, "dataset_download", download_file)
    assert list_local_fdb_datasets() == []
    assert count_rows(read_dataset("ccfraud").frame) == [8, 4, 2, 1]
    assert calls == [("mlg-ulb/creditcardfraud/versions/3", "creditcard.csv")]
    assert list_local_fdb_datasets() == ["fdb:ccfraud"]


def test_a_file_that_kaggle_or_colab_mounts_is_copied_and_not_moved(tmp_path, monkeypatch):
    mounted_file = tmp_path / "creditcard.csv"
    mounted_file.write_text(CCFRAUD)
    monkeypatch.setattr(kagglehub, "dataset_download", lambda *_, **__: str(mounted_file))

    assert count_rows(read_dataset("ccfraud").frame) == [8, 4, 2, 1]
    assert mounted_file.read_text() == CCFRAUD
    assert list_local_fdb_datasets() == ["fdb:ccfraud"]


def test_a_dropped_download_leaves_no_partial_file(monkeypatch, home):
    def download_half(handle, path=None, *, force_download=False, output_dir=None):
        Path(output_dir, path).write_text(CCFRAUD[:50])
        raise ChunkedEncodingError

    monkeypatch.setattr(kagglehub, "dataset_download", download_half)
    with pytest.raises(TransientError, match="ChunkedEncodingError"):
        read_dataset("ccfraud")
    assert not list(home.rglob("*.csv"))


def test_a_gzipped_file_is_found_before_any_download(write_fdb_file, tmp_path):
    (tmp_path / "fdb/ccfraud").mkdir(parents=True)
    (tmp_path / "fdb/ccfraud/creditcard.csv.gz").write_bytes(gzip.compress(CCFRAUD.encode()))
    table = read_dataset("ccfraud")
    assert table.diagnostics[0].is_warning and "8 training rows" in table.diagnostics[0].text
