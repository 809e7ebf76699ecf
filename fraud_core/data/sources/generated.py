"""Built-in datasets that are simulated, and sources such as `generated:ato?rows=1000&seed=1`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime
from typing import Any
from urllib.parse import parse_qsl

import polars as pl
from pydantic import TypeAdapter, ValidationError

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import ato
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.sources import ato_article
from fraud_core.data.sources.base import SourceKind, combine_digests
from fraud_core.errors import InputError

PREFIX = "generated:"
_OPTIONS: dict[str, dict[str, Any]] = {
    "ato": {"rows": 500_000, "seed": 42},
    "ato-article": {},
    "ato-stream": {"accounts": 3_000, "seed": 42, "start": date(2026, 1, 1)},
}
_ATO = DatasetConfig(
    name="ato",
    source="generated:ato?rows=500000&seed=42",
    label="fraud",
    time="timestamp",
    time_unit="d",
    entities=("account_id",),
    amount="txn_amount",
    split="entity",
    licence='Simulated, after the article "Can Attention Beat XGBoost on Fraud Detection?"',
)
_VARIATIONS: dict[str, dict[str, Any]] = {
    "ato": {},
    "ato-small": {"source": "generated:ato?rows=60000&seed=42"},
    "ato-article": {
        "source": "generated:ato-article",
        "features": ato_article.NUMERIC_COLUMNS + ato_article.CATEGORICAL_COLUMNS,
        "keep": ("account_age",),
        "train_column": "is_train",
        "hindsight": True,
    },
    "ato-stream": {
        "source": "generated:ato-stream?accounts=3000&seed=42&start=2026-01-01",
        "id": "txn_id",
        "time_unit": None,
        "split": "time",
        "label_delay": "7d",
    },
}
DATASETS = {
    name: _ATO.model_copy(update={"name": name, **keys}) for name, keys in _VARIATIONS.items()
}


# The last result of `fetch`, by fingerprint. The next read takes it, which frees its memory.
_fetched_rows: dict[str, pl.DataFrame] = {}


@dataclass
class GeneratedSource:
    location: str
    dataset: DatasetConfig
    kind = SourceKind.GENERATED

    def fetch(self) -> None:
        if (fingerprint := self.get_fingerprint()) not in _fetched_rows:
            _fetched_rows.clear()
            _fetched_rows[fingerprint] = self._generate_rows()

    def get_fingerprint(self) -> str:
        is_stream = _parse_location(self.location)[0] == "ato-stream"
        return f"{self.location} {_get_end_date(self.dataset)}" if is_stream else self.location

    def compute_digest(self) -> str:
        return combine_digests([self.get_fingerprint()])

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        rows = _fetched_rows.pop(self.get_fingerprint(), None)
        yield 0, self._generate_rows() if rows is None else rows

    def _generate_rows(self) -> pl.DataFrame:
        generator, options, constants = _parse_location(self.location)
        if generator == "ato":
            return ato.generate(options["rows"], options["seed"], constants)
        if generator == "ato-article":
            return ato_article.add_lookahead_columns(ato_article.generate_article_rows())
        return ato.generate_stream(
            options["start"],
            _get_end_date(self.dataset),
            options["accounts"],
            options["seed"],
            constants,
        )


def _get_end_date(dataset: DatasetConfig) -> date:
    """Return the exclusive end date of a stream. `as_of` may be in the future."""
    if dataset.as_of is None:
        return datetime.now(UTC).date()
    return datetime.fromtimestamp(to_epoch_us(dataset.as_of, dataset) / 1e6, UTC).date()


def _parse_location(source: str) -> tuple[str, dict[str, Any], ato.Constants]:
    generator, _, query = source.removeprefix(PREFIX).partition("?")
    if generator not in _OPTIONS:
        raise InputError(f"There is no generator {generator!r}: use one of {', '.join(_OPTIONS)}")
    options, constants = dict(_OPTIONS[generator]), {}
    tunable = [field.name for field in fields(ato.Constants)] if options else []
    try:
        for key, text in parse_qsl(query):
            if key in options:
                options[key] = TypeAdapter(type(options[key])).validate_python(text)
            elif key in tunable:
                constants[key] = text.split(",") if "," in text else text
            else:
                known = ", ".join([*options, *tunable]) or "none"
                raise InputError(f"{generator} has no setting {key!r}: it has {known}")
        return generator, options, TypeAdapter(ato.Constants).validate_python(constants)
    except ValidationError as error:
        raise InputError(f"{source} has an invalid setting: {error.errors()[0]['msg']}") from None
