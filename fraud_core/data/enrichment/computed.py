"""The saved definitions of derived and looked-up columns, and their dependencies."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_names import normalize_name
from fraud_core.data.enrichment.tokens import list_column_names
from fraud_core.errors import InputError


class ComputedColumn(BaseModel, frozen=True):
    """A column that raw rows do not have: an `expression`, or a column of a lookup."""

    inputs: tuple[str, ...]  # For a lookup, its `on` columns, then the event time if it has `time`.
    expression: str | None = None
    time_zone: str = "UTC"  # Of the expression's times. Scoring may parse rows in another zone.
    lookup: int | None = None  # An index into `DatasetConfig.lookups`.
    lookup_column: str | None = None  # The name in the lookup table, without `prefix`.


def find_dependencies(names: Iterable[str], computed: Mapping[str, ComputedColumn]) -> set[str]:
    """Return `names` with every column that they are computed from, directly or not."""
    found = set(names)
    for name in reversed(list(computed)):  # A column is defined after its inputs.
        if name in found:
            found.update(computed[name].inputs)
    return found


def get_expressions(dataset: DatasetConfig) -> dict[str, str]:
    """Return the SQL of each derived column, and of each hidden column of an aggregate's filter."""
    return dataset.derived | dataset.row_filters


def locate_expression_error(error: InputError, name: str, dataset: DatasetConfig) -> InputError:
    """Return `error` with the key that holds the expression of the column `name`."""
    for aggregate in dataset.aggregates:
        if aggregate.filter_column == name:
            return InputError(f"In the `where` of the aggregate {aggregate.name!r}: {error}")
    return InputError(f"In `derived.{name}`: {error}")


def list_referenced_columns(dataset: DatasetConfig) -> list[str]:
    """Return the columns that expressions, lookups and features name, spelled as they do.

    Raises InputError if an expression reads more than its own row.
    """
    names = [*dataset.feature_source_columns, *(key for t in dataset.lookups for key in t.on)]
    for name, expression in get_expressions(dataset).items():
        try:
            names += list_column_names(expression)
        except InputError as error:
            raise locate_expression_error(error, name, dataset) from None
    return names


def is_referenced(name: str, dataset: DatasetConfig) -> bool:
    return normalize_name(name) in map(normalize_name, list_referenced_columns(dataset))


def find_outcome_inputs(
    computed: Mapping[str, ComputedColumn], dataset: DatasetConfig
) -> dict[str, str]:
    """Return the columns behind a computed `label` or `declined`, each with that role's key.

    They are unknown when a row is scored, unless another role or `keep` says otherwise.
    """
    roles = (dataset.id, dataset.time, dataset.amount, dataset.currency, *dataset.entities)
    known = find_dependencies(filter(None, (*roles, *dataset.keep)), computed)
    outcomes: dict[str, str] = {}
    for key in ("declined", "label"):
        if column := computed.get(getattr(dataset, key)):
            names = find_dependencies(column.inputs, computed)
            if column.lookup is not None:
                names |= {name for name, c in computed.items() if c.lookup == column.lookup}
            outcomes |= dict.fromkeys(names - known, key)
    return outcomes
