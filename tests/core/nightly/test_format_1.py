"""A home and a registry that release a51f603 wrote still open, and their runs continue.

The archive has every type of log entry but "adopt", two quarantined dates, a waiting challenger,
the table, and the champion's scores for day 26.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.nightly.status import ModelStatus
from fraud_core.report.nightly import render_history_page
from fraud_core.score import PROBABILITY, Scorer
from fraud_core.score.quarantine import QuarantinedDates
from tests.support.streams import Feed, get_date

ARCHIVE = Path(__file__).parents[2] / "saved_homes" / "format-1.zip"


@pytest.fixture
def feed(tmp_path, monkeypatch):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / "home"))
    return Feed(tmp_path, pl.read_parquet(tmp_path / "rows.parquet"), gate_window="5d")


def test_every_field_of_the_log_is_read(feed):
    lines = feed.log.file.read_text().splitlines()

    assert len(lines) == 13
    for line, entry in zip(lines, feed.log.entries, strict=True):
        assert json.loads(entry.model_dump_json(exclude_unset=True)) == json.loads(line)
    assert (feed.log.champions, feed.log.pending_version) == (["1", "2"], "3")
    assert QuarantinedDates.load_for_dataset(feed.dataset).days == [get_date(19), get_date(21)]
    status = ModelStatus.load("cards", feed.log.runs[-1].created_at)
    assert status.problem is None and "Version 2 is the champion" in render_history_page(status)


def test_the_champion_keeps_its_scores(feed):
    expected = pl.read_parquet(feed.directory / "scores.parquet")
    rows = feed.rows.filter(pl.col("time").dt.date() == get_date(26))

    scores = Scorer.load(feed.registry.get_bundle_directory("2"), history=feed.rows).score(rows)

    np.testing.assert_allclose(scores[PROBABILITY], expected[PROBABILITY], atol=1e-5, rtol=0)


def test_runs_and_commands_continue_the_log(feed):
    before = feed.log.file.read_bytes()
    checksums = {issue.key: issue.checksum for issue in feed.log.open_issues}

    record = feed.run_retraining(28)

    assert record.champion == "2" and record.gate and not record.new_issues
    assert QuarantinedDates.load("cards").days == [get_date(19), get_date(21)]
    assert {issue.key: issue.checksum for issue in record.issues} == checksums != {}
    assert feed.log.file.read_bytes().startswith(before)
    with feed.lock_model() as manager:
        assert manager.promote_version("3").version == feed.registry.get_alias_version("champion")


def test_the_champion_takes_a_threshold_and_keeps_its_scores(feed):
    expected = pl.read_parquet(feed.directory / "scores.parquet")[PROBABILITY]
    rows = feed.rows.filter(pl.col("time").dt.date() == get_date(26))

    with feed.lock_model() as manager:
        version = manager.set_policy({"threshold": 0.4}).version

    scores = Scorer.load(feed.registry.get_bundle_directory(version), history=feed.rows).score(rows)
    np.testing.assert_allclose(scores[PROBABILITY], expected, atol=1e-5, rtol=0)
    assert ((scores["decision"] == "review") == (expected > 0.4)).all()
