"""The two losses and the temperature. Logits are (batch, 2), false first; losses are (batch,)."""

import torch
from torch import Tensor
from torch.nn import functional

_SAMPLE_COUNT = 4
_SPHERICAL_WEIGHT = 0.75
_MIN_LOG_SCORE = -9.21
_INITIAL_SIGMA, _FINAL_SIGMA = 0.4, 0.1
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.5, 5.0  # The same limits as Laya's.


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        logits[:, 1] - logits[:, 0], labels, reduction="none"
    )


def compute_rlcd_loss(logits: Tensor, labels: Tensor, fraction_done: float) -> Tensor:
    """Return cross-entropy plus a policy gradient on noisy logits, rewarded by proper scores.

    Departure from Laya: advantages are not divided by their standard deviation. Most batches
    contain no fraud, and normalising their tiny advantages biases all probabilities downwards.
    """
    sigma = _INITIAL_SIGMA + (_FINAL_SIGMA - _INITIAL_SIGMA) * fraction_done
    targets = torch.stack([1 - labels, labels], dim=-1)
    noise = sigma * torch.randn(_SAMPLE_COUNT, *logits.shape, device=logits.device)
    sampled_logits = logits.detach() + noise - noise.mean(-1, keepdim=True)  # (sample, batch, 2)
    probabilities = sampled_logits.softmax(-1)
    log_score = (targets * sampled_logits.log_softmax(-1).clamp(min=_MIN_LOG_SCORE)).sum(-1)
    spherical_score = (targets * probabilities).sum(-1) / probabilities.norm(dim=-1)
    rewards = log_score + _SPHERICAL_WEIGHT * spherical_score
    advantages = rewards - rewards.mean(0)
    negative_log_density = (sampled_logits - logits).square().sum(-1) / (2 * sigma**2)
    return (advantages * negative_log_density).mean(0) + compute_cross_entropy(logits, labels)


def fit_temperature(corrections: Tensor, offsets: Tensor, labels: Tensor, weights: Tensor) -> float:
    """Return the T at which offsets + corrections / T has the least cross-entropy."""
    # The loss is convex in 1 / T, so the best value within the limits is the clamped optimum.
    inverse_temperature = torch.ones((), dtype=corrections.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [inverse_temperature], max_iter=100, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        value = functional.binary_cross_entropy_with_logits(
            offsets + corrections * inverse_temperature, labels, weights
        )
        value.backward()
        return value

    optimizer.step(compute_loss)
    return 1 / inverse_temperature.clamp(1 / _MAX_TEMPERATURE, 1 / _MIN_TEMPERATURE).item()
