"""A GRU over each account's latest rows, which corrects a state filter over all of them."""

from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from pydantic import Field
from safetensors.numpy import load_file, save_file

from fraud_core.data.split import Split
from fraud_core.errors import DoesNotApply
from fraud_core.features.encoders.ordinal import MAX_CARDINALITY
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.account_states import AccountStates
from fraud_core.models.base import FitContext, Model
from fraud_core.models.neural.gru import network
from fraud_core.models.neural.gru.sequences import Summaries
from fraud_core.models.neural.gru.steps import StepEncoder, Steps
from fraud_core.models.neural.inputs import BatchLoader, NetworkEncoder
from fraud_core.models.neural.training_loop import TrainingLoop, TrainingSettings
from fraud_core.models.occlusion import compute_occlusion_attributions, list_input_names

_FILE = "network.safetensors"


class GruSettings(TrainingSettings, frozen=True):
    learning_rate: float = Field(default=0.01, gt=0)
    window: int = Field(default=10, ge=1, le=100)  # Rows per window, including the scored one.
    d_state: int = Field(default=24, ge=1)
    d_hidden: int = Field(default=64, ge=1)
    dropout: float = Field(default=0.2, ge=0, lt=1)
    filter_rounds: int = Field(default=60, ge=0)  # The maximum. 0 disables the state filter.


class Gru(Model[GruSettings]):
    presets: ClassVar = {
        "default": GruSettings(),
        "article": GruSettings(
            d_state=32,
            d_hidden=16,
            dropout=0.3,
            filter_rounds=0,
            n_bins=0,
            damping=0,
            learning_rate=3e-3,
        ),
    }
    step_encoder: StepEncoder
    inputs: NetworkEncoder
    weights: network.Weights
    _fitted_params: dict[str, str | float]

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        if not rows.plan.entities:
            raise DoesNotApply("The GRU follows accounts through time: set entities and time")
        settings = self.settings
        context.progress(0.0, "fitting the state filter")
        self.step_encoder = StepEncoder.fit(rows, split, settings.filter_rounds, context)
        steps = self.step_encoder.transform(rows, split.train)
        training_loop = TrainingLoop(split, settings, context.seed)
        self.inputs, load_rows = NetworkEncoder.fit(rows, split, training_loop, context.seed)

        def load_inputs(row_indices: np.ndarray) -> tuple[np.ndarray, ...]:
            return *load_rows(row_indices), *steps.get_windows(row_indices, settings.window)

        weights = network.initialize_weights(
            load_inputs(training_loop.sampled_indices[0]),
            n_values=sum(self.inputs.encoder.category_sizes),
            n_step_values=MAX_CARDINALITY * len(self.step_encoder.ordinal_encoders),
            d_state=settings.d_state,
            d_hidden=settings.d_hidden,
            seed=context.seed,
        )
        has_filter = self.step_encoder.state_filter is not None
        weights["output_bias"] += (
            -training_loop.prior_shift if has_filter else training_loop.sample_log_odds
        )

        from fraud_core.models.neural.gru import training  # Scoring needs no TensorFlow.

        weights, step_count = training.train_gru(
            weights, load_inputs, training_loop, settings.dropout, context
        )
        # In float32, a row's last digits depend on the size of its batch.
        self.weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
        self.weights["output_bias"] += training_loop.prior_shift
        parameter_count = sum(weight.size for weight in weights.values())
        self._fitted_params = {
            "steps": step_count,
            "parameters": parameter_count,
            "device": training.DEVICE,
        }

        log_odds = np.full(len(rows), np.nan)
        log_odds[split.held] = self._score_steps(rows, split.held, steps, is_validation=True)
        return log_odds

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        if not len(row_indices):
            return np.empty(0)
        steps = self.step_encoder.transform(rows, row_indices, rows.account_states.get(self))
        return self._score_steps(rows, row_indices, steps)

    def compute_contributions(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Occlude each input in the scored row and in the earlier rows of its window."""
        names, states = list_input_names(rows), rows.account_states.get(self)
        distinct, inverse = np.unique(row_indices, return_inverse=True)
        contributions = np.empty((len(names), len(distinct)))
        for indices, windows in self.step_encoder.iter_windows(
            rows, distinct, states, self.settings.window
        ):
            attributions = compute_occlusion_attributions(
                rows, distinct[indices], partial(self._score_occluded, windows)
            )
            contributions[:, indices] = list(attributions.values())
        return dict(zip(names, contributions[:, inverse], strict=True))

    def create_account_states(self, plan: FeaturePlan) -> AccountStates:
        return self.step_encoder.create_states(plan, self.settings.window)

    def update_account_states(self, rows: ModelInput) -> None:
        self.step_encoder.update_states(rows, rows.account_states[self], self.settings.window)

    def save(self, directory: Path) -> None:
        self.step_encoder.save(directory / "steps")
        self.inputs.save(directory)
        save_file(self.weights, directory / _FILE)

    @classmethod
    def load(cls, directory: Path, settings: GruSettings) -> Self:
        model = cls(settings)
        model.step_encoder = StepEncoder.load(directory / "steps")
        model.inputs = NetworkEncoder.load(directory)
        model.weights = load_file(directory / _FILE)
        return model

    def get_fitted_params(self) -> dict[str, str | float]:
        return self._fitted_params

    def _score_steps(
        self,
        rows: ModelInput,
        row_indices: np.ndarray,
        steps: Steps,
        *,
        is_validation: bool = False,
    ) -> np.ndarray:
        def predict_batch(load_rows: BatchLoader, batch: np.ndarray) -> np.ndarray:
            def load_inputs(indices: np.ndarray) -> tuple[np.ndarray, ...]:
                return *load_rows(indices), *steps.get_windows(batch[indices], self.settings.window)

            return network.predict(self.weights, load_inputs, np.arange(len(batch)))

        return self.inputs.score(rows, row_indices, predict_batch, is_validation=is_validation)

    def _score_occluded(self, windows: Summaries, copies: ModelInput, batch: slice) -> np.ndarray:
        """Score occluded copies. The recurrence runs once for all inputs that no step reads."""
        step_inputs = self.step_encoder.list_step_inputs(copies)
        columns = [
            step_inputs.index(n) if n in step_inputs else -1 for n in list_input_names(copies)
        ]
        variants, variant_indices = np.unique([*columns, -1], return_inverse=True)
        window_indices = np.arange(len(windows["lengths"]))[batch]
        count = len(window_indices)
        steps = self.step_encoder.encode_occluded(
            windows, np.tile(window_indices, len(variants)), variants.repeat(count)
        )
        arrays = steps.get_windows(np.arange(count * len(variants)), self.settings.window)
        *step_arrays, log_odds = network.cast_arrays(arrays, np.float64)
        states = network.run_recurrence(np, self.weights, *step_arrays)

        load_rows = self.inputs.create_loader(
            self.inputs.encoder.transform(copies, np.arange(len(copies)))
        )
        sources = (count * variant_indices[:, None] + np.arange(count)).ravel()
        scores = np.empty(len(copies))
        for indices in np.array_split(
            np.arange(len(copies)), len(copies) // network.ROWS_PER_BATCH + 1
        ):
            inputs = (*load_rows(indices), states[sources[indices]], log_odds[sources[indices]])
            scores[indices] = network.run_head(
                np, self.weights, network.cast_arrays(inputs, np.float64)
            )
        return scores
