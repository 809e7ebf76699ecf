"""Runs token sequences through the network in padded batches of similar length."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fraud_core.errors import InputError
from fraud_core.models.system_one.network import DecisionNetwork
from fraud_core.models.system_one.prompts import PromptBuilder

_BATCHES_PER_SORT_POOL = 8  # Sorting a whole epoch could give single-class batches.


class BatchRunner:
    """Runs padded micro-batches, and halves `micro_batch_size` on an out-of-memory error."""

    def __init__(
        self, network: DecisionNetwork, prompt_builder: PromptBuilder, micro_batch_size: int
    ) -> None:
        self.network, self.prompt_builder = network, prompt_builder
        self.micro_batch_size = micro_batch_size
        self.device = next(network.parameters()).device

    def compute_logits(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return (len(sequences), 2) logits from one pass."""
        rows = [torch.tensor(sequence) for sequence in sequences]
        token_ids = pad_sequence(rows, batch_first=True, padding_value=self.prompt_builder.pad_id)
        is_token = (
            torch.arange(token_ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        )
        # Training only: in bfloat16, a row's score would depend on its batch and hardware.
        use_bfloat16 = torch.is_grad_enabled() and has_bfloat16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16):
            return self.network(
                token_ids.to(self.device), is_token.to(self.device), self.prompt_builder.markers
            )

    @torch.no_grad()
    def compute_corrections(self, sequences: Sequence[list[int]]) -> np.ndarray:
        """Return logit(true) - logit(false) for each sequence."""
        self.network.eval()
        corrections = np.empty(len(sequences))
        row_order = np.argsort([-len(sequence) for sequence in sequences])

        def score_batches(batches: list[np.ndarray]) -> None:
            # One copy at the end, so that the host prepares a batch while the GPU runs the last.
            outputs = [
                self.compute_logits([sequences[index] for index in batch]) for batch in batches
            ]
            logits = torch.cat(outputs).cpu().double()
            corrections[row_order] = (logits[:, 1] - logits[:, 0]).numpy()

        if sequences:
            self.run_in_micro_batches(row_order, score_batches)
        return corrections

    def plan_batches(
        self, lengths: np.ndarray, batch_size: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the row indices of each training batch of an epoch."""
        return shuffle_batches(lengths, batch_size, rng)

    def prepare_training(self, sequences: Sequence[list[int]], compile_layers: bool) -> None:
        """Do any work that must precede the first step. Padded batches need none."""

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def run_in_micro_batches(
        self, row_indices: np.ndarray, function: Callable[[list[np.ndarray]], None]
    ) -> None:
        """Call `function` on micro-batches of `row_indices`. Restart smaller if out of memory."""
        while True:
            try:
                return function(split_indices(row_indices, self.micro_batch_size))
            except torch.OutOfMemoryError:
                if self.micro_batch_size == 1:
                    raise InputError(
                        "System One ran out of memory on a single row: choose a smaller base"
                    ) from None
            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            self.micro_batch_size //= 2
            self.release_memory()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Older GPUs, such as the T4, emulate it."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def shuffle_batches(lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return an epoch's batches in random order, grouped by length to reduce padding."""
    pools = split_indices(rng.permutation(len(lengths)), size * _BATCHES_PER_SORT_POOL)
    batches = [
        batch
        for pool in pools
        for batch in split_indices(pool[np.argsort(-lengths[pool], kind="stable")], size)
    ]
    return [batches[index] for index in rng.permutation(len(batches))]


def split_indices(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
