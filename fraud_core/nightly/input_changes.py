"""The difference between the raw columns that two models require for scoring."""

from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from fraud_core.data import column_names
from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.column_types import ColumnType

if TYPE_CHECKING:  # `status` reads the log, and should not wait for the models to import.
    from fraud_core.models.bundle import ModelBundle

_PARSED_TYPES = (ColumnType.NUMBER, ColumnType.DATE)  # The other types accept any text.
_FORMAT_FIELDS = ("decimal", "date_order", "unit", "negative_marker")


class InputChanges(BaseModel, frozen=True):
    """The challenger's input columns, relative to the champion's."""

    added: list[str] = []
    # The champion's type, then the challenger's.
    changed: dict[str, tuple[ColumnType, ColumnType]] = {}
    reformatted: list[str] = []  # The same text would parse to another value.
    dropped: list[str] = []

    @classmethod
    def from_models(cls, champion: "ModelBundle", challenger: "ModelBundle") -> Self:
        before, after = _get_input_types(champion), _get_input_types(challenger)
        # Scoring matches names with `find_column`, so a change of case is no change.
        old_names = {name: column_names.find_column(name, list(before)) for name in after}
        return cls(
            added=[name for name, old_name in old_names.items() if old_name is None],
            changed={
                name: (before[old_name], after[name])
                for name, old_name in old_names.items()
                if old_name is not None and before[old_name] != after[name]
            },
            reformatted=[
                name
                for name, old_name in old_names.items()
                if old_name is not None
                and _has_format_conflict(
                    champion.schema.get_format(old_name), challenger.schema.get_format(name)
                )
            ],
            dropped=[name for name in before if name not in old_names.values()],
        )

    @property
    def is_breaking(self) -> bool:
        """Whether the challenger may refuse or misread rows that the champion scores."""
        is_stricter = any(new in _PARSED_TYPES for _, new in self.changed.values())
        return bool(self.added or self.reformatted) or is_stricter

    def describe_changes(self) -> list[str]:
        """Return a sentence for each type of change."""
        changed = [
            f"{column_names.quote_text(name)} ({old} to {new})"
            for name, (old, new) in self.changed.items()
        ]
        changed += [f"{column_names.quote_text(name)} (format)" for name in self.reformatted]
        listings = {
            "Added": column_names.format_list(self.added) if self.added else "",
            "Changed": ", ".join(changed),
            "Dropped": column_names.format_list(self.dropped) if self.dropped else "",
        }
        return [f"{title} inputs: {listing}." for title, listing in listings.items() if listing]


def _has_format_conflict(first: ColumnFormat, second: ColumnFormat) -> bool:
    """A field is None where the training rows gave no evidence, which conflicts with nothing."""
    return any(len({getattr(first, f), getattr(second, f)} - {None}) > 1 for f in _FORMAT_FIELDS)


def _get_input_types(model: "ModelBundle") -> dict[str, ColumnType]:
    """Return the columns that a row must have. The id and the label are optional in scoring."""
    roles = (model.dataset.time, model.policy.amount, model.dataset.currency)
    required = {*model.plan.columns, *roles}
    return model.schema.select(filter(None, required)).raw_column_types
