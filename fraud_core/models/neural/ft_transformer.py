"""The FT-Transformer (Gorishniy et al., 2021): attention over every column."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from fraud_core.models.neural.transformer import (
    ARTICLE_SETTINGS,
    CategoryTokens,
    TabularNetwork,
    TransformerBlock,
    TransformerModel,
    TransformerSettings,
    get_group_shape,
    group_columns,
)


class NumberTokens(nn.Module):
    """(batch, channel_count, numeric_count) -> (batch, token_count, d_token)

    Departure from the paper, which has one token per column: a token is the sum of a group of
    columns' embeddings, so `max_tokens` bounds the cost of attention on wide tables.
    """

    def __init__(self, number_shape: tuple[int, int], max_tokens: int, d_token: int) -> None:
        super().__init__()
        channel_count, numeric_count = number_shape
        self.max_tokens = max_tokens
        token_count, group_size = get_group_shape(numeric_count, max_tokens)
        input_count = channel_count * group_size
        self.weight = nn.Parameter(
            torch.randn(token_count, input_count, d_token) * 0.3 / math.sqrt(input_count)
        )
        self.bias = nn.Parameter(torch.randn(token_count, d_token) * 0.3)

    def forward(self, numbers: Tensor) -> Tensor:
        groups = group_columns(numbers, self.max_tokens)  # (batch, channel, token, column)
        groups = groups.permute(2, 0, 1, 3).flatten(2)  # (token, batch, channel * column)
        return (groups @ self.weight).transpose(0, 1) + self.bias


class FtNetwork(TabularNetwork):
    def __init__(
        self,
        number_shape: tuple[int, int],
        category_sizes: list[int],
        settings: TransformerSettings,
    ) -> None:
        super().__init__()
        d_token, max_tokens = settings.d_token, settings.max_tokens
        category_token_count = round(
            max_tokens * len(category_sizes) / max(len(category_sizes) + number_shape[1], 1)
        )
        self.categories = CategoryTokens(
            category_sizes, min(max(category_token_count, 1), max_tokens - 1), d_token
        )
        self.numbers = NumberTokens(number_shape, max_tokens - self.categories.token_count, d_token)
        self.summary = nn.Parameter(torch.zeros(d_token))  # The paper's [CLS] token.
        self.blocks = nn.ModuleList(TransformerBlock(settings) for _ in range(settings.n_layers))
        self.norm = nn.LayerNorm(d_token)
        self.output = nn.Linear(d_token, 1)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        summary = self.summary.expand(len(numbers), 1, -1)
        tokens = torch.cat([summary, self.categories(categories), self.numbers(numbers)], dim=1)
        *inner_blocks, last_block = self.blocks
        for block in inner_blocks:
            tokens = block(tokens)
        return self.output(self.norm(last_block(tokens, output_count=1))).flatten()


class FtTransformer(TransformerModel[TransformerSettings]):
    presets: ClassVar = {"default": TransformerSettings(), "article": ARTICLE_SETTINGS}

    def build_network(
        self, number_shape: tuple[int, int], category_sizes: list[int]
    ) -> TabularNetwork:
        return FtNetwork(number_shape, category_sizes, self.settings)
