"""Runs a ModernBERT base on a GPU: packed rows in half precision, and CUDA graphs in training."""

import logging
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from fraud_core.models.neural.cuda_graphs import GraphedForward, copy_to_device
from fraud_core.models.system_one.batches import BatchRunner, has_bfloat16, split_indices
from fraud_core.models.system_one.network import DecisionNetwork
from fraud_core.models.system_one.packed_encoder import PackedEncoder, supports_packing
from fraud_core.models.system_one.prompts import PromptBuilder

# Each shape needs its own CUDA graph, so a training batch's sizes are rounded up to multiples.
_TOKEN_COUNT_MULTIPLE = 256
_HEAD_LENGTH_MULTIPLE = 128

logger = logging.getLogger(__name__)


def can_pack_rows(network: DecisionNetwork) -> bool:
    """FlashAttention and bfloat16 both require NVIDIA Ampere or later."""
    device = next(network.parameters()).device
    return has_bfloat16(device) and supports_packing(network.encoder.config)


def pack_sequences(
    sequences: Sequence[list[int]], pad_id: int, token_count_multiple: int
) -> tuple[Tensor, ...]:
    """Return the arguments of `_PackedNetwork.forward`, on the CPU.

    Padding up to `token_count_multiple` forms one more row, possibly empty, which is not scored.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    padding_length = -lengths.sum() % token_count_multiple
    token_ids = np.fromiter(chain(*sequences, [pad_id] * padding_length), np.int64)
    padded_lengths = np.append(lengths, padding_length)
    row_offsets = np.append(0, padded_lengths.cumsum())
    positions = np.arange(len(token_ids)) - row_offsets[:-1].repeat(padded_lengths)
    columns = np.arange(lengths.max() + -lengths.max() % _HEAD_LENGTH_MULTIPLE)
    # Masked columns index the following tokens: many equal indices would slow the backward pass.
    token_indices = (row_offsets[:-2, None] + columns) % len(token_ids)
    is_token = columns < lengths[:, None]
    arrays = (token_ids, positions, row_offsets.astype(np.int32), token_indices, is_token)
    return tuple(map(torch.from_numpy, arrays))


class _PackedNetwork(nn.Module):
    """`network` with its encoder on packed rows. The head, which is 4% of it, reads padded rows."""

    def __init__(
        self, network: DecisionNetwork, prompt_builder: PromptBuilder, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.network, self.markers, self.dtype = network, prompt_builder.markers, dtype
        max_length = max(prompt_builder.max_tokens, _TOKEN_COUNT_MULTIPLE)
        self.encoder = PackedEncoder(network.encoder, dtype, max_length)

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        row_offsets: Tensor,
        token_indices: Tensor,
        is_token: Tensor,
    ) -> Tensor:
        hidden = self.encoder(token_ids, positions, row_offsets)[token_indices]
        with torch.autocast(
            hidden.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False
        ):
            return self.network.apply_head(hidden, is_token, self.markers)


class PackedRunner(BatchRunner):
    """A `BatchRunner` whose matrix products are in `dtype`. Requires `can_pack_rows(network)`."""

    def __init__(
        self,
        network: DecisionNetwork,
        prompt_builder: PromptBuilder,
        micro_batch_size: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(network, prompt_builder, micro_batch_size)
        self._packed_network = _PackedNetwork(network, prompt_builder, dtype)
        self._graphed_forward: GraphedForward | None = None

    def compute_logits(self, sequences: Sequence[list[int]]) -> Tensor:
        if not torch.is_grad_enabled():
            inputs = pack_sequences(sequences, self.prompt_builder.pad_id, token_count_multiple=1)
            return self._packed_network(*(copy_to_device(tensor, self.device) for tensor in inputs))
        if self._graphed_forward is None:
            self._graphed_forward = GraphedForward(self._packed_network, self.network.parameters())
        return self._graphed_forward(
            *pack_sequences(sequences, self.prompt_builder.pad_id, _TOKEN_COUNT_MULTIPLE)
        )

    def compute_corrections(self, sequences: Sequence[list[int]]) -> np.ndarray:
        corrections = super().compute_corrections(sequences)
        overflow_indices = np.flatnonzero(~np.isfinite(corrections))  # float16 ends at 65,504.
        if len(overflow_indices):
            float32_runner = BatchRunner(self.network, self.prompt_builder, self.micro_batch_size)
            corrections[overflow_indices] = float32_runner.compute_corrections(
                [sequences[index] for index in overflow_indices.tolist()]
            )
        return corrections

    def plan_batches(
        self, lengths: np.ndarray, batch_size: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Rows are not grouped by length: random batches have similar totals, so few graphs."""
        return split_indices(rng.permutation(len(lengths)), batch_size)

    def prepare_training(self, sequences: Sequence[list[int]], compile_layers: bool) -> None:
        """Capture the largest possible batch first.

        Smaller batches then reuse its memory, and a resumed run compiles for the same shape and
        settles on the same `micro_batch_size` as an uninterrupted one.
        """
        lengths = np.array([len(sequence) for sequence in sequences])
        longest_indices = np.argsort(-lengths)[: self.micro_batch_size]

        def capture_first_batch(micro_batches: list[np.ndarray]) -> None:
            self.compute_logits([sequences[index] for index in micro_batches[0]])

        self._packed_network.encoder.set_compilation(compile_layers)
        try:
            self.run_in_micro_batches(longest_indices, capture_first_batch)
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning(
                "System One trains with uncompiled layers: torch.compile, which needs Triton and "
                "a C compiler, failed with %s",
                str(error).partition("\n")[0],
            )
            self._packed_network.encoder.set_compilation(False)
            self.run_in_micro_batches(longest_indices, capture_first_batch)

    def release_memory(self) -> None:
        self._graphed_forward = None
        super().release_memory()
