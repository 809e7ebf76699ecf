"""The layers and the `Model` implementation that both tabular transformers share."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fraud_core.data.split import Split
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext, Model
from fraud_core.models.neural import torch_training
from fraud_core.models.neural.inputs import BatchLoader, NetworkEncoder
from fraud_core.models.neural.training_loop import TrainingLoop, TrainingSettings

_WEIGHTS_FILE = "network.safetensors"


class TransformerSettings(TrainingSettings, frozen=True):
    d_token: int = Field(default=32, ge=1)
    n_heads: int = Field(default=2, ge=1)
    n_layers: int = Field(default=2, ge=1)
    d_feedforward: int = Field(default=64, ge=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    max_tokens: int = Field(default=12, ge=2)  # Beyond it, adjacent columns share a token.
    cuda_graphs: bool = False  # On a GPU, launch each forward and backward pass as one graph.

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.d_token % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide d_token ({self.d_token})")
        return self


# The article's sizes, for both of its transformers.
ARTICLE_SETTINGS = TransformerSettings(
    n_heads=4, n_layers=3, d_feedforward=128, dropout=0.1, max_tokens=64, n_bins=0, damping=0
)

TransformerSettingsT = TypeVar("TransformerSettingsT", bound=TransformerSettings)


def group_columns(columns: Tensor, max_groups: int) -> Tensor:
    """Fold the last axis into (group_count, group_size), padding it with zeros."""
    group_count, size = get_group_shape(columns.shape[-1], max_groups)
    padded = nn.functional.pad(columns, (0, group_count * size - columns.shape[-1]))
    return padded.unflatten(-1, (group_count, size))


def get_group_shape(column_count: int, max_groups: int) -> tuple[int, int]:
    size = max(math.ceil(column_count / max_groups), 1)
    return math.ceil(column_count / size), size


class CategoryTokens(nn.Module):
    """(batch, category_count) -> (batch, token_count, d_token)"""

    def __init__(self, category_sizes: list[int], max_tokens: int, d_token: int) -> None:
        super().__init__()
        self.max_tokens = max_tokens
        self.token_count, group_size = get_group_shape(len(category_sizes), max_tokens)
        self.embedding = nn.Embedding(1 + sum(category_sizes), d_token, padding_idx=0)
        with torch.no_grad():
            self.embedding.weight *= 0.3 / math.sqrt(group_size)

    def forward(self, categories: Tensor) -> Tensor:
        return self.embedding(group_columns(categories + 1, self.max_tokens)).sum(dim=2)


class TransformerBlock(nn.Module):
    """(batch, token_count, d_token) -> (batch, output_count, d_token), for the first tokens.

    Departure from the article: pre-normalisation, which is stable at a high learning rate.
    """

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        d_token = settings.d_token
        self.head_count = settings.n_heads
        self.norm = nn.LayerNorm(d_token)
        self.query, self.key, self.value, self.merge = (
            nn.Linear(d_token, d_token) for _ in range(4)
        )
        self.feedforward = nn.Sequential(
            nn.LayerNorm(d_token),
            nn.Linear(d_token, settings.d_feedforward),
            nn.ReLU(),
            nn.Linear(settings.d_feedforward, d_token),
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, tokens: Tensor, output_count: int | None = None) -> Tensor:
        normed = self.norm(tokens)
        query, key, value = (
            projection.unflatten(2, (self.head_count, -1)).transpose(
                1, 2
            )  # (batch, head, token, d_head)
            for projection in (
                self.query(normed[:, :output_count]),
                self.key(normed),
                self.value(normed),
            )
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        attended = self.merge(attended.transpose(1, 2).flatten(2))
        tokens = tokens[:, :output_count] + self.dropout(attended)
        return tokens + self.dropout(self.feedforward(tokens))


class TabularNetwork(nn.Module):
    """Maps `NetworkEncoder`'s numeric and categorical inputs to (batch,) log-odds."""

    output: nn.Linear  # The last layer.


class TransformerModel(Model[TransformerSettingsT]):
    inputs: NetworkEncoder
    network: TabularNetwork
    step_count: int

    @abstractmethod
    def build_network(
        self, number_shape: tuple[int, int], category_sizes: list[int]
    ) -> TabularNetwork:
        """Return a new network."""

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        torch_training.make_deterministic(context.seed, context.threads)
        training_loop = TrainingLoop(split, self.settings, context.seed)
        self.inputs, training_loader = NetworkEncoder.fit(rows, split, training_loop, context.seed)
        self.network = self.build_network(
            self.inputs.number_shape, self.inputs.encoder.category_sizes
        )
        nn.init.constant_(self.network.output.bias, training_loop.sample_log_odds)
        self.step_count = torch_training.train_network(
            self.network, training_loader, training_loop, context, self.settings.cuda_graphs
        )
        with torch.no_grad():
            self.network.output.bias.add_(training_loop.prior_shift)
        # In float32, a row's rounding error depends on its batch size.
        self.network.double()

        out_of_fold_logits = np.full(len(rows), np.nan)
        out_of_fold_logits[split.held] = self.inputs.score(
            rows, split.held, self._predict_logits, is_validation=True
        )
        return out_of_fold_logits

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        return self.inputs.score(rows, row_indices, self._predict_logits)

    def save(self, directory: Path) -> None:
        self.inputs.save(directory)
        save_file(self.network.state_dict(), directory / _WEIGHTS_FILE)

    @classmethod
    def load(cls, directory: Path, settings: TransformerSettingsT) -> Self:
        model = cls(settings)
        model.inputs = NetworkEncoder.load(directory)
        model.network = model.build_network(
            model.inputs.number_shape, model.inputs.encoder.category_sizes
        )
        model.network.double().load_state_dict(load_file(directory / _WEIGHTS_FILE))
        model.network.to(torch_training.choose_device()).eval()
        return model

    def get_fitted_params(self) -> dict[str, str | float]:
        return {
            "steps": self.step_count,
            "parameters": sum(weight.numel() for weight in self.network.parameters()),
            "device": self.network.output.bias.device.type,
        }

    def _predict_logits(self, inputs: BatchLoader, row_indices: np.ndarray) -> np.ndarray:
        return torch_training.predict(self.network, inputs, np.arange(len(row_indices)))
