"""A model with lookups, derived columns and a filter scores raw rows as its benchmark did."""

import shutil

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import ROW
from fraud_core.errors import InputError
from fraud_core.score import Scorer, lookups, score_file
from fraud_core.score.frames import to_frame
from fraud_core.score.record_parser import RecordParser
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

TABLE = generate_payments().with_columns(
    status=pl.Series(np.where(np.arange(2500) % 9, "approved", "declined"))
)
SHOPS = pl.DataFrame(
    {
        "shop": [f"shop-{index % 28}" for index in range(56)],
        "valid_from": ["2025-12-01 08:00"] * 28 + ["2026-02-22 08:00"] * 28,
        "rate": np.random.default_rng(0).uniform(0.5, 2, 56).round(3),
        "chain": [f"chain-{index % 5}" for index in range(56)],
    }
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enriched")
    SHOPS.write_csv(directory / "shops.csv")
    aggregate = {"name": "declines", "function": "count", "by": "card", "window": "7d"}
    options = {
        "lookups": [{"source": directory / "shops.csv", "on": "shop", "time": "valid_from"}],
        "derived": {"converted": "amount * coalesce(rate, 1) / 7", "is_web": "channel = 'web'"},
        "aggregates": [aggregate | {"where": "status = 'declined'"}],
        "amount": "converted",
        "entities": ("card", "chain"),
        "declined": "status",
        "ignore": ("amount", "channel", "valid_from"),
        "core_features_only": True,
    }
    prepared = prepare_frame(TABLE, directory, **ROLES | options)
    trained = train_models_locally(prepared, directory / "store", ["logistic"])["logistic"]
    rows = TABLE[prepared.frame[ROW].gather(prepared.split.test)].drop("fraud", "status")
    return directory, trained, rows, trained.probabilities[prepared.split.test]


def score_rows(scorer, rows):
    return scorer.score(rows, reasons=False)["fraud_probability"].to_numpy()


def test_raw_rows_score_as_in_the_benchmark(run, tmp_path):
    _, trained, rows, expected = run
    scorer = Scorer.load(trained.bundle_folder)
    rows.with_columns(rate=99, converted=pl.lit("ignored")).write_csv(tmp_path / "rows.csv")

    score_file(scorer, tmp_path / "rows.csv", tmp_path / "scores.parquet", reasons=False)

    from_file = pl.read_parquet(tmp_path / "scores.parquet")["fraud_probability"]
    for scores in (score_rows(scorer, rows), score_rows(scorer, rows.to_pandas()), from_file):
        np.testing.assert_allclose(scores, expected, rtol=1e-6)
    required = {"paid_at", "card", "shop", "amount", "channel", "distance"}
    assert set(scorer.parser.required_columns) == required


def test_one_event_is_parsed_as_in_a_frame_and_reads_no_file(run, monkeypatch):
    parser = Scorer.load(run[1].bundle_folder).parser
    records, rows = RecordParser(parser), TABLE[::60].with_columns(pl.col("paid_at").cast(str))
    monkeypatch.setattr(lookups, "read_lookup", None)

    for frame in (rows, rows.drop("fraud", "status")):
        expected = parser.parse_frame(to_frame(frame, parser.schema))[parser.history_columns]
        with monkeypatch.context() as patch:
            patch.setattr(parser, "parse_frame", None)
            parsed = [records.parse_record(event) for event in frame.to_dicts()]
        assert [
            {n: record[n] for n in expected.columns} for record in parsed
        ] == expected.to_dicts()


def test_a_moved_lookup_is_reloaded_when_it_changes_and_kept_when_invalid(
    run, tmp_path, monkeypatch, caplog
):
    directory, trained, rows, _ = run
    event = rows.filter(shop="shop-3").with_columns(pl.col("paid_at").cast(str)).row(0, named=True)
    monkeypatch.setenv("FRAUDFLOW_LOOKUPS", str(tmp_path))
    monkeypatch.setattr(lookups, "LOCAL_RECHECK_SECONDS", 0)
    monkeypatch.setattr(lookups, "RELOAD_TIMEOUT_SECONDS", 60)
    with pytest.raises(InputError, match=r"lookups\[0\].*shops\.csv.*FRAUDFLOW_LOOKUPS"):
        Scorer.load(trained.bundle_folder).score(event)
    shutil.copy(directory / "shops.csv", tmp_path)
    scorer = Scorer.load(trained.bundle_folder)
    records, version = RecordParser(scorer.parser), scorer.history_source.get_version()
    assert records.parse_record(event)["rate"] != 100

    SHOPS.with_columns(rate=100).write_csv(tmp_path / "shops.csv")
    assert records.parse_record(event)["rate"] == scorer.parse_rows(event)["rate"][0] == 100
    assert scorer.history_source.get_version() != version

    SHOPS.drop("rate").write_csv(tmp_path / "shops.csv")
    assert records.parse_record(event)["rate"] == 100 and "not reloaded" in caplog.text
