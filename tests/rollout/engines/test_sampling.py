"""The embedded engine's sampler."""

import torch

from baton_rollout.engines import EngineRequest
from baton_rollout.engines.sampling import Row, sample


def draw(logits, seeds, temperature=1.0):
    plain = {"max_tokens": 1, "min_tokens": 0, "stop_ids": frozenset(), "top_p": 1.0, "top_k": 0, "top_logprobs": 0}
    rows = [Row(EngineRequest(0, [0], None, temperature=temperature, seed=seed, **plain)) for seed in seeds]
    sample(logits.expand(len(rows), -1), rows, frozenset(), frozenset())
    return torch.tensor([row.sampled[0] for row in rows])


def test_tokens_come_at_their_probabilities():
    logits = torch.tensor([1.0, 0.0, -torch.inf, -1.0, 0.5])
    shares = draw(logits, range(4000), temperature=0.7).bincount(minlength=5) / 4000
    torch.testing.assert_close(shares, (logits / 0.7).softmax(0), atol=0.02, rtol=0)
    assert shares[2] == 0


def test_a_small_error_in_the_logits_almost_never_changes_a_token():
    """The error is far above float32's. A cumulative sum would change three tokens in ten."""
    logits = torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    error = torch.linspace(0, 2e-4, len(logits))
    assert torch.equal(draw(logits, range(300)), draw(logits + error, range(300)))


def test_a_token_depends_on_all_of_its_seed_and_not_on_the_batch():
    logits = torch.zeros(20_000)
    seeds = [5, 5 + 2**32, 5 + 2**33]
    together = draw(logits, seeds).tolist()
    assert len(set(together)) == 3
    assert [draw(logits, [seed]).item() for seed in seeds] == together
