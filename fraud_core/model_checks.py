"""The model contract as executable checks, for the built-in families and for plug-ins."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from fraud_core.data.column_types import ROW, TIME
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.metrics import compute_auroc
from fraud_core.features.build import build_model_input
from fraud_core.features.model_input import ModelInput
from fraud_core.models.bagging import compute_logistic_loss
from fraud_core.models.base import FitContext, Model
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store

_ROW_COUNT, _DAY_COUNT, _FIRST_TEST_DAY = 2_500, 60, 50
_START = np.datetime64("2026-01-01T00", "us")
_FIRST_CARD = 4_111_111_111_110_000
_RAW_VALUES = (str(_FIRST_CARD)[:12].encode(), b"shop-1")
_PICKLE_MARKERS = (b"\x80\x02c", b"\x80\x03c", b"\x80\x04\x95", b"\x80\x05\x95")
_MIN_AUROC = 0.8  # The generator's own log-odds have about 0.95.
_TOLERANCE = 1e-4  # In log-odds.


def check_model(
    model_class: type[Model],
    settings: Mapping[str, Any] | None = None,
    parents: Sequence[str] = (),
) -> None:
    """Fit `model_class` twice on 2,500 generated transactions, and check the model contract.

    Args:
        model_class: A subclass of `Model`.
        settings: Overrides of its default preset, such as fewer iterations.
        parents: For a stacked model, the names under which it gets simulated `parent_scores`.

    Raises:
        AssertionError: The model breaks a rule, which the message states.

    Example:
        >>> from fraud_core.models.logistic import Logistic
        >>> check_model(Logistic)
    """
    _require_rule(
        "default" in getattr(model_class, "presets", ()), '`presets` must have a "default"'
    )
    preset = model_class.presets["default"]
    model_settings = type(preset).model_validate(preset.model_dump() | dict(settings or {}))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        table, true_log_odds = _generate_transactions()
        prepared = _prepare_table(table, directory)
        true_log_odds = true_log_odds[prepared.frame[ROW].to_numpy()]
        noise = np.random.default_rng(0).normal(0, 0.3, (len(parents), _ROW_COUNT))
        parent_scores = dict(zip(parents, true_log_odds + noise, strict=True))
        rows, split = replace(prepared.rows, parent_scores=parent_scores), prepared.split

        model = model_class(model_settings)
        out_of_fold_logits = model.fit(rows, split, _create_context(directory / "first"))
        _check_out_of_fold_logits(out_of_fold_logits, true_log_odds, prepared)
        test_logits = model.score(rows, split.test)
        _check_test_logits(test_logits, prepared)
        loaded = _save_and_load(model, directory / "model")
        _check_row_independence(loaded, rows, prepared, test_logits)
        _check_missing_values(loaded, rows, split.test[:20])

        refitted = model_class(model_settings)
        altered_rows = _alter_rows_from(rows, int(split.test[0]))
        refitted_logits = refitted.fit(altered_rows, split, _create_context(directory / "second"))
        _require_rule(
            np.array_equal(out_of_fold_logits, refitted_logits, equal_nan=True)
            and np.allclose(refitted.score(rows, split.test), test_logits, atol=_TOLERANCE, rtol=0)
            and model.get_fitted_params() == refitted.get_fitted_params(),
            "`fit` must depend only on the training rows and `context.seed`, not on the test rows",
        )


def _require_rule(condition: object, rule: str) -> None:
    if not condition:  # Not `assert`, which `python -O` removes.
        raise AssertionError(rule)


def _generate_transactions() -> tuple[pl.DataFrame, np.ndarray]:
    """Return the table and its exact log-odds. Frauds are large for their card, and online."""
    random = np.random.default_rng(0)
    card, is_fraud = random.integers(0, 80, _ROW_COUNT), random.random(_ROW_COUNT) < 0.08
    hours = np.sort(random.integers(0, _DAY_COUNT * 24, _ROW_COUNT))  # Some times are equal.
    z_score = random.normal(2.0 * is_fraud)
    is_online = random.random(_ROW_COUNT) < np.where(is_fraud, 0.7, 0.3)
    log_odds = np.log(0.08 / 0.92) + 2 * z_score - 2 + np.log(7 / 3) * np.where(is_online, 1, -1)
    columns = {
        "paid_at": _START + hours.astype("timedelta64[h]"),
        "card": _FIRST_CARD + card,
        "shop": [f"shop-{shop}" for shop in random.integers(0, 30, _ROW_COUNT)],
        "amount": np.exp(3 + card % 4 / 4 + z_score / 2).round(2),
        "channel": np.where(is_online, "web", "till"),
        "distance": np.where(card % 9, random.random(_ROW_COUNT), np.nan),
        "fraud": is_fraud.astype(int),
    }
    return pl.DataFrame(columns, nan_to_null=True), log_odds


def _prepare_table(table: pl.DataFrame, directory: Path) -> Prepared:
    table.write_parquet(directory / "transactions.parquet")
    dataset = load_dataset(
        directory / "transactions.parquet",
        label="fraud",
        time="paid_at",
        entities=("card", "shop"),
        amount="amount",
        label_delay="2d",
        core_features_only=True,  # History and label features, whether or not they help here.
        test_from=str(_START.astype("datetime64[D]") + _FIRST_TEST_DAY),
        as_of=str(_START.astype("datetime64[D]") + 2 * _DAY_COUNT),
    )
    return Prepared.open(prepare(dataset, Store(directory / "store")))


def _create_context(checkpoint_directory: Path) -> FitContext:
    checkpoint_directory.mkdir()
    return FitContext(checkpoint_directory=checkpoint_directory)


def _check_out_of_fold_logits(
    logits: np.ndarray, true_log_odds: np.ndarray, prepared: Prepared
) -> None:
    split = prepared.split
    _require_rule(
        np.shape(logits) == (_ROW_COUNT,) and np.isfinite(logits[split.held]).all(),
        "`fit` must return (n_rows,) log-odds that are finite for every row of `split.held`",
    )
    # Only a model that was fitted on a row's label can beat the generator's own log-odds.
    for indices in (split.held, split.fit[~np.isnan(logits[split.fit])]):
        if len(indices):
            loss, min_loss = (
                compute_logistic_loss(values[indices], split.labels[indices], np.ones(len(indices)))
                for values in (logits, true_log_odds)
            )
            _require_rule(
                loss > 0.9 * min_loss,
                "`fit` must return out-of-fold log-odds, or NaN, for rows that it was fitted on: "
                f"their log loss is {loss:.3f}, and the generator's own is {min_loss:.3f}",
            )


def _check_test_logits(logits: np.ndarray, prepared: Prepared) -> None:
    labels = prepared.test_labels
    _require_rule(
        np.shape(logits) == labels.shape and np.isfinite(logits).all(),
        "`score` must return one finite value for each of `row_indices`",
    )
    auroc, mean_ratio = compute_auroc(labels, logits), expit(logits).mean() / labels.mean()
    _require_rule(auroc > _MIN_AUROC, f"The test AUROC must exceed {_MIN_AUROC}: it is {auroc:.3f}")
    _require_rule(
        0.5 < mean_ratio < 2,
        "`score` must return log-odds at the population's fraud rate, with class weights and "
        f"sampling undone: the mean probability is {mean_ratio:.2f} times the fraud rate",
    )


def _save_and_load(model: Model, directory: Path) -> Model:
    directory.mkdir()
    model.save(directory)
    for path in filter(Path.is_file, directory.rglob("*")):
        content = path.read_bytes()
        is_torch_archive = content.startswith(b"PK") and b".pkl" in content
        _require_rule(
            not content.startswith(_PICKLE_MARKERS) and not is_torch_archive,
            f"`save` must write no pickle, because loading one can run code: {path.name}",
        )
        _require_rule(
            not any(value in content for value in _RAW_VALUES),
            f"`save` must write no raw value, such as a card number: {path.name}",
        )
    settings = type(model.settings).model_validate(model.settings.model_dump(mode="json"))
    return type(model).load(directory, settings)


def _check_row_independence(
    model: Model, rows: ModelInput, prepared: Prepared, test_logits: np.ndarray
) -> None:
    frame, test = prepared.frame, prepared.split.test
    subset = np.random.default_rng(0).permutation(len(test))[:200]
    _require_rule(
        np.allclose(model.score(rows, test[subset]), test_logits[subset], atol=_TOLERANCE, rtol=0),
        "A loaded model must give the fitted model's scores, for any subset and order of rows",
    )
    for test_index in np.argsort(test_logits)[[0, -20, -1]]:
        row = frame.row(int(test[test_index]), named=True)
        is_related = (pl.col("card") == row["card"]) | (pl.col("shop") == row["shop"])
        is_needed = (is_related & (pl.col(TIME) < row[TIME])) | (pl.col(ROW) == row[ROW])
        indices = frame.select(is_needed).to_series().arg_true().to_numpy()
        history = replace(
            build_model_input(frame[indices], prepared.plan),
            parent_scores={name: scores[indices] for name, scores in rows.parent_scores.items()},
        )
        (logit,) = model.score(history, np.array([len(indices) - 1]))
        _require_rule(
            abs(logit - test_logits[test_index]) <= _TOLERANCE,
            "A row's score must depend only on that row and on its entities' earlier rows",
        )


def _check_missing_values(model: Model, rows: ModelInput, row_indices: np.ndarray) -> None:
    frame = rows.frame.with_columns(channel=pl.lit("unseen"), amount=pl.lit(None, pl.Float64))
    rows = replace(rows, frame=frame, features=np.full_like(rows.features, np.nan))
    _require_rule(
        np.isfinite(model.score(rows, row_indices)).all(),
        "`score` must be finite for unseen categories and missing numbers",
    )


def _alter_rows_from(rows: ModelInput, first_index: int) -> ModelInput:
    """Return `rows` with other amounts, channels and features from `first_index` on."""
    is_altered = pl.int_range(pl.len()) >= first_index
    frame = rows.frame.with_columns(
        amount=pl.when(is_altered).then(pl.col("amount") * 3).otherwise("amount"),
        channel=pl.when(is_altered).then(pl.lit("phone")).otherwise("channel"),
    )
    features = np.array(rows.features)
    features[first_index:] *= 3
    return replace(rows, frame=frame, features=features)
