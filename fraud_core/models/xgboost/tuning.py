"""The `tuned` preset: Optuna's TPE sampler over the probes, within a time budget."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from fraud_core.data.folds import Fold
from fraud_core.models.xgboost.probes import Prober
from fraud_core.models.xgboost.search import SearchResult
from fraud_core.models.xgboost.training_set import TrainingSet

TRIAL_LEARNING_RATE = 0.15
MIN_CONFIRMATION_Z_SCORE = 1.0
_SEARCH_SPACE: dict[str, BaseDistribution] = {
    "depths": IntDistribution(2, 9),  # The median depth.
    "n_bins": CategoricalDistribution((32, 64, 256, 1024)),
    "row_share": FloatDistribution(0.5, 1),
    "column_share": FloatDistribution(0.2, 1),
    "min_leaf_weight": FloatDistribution(0.05, 10, log=True),
    "l2": FloatDistribution(0.3, 100, log=True),
    "recency_half_life": CategoricalDistribution((0.0, 0.1, 0.2, 0.5)),
}


def tune_parameters(
    training_set: TrainingSet, windows: Sequence[Fold], start: SearchResult
) -> SearchResult:
    """Return the best trial if it also beats `start` on new samples, and otherwise `start`.

    Trials leave out the first window, because its rows calibrate and rank the models, and the
    best of many trials would overfit them. The confirmation includes it.
    """
    settings, context = training_set.settings, training_set.context
    fixed = settings.get_fixed_parameters()
    space = {name: values for name, values in _SEARCH_SPACE.items() if name not in fixed}
    if training_set.split.strategy != "time":
        space.pop("recency_half_life", None)
    prober = Prober(training_set, windows[1:] or windows, context.seed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=context.seed))
    initial = asdict(start.to_probe(TRIAL_LEARNING_RATE).parameters)
    initial["depths"] = initial["depths"][0]
    study.enqueue_trial({name: initial[name] for name in space})

    losses = context.curves.setdefault("trial_log_loss", [])
    started = time.monotonic()
    for _ in range(settings.tuning_trials):
        trial = study.ask(space)
        probe = _apply_trial(start, trial.params).to_probe(TRIAL_LEARNING_RATE)
        (result,) = prober.evaluate_candidates([probe])
        study.tell(trial, result.loss)
        losses.append(result.loss / sum(s.weights.sum() for s in prober.validation_samples))
        context.progress(0, f"tuning trial {len(losses)}")
        if time.monotonic() - started >= settings.tuning_seconds:
            break

    best = _apply_trial(start, study.best_params)
    prober = Prober(training_set, windows, context.seed + len(windows))
    baseline, result = prober.evaluate_candidates(
        [each.to_probe(TRIAL_LEARNING_RATE) for each in (start, best)]
    )
    if prober.compute_z_score(baseline.row_losses - result.row_losses) < MIN_CONFIRMATION_Z_SCORE:
        best = start
    # This preset spends time for accuracy: smaller steps, and no limit on the sample.
    slower = replace(
        best.parameters, learning_rate=start.parameters.learning_rate / 2, max_sample_rows=0
    )
    return replace(best, parameters=replace(slower, **fixed))


def _apply_trial(start: SearchResult, values: dict[str, Any]) -> SearchResult:
    if depth := values.get("depths"):
        values = values | {"depths": (depth + 2, depth, depth - 1)}
    return replace(start, parameters=replace(start.parameters, **values))
