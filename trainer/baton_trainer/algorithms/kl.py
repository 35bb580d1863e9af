"""The KL divergence from the reference: its estimators, its term in the loss, and its adaptive coefficient."""

import torch

from baton_trainer.config import KlConfig, KlEstimator


def kl_estimate(log_probs: torch.Tensor, reference_log_probs: torch.Tensor, estimator: KlEstimator) -> torch.Tensor:
    difference = log_probs - reference_log_probs
    match estimator:
        case "k1":
            return difference
        case "abs":
            return difference.abs()
        case "k2":
            return difference.square() / 2
        case "k3":
            difference = difference.clamp(-20, 20)
            return (torch.expm1(-difference) + difference).clamp(max=10)


def kl_penalty(log_probs: torch.Tensor, reference_log_probs: torch.Tensor, estimator: KlEstimator) -> torch.Tensor:
    """Returns the KL estimate as a loss term.

    The gradient of k1 is zero in expectation, so it would restrain nothing. The term keeps k1's value and takes the
    gradient of k2, which is an unbiased estimate of the divergence's own gradient.
    """
    estimate = kl_estimate(log_probs, reference_log_probs, estimator)
    if estimator != "k1":
        return estimate
    squared = kl_estimate(log_probs, reference_log_probs, "k2")
    return estimate.detach() + (squared - squared.detach())


def adapted_coefficient(coefficient: float, measured_kl: float, samples: int, config: KlConfig) -> float:
    if config.target is None:
        return coefficient
    error = min(max(measured_kl / config.target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(samples / config.horizon, 1))
