"""Candidate features of a row's columns: codes, ratios and comparisons with peer groups."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.data.split import Split
from fraud_core.features.catalog import stateless
from fraud_core.features.catalog.stateless import Quantity
from fraud_core.features.expression import Column
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.selection.peer_candidates import PeerGroupProposer, compute_logs
from fraud_core.features.selection.sample import find_visible_rows
from fraud_core.features.spec import FeatureSpec

MAX_RATIO_COLUMNS = 24
MAX_RATIOS = 15
MAX_PEER_COLUMNS = 4  # Compared with peer groups, besides the ratios.
MAX_CODE_SPECS = 10
MAX_REFERENCE_ROWS = 1_000_000
_MAX_COMPARED_COLUMNS = 64
_MIN_DISTINCT_VALUES = 20  # A number with fewer is a flag, a count or a code.
_SAMPLE_ROWS = 20_000
_CODE_TYPES = (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY)


def generate_column_specs(
    frame: pl.DataFrame,
    split: Split,
    plan: FeaturePlan,
    numeric_columns: Sequence[str],
    currency: str | None,
) -> Iterator[FeatureSpec]:
    """Yield candidates. `numeric_columns` are ranked, the most predictive first."""
    codes = {n: t for n, t in plan.inputs.items() if t in _CODE_TYPES and n not in plan.masks}
    key_columns = [*codes, *filter(None, [currency])]
    if not (key_columns or numeric_columns):
        return
    rows = find_visible_rows(split)[-MAX_REFERENCE_ROWS:]
    sample_rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    sample = frame[list(dict.fromkeys([*key_columns, *numeric_columns]))][sample_rows]
    yield from itertools.islice(_generate_equality_specs(sample, list(codes)), MAX_CODE_SPECS)
    yield from itertools.islice(_generate_order_specs(sample, codes), MAX_CODE_SPECS)

    columns = list(
        itertools.islice(_list_magnitudes(sample, numeric_columns, plan), MAX_RATIO_COLUMNS)
    )
    if not columns:
        return
    logs, quantities = compute_logs(sample, columns).T, columns[:MAX_PEER_COLUMNS]
    for first, second in _select_column_pairs(logs):
        quantities.append(columns[first].divide_by(columns[second]))
        yield stateless.build_ratio_spec(quantities[-1])
        if _has_same_unit(logs[first], logs[second]):
            yield stateless.build_difference_spec(columns[first], columns[second])

    if groups := [name for name in codes if name != currency]:
        names = list(dict.fromkeys([*key_columns, *(column.name for column in columns)]))
        proposer = PeerGroupProposer(frame[names][rows], sample, groups, currency, plan)
        yield from proposer.generate_specs(quantities)


def _list_magnitudes(
    sample: pl.DataFrame, names: Sequence[str], plan: FeaturePlan
) -> Iterator[Quantity]:
    """Yield the columns whose ratios are meaningful: they vary, and are rarely negative."""
    for name in names:
        is_negated = name == plan.amount and plan.negates_amount
        values = -sample[name] if is_negated else sample[name]
        if (values < 0).sum() <= values.count() / 20 and values.n_unique() >= _MIN_DISTINCT_VALUES:
            yield Quantity(name, 0 - Column(name) if is_negated else Column(name), name)


def _select_column_pairs(logs: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of the leading rows of `logs`, then the most correlated pairs."""
    centered = np.nan_to_num([values - _compute_median(values) for values in logs])
    unit = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-12)
    priorities = np.abs(unit @ unit.T)
    priorities[:3, :3] += 2
    priorities[0, :6] += 1
    pairs = itertools.combinations(range(len(logs)), 2)
    return sorted(pairs, key=lambda pair: -priorities[pair])[:MAX_RATIOS]


def _compute_median(values: np.ndarray) -> float:
    present = values[~np.isnan(values)]
    return float(np.median(present)) if len(present) else np.nan


def _has_same_unit(first_logs: np.ndarray, second_logs: np.ndarray) -> bool:
    """Return whether two columns are within a factor of 1.5 on most rows, as two balances are."""
    return _compute_median(np.abs(first_logs - second_logs)) < np.log(1.5)


def _generate_equality_specs(sample: pl.DataFrame, columns: list[str]) -> Iterator[FeatureSpec]:
    """Yield the pairs of columns that usually agree, as billing and shipping countries do."""
    sample = sample.gather_every(len(sample) // 5000 + 1)
    varied = [name for name in columns if sample[name].n_unique() > 3]
    for first, second in itertools.combinations(varied[:_MAX_COMPARED_COLUMNS], 2):
        is_equal = (sample[first] == sample[second]).drop_nulls()
        if len(is_equal) / 2 < is_equal.sum() < len(is_equal):
            yield stateless.build_equality_spec(first, second)


def _generate_order_specs(
    sample: pl.DataFrame, columns: Mapping[str, ColumnType]
) -> Iterator[FeatureSpec]:
    for name, column_type in columns.items():
        codes = sample[name].drop_nulls().unique()
        if len(codes) < _MIN_DISTINCT_VALUES or not codes.str.contains(r"\d").all():
            continue
        if codes.str.contains(r"\p{L}").any():
            if codes.str.slice(0, 4).n_unique() >= _MIN_DISTINCT_VALUES:
                yield stateless.build_code_order_spec(name, 36)
        # The encoder already reads a short high-cardinality code as a number.
        elif column_type == ColumnType.CATEGORY or (codes.str.len_bytes() > 6).any():
            yield stateless.build_code_order_spec(name, 10)
