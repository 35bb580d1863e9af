"""How a batch is cut for the ranks."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import Sample
from baton_trainer.backend.packing import TokenSequence, plan_packed, plan_rows
from baton_trainer.types import TokenBatch

IMAGE = 3
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=12)


def sequence(prompt, response, images=()):
    return TokenSequence.of(np.array(prompt), np.array(response), images, IMAGE)


def computed(sequences, micro_batch):
    own = [sequences[index] for index in micro_batch]
    return sum(map(len, own)) - sum(later.shared_with(earlier) for earlier, later in itertools.pairwise(own))


def groups(count, size, prompt_tokens, lengths, system=(1, 2, 1)):
    chance = np.random.default_rng(0)
    prompts = [[*system, *chance.integers(10, 50_000, prompt_tokens - len(system))] for _ in range(count)]
    return [sequence(prompt, chance.integers(10, 50_000, lengths(chance))) for prompt in prompts for _ in range(size)]


def assert_is_a_plan(plan, count, ranks):
    assert (len(plan), len({len(share) for share in plan})) == (ranks, 1)
    assert sorted(index for share in plan for each in share for index in each) == list(range(count))


@given(st.lists(st.tuples(tokens, tokens), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 60))
def test_packed_micro_batches_hold_each_sequence_once_and_no_token_twice(pairs, ranks, budget):
    sequences = [sequence(*pair) for pair in pairs]
    plan = plan_packed(sequences, ranks, budget, hidden_size=8)
    assert_is_a_plan(plan, len(pairs), ranks)
    for held in filter(None, itertools.chain(*plan)):
        prefixes = {tuple(sequences[at].tokens[:end]) for at in held for end in range(1, len(sequences[at]) + 1)}
        assert computed(sequences, held) == len(prefixes)
        longest = max(len(sequences[at]) for at in held)
        assert len(prefixes) <= (budget if longest <= budget else longest * 9 / 8)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 1000))
def test_padded_micro_batches_hold_each_sequence_once_within_the_budget(lengths, ranks, budget):
    plan = plan_rows(lengths, ranks, budget)
    assert_is_a_plan(plan, len(lengths), ranks)
    sizes = [[len(held) * max((lengths[at] for at in held), default=0) for held in share] for share in plan]
    assert all(
        size <= budget or len(held) == 1
        for pair in zip(sizes, plan, strict=True)
        for size, held in zip(*pair, strict=True)
    )
    assert max(map(sum, sizes)) - min(map(sum, sizes)) <= max(map(max, sizes))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_batches_of_a_real_shape_repeat_few_tokens_and_balance_the_ranks(ranks, sigma):
    sequences = groups(16, 8, 1000, lambda chance: 1 + int(min(chance.lognormal(np.log(1000), sigma), 15_000)))
    loads = [sum(computed(sequences, held) for held in share) for share in plan_packed(sequences, ranks, 16_384, 4096)]
    [[everything]] = plan_packed(sequences, 1, 10**9, 4096)
    assert sum(loads) <= 1.1 * computed(sequences, everything)
    assert max(loads) <= 1.25 * np.mean(loads)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_group_that_fits_is_never_cut(ranks):
    sequences = groups(12, 4, 100, lambda chance: chance.integers(5, 100))
    np.random.default_rng(1).shuffle(order := np.arange(len(sequences)))
    plan = plan_packed([sequences[at] for at in order], ranks, 1000, 64)
    homes = [{order[at] // 4 for at in held} for held in itertools.chain(*plan)]
    assert sum(map(len, homes)) == 12


def test_the_turns_of_a_groups_conversations_stay_together():
    sequences = []
    for group, attempt in itertools.product(range(4), range(3)):
        first = [10 + group] * 50
        sequences += [sequence(first, [100, 100 + attempt, 5]), sequence([*first, 90 + attempt, 6, 7], [8, 9])]
    plan = plan_packed(sequences, 2, 100, 64)
    assert sorted(sorted({at // 6 for at in held}) for held in itertools.chain(*plan)) == [[0], [1], [2], [3]]


def episode(prompt, turns, seed, reasoning=30):
    """Each turn's prompt has the earlier answers without their reasoning, which sorts before or after them."""
    chance, history, sequences = np.random.default_rng(seed), list(prompt), []
    for _ in range(turns):
        thought, answer, observation = (chance.integers(10, 50_000, size).tolist() for size in (reasoning, 5, 30))
        sequences.append(sequence(history, thought + answer))
        history += answer + observation
    return sequences


def computed_in_all(sequences, plan):
    return sum(computed(sequences, held) for held in itertools.chain(*plan))


def test_an_episodes_forks_stay_together_up_to_the_size_that_was_planned_for():
    sequences = [turn for seed in range(8) for turn in episode([7] * 100, 24, seed)]
    distinct = computed_in_all(sequences, plan_packed(sequences, 1, 10**9, 64))
    for episode_tokens, most_repeated in ((3200, 1.07), (1500, 1.3), (0, 3.2)):
        plan = plan_packed(sequences, 2, 400, 64, episode_tokens=episode_tokens)
        assert_is_a_plan(plan, len(sequences), 2)
        assert computed_in_all(sequences, plan) <= most_repeated * distinct
        largest = max(computed(sequences, held) for held in itertools.chain(*plan))
        assert largest <= max(episode_tokens, 9 / 8 * max(map(len, sequences)))


@given(st.integers(0, 99), st.integers(330, 500))
def test_no_other_split_of_an_episodes_turns_computes_less(seed, budget):
    sequences = episode([7] * 10, 8, seed)

    def cost(turns):
        return computed(sequences, turns) if computed(sequences, turns) <= budget else 10**6

    cuts = (cuts for count in range(4) for cuts in itertools.combinations(range(1, 8), count))
    least = min(sum(cost(range(*ends)) for ends in itertools.pairwise([0, *at, 8])) for at in cuts)
    assert computed_in_all(sequences, plan_packed(sequences, 1, budget, 64)) <= least


def test_one_group_is_shared_out_where_ranks_would_idle():
    sequences = groups(1, 8, 100, lambda _: 1000)
    assert [len(held) for [held] in plan_packed(sequences, 4, 16_384, 4096)] == [2, 2, 2, 2]


def test_one_long_sequence_weighs_more_than_as_many_tokens_in_short_ones():
    lengths = [32_000] + [1000] * 64
    sequences = [sequence([10 + number], [5] * length) for number, length in enumerate(lengths)]
    plan = plan_packed(sequences, 2, 100_000, hidden_size=1024)
    assert sorted(len(held) for [held] in plan) == [1, 64]


def test_gathered_keys_are_bounded_where_many_short_responses_share_a_long_prompt():
    sequences = groups(1, 256, 4000, lambda _: 2)
    assert max(len(held) for held in plan_packed(sequences, 1, 4096, 64)[0]) == 16
    assert max(len(held) for held in plan_packed(sequences, 1, 4096, 64, keys_per_token=4)[0]) == 4


def test_tokens_of_other_images_are_never_shared():
    cat, dog = (sequence([1, 1, IMAGE, IMAGE, 2], [4, 4], (image,)) for image in (b"cat", b"dog"))
    two = sequence([1, 1, IMAGE, IMAGE, 2, IMAGE], [4], (b"cat", b"dog"))
    assert [cat.shared_with(other) for other in (cat, dog, two)] == [6, 2, 2]
    [[held]] = plan_packed([cat, dog, cat, dog], 1, 100, 64)
    assert computed([cat, dog, cat, dog], held) == 6 + 4


def test_a_groups_image_and_prompt_are_pickled_once():
    image, prompt = bytes(100_000), list(range(10_000))
    batch = TokenBatch.of([Sample(list(prompt), [5], images=[bytes(bytearray(image))]) for _ in range(8)])
    assert len(pickle.dumps(batch.select(range(8)))) < 1.1 * (100_000 + 40_000)
