"""The training loop of the torch models: device selection, seeding and early stopping."""

from __future__ import annotations

import copy
import math
import os
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from fraud_core.models.neural.cuda_graphs import GraphedForward

if TYPE_CHECKING:
    from fraud_core.models.base import FitContext
    from fraud_core.models.neural.inputs import BatchLoader
    from fraud_core.models.neural.training_loop import Batch, TrainingLoop

SCORING_BATCH_SIZE = 512  # Small enough for the activations to stay in the CPU cache.


def choose_device() -> torch.device:
    """Return the worker's GPU if it has one, else its CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_deterministic(seed: int, threads: int) -> None:
    """Fix the seed, the threads and the GPU's kernels. Call it before building a network."""
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # Deterministic mode also fills new tensors, which is slow and unnecessary here.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class BestWeights:
    """Stores a copy of a network's trainable weights at its lowest loss."""

    def __init__(self, network: nn.Module) -> None:
        self.parameters = [weight for weight in network.parameters() if weight.requires_grad]
        self.loss = math.inf
        self.weights = self._copy_weights()

    def update_if_better(self, loss: float) -> bool:
        """Copy the current weights if `loss` is the lowest so far, and return whether it is."""
        is_best = loss < self.loss
        if is_best:
            self.loss, self.weights = loss, self._copy_weights()
        return is_best

    def restore(self) -> None:
        with torch.no_grad():
            for parameter, best in zip(self.parameters, self.weights, strict=True):
                parameter.copy_(best)

    def _copy_weights(self) -> list[torch.Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]


def train_network(
    network: nn.Module,
    inputs: BatchLoader,
    training_loop: TrainingLoop,
    context: FitContext,
    cuda_graphs: bool = False,
) -> int:
    """Train `network`, which returns (batch,) log-odds, in place. Return the number of steps.

    The final weights are the moving average with the lowest validation loss.
    """
    device = choose_device()
    network.to(device)
    averaged = copy.deepcopy(network).eval()
    network.train()
    best = BestWeights(averaged)
    weights, decay = list(network.parameters()), training_loop.settings.weight_decay
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ],
        fused=True,
    )
    forward = GraphedForward(network, weights) if cuda_graphs and device.type == "cuda" else network

    def run_step(batch: Batch) -> float:
        labels, row_weights, *arguments = (
            torch.as_tensor(array, device=device)
            for array in (batch.labels, batch.weights, *inputs(batch.row_indices))
        )
        for group in optimizer.param_groups:
            group["lr"] = batch.learning_rate
        optimizer.zero_grad()
        log_odds = forward(*arguments)
        loss = nn.functional.binary_cross_entropy_with_logits(log_odds, labels, row_weights)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        with torch.no_grad():
            for average, weight in zip(best.parameters, weights, strict=True):
                average.lerp_(weight, batch.averaging_rate)
        return loss.item()

    def validate_average() -> bool:
        return best.update_if_better(
            training_loop.record_validation_loss(
                predict(averaged, inputs, training_loop.validation_indices), context
            )
        )

    step_count = training_loop.run(run_step, validate_average, context)
    best.restore()
    network.load_state_dict(averaged.state_dict())
    network.eval()
    return step_count


@torch.inference_mode()
def predict(network: nn.Module, inputs: BatchLoader, row_indices: np.ndarray) -> np.ndarray:
    """Return (len(row_indices),) outputs, computed on the network's device and in its dtype."""
    weight = next(network.parameters())
    outputs = np.empty(len(row_indices))
    for start in range(0, len(row_indices), SCORING_BATCH_SIZE):
        batch = slice(start, start + SCORING_BATCH_SIZE)
        arguments = [
            torch.as_tensor(array, device=weight.device) for array in inputs(row_indices[batch])
        ]
        arguments = [
            tensor.to(weight.dtype) if tensor.is_floating_point() else tensor
            for tensor in arguments
        ]
        outputs[batch] = network(*arguments).cpu().numpy()
    return outputs
