"""Computes a `Loss`: which per-token inputs it needs, each token's weight, and each token's loss."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch

from baton_trainer.algorithms.kl import kl_penalty
from baton_trainer.algorithms.losses.base import LossInputs, PolicyLoss, bounded_ratio
from baton_trainer.types import Array, Loss, TokenBatch

Tensors = Mapping[str, torch.Tensor]
Column = TypeVar("Column", Array, torch.Tensor)


def required_columns(loss: Loss) -> list[str]:
    if loss.role == "critic":
        return ["values", "returns"]
    policy_loss = loss.config.part_class
    names = ["log_probs", "advantages"] if policy_loss.needs_advantages else []
    if policy_loss.needs_reference or (policy_loss.needs_advantages and loss.kl_coefficient):
        names.append("reference_log_probs")
    if policy_loss.needs_critic:
        names.append("values")
    return names


def loss_weights(batch: TokenBatch, trajectories: Array, average: str) -> Array:
    """Returns token weights that average the loss over tokens or over trajectories.

    `trajectories[i]` is the index of the trajectory that sequence i belongs to.
    """
    mask = batch.columns["loss_mask"]
    divisor = loss_divisor(batch, trajectories, average)
    if average == "token":
        return np.asarray(mask / divisor, np.float32)
    owners = np.repeat(trajectories, np.diff(batch.offsets))
    lengths = np.bincount(owners, mask)
    return np.asarray(mask / np.maximum(lengths[owners] * divisor, 1), np.float32)


def loss_divisor(batch: TokenBatch, trajectories: Array, average: str) -> int:
    """Returns how many tokens, or trajectories, the loss is averaged over."""
    mask = batch.columns["loss_mask"]
    if average == "token":
        return max(int(mask.sum()), 1)
    owners = np.repeat(trajectories, np.diff(batch.offsets))
    return max(int(np.count_nonzero(np.bincount(owners, mask))), 1)


def trajectory_means(batch: TokenBatch, trajectories: Array, column: Array) -> Array:
    """Returns, for each token, the mean of `column` over the unmasked tokens of that token's trajectory."""
    mask = batch.columns["loss_mask"]
    owners = np.repeat(trajectories, np.diff(batch.offsets))
    means = np.bincount(owners, np.where(mask, column, 0)) / np.maximum(np.bincount(owners, mask), 1)
    return np.asarray(means[owners], np.float32)


def per_token(loss: Loss, outputs: torch.Tensor, entropy: torch.Tensor, columns: Tensors) -> Tensors:
    """Returns each token's loss and metrics. Inputs are [sequences, response tokens], and 0 at masked tokens."""
    if loss.role == "critic":
        errors = value_loss(outputs, columns["values"], columns["returns"], loss.config.value_clip)
        return {"loss": errors, "value/mean": outputs}
    return _policy_terms(loss, outputs, entropy, columns)


def anchor_of(columns: Mapping[str, Column]) -> Column:
    """Returns the old log-probs of PPO's ratio: the trainer's if it computed them, or else the replicas'."""
    return columns.get("anchor_log_probs", columns["log_probs"])


def value_loss(values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    """The critic's loss: half the squared error of its value, or of that value clipped, whichever is worse."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def _policy_terms(loss: Loss, log_probs: torch.Tensor, entropy: torch.Tensor, columns: Tensors) -> Tensors:
    config = loss.config
    policy_loss: PolicyLoss = config.build()
    inputs = LossInputs(
        log_probs=log_probs,
        anchor_log_probs=anchor_of(columns) if "log_probs" in columns else log_probs.detach(),
        advantages=columns["advantages"] if "advantages" in columns else torch.zeros_like(log_probs),
        mask=columns["loss_mask"],
        entropy=entropy,
        token_ids=columns["token_ids"],
        config=config,
        reference_log_probs=columns.get("reference_log_probs"),
        values=columns.get("values"),
        trajectory_log_ratio=columns.get("trajectory_log_ratio"),
    )
    values = policy_loss(inputs)
    if not isinstance(values, torch.Tensor) or values.shape != log_probs.shape:
        raise ValueError(f"{config.function} must return a tensor of [samples, response tokens]")
    if not policy_loss.needs_advantages:
        return {"loss": values, "entropy": entropy}

    sampled = columns["log_probs"]
    if "anchor_log_probs" in columns:
        values = values * bounded_ratio(inputs.anchor_log_probs, sampled).clamp(max=config.importance_cap)
    if config.entropy_bonus:
        values = values - config.entropy_bonus * entropy
    if loss.kl_coefficient:
        values = values + loss.kl_coefficient * kl_penalty(log_probs, columns["reference_log_probs"], loss.kl_estimator)
    clipped = policy_loss.clipped(inputs)
    clipped_positive = (clipped & (inputs.advantages > 0)).float()
    clipped_negative = (clipped & (inputs.advantages < 0)).float()
    return {
        "loss": values,
        "entropy": entropy,
        "ratio/mean": inputs.ratio,
        "ratio/clipped": clipped_positive + clipped_negative,
        "ratio/clipped_positive": clipped_positive,
        "ratio/clipped_negative": clipped_negative,
        "logprob_gap/mean": (log_probs - sampled).abs(),
    }
