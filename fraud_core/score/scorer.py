"""Stateless scoring of raw rows, by replaying the history of their entities."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from fraud_core.data import column_names
from fraud_core.data.column_types import TIME
from fraud_core.data.frames import is_pandas
from fraud_core.errors import InputError, TransientError
from fraud_core.features.build import build_model_input
from fraud_core.features.history_checks import require_fresh
from fraud_core.features.model_input import ModelInput
from fraud_core.models.bundle import METADATA_FILE, ModelBundle
from fraud_core.score.frames import READ_AS_TEXT_FIX, to_frame
from fraud_core.score.history import History
from fraud_core.score.history_loader import HistoryLoader
from fraud_core.score.history_source import HistorySource
from fraud_core.score.legacy import find_altered_columns
from fraud_core.score.parser import RowParser
from fraud_core.score.quarantine import QuarantinedDates
from fraud_core.score.results import compute_results, get_result_schema

STALE_RELOAD_TIMEOUT_SECONDS = 30  # How long rows that would be refused wait for a reload.


def find_bundle_directory(directory: str | Path) -> Path:
    """Return `directory` if it is a saved model, or the saved model inside an MLflow model."""
    for pattern in (METADATA_FILE, f"artifacts/*/{METADATA_FILE}"):
        for metadata_path in Path(directory).glob(pattern):
            return metadata_path.parent
    raise InputError(
        f"{directory} holds no saved model: name a directory such as OUT/models/xgboost, or a "
        "registered model as models:/NAME@champion"
    )


def format_version(bundle: ModelBundle, registered_uri: str | None = None) -> str:
    """Return the value of `model_version`: dataset, model and a digest of all its files."""
    version = f"{bundle.dataset.name}/{bundle.spec.name}@{bundle.sha256[:12]}"
    return f"{registered_uri} ({version})" if registered_uri else version


class Scorer:
    """A saved model with its history. A call has no side effects.

    Args:
        bundle: The saved model. `Scorer.load` opens one from a directory.
        history: Earlier rows, as a path, a URL or a table in memory. By default, the source that
            the model was trained on.
        no_history: The rows of a call are their own only history.
        allow_stale: Score although the history lacks recent rows.
        **file_options: Dataset keys such as `date_order`, for rows that are formatted differently
            from the training table.

    Raises:
        InputError: An option is unknown or invalid.

    Example:
        >>> from fraud_core import load_dataset, read_raw
        >>> from fraud_core.benchmark import benchmark
        >>> source = "generated:ato?rows=3000"
        >>> model = benchmark(load_dataset(source), ["logistic"]).models["logistic"]
        >>> Scorer.load(model.bundle_folder).score(read_raw(source).tail(3)).columns[:2]
        ['fraud_probability', 'decision']
    """

    def __init__(
        self,
        bundle: ModelBundle,
        history: Any = None,
        *,
        no_history: bool = False,
        allow_stale: bool = False,
        **file_options: str | int | None,
    ) -> None:
        self.bundle, self.plan, self.allow_stale = bundle, bundle.plan, allow_stale
        self.parser = RowParser(bundle, file_options)
        self.history_source = HistorySource(self.parser, history, no_history)
        self._loader = HistoryLoader(self.history_source)

    @classmethod
    def load(cls, directory: str | Path, history: Any = None, **options: Any) -> Self:
        """Open the model in `directory`. The other arguments are those of `Scorer`.

        Raises:
            InputError: `directory` holds no saved model, or one whose files have changed.
        """
        return cls(ModelBundle.load(find_bundle_directory(directory)), history, **options)

    @property
    def version(self) -> str:
        """The dataset's and the model's names, and a digest of the model's files."""
        return format_version(self.bundle)

    @property
    def quarantined_dates(self) -> QuarantinedDates:
        """Those of the history as it was last read."""
        latest = self._loader.latest
        return latest.version.quarantined_dates if latest else QuarantinedDates()

    def score(self, raw: Any, *, reasons: bool = True) -> pl.DataFrame:
        """Score raw rows, which are also history for one another.

        Args:
            raw: A pandas or Polars frame, an Arrow table, a list of dicts, or a dict of one row
                or of columns.
            reasons: Explain each row that is not approved.

        Returns:
            `fraud_probability`, `decision` and the reasons, for each row in order.

        Raises:
            InputError: A column is missing or invalid, or the history cannot serve the rows.
        """
        typed = self.parse_rows(raw)
        return self.score_typed(typed, self.get_valid_history(typed), reasons=reasons)

    def prepare_model_input(self, raw: Any) -> tuple[ModelInput, np.ndarray]:
        """Return what the model reads, and the index in it of each raw row."""
        typed = self.parse_rows(raw)
        return self.build_model_input(typed, self.get_valid_history(typed))

    def parse_rows(self, raw: Any) -> pl.DataFrame:
        frame = to_frame(raw, self.parser.schema)
        self.complete_legacy_schema(frame, is_pandas(raw))
        return self.parser.parse_frame(frame, is_pandas(raw))

    def complete_legacy_schema(self, frame: pl.DataFrame, is_from_pandas: bool = False) -> None:
        """Infer the text formats of a format 1 model, if `frame` or its history needs them."""
        parser = self.parser
        if not parser.legacy_columns:
            return
        if self.history_source.is_used and len(frame):
            self.get_history()
        altered = find_altered_columns(frame, parser.legacy_columns, is_from_pandas)
        if not (altered := [name for name in altered if name in self.plan.inputs]):
            return
        self.history_source.infer_legacy_formats()
        unknown = [name for name in altered if name in parser.legacy_columns]
        if is_from_pandas and unknown:
            raise InputError(
                "pandas may have dropped leading zeros or NA values from "
                f"{column_names.format_list(unknown)}, and this format 1 model's source cannot be "
                f"read to tell: give the training table as `history`, or {READ_AS_TEXT_FIX}"
            )

    def get_history(self) -> History:
        """Return the history of a model with entities. It is empty with `no_history`."""
        try:
            return self._loader.get_history()
        except (InputError, TransientError) as error:
            raise self.history_source.describe_failure(error) from None

    def get_valid_history(
        self, typed: pl.DataFrame, known_times: np.ndarray | None = None
    ) -> History | None:
        """Return the history if it can serve `typed`, or None if the rows need none.

        `known_times` are those of further earlier rows that the caller holds.
        """
        if not self.plan.entities or typed.is_empty():
            return None
        history = self.get_history()
        try:
            self.validate_history(history, typed, known_times)
        except InputError:
            # A reload in progress may bring the missing rows.
            reloaded = self._loader.wait_for_reload(STALE_RELOAD_TIMEOUT_SECONDS)
            if reloaded is history:
                raise
            self.validate_history(history := reloaded, typed, known_times)
        return history

    def validate_history(
        self, history: History, typed: pl.DataFrame, known_times: np.ndarray | None = None
    ) -> None:
        """Raise InputError unless `history` can serve `typed`. Reads its time and account only."""
        if not self.history_source.is_used:
            return
        if not self.allow_stale:
            times = typed[TIME].to_numpy()
            if known_times is not None:
                times = np.append(times, known_times[known_times < times.max()])
            require_fresh(history.times, times)
            history.require_sufficient(typed, self.history_source.is_training_source)
        history.require_known_accounts(typed[self.plan.entities[0]])

    def label_rows(self, typed: pl.DataFrame, history: History) -> pl.DataFrame:
        # Format 1 matches reports with the history's rows only, and its scores must not change.
        is_legacy = self.parser.schema.get_format(self.parser.dataset.time or "").is_legacy
        return typed if is_legacy else history.label_rows(typed)

    def build_model_input(
        self, typed: pl.DataFrame, history: History | None
    ) -> tuple[ModelInput, np.ndarray]:
        """Return `typed` with the past of its entities, and the index in it of each row."""
        if history is None:
            return build_model_input(typed, self.plan), np.arange(len(typed))
        return history.build_model_input(self.label_rows(typed, history))

    def score_typed(
        self, typed: pl.DataFrame, history: History | None, *, reasons: bool = True
    ) -> pl.DataFrame:
        if typed.is_empty():
            return pl.DataFrame(schema=get_result_schema(reasons))
        rows, row_indices = self.build_model_input(typed, history)
        return compute_results(self.bundle, rows, row_indices, typed, reasons=reasons)
