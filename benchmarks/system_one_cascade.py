"""System One's cost on ccfraud against the model card's method, on the same encoder and head.

The card's method is timed on a sample and extrapolated. `keep_only_gains` is off: otherwise no
epoch would be selected on this dataset, and no row would be encoded.
"""

import time
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.common import create_temporary_store, print_table, train_locally
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext
from fraud_core.models.bundle import to_log_odds
from fraud_core.models.system_one.backend import EncoderBackend
from fraud_core.models.system_one.evidence import EvidenceFormat
from fraud_core.models.system_one.messages import Examples, RunOptions
from fraud_core.models.system_one.model import SystemOne
from fraud_core.models.system_one.settings import CARD, CPU
from fraud_core.prepare import Prepared, prepare

THREADS = pl.thread_pool_size()
CARD_TRAINING_ROWS = 2 * 79_954  # Two epochs.
TIMED_ROWS = 48
NEXT_RISKIEST_ROWS, OTHER_ROWS = 200, 100


def measure_card_seconds_per_row(
    model: SystemOne, rows: ModelInput, prepared: Prepared
) -> tuple[float, float]:
    """Return the CPU time to train on, and to score, one row of 256 tokens."""
    tree, split, rng = rows.parent_scores["xgboost"], prepared.split, np.random.default_rng(0)
    config = replace(CPU.to_fine_tuning_config(), evidence="json", rlcd_epochs=0)
    backend = EncoderBackend()
    backend.open(model.state.base.fetch(), config)
    indices = split.fit[:TIMED_ROWS]
    evidence = EvidenceFormat.fit(rows, split, tree, "json", CARD.context_fields, rng)
    prompts, _ = backend.build_prompts(evidence.serialize_rows(rows, indices, tree))
    assert backend.compute_mean_tokens(prompts) > CARD.max_tokens - 2
    train = Examples(prompts, split.labels[indices], tree[indices], np.ones(len(indices)))
    validation = replace(train, **{name: values[:2] for name, values in vars(train).items()})

    steps: list[float] = []
    backend.fine_tune(
        train,
        validation,
        RunOptions(threads=THREADS),
        progress=lambda *_: steps.append(time.process_time()),
    )
    started = time.process_time()
    backend.compute_corrections(prompts)
    return np.diff(steps).mean() / config.batch_size, (time.process_time() - started) / len(indices)


def estimate_cascade_precision_loss(
    model: SystemOne, rows: ModelInput, prepared: Prepared, gated: np.ndarray
) -> float:
    """Return the ungated model's average precision minus the gated model's.

    Encoding every row is too slow, so both are measured on the rows within the cascade
    threshold, every fraud, the next riskiest rows, and a weighted random sample of the rest.
    """
    test, labels = prepared.split.test, prepared.test_labels
    inside = model.is_encoded(rows, test)
    outside = np.flatnonzero(~inside & (labels == 0))
    riskiest, rest = np.split(outside[np.argsort(-gated[outside])], [NEXT_RISKIEST_ROWS])
    sampled = np.random.default_rng(0).choice(rest, OTHER_ROWS, replace=False)
    added = np.concatenate([np.flatnonzero(~inside & (labels == 1)), riskiest, sampled])
    weights, ungated = inside.astype(float), gated.copy()
    weights[added], weights[sampled] = 1, len(rest) / OTHER_ROWS
    ungated[added] += model.compute_corrections(rows, test[added])
    indices = weights > 0
    ungated_precision, gated_precision = (
        compute_average_precision(labels[indices], s[indices], weights[indices])
        for s in (ungated, gated)
    )
    return ungated_precision - gated_precision


def main() -> None:
    with create_temporary_store() as store:
        prepared = Prepared.open(prepare(load_dataset("fdb:ccfraud"), store))
        tree = to_log_odds(train_locally("xgboost", prepared, store).probabilities)
        rows, test = replace(prepared.rows, parent_scores={"xgboost": tree}), prepared.split.test
        model = SystemOne(CPU.model_copy(update={"keep_only_gains": False}))

        started = time.process_time()
        model.fit(rows, prepared.split, FitContext(threads=THREADS))
        fitted = time.process_time()
        gated = model.score(rows, test)
        cascade_seconds = (fitted - started, time.process_time() - fitted)

        training_seconds, scoring_seconds = measure_card_seconds_per_row(model, rows, prepared)
        card = (training_seconds * CARD_TRAINING_ROWS, scoring_seconds * len(test))
        precision_loss = estimate_cascade_precision_loss(model, rows, prepared, gated)
        labels, fitted_params = prepared.test_labels, model.get_fitted_params()
        lines = [
            [
                f"{task}, CPU seconds",
                f"{seconds:,.0f}",
                f"{card_seconds:,.0f}",
                f"{card_seconds / seconds:,.0f}x",
            ]
            for task, seconds, card_seconds in zip(
                ("Training", "Scoring the test rows"), cascade_seconds, card, strict=True
            )
        ] + [
            ["Test rows encoded", f"{model.is_encoded(rows, test).mean():.2%}", "100%", ""],
            ["Fields truncated", f"{fitted_params['fields_cut']:.0f}", "", ""],
            ["Average precision", f"{compute_average_precision(labels, gated):.4f}", "", ""],
            [
                "Average precision of the tree",
                f"{compute_average_precision(labels, tree[test]):.4f}",
                "",
                "",
            ],
            ["Average precision lost to the gate (sampled)", f"{precision_loss:+.4f}", "", ""],
        ]
        baseline_title = f"Every row at 256 tokens (timed on {TIMED_ROWS} rows)"
        print_table(
            [f"ccfraud, base {fitted_params['base']}", "System One", baseline_title, "Ratio"], lines
        )


if __name__ == "__main__":
    main()
