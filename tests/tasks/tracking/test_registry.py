"""Retraining on MLflow's own registry, with no server."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tasks.scoring import score_file_with_model
from tasks.tracking.registry import MlflowRegistry
from tasks.tracking.runs import get_mlflow_client
from tests.support.streams import Feed, generate_payments

pytestmark = pytest.mark.integration


@pytest.fixture
def feed(tmp_path):
    feed = Feed(tmp_path, generate_payments(24), max_champion_age="0d")
    feed.registry = MlflowRegistry("cards")
    assert feed.run_retraining(24).promoted
    return feed


def test_a_champion_whose_files_are_corrupt_still_scores(feed, home, tmp_path):
    feed.rows.tail(50).write_parquet(rows := tmp_path / "new.parquet")

    def score_rows():
        scored = score_file_with_model(
            "models:/cards@champion", str(rows), str(tmp_path / "out.parquet")
        )
        return pl.read_parquet(scored.output_path)

    before = score_rows()
    next((home / "mlflow").rglob("*.ubj")).write_bytes(b"altered")

    assert_frame_equal(score_rows(), before)


def test_a_deleted_champion_fails_the_run_and_can_be_rolled_back(feed):
    assert feed.add_version() == "2"
    get_mlflow_client().delete_model_version("cards", "2")

    assert "has lost the champion" in feed.run_retraining(24).reason
    with feed.lock_model() as manager:
        manager.roll_back()

    assert feed.registry.get_alias_version("champion") == "1"
