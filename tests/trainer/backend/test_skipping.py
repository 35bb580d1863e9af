"""Samples that give no gradient are not computed, and nothing but the metrics shows it."""

import numpy as np
import pytest
import torch

from baton import Sample
from baton.model.prompts import PromptEncoder
from baton_trainer.algorithms import objectives
from baton_trainer.config import LossConfig
from baton_trainer.types import Loss
from tests.support import families, models, vision
from tests.support.backend import (
    TEMPERATURE,
    assert_same_gradients,
    backend_of,
    batch_of,
    grouped_samples,
    plain_scores,
    take_gradients,
    unclipped,
    uneven_samples,
    weights_of,
)

SAMPLES = [*grouped_samples(), *uneven_samples()]
ZEROED = [0, 3, 5, 6, 7, 8, 9, 12]
KEPT = [index for index in range(len(SAMPLES)) if index not in ZEROED]


def without_advantages(batch, sequences):
    """Masked tokens keep their NaN."""
    advantages = batch.columns["advantages"].copy()
    advantages[batch.token_indices(sequences)] *= 0
    return batch.with_columns(advantages=advantages)


def plain_pass(folder, batch, loss):
    """The gradients and the loss, from one pass of transformers' model for every sample."""
    model, total = models.load(folder), 0.0
    for index, segment in enumerate(batch.segments):
        own = {name: torch.tensor(column)[None] for name, column in batch.select([index]).columns.items()}
        mask = own["loss_mask"]
        columns = {name: column.where(mask, 0) for name, column in own.items()} | {"loss_mask": mask}
        scores = plain_scores(model, folder, segment)
        log_probs = scores[range(len(scores)), segment.response_ids][None].where(mask, 0)
        columns["token_ids"] = torch.zeros_like(log_probs, dtype=torch.long)
        terms = objectives.per_token(loss, log_probs, torch.zeros_like(log_probs), columns)
        weighted = (terms["loss"] * columns["loss_weights"]).sum()
        weighted.backward()
        total += weighted.item()
    return {f"model.{name}": weight.grad for name, weight in model.named_parameters()}, total


@pytest.mark.parametrize(
    ("function", "average"), [("ppo", "token"), ("gspo", "sequence"), ("cispo", "token"), ("sapo", "sequence")]
)
async def test_the_gradient_is_that_of_a_plain_pass_over_every_sample(llama, function, average):
    batch = without_advantages(batch_of(SAMPLES, average=average), ZEROED)
    batch.columns["advantages"][batch.offsets[1]] = 0  # One token without an advantage does not skip its sample.
    loss = Loss(LossConfig(function=function), temperature=TEMPERATURE)
    expected, expected_loss = plain_pass(llama, batch, loss)
    async with backend_of(llama, micro_batch_tokens=64) as backend:
        metrics = await backend.forward_backward(batch, loss)
        assert_same_gradients(take_gradients(backend.worker()), expected)
        of_the_kept = await backend.forward_backward(batch.select(KEPT), loss)
    assert metrics["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert (metrics["samples/skipped"], of_the_kept["samples/skipped"]) == (len(ZEROED), 0)
    assert metrics["tokens/total"] == sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in SAMPLES)
    assert metrics["tokens"] == batch.columns["loss_mask"].sum()
    for name in ("tokens/computed", "entropy", "ratio/mean", "ratio/clipped", "logprob_gap/mean"):
        assert metrics[name] == pytest.approx(of_the_kept[name]), name


async def test_adam_steps_as_usual_when_no_sample_has_an_advantage(llama, tmp_path):
    """The same loss as a user's own is never skipped. The first step gives Adam the momentum that moves the second."""
    code = "from baton_trainer.algorithms.losses.ppo import Ppo\ndef ppo(batch): return Ppo()(batch)"
    (tmp_path / "mine.py").write_text(code)
    batch = batch_of(SAMPLES)
    weights, metrics = {}, {}
    for name, function in {"skipping": "ppo", "computing": f"{tmp_path}/mine.py:ppo"}.items():
        async with backend_of(llama) as backend:
            await backend.forward_backward(batch, unclipped())
            await backend.optim_step(1e-2)
            weights["before"] = weights_of(backend.worker())
            zeroed = without_advantages(batch, range(len(batch)))
            metrics[name] = await backend.forward_backward(zeroed, unclipped(function=function))
            assert await backend.optim_step(1e-2) == {"grad_norm": 0, "skipped": 0}
            assert backend.optimizer_steps == 2
            weights[name] = weights_of(backend.worker())
    torch.testing.assert_close(weights["skipping"], weights["computing"], atol=0, rtol=0)
    assert not any(torch.equal(weight, weights["before"][name]) for name, weight in weights["skipping"].items())
    assert [metrics[name]["samples/skipped"] for name in metrics] == [len(SAMPLES) - 1, 0]
    assert metrics["skipping"]["logprob_gap/mean"] > 0


async def test_nothing_is_skipped_where_a_sample_without_an_advantage_may_give_a_gradient(llama):
    batch = without_advantages(batch_of(SAMPLES), ZEROED)
    batch = batch.with_columns(reference_log_probs=batch.columns["log_probs"])
    losses = [unclipped("critic"), unclipped(function="cross_entropy"), unclipped(entropy_bonus=0.1)]
    async with backend_of(llama, spec={"needs_critic": True}) as backend:
        for loss in [*losses, Loss(kl_coefficient=0.1)]:
            assert (await backend.forward_backward(batch, loss))["samples/skipped"] == 0, loss


async def test_an_advantage_that_is_not_a_number_still_stops_the_optimizer_step(llama):
    batch = without_advantages(batch_of(SAMPLES), ZEROED)
    batch.columns["advantages"][0] = np.nan
    async with backend_of(llama) as backend:
        await backend.forward_backward(batch, unclipped())
        assert (await backend.optim_step(1e-2))["skipped"] == 1


async def test_skipped_images_count_in_the_total_and_their_tower_still_gets_a_gradient(tmp_path):
    folder = families.FAMILIES["qwen3_vl"](tmp_path)
    placeholder = PromptEncoder(folder).placeholder_id
    images = [[vision.png(0)], [vision.png(1)], [vision.png(2, 128, 128), vision.png(3)], []]
    batch = batch_of([Sample([7, *[placeholder, 8] * len(own)], [11, 12, 13], images=own) for own in images])
    async with backend_of(folder, freeze_vision=False) as backend:
        skipping = await backend.forward_backward(without_advantages(batch, [0, 1, 2]), unclipped())
        assert all(weight.grad is not None for weight in backend.worker().model.parameters())
        computing = await backend.forward_backward(batch, unclipped())
    assert skipping["samples/skipped"] == 3
    assert skipping["tokens/total"] == computing["tokens/total"]
