"""Fit one peer at its strong setting. It runs in the peers' own environment, without fraudflow.

python peer_runner.py autogluon|flaml DIRECTORY TIME_LIMIT
"""

import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

LABEL = "label"
TIME = "event_time"  # Present under a time split. The peer then validates on the latest rows.
BATCH_COUNT, SINGLE_ROW_COUNT = 3, 30


def fit_autogluon(train, directory, time_limit):
    from autogluon.tabular import TabularPredictor

    predictor = TabularPredictor(
        LABEL, eval_metric="average_precision", path=str(directory / "autogluon"), verbosity=0
    )
    predictor.fit(
        train,
        holdout_frac=0.2,
        validation_structure={"time_on": TIME} if TIME in train else None,
        time_limit=time_limit,
        excluded_model_types=["RF", "XT", "KNN", "NN_TORCH", "FASTAI"],  # Slow or weak here.
    )
    predictor.persist()
    return lambda rows: predictor.predict_proba(rows)[1].to_numpy()


def fit_flaml(train, directory, time_limit):
    from flaml import AutoML

    warnings.filterwarnings("ignore", "Column .* contains values unseen")
    automl = AutoML()
    features = train.drop(columns=[LABEL, TIME], errors="ignore")
    options = {"split_type": "time"} if TIME in train else {}
    automl.fit(
        features, train[LABEL], metric="ap", time_budget=time_limit, verbose=0, seed=0, **options
    )
    return lambda rows: automl.predict_proba(rows[features.columns])[:, 1]


def time_call(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def main():
    peer, directory, time_limit = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    train, test = (pd.read_parquet(directory / f"{name}.parquet") for name in ("train", "test"))
    fit_peer = {"autogluon": fit_autogluon, "flaml": fit_flaml}[peer]
    predict, fit_seconds = time_call(fit_peer, train, directory, time_limit)
    np.save(directory / "scores.npy", predict(test))
    single_rows = [test[index : index + 1] for index in range(SINGLE_ROW_COUNT)]
    batch_seconds, row_seconds = (
        statistics.median(time_call(predict, rows)[1] for rows in calls)
        for calls in ([test] * BATCH_COUNT, single_rows)
    )
    print(json.dumps({"fit": fit_seconds, "batch": batch_seconds, "row": row_seconds}))


if __name__ == "__main__":
    main()
