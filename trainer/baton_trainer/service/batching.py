"""Cutting a batch into micro-batches for the ranks.

FSDP's ranks must make the same number of passes, so a rank that runs out gets empty micro-batches.
"""

import heapq
from collections.abc import Sequence


def plan_micro_batches(lengths: Sequence[int], ranks: int, token_budget: int, packed: bool) -> list[list[list[int]]]:
    """For each rank, its micro-batches of sample indices. A sample over the budget goes alone."""
    plans: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    filled = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + lengths[index], rank))
        plan = plans[rank]
        # Longest first, so a padded sample costs as much as the first of its micro-batch.
        cost = lengths[index] if packed or not plan else lengths[plan[-1][0]]
        if plan and filled[rank] + cost <= token_budget:
            plan[-1].append(index)
            filled[rank] += cost
        else:
            plan.append([index])
            filled[rank] = lengths[index]
    passes = max(map(len, plans))
    return [plan + [[] for _ in range(passes - len(plan))] for plan in plans]
