"""Model selection on the training rows, then evaluation of every model on the test rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from fraud_core.comparison import (
    INCUMBENT,
    Comparison,
    LeaderboardEntry,
    SkippedModel,
    get_base_encoder,
)
from fraud_core.data.column_types import TIME
from fraud_core.errors import InputError
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.intervals import compute_calibration_metrics, compute_ranking_metrics
from fraud_core.evaluation.no_prior_fraud import NoPriorFraudSubset
from fraud_core.evaluation.selection import select_model
from fraud_core.models.catalog import FAMILIES
from fraud_core.models.policy import APPROVE
from fraud_core.prepare import Prepared
from fraud_core.train import Trained

CARDS_PER_DAY = 100
CARD_PRECISION_METRIC = f"card_precision_at_{CARDS_PER_DAY}"
DEFAULT_ALERT_FRACTION = 0.01


def compare(
    prepared: Prepared, trained: Sequence[Trained], skipped: Sequence[SkippedModel] = ()
) -> Comparison:
    """Select a model without reading the test rows, then evaluate every model on them.

    Args:
        prepared: The table that the models were trained on.
        trained: The models to compare.
        skipped: Models that were not trained, for the report.

    Returns:
        The leaderboard and the recommended model.

    Raises:
        InputError: `trained` is empty.

    Example:
        >>> from fraud_core import Job, Store
        >>> from fraud_core.train import train
        >>> from fraud_core import ModelSpec, load_dataset
        >>> from fraud_core.prepare import prepare
        >>> store = Store()
        >>> prepared = prepare(load_dataset("generated:ato?rows=3000"), store)
        >>> job = Job(model=ModelSpec.parse("logistic"), prepared=prepared, store=store.url)
        >>> compare(Prepared.open(prepared), [Trained.open(train(job))]).recommended
        'logistic'
    """
    if not trained:
        causes = "; ".join(f"{model.name}: {model.reason}" for model in skipped)
        raise InputError(f"No model finished on {prepared.dataset.name}. {causes}".strip())
    dataset, split = prepared.dataset, prepared.split
    by_simplicity = sorted(trained, key=lambda model: list(FAMILIES).index(model.spec.family))
    models = {model.name: model for model in by_simplicity}
    selection = select_model({name: model.probabilities for name, model in models.items()}, split)

    test = EvaluationSet.from_frame(prepared.frame[split.test], split.groups[split.test])
    scores = {name: model.probabilities[split.test] for name, model in models.items()}
    policy = models[selection.model].policy
    actions = policy.choose_actions(scores[selection.model], test.frame, validate_signs=False)
    is_flagged = actions != APPROVE
    alert_count = test.estimate_total(is_flagged if is_flagged.any() else DEFAULT_ALERT_FRACTION)
    if dataset.baseline_score:
        scores[INCUMBENT] = _get_incumbent_scores(test.frame[dataset.baseline_score])
    subset = None
    if dataset.account:
        subset = NoPriorFraudSubset.from_split(prepared.frame[dataset.account], split, test)

    def evaluate_entry(name: str) -> LeaderboardEntry:
        arguments = (test.labels, scores[name], test.weights, test.resamples)
        metrics = compute_ranking_metrics(*arguments, alerts=alert_count)
        if name in models:
            metrics |= compute_calibration_metrics(*arguments)
        if subset:
            metrics |= subset.compute_metrics(test, scores[name])
        return LeaderboardEntry(name, _format_title(models, name), scores[name], metrics)

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        results = {result.name: result for result in pool.map(evaluate_entry, scores)}
    if dataset.account and TIME in test.frame.columns:
        precisions = test.compute_card_precision(
            list(scores.values()), dataset.account, dataset.time_zone, CARDS_PER_DAY
        )
        for result, precision in zip(results.values(), precisions, strict=False):
            result.metrics[CARD_PRECISION_METRIC] = precision
    return Comparison(
        prepared, models, list(skipped), selection, test, results, actions, alert_count, subset
    )


def _get_incumbent_scores(column: pl.Series) -> np.ndarray:
    """Return the incumbent's scores, with -inf for null so that an unscored row ranks last."""
    if not column.dtype.is_numeric():
        raise InputError(f"baseline_score {column.name!r} is not numeric: name a numeric column")
    return column.cast(pl.Float64).fill_nan(None).fill_null(-np.inf).to_numpy()


def _format_title(models: dict[str, Trained], name: str) -> str:
    if name == INCUMBENT:
        return "Incumbent"
    spec = models[name].spec
    details = [] if spec.preset == "default" else [spec.preset]
    if base := get_base_encoder(models, name):
        details.append(base.rstrip("/").rpartition("/")[2])
    return FAMILIES[spec.family].title + (f" ({', '.join(details)})" if details else "")
