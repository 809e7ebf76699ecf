"""Reasons for a score: the inputs with the largest positive attributions, as text and codes."""

import numpy as np

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.features.model_input import ModelInput
from fraud_core.features.spec import build_reason_code
from fraud_core.features.units import format_duration, format_money, format_number
from fraud_core.models.attributions import compute_contributions
from fraud_core.models.bundle import ModelBundle
from fraud_core.utils.jit import jit

REASON_COUNT = 3
REASON_TEXT_COLUMNS = tuple(f"reason_{rank + 1}" for rank in range(REASON_COUNT))
REASON_CODE_COLUMNS = tuple(f"reason_code_{rank + 1}" for rank in range(REASON_COUNT))
REASON_COLUMNS = (*REASON_TEXT_COLUMNS, *REASON_CODE_COLUMNS)
NO_REASON, NO_REASON_CODE = "no single input stands out", "NONE"
_COLUMN_CODE_PREFIX = "COL"
_MIN_CONTRIBUTION = 1e-4  # In log-odds.
_MIN_FRACTION_OF_LARGEST = 0.05
_VAGUE_DESCRIPTION_WEIGHT = 0.25  # Prefers a description with a number to one like "is high".


def compute_reasons(bundle: ModelBundle, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
    """Return (len(REASON_COLUMNS), len(row_indices)) strings or None, the strongest reason first.

    `rows` must hold the parent scores of `row_indices`.
    """
    reasons = np.full((len(REASON_COLUMNS), len(row_indices)), None, object)
    if not len(row_indices):
        return reasons
    texts, codes = reasons[:REASON_COUNT], reasons[REASON_COUNT:]
    texts[0], codes[0] = NO_REASON, NO_REASON_CODE
    columns = list(rows.plan.inputs)
    top_inputs = _rank_inputs(rows, compute_contributions(bundle, rows, row_indices))
    for input_index in set(top_inputs.ravel().tolist()) - {-1}:
        ranks, indices = np.nonzero(top_inputs == input_index)
        if input_index < len(columns):
            name = columns[input_index]
            texts[ranks, indices] = _describe_column(rows, name, row_indices[indices])
            codes[ranks, indices] = build_reason_code(_COLUMN_CODE_PREFIX, name)
        else:
            spec = rows.plan.specs[input_index - len(columns)]
            values = rows.features[row_indices[indices], input_index - len(columns)]
            texts[ranks, indices] = list(map(spec.describe_value, values.tolist()))
            codes[ranks, indices] = spec.code
    return reasons


def _rank_inputs(rows: ModelInput, contributions: np.ndarray) -> np.ndarray:
    """Return (REASON_COUNT, row_count) input indices, or -1 where no reason is left.

    A column and the features whose subject it is are one group, which gives at most one reason.
    Otherwise the amount would often fill all three.
    """
    inputs, specs = rows.plan.inputs, rows.plan.specs
    column_indices: dict[str | None, int] = {name: index for index, name in enumerate(inputs)}
    groups = [column_indices.get(s.subject, index) for index, s in enumerate(specs, len(inputs))]
    weights = [_VAGUE_DESCRIPTION_WEIGHT if "{way}" in s.description else 1.0 for s in specs]
    return _select_top_inputs(
        contributions,
        np.array([*range(len(inputs)), *groups], np.int64),
        np.array([1.0] * len(inputs) + weights),
        REASON_COUNT,
    )


@jit()
def _select_top_inputs(
    contributions: np.ndarray, groups: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """Rank groups by total contribution, and return the largest weighted member of each."""
    input_count, row_count = contributions.shape
    top_inputs = np.full((count, row_count), -1)
    for row in range(row_count if input_count else 0):
        totals = np.zeros(input_count)
        members = np.arange(input_count)  # A group's index is that of its first member.
        for index in range(input_count):
            group, value = groups[index], contributions[index, row]
            totals[group] += value
            member = members[group]
            if value * weights[index] > contributions[member, row] * weights[member]:
                members[group] = index
        threshold = max(_MIN_CONTRIBUTION, _MIN_FRACTION_OF_LARGEST * totals.max())
        for rank in range(count):
            group = totals.argmax()
            if totals[group] >= threshold:
                top_inputs[rank, row], totals[group] = members[group], 0
    return top_inputs


def _describe_column(rows: ModelInput, name: str, row_indices: np.ndarray) -> list[str]:
    column_type, values = rows.plan.inputs[name], rows.frame[name].gather(row_indices)
    if column_type == ColumnType.DATE and rows.plan.has_time:
        values = rows.frame[TIME].gather(row_indices) - values.to_physical()
    texts = [f"{name} {_describe_value(column_type, value)}" for value in values.to_list()]
    if name == rows.plan.amount and rows.plan.currency:
        for index, code in enumerate(rows.frame[rows.plan.currency].gather(row_indices)):
            if isinstance(code, str) and code.strip().isalpha() and texts[index][-1].isdigit():
                texts[index] += f" {code.strip().upper()}"
    return texts


def _describe_value(column_type: ColumnType, value: object) -> str:
    """Codes, addresses and text are not quoted, because they may hold a card number."""
    match column_type, value:
        case _, None:
            return "is blank"
        case ColumnType.NUMBER, float(number):
            return f"is {format_money(number) if abs(number) > 1 else format_number(number)}"
        case ColumnType.DATE, int(age):
            duration = format_duration(abs(age) / MICROSECONDS["d"])
            return f"is {duration} {'before' if age >= 0 else 'after'} this row"
        case ColumnType.DATE, _:
            return f"is {value:%Y-%m-%d %H:%M}"
        case ColumnType.CATEGORY, str(text) if sum(map(str.isdigit, text)) < 12:
            return f"is {text}"
        case ColumnType.TEXT, _:
            return "is worded like past frauds"
    return "is like that of past frauds"
