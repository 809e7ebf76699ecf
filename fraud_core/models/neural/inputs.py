"""Framework-independent encoding of a `ModelInput` for the neural networks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import EncodedFeatures, Encoder
from fraud_core.features.encoders.scaler import Scaler
from fraud_core.features.model_input import ModelInput
from fraud_core.models.neural.training_loop import TrainingLoop

_BINS_FILE = "bins.safetensors"
_ENCODING_BATCH_SIZE = 65_536  # Bounds the memory of scoring.
_BIN_SAMPLE_SIZE = 4_000  # Per class.
_MIN_BIN_WIDTH = 0.05  # In standard deviations.
_MIN_FEATURE_SCALE = 0.05

# Maps row indices to a network's arguments.
BatchLoader = Callable[[np.ndarray], tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class NetworkEncoder:
    """Encodes each numeric feature as channels: scaled value, missing indicator and `n_bins` bins.

    The bins are a piecewise linear encoding (Gorishniy et al., 2022), which lets a small network
    learn thresholds as a tree does.
    """

    encoder: Encoder
    scaler: Scaler
    edges: np.ndarray  # (n_bins, numeric_count)
    widths: np.ndarray  # (n_bins, numeric_count)
    means: np.ndarray  # (channel_count, numeric_count)
    feature_scales: np.ndarray  # (numeric_count,)

    @classmethod
    def fit(
        cls, rows: ModelInput, split: Split, training_loop: TrainingLoop, seed: int
    ) -> tuple[Self, BatchLoader]:
        """Return the encoder, and a loader of the rows that `training_loop` uses."""
        settings = training_loop.settings
        encoder = Encoder.fit(rows, split, seed)
        used_indices = np.union1d(training_loop.sampled_indices, training_loop.validation_indices)
        encoded = encoder.transform_training(rows, used_indices)
        encoded_index = np.zeros(len(rows), np.intp)
        encoded_index[used_indices] = np.arange(len(used_indices))

        # Quantiles of a class-balanced sample give narrow bins where the frauds are.
        sampled_indices = training_loop.sampled_indices.ravel()
        classes = [sampled_indices[split.labels[sampled_indices] == label] for label in (0, 1)]
        scaler = Scaler.fit(
            encoded.numbers[encoded_index[sampled_indices[: 10 * _BIN_SAMPLE_SIZE]]]
        )
        balanced = np.concatenate([np.resize(indices, _BIN_SAMPLE_SIZE) for indices in classes])
        sample = encoded.numbers[encoded_index[balanced]]
        scaled = scaler.transform(sample)
        quantiles = np.sort(scaled, axis=0)[
            np.linspace(0, len(scaled) - 1, settings.n_bins + 1).astype(int)
        ]
        edges, widths = quantiles[:-1], np.maximum(np.diff(quantiles, axis=0), _MIN_BIN_WIDTH)
        channels = _build_channels(scaled, np.isnan(sample), edges, widths)
        minority_count = min(len(np.unique(indices)) for indices in classes)
        scales = _compute_feature_scales(channels, minority_count, settings.damping)

        inputs = cls(encoder, scaler, edges, widths, channels.mean(axis=0), scales)
        load_encoded = inputs.create_loader(encoded)
        return inputs, lambda row_indices: load_encoded(encoded_index[row_indices])

    @property
    def number_shape(self) -> tuple[int, int]:
        """(channel_count, numeric_count) of one row."""
        return len(self.edges) + 2, self.edges.shape[1]

    def create_loader(self, encoded: EncodedFeatures) -> BatchLoader:
        """Return a loader of numeric channels and embedding indices for rows of `encoded`.

        Their shapes are (batch, channel_count, numeric_count) and (batch, category_count).
        """
        scaled = self.scaler.transform(encoded.numbers)
        missing = np.isnan(encoded.numbers) & self.scaler.has_missing
        sizes = np.array(self.encoder.category_sizes, np.int64)
        categories = encoded.categories + (np.cumsum(sizes) - sizes)

        def load_batch(indices: np.ndarray) -> tuple[np.ndarray, ...]:
            numbers = _build_channels(scaled[indices], missing[indices], self.edges, self.widths)
            numbers -= self.means
            numbers *= self.feature_scales
            return numbers, categories[indices]

        return load_batch

    def score(
        self,
        rows: ModelInput,
        row_indices: np.ndarray,
        predict: Callable[[BatchLoader, np.ndarray], np.ndarray],
        *,
        is_validation: bool = False,
    ) -> np.ndarray:
        """Encode `row_indices` in batches, and concatenate `predict(loader, indices)` of each.

        `loader` takes indices within the batch. With `is_validation`, rows are target-encoded
        without their own labels.
        """
        encode = self.encoder.transform_training if is_validation else self.encoder.transform
        scores = np.empty(len(row_indices))
        for start in range(0, len(row_indices), _ENCODING_BATCH_SIZE):
            batch = slice(start, start + _ENCODING_BATCH_SIZE)
            scores[batch] = predict(
                self.create_loader(encode(rows, row_indices[batch])), row_indices[batch]
            )
        return scores

    def save(self, directory: Path) -> None:
        self.encoder.save(directory)
        self.scaler.save(directory)
        bins = {
            "edges": self.edges,
            "widths": self.widths,
            "means": self.means,
            "gains": self.feature_scales,
        }
        save_file(bins, directory / _BINS_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        bins = load_file(directory / _BINS_FILE)
        return cls(
            Encoder.load(directory),
            Scaler.load(directory),
            edges=bins["edges"],
            widths=bins["widths"],
            means=bins["means"],
            feature_scales=bins["gains"],
        )


def _build_channels(
    scaled: np.ndarray, missing: np.ndarray, edges: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    channels = np.empty((len(scaled), 2 + len(edges), scaled.shape[1]), np.float32)
    channels[:, 0], channels[:, 1] = scaled, missing
    np.clip((scaled[:, None] - edges) / widths, 0, 1, out=channels[:, 2:])
    return channels


def _compute_feature_scales(
    channels: np.ndarray, minority_count: int, damping: float
) -> np.ndarray:
    """Return a scale in [0.05, 1] per numeric feature, low for weak univariate class separation.

    A network uses every input, and with a few hundred frauds it overfits the uninformative ones.
    Shrinkage grows with `damping` and falls with `minority_count`. The first half of `channels` is
    legitimate rows, and the second half frauds.
    """
    legitimate, frauds = np.split(channels, 2)
    separation = (frauds.mean(axis=0) - legitimate.mean(axis=0)) ** 2 / (
        channels.var(axis=0) + 1e-6
    )
    signal = minority_count * separation.max(axis=0) + 1e-6
    scales = signal / (signal + damping)
    return np.maximum(scales / scales.max(initial=0), _MIN_FEATURE_SCALE)
