"""Rows get their file's scores in any container, or are refused."""

import io
import json
import logging
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from polars.testing import assert_frame_equal

from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.data.schema import Schema
from fraud_core.errors import InputError
from fraud_core.models.bundle import ModelBundle
from fraud_core.score import (
    PROBABILITY,
    Scorer,
    history_loader,
    history_source,
    score_file,
    spool,
)
from fraud_core.score.frames import to_frame
from tests.support.payments import (
    FIRST_CARD,
    ROLES,
    generate_payments,
    prepare_frame,
    train_models_locally,
)

# Zero-padded codes, the category NA and a time in two columns, all as text.
TABLE = generate_payments().select(
    pl.exclude("paid_at", "card", "channel"),
    Date=pl.col("paid_at").dt.strftime("%d/%m/%Y"),
    Time=pl.col("paid_at").dt.strftime("%T"),
    card=(pl.col("card") - FIRST_CARD).cast(pl.String).str.zfill(8),
    region=pl.col("channel").replace({"web": "NA"}),
    entry=pl.when(pl.col("payment") % 3 <= pl.col("fraud"))
    .then(pl.lit("051"))
    .otherwise(pl.lit("901")),
)
ROWS = TABLE.tail(40).drop("fraud")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    prepared = prepare_frame(TABLE, directory, **ROLES | {"time": ["Date", "Time"]})
    trained = train_models_locally(prepared, directory / "store", ["logistic"])["logistic"]
    return ModelBundle.load(trained.bundle_folder)


@pytest.fixture(scope="module")
def scorer(bundle):
    return Scorer(bundle)


@pytest.fixture(scope="module")
def expected(scorer):
    return scorer.score(ROWS)


def read_with_pandas(rows, **options):
    return pd.read_csv(io.StringIO(rows.write_csv()), **options)


def score_as_file(scorer, text, directory):
    (directory / "in.csv").write_text(text)
    score_file(scorer, directory / "in.csv", directory / "out.parquet")
    return pl.read_parquet(directory / "out.parquet")[PROBABILITY].to_list()


CONTAINERS = {
    "read_csv": read_with_pandas,
    "time as index": lambda rows: rows.to_pandas().set_index(["Date", "Time"]),
    "equal duplicates": lambda rows: rows.to_pandas()[[*rows.columns, "amount"]],
    "lazy": pl.DataFrame.lazy,
    "arrow": pl.DataFrame.to_arrow,
    "columns": lambda rows: rows.to_dict(as_series=False) | {"batch": 1},
    "pandas dict": lambda rows: rows.to_pandas().to_dict(),
    "records": pl.DataFrame.to_dicts,
    "struct": pl.DataFrame.to_struct,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_scores(scorer, expected, container):
    assert_frame_equal(scorer.score(CONTAINERS[container](ROWS)), expected)


@pytest.mark.parametrize("items", [[], ["a", "b", "c"]])
def test_a_dict_or_series_is_one_row_whatever_its_extra_fields(scorer, expected, items):
    row = ROWS.row(0, named=True) | {"items": items}
    for container in (row, pd.Series(row)):
        assert_frame_equal(scorer.score(container), expected.head(1))


@pytest.mark.parametrize(
    "rows", [None, "rows.csv", [[1, 2]], np.zeros((2, 2)), {"amount": [1], "card": []}]
)
def test_other_inputs_raise_input_error(scorer, rows):
    with pytest.raises(InputError, match=r"cannot be read from|differ in length"):
        scorer.score(rows)


def test_differing_duplicate_columns_are_refused(scorer):
    rows = ROWS.to_pandas()
    with pytest.raises(InputError, match="Several columns are named 'amount'"):
        scorer.score(pd.concat([rows, rows[["amount"]] * 2], axis=1))


def test_nested_and_mixed_python_values_convert_as_their_file_does():
    rows = pl.DataFrame({"rules": [["a"], []], "device": [{"os": "ios"}, None]})
    schema = Schema(
        column_types={"rules": "category", "device": "category", "x": "number"}, formats={}
    )
    frame = to_frame(rows.to_pandas().assign(x=[1.234, "1,5"]), schema)
    assert frame.row(0) == ("['a']", "{'os': 'ios'}", "1.2340")


@pytest.mark.parametrize("zone", ["+05:30", "GMT+02:00"])
def test_an_arrow_time_may_have_any_utc_offset(zone, tmp_path):
    table = pa.table({"at": pa.array([86_400], pa.timestamp("s", zone))})
    expected = datetime(1970, 1, 2, tzinfo=UTC)
    assert to_frame(table, Schema(column_types={"at": "date"}, formats={})).item() == expected
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    assert read_raw(path, load_dataset(path)).item() == expected


def test_nan_is_refused_where_training_has_both_blanks_and_na(bundle):
    both = bundle.schema.get_format("region").replace(na_values=("", "NA"))
    scorer = Scorer(replace(bundle, schema=bundle.schema.replace_formats({"region": both})))
    with pytest.raises(InputError, match=r"'region'.*keep_default_na=False"):
        scorer.score(read_with_pandas(ROWS))
    as_text = read_with_pandas(ROWS, dtype=str, keep_default_na=False)
    assert_frame_equal(scorer.score(as_text), scorer.score(ROWS))


def convert_to_format_1(bundle):
    saved = {"kinds": json.loads(bundle.schema.model_dump_json())["kinds"], "date_order": "dmy"}
    schema = Schema.model_validate(saved).model_copy(update={"time_columns": ("Date", "Time")})
    return replace(bundle, schema=schema)


def test_a_format_1_model_restores_zeros_from_its_source_or_refuses(bundle, expected):
    legacy, other = convert_to_format_1(bundle), ROWS.with_columns(region=pl.lit("till"))
    assert_frame_equal(Scorer(legacy).score(ROWS), expected)
    assert_frame_equal(Scorer(legacy).score(read_with_pandas(other)), Scorer(bundle).score(other))
    with pytest.raises(InputError, match=r"'region'.*keep_default_na=False"):
        Scorer(legacy).score(read_with_pandas(ROWS))
    moved = replace(legacy, dataset=legacy.dataset.model_copy(update={"source": "/gone.csv"}))
    with pytest.raises(InputError, match=r"leading zeros.*'entry'"):
        Scorer(moved, no_history=True).score(read_with_pandas(other))


@pytest.mark.parametrize("keys", [{"no_histroy": True}, {"decimal": ";"}, {"skip_rows": -1}])
def test_an_unknown_or_invalid_option_is_an_error(bundle, keys):
    with pytest.raises(InputError, match=f"`{next(iter(keys))}`"):
        Scorer(bundle, **keys)


@pytest.mark.parametrize("values_per_batch", [800, 2_000_000])
def test_a_file_is_decided_once_whatever_the_batch_size(
    scorer, tmp_path, monkeypatch, values_per_batch
):
    monkeypatch.setattr(spool, "VALUES_PER_BATCH", values_per_batch)
    day = pl.col("Date").str.to_date("%d/%m/%Y")
    # Only the last rows prove that the month comes first.
    rows = pl.concat([TABLE.filter(day == datetime(2026, 2, n)).head(30) for n in (3, 13)])
    text = rows.with_columns(day.dt.strftime("%m/%d/%Y")).write_csv()
    assert score_as_file(scorer, text, tmp_path) == scorer.score(rows)[PROBABILITY].to_list()


def test_skip_keys_of_training_drop_no_row_and_stated_ones_apply(bundle, expected, tmp_path):
    dataset = bundle.dataset.model_copy(update={"skip_rows": 2, "skip_footer": 2})
    trained_with_keys, text = replace(bundle, dataset=dataset), ROWS.write_csv()
    TABLE.write_csv(tmp_path / "history.csv")
    scorer = Scorer(trained_with_keys, tmp_path / "history.csv")
    assert score_as_file(scorer, text, tmp_path) == expected[PROBABILITY].to_list()
    assert len(scorer.get_history()) == len(TABLE)
    stated = Scorer(trained_with_keys, TABLE, skip_footer=1)
    assert len(score_as_file(stated, text, tmp_path)) == len(ROWS) - 1


def test_files_to_score_may_differ_in_dtypes_and_unused_columns(scorer, expected, tmp_path):
    (tmp_path / "today").mkdir()
    ROWS.head(20).write_csv(tmp_path / "today" / "a.csv")
    extra = {name: pl.lit(timedelta(1)) for name in "uvwxyz"}
    later = ROWS.tail(20).with_columns(pl.col("card").cast(pl.Decimal(38, 10)), **extra)
    later.write_parquet(tmp_path / "today" / "b.parquet")
    score_file(scorer, tmp_path / "today", tmp_path / "out.parquet")
    written = pl.read_parquet(tmp_path / "out.parquet")
    assert_frame_equal(written[expected.columns], expected)
    assert written["u"].null_count() == 20


def test_a_reload_blocks_no_request_and_its_failure_is_logged(
    bundle, expected, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(history_loader, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(history_loader, "RELOAD_TIMEOUT_SECONDS", 0)
    TABLE.write_parquet(source := tmp_path / "history.parquet")
    scorer, read_files = Scorer(bundle, source), history_source.read_raw_files
    scorer.score(ROWS)
    download = threading.Event()

    def read_after_download(*arguments):
        assert download.wait(60)
        return read_files(*arguments)

    monkeypatch.setattr(history_source, "read_raw_files", read_after_download)
    source.write_bytes(b"half written")
    for _ in range(2):
        assert_frame_equal(scorer.score(ROWS), expected)
    assert not caplog.records
    with caplog.at_level(logging.WARNING):
        download.set()
        scorer._loader.wait_for_reload(60)
    assert "not reloaded" in caplog.text and "history.parquet" in caplog.text
