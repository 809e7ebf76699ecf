"""Models saved in each released format still load and score the same.

`python -m tests.core.test_saved_models` writes the current format's, if they are not there yet.
"""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.models.catalog import FAMILIES
from fraud_core.score import Scorer
from fraud_core.utils.manifest import FORMAT_VERSION
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = pytest.mark.integration

ARCHIVES = Path(__file__).parents[1] / "saved_models"
BASE = "./base"


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def saved(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    with zipfile.ZipFile(ARCHIVES / f"format-{request.param}.zip") as archive:
        archive.extractall(directory)
    return directory


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_scores_as_it_did(saved, family, monkeypatch):
    monkeypatch.chdir(saved)
    monkeypatch.setenv("FRAUDFLOW_SYSTEM_ONE_BASE", BASE)
    rows, expected = pl.read_parquet("rows.parquet"), pl.read_parquet("scores.parquet")
    # The ensemble holds every other family.
    directory = Path("ensemble") if family == "ensemble" else Path("ensemble", "parents", family)
    scores = Scorer.load(directory, history=rows).score(rows[expected["row"]], reasons=False)
    # Other processors round float32 sums differently.
    np.testing.assert_allclose(scores["fraud_probability"], expected[family], atol=1e-5, rtol=0)


def write_archive(archive):
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        os.environ |= {
            "FRAUDFLOW_HOME": f"{temporary_directory}/home",
            "FRAUDFLOW_SYSTEM_ONE_BASE": BASE,
        }
        write_tiny_checkpoint(Path(BASE))
        rows = generate_payments(1500)
        prepared = prepare_frame(rows, Path(temporary_directory, "work"), **ROLES)
        trained = train_models_locally(
            prepared, Path(temporary_directory, "work"), ["all"], xgboost={"n_seeds": 1}
        )
        test = prepared.split.test
        scores = {name: model.probabilities[test] for name, model in trained.items()}
        shutil.copytree(trained["ensemble"].bundle_folder, "out/ensemble")
        shutil.copytree(BASE, "out/base")
        rows.write_parquet("out/rows.parquet")
        scores["row"] = prepared.frame["_row"].gather(test)
        pl.DataFrame(scores).write_parquet("out/scores.parquet")
        shutil.make_archive(archive.with_suffix(""), "zip", "out")


if __name__ == "__main__":
    if not (current := ARCHIVES / f"format-{FORMAT_VERSION}.zip").exists():
        write_archive(current)
