"""Made-up routes and kept sets for samples."""

from dataclasses import replace

import numpy as np

from baton.replay import KeptSets, Routes


def with_routes(sample, layers, seed=None, start=0):
    """Without a `seed`, a position's experts follow from its token, so that samples agree on what they share."""
    token_ids = np.array([*sample.prompt_ids, *sample.response_ids[:-1]])
    rows = token_ids if seed is None else np.arange(len(token_ids))
    table = np.random.default_rng(seed or 0).random((1000, layers, 8)).argsort()[..., :2].astype(np.uint8)
    return replace(sample, routes=Routes(start, table[rows][start:]))


def with_kept_sets(sample, seed):
    """The sets are random, so most members are unlikely, as after many updates. Some tokens have no set."""
    chance = np.random.default_rng(seed)
    sets = []
    for token in sample.response_ids:
        others = chance.choice(250, chance.integers(0, 6)).tolist()
        sets.append(sorted({token, *others}) if chance.random() < 0.8 else [])
    sizes = np.array([len(members) for members in sets])
    return replace(sample, kept_sets=KeptSets(sizes, np.array([token for members in sets for token in members], int)))
