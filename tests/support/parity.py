"""Parity: served log-probabilities match a plain transformers pass over the weights that each span names."""

import torch
from transformers import DynamicCache

TOLERANCE = 1e-3


def _pick(logits, token_ids, temperature):
    return (logits.float() / (temperature or 1)).log_softmax(-1).gather(1, torch.tensor(token_ids)[:, None])[:, 0]


@torch.no_grad()
def log_probs(model, prompt_ids, token_ids, temperature=1.0):
    logits = model(torch.tensor([[*prompt_ids, *token_ids[:-1]]])).logits[0, len(prompt_ids) - 1 :]
    return _pick(logits, token_ids, temperature)


@torch.no_grad()
def gaps(generation, model_of, temperature=1.0, generated_ids=()):
    """The largest gap in each span. A stale span goes on from the KV cache of the spans before it."""
    context = [*generation.prompt_ids, *generated_ids]
    everything, cache, found = context + generation.token_ids, DynamicCache(), []
    for span in generation.spans:
        if not span.stale_kv:
            cache = DynamicCache()
        inputs = everything[cache.get_seq_length() : len(context) + span.end - 1]
        logits = model_of(span)(torch.tensor([inputs]), past_key_values=cache).logits[0, span.start - span.end :]
        expected = _pick(logits, generation.token_ids[span.start : span.end], temperature)
        found.append(float((expected - torch.tensor(generation.log_probs[span.start : span.end])).abs().max()))
    return found


def assert_parity(generation, models, temperature=1.0, generated_ids=(), tolerance=TOLERANCE):
    """`models` maps versions to models."""
    spans = generation.spans
    assert [span.start for span in spans] == [0, *(span.end for span in spans[:-1])]
    assert spans[-1].end == len(generation.token_ids) == len(generation.log_probs)
    assert [span.version for span in spans] == sorted(span.version for span in spans)
    found = gaps(generation, lambda span: models[span.version], temperature, generated_ids)
    assert max(found) < tolerance, list(zip(spans, found, strict=True))


def assert_no_parity(generation, model, tolerance=TOLERANCE):
    """Shows that parity can tell versions apart."""
    assert max(gaps(generation, lambda _: model)) > 10 * tolerance
