"""Diagnostics on the rows that a split excludes, mislabels or repeats."""

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import LABEL, TIME
from fraud_core.data.maturity import find_mature_rows, get_export_time, to_local_date
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.split import Split
from fraud_core.diagnostics import Diagnostic
from fraud_core.features.plan import FeaturePlan


def diagnose_split(
    frame: pl.DataFrame, dataset: DatasetConfig, plan: FeaturePlan, split: Split
) -> list[Diagnostic]:
    diagnostics = []
    is_immature = ~find_mature_rows(frame, dataset)
    if dataset.test_until is not None:
        is_immature &= frame[TIME].to_numpy() < to_epoch_us(dataset.test_until, dataset)
    if immature_count := np.count_nonzero(is_immature):
        export_date = to_local_date(get_export_time(frame, dataset), dataset)
        text = (
            f"{immature_count:,} rows are younger than label_delay on {export_date}, so "
            "they only feed history. If their labels were exported later, set `as_of` to that time."
        )
        diagnostics.append(Diagnostic(text))
    true_fraud_count = int(frame[LABEL].gather(split.train).sum())
    if late_count := true_fraud_count - int(np.sum(split.labels == 1)):
        text = (
            f"{late_count:,} of the {true_fraud_count:,} frauds in the training rows were reported "
            "after the test began, so training treats them as legitimate. A longer `label_delay` "
            "excludes such rows."
        )
        diagnostics.append(Diagnostic(text, is_warning=late_count > true_fraud_count / 10))
    if plan.inputs:
        test_count = len(split.test)
        row_hashes = frame[plan.columns].hash_rows()
        train_hashes = row_hashes.gather(split.train).implode()
        if repeat_count := int(row_hashes.gather(split.test).is_in(train_hashes).sum()):
            text = f"{repeat_count:,} of {test_count:,} test rows repeat a training row's values."
            diagnostics.append(Diagnostic(text, is_warning=repeat_count > test_count / 10))
    return diagnostics
