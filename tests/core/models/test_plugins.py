"""The example plug-in, registered by the metadata that installing it would write."""

import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fraud_core.benchmark import benchmark
from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.errors import InputError
from fraud_core.model_checks import check_model
from fraud_core.models.catalog import FAMILIES, ModelSpec, choose_models, create_model
from fraud_core.score import Scorer
from fraud_core.store import ArtifactRef
from fraud_core.train import Job
from tests.support.plain_table import write_plain_table

EXAMPLE = Path(__file__).parents[3] / "examples" / "lightgbm_plugin"
PROJECT = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]


def reset_catalog():
    vars(FAMILIES).clear()
    sys.modules.pop("fraudflow_lightgbm", None)


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install_example(**entry_points):
        site = tmp_path / "site"
        metadata_directory = site / "fraudflow_lightgbm-0.1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        shutil.copy(EXAMPLE / "fraudflow_lightgbm.py", site)
        metadata = f"Name: {PROJECT['name']}\nVersion: {PROJECT['version']}\n"
        (metadata_directory / "METADATA").write_text(metadata)
        ((group, entries),) = PROJECT["entry-points"].items()
        lines = [f"{name} = {value}" for name, value in (entries | entry_points).items()]
        (metadata_directory / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        reset_catalog()
        return site

    yield install_example
    reset_catalog()


def test_the_example_meets_the_contract(install_plugin):
    install_plugin()
    check_model(FAMILIES["lightgbm"].import_class())


@pytest.mark.integration
def test_a_plugin_is_benchmarked_blended_and_required_for_scoring(install_plugin, tmp_path):
    site = install_plugin()
    table = write_plain_table(tmp_path / "rows.csv")
    dataset = load_dataset(table, label="fraud", model_settings={"lightgbm": {"num_leaves": 4}})
    comparison = benchmark(dataset, ["ensemble", "lightgbm", "logistic"])
    assert list(comparison.models) == ["logistic", "lightgbm", "ensemble"]
    assert comparison.models["lightgbm"].settings["num_leaves"] == 4

    ensemble = comparison.models["ensemble"]
    assert "weight_of_lightgbm" in ensemble.facts
    rows = read_raw(dataset.source, dataset)[comparison.test_set.frame["_row"]]
    scores = Scorer.load(ensemble.bundle_folder).score(rows)
    np.testing.assert_allclose(scores["fraud_probability"], comparison.results["ensemble"].scores)

    shutil.rmtree(site)
    reset_catalog()
    with pytest.raises(InputError, match=r"'lightgbm'.*pip install fraudflow-lightgbm==0\.1\.0"):
        Scorer.load(ensemble.bundle_folder)


def test_editing_a_plugin_changes_the_cache_key(install_plugin):
    source = install_plugin() / "fraudflow_lightgbm.py"
    prepared = ArtifactRef(url="prepared", sha256="0")
    job = Job(model=ModelSpec.parse("lightgbm"), prepared=prepared, store="store")
    original_key = job.key
    source.write_text(source.read_text().replace("default=200", "default=300"))
    assert job.key != original_key


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("no_such_package.module:Model", "cannot be imported"),
        ("fraudflow_lightgbm:Missing", "cannot be imported"),
        ("fraudflow_lightgbm:build_matrix", "must be a subclass of `Model`"),
    ],
)
def test_a_broken_plugin_fails_only_when_it_is_used(install_plugin, location, message):
    install_plugin(broken=location)
    assert [spec.name for spec in choose_models(["all"])][-3:] == ["broken", "lightgbm", "ensemble"]
    with pytest.raises(InputError, match=f"'broken' of fraudflow-lightgbm==0.1.0.*{message}"):
        create_model(ModelSpec.parse("broken"), {})


def test_a_plugin_cannot_replace_a_built_in_family(install_plugin, caplog):
    install_plugin(xgboost="fraudflow_lightgbm:LightGBM")
    assert dict(FAMILIES)["xgboost"].plugin is None
    assert "'xgboost' of fraudflow-lightgbm==0.1.0 is ignored" in caplog.text
