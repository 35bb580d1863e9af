"""Replicas and trainer take turns on the same places."""

import pytest

from baton import BatonError
from baton.cluster.pool import Bundle
from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.placement import place
from baton_trainer.run.updates import Colocation
from tests.support.backend import backend_of
from tests.support.in_process import Job, before_call
from tests.support.runs import reward_gain, train, write_config
from tests.support.services import Fleet


def placed(gpus, colocate=True, replicas=4, width=2, **trainer):
    rollout = {"replicas": replicas, "tensor_parallel_size": width}
    config = RunConfig(model="m", run_dir="r", colocate=colocate, rollout=rollout, trainer=trainer)
    return place(config, gpus, replicas=True, trainer=True)


@pytest.mark.parametrize(
    ("gpus", "replicas", "ranks", "reserved"),
    [([8], 4, 8, 8), ([8, 8], 8, 16, 16), ([8, 8], 2, 16, 16), ([8], 4, 2, 8)],
)
def test_the_trainer_has_the_replicas_gpus_and_no_more_than_it_needs(gpus, replicas, ranks, reserved):
    placement = placed(gpus, replicas=replicas, ranks=ranks)
    assert (placement.roles["policy"], placement.replicas[-1][-1] + 1) == (range(ranks), 2 * replicas)
    assert (sum(placement.nodes), placement.vllm_budget) == (reserved, 0.8)


@pytest.mark.parametrize(
    ("gpus", "replicas", "width", "ranks", "nodes", "sleepers"),
    [
        ([8], 8, 1, 4, [4, 1, 1, 1, 1], [0, 1, 2, 3]),
        ([8], 2, 4, 2, [4, 4], [0]),
        ([8, 8], 8, 2, 8, [8, 2, 2, 2, 2], [0, 1, 2, 3]),
        ([4, 8], 6, 2, 10, [8, 2, 2], [0, 1, 2, 3, 4]),
        ([6, 6, 6], 3, 4, 8, [6, 4, 4], [0, 1]),
        ([], 3, 1, 1, [1, 1, 1], [0]),
    ],
)
def test_the_trainer_fills_nodes_and_shares_with_few_replicas(gpus, replicas, width, ranks, nodes, sleepers):
    placement = placed(gpus, replicas=replicas, width=width, ranks=ranks)
    assert (placement.nodes, placement.sleepers, placement.roles["policy"]) == (nodes, sleepers, range(ranks))
    group_of = [group for group, size in enumerate(nodes) for _ in range(size)]
    assert [len({group_of[place] for place in places}) for places in placement.replicas] == [1] * replicas
    assert len({place for places in placement.replicas for place in places}) == replicas * width


def test_a_replica_that_shares_a_gpu_only_with_the_critic_sleeps_too():
    trainer = {"ranks": 2, "critic": {"ranks": 1}}
    settings = {"advantage": {"function": "gae"}, "rollout": {"replicas": 4}, "trainer": trainer}
    placement = place(RunConfig(model="m", run_dir="r", colocate=True, **settings), [4], replicas=True, trainer=True)
    assert (placement.roles["critic"], placement.sleepers) == (range(2, 3), [0, 1, 2])


def test_too_few_gpus_offer_colocate_only_where_it_would_fit():
    with pytest.raises(ValueError, match="set colocate: true"):
        placed([8, 8], colocate=False, replicas=8, ranks=16)
    with pytest.raises(ValueError, match="there are 8; lower"):
        placed([8], ranks=16)


def sampled(job):
    return [row["token_ids"] for row in job.rollouts()]


@pytest.mark.slow
async def test_turns_change_no_token_even_with_a_critic_a_reference_lora_and_a_restart(llama, tmp_path):
    settings = ["kl.coefficient=0.01", "advantage.function=gae", "trainer.lora.rank=4", "validation.every=2"]
    config = write_config(tmp_path, llama, steps=4, max_staleness=0, seed=5, checkpoint={"every": 1})
    resident = []

    class WatchedColocation(Colocation):
        async def to_replicas(self, offload):
            assert self._lease is None or fleet.replica_statuses()["r0"]["asleep"]
            await super().to_replicas(offload)
            workers = [role.group._worker for role in job.backend._roles.values()]
            resident.append(sum(p.to_local().untyped_storage().nbytes() for w in workers for p in w.model.parameters()))

    async def kill(backend):
        backend._roles["policy"].group.kill()

    with Fleet(tmp_path, llama).with_replicas(1) as fleet:
        apart = await Job(fleet, config, *settings, f"run_dir={tmp_path / 'apart'}").run()
        job = Job(fleet, config, *settings, hook=before_call("publish", 4, kill))
        job.colocation = WatchedColocation(fleet.address)
        try:
            await job.run()
        finally:
            job.colocation.close()
    assert "resuming from step" in job.log
    assert set(resident) == {0}
    assert sampled(job) == sampled(apart) != []
    for name in ("metrics", "validation"):
        assert [row["reward/mean"] for row in job.rows(name)] == [row["reward/mean"] for row in apart.rows(name)]


async def test_ranks_that_fail_in_the_replicas_turn_start_again_only_in_their_own(llama, tmp_path):
    async with backend_of(llama) as backend:
        written, ranks = await backend.save(tmp_path / "saved", {}), backend.groups["policy"]
        backend.worker().saving_outcome = lambda: None
        await backend.offload()
        ranks.kill()
        with pytest.raises(BatonError, match="will start again"):
            await written
        assert backend.groups["policy"] is ranks
        with pytest.raises(BatonError, match="the trainer started again"):
            await backend.optim_step(0)
        assert backend.groups["policy"] is not ranks


@pytest.mark.long
@pytest.mark.vllm
def test_a_colocated_run_learns_with_tensor_parallelism_and_carries_responses_into_the_next_turn(llama, tmp_path):
    overrides = ["colocate=true", "rollout.engine=vllm", "rollout.tensor_parallel_size=2", "trainer.ranks=2"]
    overrides.append("rollout.vllm.max_num_seqs=4")  # Otherwise the next batch ends while the replicas are compared.
    run = train(write_config(tmp_path, llama), *overrides, "steps=32", "max_staleness=1", "checkpoint.every=16")
    assert "replicas and trainer take turns" in run.log
    assert reward_gain(run.rows()) > 0.3
    assert "went to sleep" in (run.run_dir / "logs/balancer.log").read_text()


def test_a_gpu_takes_the_replica_and_every_role_of_the_trainer():
    settings = {"distill": {"teacher": "t"}, "kl": {"coefficient": 0.1}, "advantage": {"function": "gae"}}
    config = RunConfig(model="m", run_dir="r", method="distill", colocate=True, **settings)
    placement = place(config, [1], replicas=True, trainer=True)
    groups = [*placement.replicas, *placement.roles.values()]
    assert groups == [range(1)] * 5
    assert len(groups) * Bundle(None, 0, has_gpu=True).actor_options()["num_gpus"] <= 1
