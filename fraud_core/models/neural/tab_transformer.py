"""The TabTransformer (Huang et al., 2020): attention over the categories, then an MLP."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fraud_core.models.neural.transformer import (
    ARTICLE_SETTINGS,
    CategoryTokens,
    TabularNetwork,
    TransformerBlock,
    TransformerModel,
    TransformerSettings,
)


class TabSettings(TransformerSettings, frozen=True):
    d_hidden: int = Field(default=128, ge=2)  # First MLP layer; the second has half the width.
    hidden_dropout: float = Field(default=0.2, ge=0, lt=1)


class TabNetwork(TabularNetwork):
    """Departure from the article: numeric features are scaled per column, not per row."""

    def __init__(
        self, number_shape: tuple[int, int], category_sizes: list[int], settings: TabSettings
    ) -> None:
        super().__init__()
        self.categories = CategoryTokens(category_sizes, settings.max_tokens, settings.d_token)
        layer_count = settings.n_layers if category_sizes else 0
        self.blocks = nn.Sequential(*(TransformerBlock(settings) for _ in range(layer_count)))
        d_input = self.categories.token_count * settings.d_token + math.prod(number_shape)
        self.perceptron = nn.Sequential(
            nn.Linear(d_input, settings.d_hidden),
            nn.ReLU(),
            nn.Dropout(settings.hidden_dropout),
            nn.Linear(settings.d_hidden, settings.d_hidden // 2),
            nn.ReLU(),
            nn.Dropout(settings.hidden_dropout / 2),
        )
        self.output = nn.Linear(settings.d_hidden // 2, 1)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        tokens = self.blocks(self.categories(categories))
        joined = torch.cat([tokens.flatten(1), numbers.flatten(1)], dim=1)
        return self.output(self.perceptron(joined)).flatten()


class TabTransformer(TransformerModel[TabSettings]):
    presets: ClassVar = {
        "default": TabSettings(d_token=16, n_layers=1, d_feedforward=32),
        "article": TabSettings(**ARTICLE_SETTINGS.model_dump()),
    }

    def build_network(
        self, number_shape: tuple[int, int], category_sizes: list[int]
    ) -> TabularNetwork:
        return TabNetwork(number_shape, category_sizes, self.settings)
