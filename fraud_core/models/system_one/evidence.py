"""Serializes a row as System One's prompt: the tree's score, then the row's fields."""

import json
import math
from datetime import datetime
from typing import Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel
from scipy.special import expit

from fraud_core.data.column_types import ColumnType
from fraud_core.data.split import Split
from fraud_core.features.model_input import ModelInput
from fraud_core.models.system_one.messages import SerializedRows
from fraud_core.utils.redaction import redact_card_numbers

_FREE_TEXT_TYPES = (ColumnType.TEXT, ColumnType.URL, ColumnType.EMAIL)
_MAX_FIELD_CHARACTERS = 20_000  # Far above `max_tokens`; it only bounds tokenization time.
_RANKING_SAMPLE_SIZE = 20_000  # Per class.
_BIN_COUNT = 10

Value = float | str | datetime | None


class EvidenceField(BaseModel, frozen=True):
    name: str
    engineered: bool = False
    free_text: bool = False
    decimals: int = 0  # Resolves a tenth of the column's 10% to 90% range.


class EvidenceFormat(BaseModel, frozen=True):
    """The order and format of a prompt's fields. It contains no row values."""

    style: Literal["json", "compact"]
    fields: list[EvidenceField]  # In descending relevance.
    tree_quantiles: list[float]  # Of the training log-odds, in steps of 0.1%.

    @classmethod
    def fit(
        cls,
        rows: ModelInput,
        split: Split,
        tree_logits: np.ndarray,
        style: Literal["json", "compact"],
        context_field_count: int,
        rng: np.random.Generator,
    ) -> Self:
        by_class = (split.fit[split.labels[split.fit] == label] for label in (0, 1))
        sample_indices = np.concatenate(
            [rng.permutation(indices)[:_RANKING_SAMPLE_SIZE] for indices in by_class]
        )
        candidates = [
            EvidenceField(name=name, free_text=column_type in _FREE_TEXT_TYPES)
            for name, column_type in rows.plan.inputs.items()
        ] + [
            EvidenceField(name=name, engineered=True)
            for index, name in enumerate(rows.plan.features)
            if index not in rows.plan.key_feature_indices  # A hash bucket means nothing as text.
        ]
        relevance = {}
        for field in candidates:
            values = _get_column(rows, field, sample_indices)
            field = field.model_copy(update={"decimals": _choose_decimals(values)})
            # Text ranks first (R² is at most 1), because the tree uses it least.
            relevance[field] = (
                2.0
                if field.free_text
                else _compute_adjusted_r_squared(values, split.labels[sample_indices])
            )
        ranked = sorted(relevance, key=lambda field: -relevance[field])
        context = [field for field in ranked if field.engineered][:context_field_count]
        return cls(
            style=style,
            fields=[field for field in ranked if not field.engineered or field in context],
            tree_quantiles=np.quantile(tree_logits[split.fit], np.arange(1, 1001) / 1000).tolist(),
        )

    def serialize_rows(
        self, rows: ModelInput, row_indices: np.ndarray, tree_logits: np.ndarray
    ) -> SerializedRows:
        """Serialize the rows at `row_indices`. `tree_logits` is (len(rows),)."""
        scores = expit(tree_logits[row_indices].astype(np.float64)).tolist()
        percentiles = (
            np.searchsorted(self.tree_quantiles, tree_logits[row_indices], side="right") / 10
        ).tolist()
        columns = {field: _get_column(rows, field, row_indices).to_list() for field in self.fields}
        serialize = _serialize_json if self.style == "json" else _serialize_compact
        return serialize(scores, percentiles, columns)


def _serialize_compact(
    scores: list[float], percentiles: list[float], columns: dict[EvidenceField, list[Value]]
) -> SerializedRows:
    texts = [[f"tree {p:.2g} rank {rank:g}" for p, rank in zip(scores, percentiles, strict=True)]]
    for field, values in columns.items():
        name = " ".join(field.name.lower().replace("_", " ").split())
        texts.append(
            [_format_compact_field(name, _format_value(value, field.decimals)) for value in values]
        )
    return SerializedRows(
        names=["the tree's score", *(field.name for field in columns)],
        free_text=[False, *(field.free_text for field in columns)],
        rows=[list(row) for row in zip(*texts, strict=True)],
    )


def _format_compact_field(name: str, value: float | str | None) -> str:
    if value is None:
        return ""
    return f" {name}: {value}" if isinstance(value, str) else f" {name} {value:g}"


def _serialize_json(
    scores: list[float], percentiles: list[float], columns: dict[EvidenceField, list[Value]]
) -> SerializedRows:
    """Use the model card's format. Keys are sorted, so truncation drops the last alphabetically."""
    entries = [("Tree_fraud_score", scores), ("Tree_percentile", percentiles)] + [
        (f"Context_{field.name}" if field.engineered else field.name.lower(), values)
        for field, values in columns.items()
    ]
    entries.sort(key=lambda pair: pair[0])
    texts = []
    for index, (key, values) in enumerate(entries):
        start, end = "{" if index == 0 else " ", "}" if index == len(entries) - 1 else ","
        pairs = (
            json.dumps({key: _format_value(value)}, ensure_ascii=False)[1:-1] for value in values
        )
        texts.append([f"{start}{pair}{end}" for pair in pairs])
    rows = [list(row) for row in zip(*texts, strict=True)]
    return SerializedRows([key for key, _ in entries], [False] * len(entries), rows)


def _format_value(value: Value, decimals: int | None = None) -> float | str | None:
    if isinstance(value, str):
        # An encoder can memorise what it reads.
        return redact_card_numbers(" ".join(value[:_MAX_FIELD_CHARACTERS].split()), "#") or None
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M}"
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value if decimals is None else round(value, decimals):.4g}") + 0.0  # No -0.


def _get_column(rows: ModelInput, field: EvidenceField, row_indices: np.ndarray) -> pl.Series:
    if field.engineered:
        return pl.Series(
            rows.features[row_indices, rows.plan.features.index(field.name)], nan_to_null=True
        )
    return rows.frame[field.name].gather(row_indices)


def _choose_decimals(values: pl.Series) -> int:
    if not values.dtype.is_numeric() or values.n_unique() < 2:
        return 0
    low, high = np.nanquantile(values.to_numpy(), [0.1, 0.9])
    spread = high - low or np.nanstd(values.to_numpy())
    return max(0, math.ceil(-math.log10(spread / 10))) if spread > 0 else 0


def _compute_adjusted_r_squared(values: pl.Series, labels: np.ndarray) -> float:
    """Return the adjusted R² of `labels` on the categories or quantile bins of `values`."""
    if values.dtype != pl.String:
        values = values.rank() * _BIN_COUNT // (len(values) + 1)
    frame = pl.DataFrame({"bin": values, "label": labels.astype(np.float64)})
    residuals = frame.select(pl.col("label") - pl.col("label").mean().over("bin")).to_numpy()
    degrees_of_freedom = len(values) - values.n_unique()
    if degrees_of_freedom == 0 or labels.var() == 0:
        return 0.0
    return round(float(1 - np.square(residuals).sum() / degrees_of_freedom / labels.var(ddof=1)), 9)
