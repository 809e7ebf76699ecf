import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.errors import InputError
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.catalog import ModelSpec, get_setting_overrides, validate_model_settings
from fraud_core.prepare import prepare
from fraud_core.store import Store
from fraud_core.train import Job, Trained, train
from tests.support.plain_table import write_plain_table


def load_with_tables(directory, tables):
    file = directory / "dataset.toml"
    file.write_text(f'source = "rows.csv"\nlabel = "fraud"\n{tables}')
    return load_dataset(file)


def test_a_preset_table_overrides_the_family_table(tmp_path):
    tables = (
        '[model_settings."xgboost:card"]\nl2 = 1\n[model_settings.xgboost]\nl2 = 2\nn_seeds = 1'
    )
    dataset = load_with_tables(tmp_path, tables)
    validate_model_settings(dataset)
    names = ("xgboost", "xgboost:card", "xgboost:article", "logistic")
    assert [get_setting_overrides(dataset, ModelSpec.parse(name)) for name in names] == [
        {"l2": 2, "n_seeds": 1},
        {"l2": 1, "n_seeds": 1},
        {"l2": 2, "n_seeds": 1},
        {},
    ]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("[model_settings.xgbost]", r"\[model_settings.xgbost\].*no model 'xgbost': choose from"),
        ('[model_settings."xgboost:big"]', "no preset 'big'"),
        ("[model_settings.xgboost]\nlearningrate = 1", "did you mean `learning_rate`"),
        ("[model_settings.logistic]\nzzz = 1", "choose from calibration, fraud_weight"),
        (
            "[model_settings.xgboost]\nlearning_rate = -1",
            "learning_rate of xgboost.*greater than 0",
        ),
        ("[model_settings.xgboost]\nrow_share = 7", "row_share of xgboost"),
        ("[model_settings.xgboost]\nmax_sample_rows = 5", "must be 0 or at least 1000"),
        ("[model_settings.xgboost]\nn_folds = 1\nheld_is_a_fold = false", "at least 2"),
        ("[model_settings]\nlearning_rate = 0.1", "one table per model"),
    ],
)
def test_invalid_settings_are_refused_without_reading_the_table(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        validate_model_settings(load_with_tables(tmp_path, tables))


def test_settings_reach_training_the_cache_key_and_the_saved_model(tmp_path):
    write_plain_table(tmp_path / "rows.csv")
    store = Store()
    for penalty in (0.5, 2.0):
        tables = f"[model_settings.logistic]\ninverse_penalties = [{penalty}]\nn_folds = 3"
        job = Job(
            model=ModelSpec.parse("logistic"),
            prepared=prepare(load_with_tables(tmp_path, tables), store),
            settings={"n_folds": 2},
            store=store.url,
        )
        trained = Trained.open(train(job))
        assert (trained.facts["C"], trained.settings["n_folds"]) == (penalty, 2)
        overrides = ModelBundle.load(trained.bundle_folder).setting_overrides
        assert overrides == {"inverse_penalties": [penalty], "n_folds": 2}
