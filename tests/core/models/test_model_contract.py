"""Every family in the catalog passes `check_model`."""

import pytest

from fraud_core.model_checks import check_model
from fraud_core.models.catalog import FAMILIES
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("name", FAMILIES)]

SHORT_TRAINING = {"min_steps": 50, "max_steps": 50, "learning_rate": 0.01}
SETTINGS = {
    "gru": SHORT_TRAINING,
    "tab_transformer": SHORT_TRAINING,
    "ft_transformer": SHORT_TRAINING,
    # With `keep_only_gains`, System One would find no gain here and save no adapter to check.
    "system_one": {"keep_only_gains": False, "sample_tokens": 4_000, "gate_tokens": 40_000},
}


def test_the_catalog_lists_the_presets_of_the_class(name):
    assert set(FAMILIES[name].import_class().presets) == set(FAMILIES[name].list_presets())


def test_the_family_meets_the_contract(name, tmp_path, monkeypatch):
    family = FAMILIES[name]
    if family.has_pretrained_base:
        monkeypatch.setenv("FRAUDFLOW_SYSTEM_ONE_BASE", str(write_tiny_checkpoint(tmp_path)))
    parents = ("logistic", "xgboost") if family.blends_all else family.parents
    check_model(family.import_class(), SETTINGS.get(name), parents)
