"""How long a step of a run takes in one layout: a closed form over the costs in `costs.py`.

Nothing is known of the responses before a run, so their lengths and rewards are assumed. The estimate is for comparing
layouts, and the simulation in `benchmarks` checks it.
"""

import functools
import math
import statistics
from dataclasses import dataclass
from typing import Self

from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.costs import CardRates, ServingCosts, TrainingCosts
from baton_launcher.planning.fit import Fit
from baton_launcher.planning.workload import Workload
from baton_trainer.backend.spec import FROZEN_ROLES

# Lengths are log-normal, with this median as a share of their limit and this deviation of their logarithm.
_MEDIAN_SHARE = 0.25
_SPREAD = 0.8
_QUANTILES = 128
# So many groups have equal rewards. They are filtered out, or else generated and not computed.
_EQUAL_SHARE = 0.35
# A group ends with its longest response, so the groups arrive in about this last share of a batch's generation.
_ARRIVAL_SHARE = 0.5
# Whatever the model, a step spends about this long on rewards, rounds of calls and records.
_BOOKKEEPING_SECONDS = 1.0
_HOST_ADAM_WEIGHTS_A_SECOND = 1e9


@dataclass(frozen=True)
class AssumedLengths:
    """The tokens of a step's samples."""

    prompt: float
    mean: float  # Of a response, as are the others.
    longest: float
    weighted: float  # The mean length of the response that a token belongs to.

    @classmethod
    @functools.cache
    def of(cls, longest_prompt: int, limit: int) -> Self:
        normal = statistics.NormalDist(math.log(_MEDIAN_SHARE * max(limit, 1)), _SPREAD)
        shares = [(index + 0.5) / _QUANTILES for index in range(_QUANTILES)]
        lengths = [max(min(math.exp(normal.inv_cdf(share)), limit), 1) for share in shares]
        weighted = sum(length * length for length in lengths) / sum(lengths)
        return cls(longest_prompt / 2, statistics.fmean(lengths), max(lengths), weighted)

    @property
    def context(self) -> float:
        """The mean length of a request that is being decoded."""
        return self.prompt + self.weighted / 2


class StepTime:
    """The seconds from one step's end to the next one's, once a run has settled."""

    def __init__(self, config: RunConfig, work: Workload, fit: Fit, lengths: AssumedLengths | None = None) -> None:
        samples = work.samples(config)
        self.lengths = lengths or AssumedLengths.of(samples.prompt, samples.response)
        self._config = config
        self._work = work
        self._fit = fit
        self._rates = CardRates.of(fit.card)
        self._samples = config.batch.prompts * samples.group_size
        self._roles = {role: self._training_costs(role) for role in fit.placement.roles}

    @functools.cached_property
    def seconds(self) -> float:
        training = self._training_seconds()
        if not self._fit.placement.replicas:
            return training
        if self._fit.placement.colocated:
            return self._in_turns(training)
        if self._fit.placement.shared:
            return max(self._generating_at_capacity(), self._generating_the_longest()) + training
        return self._apart(training)

    @property
    def _steps_in_flight(self) -> int:
        """How many steps a response may last."""
        return self._config.max_age + 1

    @property
    def _decode_steps_of_the_longest(self) -> float:
        """How many tokens the longest response must grow by in each step."""
        return self.lengths.longest / self._steps_in_flight

    @property
    def _sleeping_share(self) -> float:
        """The share of the replicas that sleep in the trainer's turn."""
        placement = self._fit.placement
        return len(placement.sleepers) / len(placement.replicas)

    def _apart(self, training: float) -> float:
        """A step takes what the trainer needs, or the replicas, or the way from a prompt to its update."""
        longest = self._generating_the_longest()
        can_overlap = self._share_trained_on_arrival() * training
        overlapped = min(can_overlap, _ARRIVAL_SHARE * longest * self._steps_in_flight)
        after_the_batch = training - overlapped + self._staging_seconds()
        at_capacity = self._generating_at_capacity()
        if not self._config.max_staleness:
            at_capacity += after_the_batch
        return max(training, at_capacity, longest + after_the_batch / self._steps_in_flight)

    def _in_turns(self, training: float) -> float:
        """The replicas that sleep lose the trainer's turn. The others work in it, as far as staleness allows."""
        placement = self._fit.placement
        sleeping_gpus = sum(len(placement.replicas[index]) for index in placement.sleepers)
        turn = training + self._staging_seconds()
        turn += 2 * sum(costs.handover_seconds() for costs in self._roles.values())
        turn += self._serving.sleep_seconds() + self._serving.wake_seconds(sleeping_gpus)
        longest = self._generating_the_longest()
        at_capacity = self._generating_at_capacity()
        asleep = self._sleeping_share
        if asleep == 1 or not self._config.max_staleness:
            return max(at_capacity, longest) + turn
        lost = asleep * turn
        # The longest response goes on at a replica that is awake. It loses only what the larger batch there costs.
        alone = self._decode_steps_of_the_longest * self._serving.decode_seconds(1, self.lengths.context)
        slowed = longest + lost * (1 - alone / longest)
        after_the_batch = turn - self._share_trained_on_arrival() * training
        return max(turn, at_capacity + lost, slowed + (1 - asleep) * after_the_batch / self._steps_in_flight)

    def _generating_the_longest(self) -> float:
        """Returns the replicas' time for a step, if the longest response sets the number of decode steps."""
        return self._generating(self._decode_steps_of_the_longest)

    def _generating_at_capacity(self) -> float:
        """Returns the replicas' time for a step, if they are always full."""
        held = sum(self._fit.requests_held(self.lengths.context)) * self._engines_of_a_replica
        return self._generating(self._generated_samples * self.lengths.mean / max(held, 1))

    def _generating(self, decode_steps: float) -> float:
        """Returns the time in which each replica does its part of a step's samples, in so many decode steps."""
        config = self._config
        lengths = self.lengths
        placement = self._fit.placement
        engines = len(placement.replicas) * self._engines_of_a_replica
        samples = self._generated_samples / engines
        batch = max(samples * lengths.mean / decode_steps, 1)
        seconds = decode_steps * self._serving.decode_seconds(batch, batch * lengths.context)
        seconds += samples / config.batch.group_size * self._serving.prefill_seconds(lengths.prompt)
        if self._steps_in_flight > 1:
            # An update and a sleep each make the running requests compute their caches again.
            interrupted = 1 if config.update.interrupt == "abort" else self._sleeping_share
            seconds += interrupted * batch * self._serving.prefill_seconds(lengths.context)
        if len(placement.sleepers) < len(placement.replicas):
            seconds += self._serving.update_seconds(sum(map(len, placement.replicas)))
        return seconds

    @functools.cached_property
    def _serving(self) -> ServingCosts:
        tensor_parallel = self._config.rollout.vllm_options["tensor_parallel_size"]
        return ServingCosts(self._work.sizes["policy"], self._fit.replica, tensor_parallel, self._rates)

    @property
    def _engines_of_a_replica(self) -> int:
        return int(self._config.rollout.vllm.get("data_parallel_size", 1))

    @property
    def _generated_samples(self) -> float:
        return self._samples / (1 - _EQUAL_SHARE) if self._config.filter.equal_rewards else self._samples

    def _staging_seconds(self) -> float:
        return self._roles["policy"].staging_seconds(len(self._fit.placement.replicas))

    def _training_costs(self, role: str) -> TrainingCosts:
        trainer = self._config.trainer
        size = self._work.sizes[role]
        ranks = len(self._fit.placement.roles[role])
        return TrainingCosts(
            size,
            ranks,
            self._rates,
            recomputed=self._fit.recomputed(role) / len(size.blocks),
            adapter=self._adapter(role),
            expert_parallel=trainer.mesh_sizes(ranks)[2],
            micro_batch_tokens=self._micro_batch_tokens,
        )

    def _training_seconds(self) -> float:
        """Returns the trainer's time for a step. Its roles work one after the other."""
        config = self._config
        batch = config.batch
        lengths = self.lengths
        tokens = batch.prompts * lengths.prompt + self._samples * lengths.mean
        length = lengths.prompt + lengths.weighted
        policy = self._roles["policy"]
        seconds = _BOOKKEEPING_SECONDS + policy.capture_seconds()
        for role, costs in self._roles.items():
            if config.backend_spec().roles[role].cpu_offload:
                seconds += self._offloading_seconds(role, tokens)
            if role in FROZEN_ROLES:
                seconds += costs.forward_seconds(tokens, length)
                continue
            computed = tokens * (1 - _EQUAL_SHARE) if self._skips_equal_groups() else tokens
            seconds += batch.ppo_epochs * costs.training_seconds(computed, length)
            seconds += self._optimizer_steps * costs.optimizer_seconds()
            if role == "critic" or (batch.anchor == "trainer" and self._optimizer_steps > 1):
                seconds += costs.forward_seconds(computed, length)
        if config.needs_reference and "reference" not in self._roles:  # It is the policy with its adapter off.
            seconds += policy.forward_seconds(tokens, length)
        return seconds

    def _offloading_seconds(self, role: str, tokens: float) -> float:
        """Each micro-batch fetches the weights twice and returns the gradients. Adam runs on the host."""
        size = self._work.sizes[role]
        ranks = len(self._fit.placement.roles[role])
        trained = 0 if role in FROZEN_ROLES else self._adapter(role) or size.weights
        micro_batches = tokens / ranks / self._micro_batch_tokens
        copying = self._rates.host_copy_seconds((2 * size.weights + 10 * trained) / ranks, ranks)
        return micro_batches * copying + self._optimizer_steps * trained / _HOST_ADAM_WEIGHTS_A_SECOND

    def _adapter(self, role: str) -> int:
        return self._work.sizes[role].adapter(self._config.trainer.lora) if role == "policy" else 0

    @property
    def _micro_batch_tokens(self) -> int:
        return max(self._config.trainer.micro_batch_tokens, int(self.lengths.weighted))

    @property
    def _optimizer_steps(self) -> int:
        batch = self._config.batch
        return batch.ppo_epochs * math.ceil(batch.prompts / (batch.mini_batch_prompts or batch.prompts))

    def _skips_equal_groups(self) -> bool:
        config = self._config
        has_other_terms = config.needs_reference or config.needs_critic or config.loss.entropy_bonus
        return config.has_reward and not (has_other_terms or config.filter.equal_rewards or config.distill.teacher)

    def _share_trained_on_arrival(self) -> float:
        """Only the first optimizer step can begin before its slowest group has ended."""
        if not self._config.trains_on_arrival:
            return 0
        return 1 / self._optimizer_steps
