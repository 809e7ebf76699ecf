"""The one interface through which every model family fits, scores, saves and loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from pydantic import BaseModel

from fraud_core.data.split import Split
from fraud_core.diagnostics import Diagnostic
from fraud_core.features.model_input import ModelInput
from fraud_core.models.calibration import CalibrationMethod
from fraud_core.utils.parallel import Item, Result, map_in_parallel
from fraud_core.utils.progress import ProgressCallback


class ModelSettings(BaseModel, frozen=True, extra="forbid"):
    """The base class of a family's settings. Each field is a key of `[model_settings.NAME]`.

    Args:
        calibration: "platt" or "isotonic". None selects one by cross-validation.

    Example:
        >>> class TreeSettings(ModelSettings, frozen=True):
        ...     depth: int = 4
        >>> TreeSettings(depth=6).model_dump()
        {'calibration': None, 'depth': 6}
    """

    calibration: CalibrationMethod | None = None


SettingsT = TypeVar("SettingsT", bound=ModelSettings)


@dataclass
class FitContext:
    """The resources of one `fit` call, and the curves and diagnostics that it records.

    Args:
        seed: The seed of every random choice.
        threads: The number of threads that the model may use.
        progress: Takes the fraction done and a message.
        checkpoint_directory: Persists if the process is killed, for a retry of the same job.
        curves: Series for MLflow, with one value per epoch or round.
        diagnostics: Notes for the report.

    Example:
        >>> FitContext(threads=2).map_in_parallel(abs, [-1, 2])
        [1, 2]
    """

    seed: int = 0
    threads: int = 1
    progress: ProgressCallback = lambda fraction_done, message: None
    checkpoint_directory: Path | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def map_in_parallel(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Apply a single-threaded function to independent items, on threads or on Dask."""
        return list(map_in_parallel(function, items, self.threads))


class Model(ABC, Generic[SettingsT]):
    """A model family. Scores are uncalibrated log-odds at the population's fraud rate.

    `check_model` tests a subclass against this contract.

    Args:
        settings: One of `presets`, with the user's overrides.

    Example:
        >>> sorted(Model.__abstractmethods__)
        ['fit', 'load', 'save', 'score']
    """

    presets: ClassVar[Mapping[str, Any]]  # Settings by name, "default" among them.

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings

    @abstractmethod
    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        """Fit the model, and return (n_rows,) out-of-fold log-odds.

        Every row of `split.held` needs a score from a model that was not fitted on it. Other
        training rows may have one; the rest are NaN. Raises `DoesNotApply` if `rows` lacks an
        input that the family requires.
        """

    @abstractmethod
    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        """Return the log-odds of `row_indices`. A row's score does not depend on the others."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Write the fitted state into the existing `directory`, with no pickle and no raw value."""

    @classmethod
    @abstractmethod
    def load(cls, directory: Path, settings: SettingsT) -> Self:
        """Read what `save` wrote."""

    def get_fitted_params(self) -> dict[str, str | float]:
        """Return the values that `fit` selected, such as a tree count, for MLflow and the card."""
        return {}

    def compute_contributions(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> dict[str, np.ndarray] | None:
        """Return each input's contribution to the log-odds, or None to use occlusion instead."""
        return None
