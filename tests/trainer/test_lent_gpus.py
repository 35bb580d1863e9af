"""Runs in which one real replica takes turns with the trainer, while another never stops."""

import asyncio

import pytest

from baton_trainer.run.updates import Colocation
from tests.support.in_process import Job
from tests.support.phases import Phases
from tests.support.runs import Launch, write_config
from tests.support.services import HTTP, Fleet
from tests.support.waiting import until

pytestmark = pytest.mark.slow
PHASES = ("generating", "falling asleep", "training", "staging", "loading", "waking")
# These phases are reached inside a replica, at the hook with this name.
HOOKS = {"falling asleep": "sleep", "staging": "verify", "loading": "load", "waking": "load"}
ENV = {"PHASES_STEP_SECONDS": "0.008", "BATON_REPLICA_WAIT_SECONDS": "120"}
# With an entropy bonus no sample is skipped, so every step changes the weights.
SETTINGS = ["data.validation=null", "loss.entropy_bonus=1e-4", "sampling.max_tokens=48", "optimizer.learning_rate=1e-5"]


class Saboteur(Colocation):
    """Takes turns with r0. It kills its victim in each phase, and starts it again as the launcher would."""

    def __init__(self, fleet, phases, victim):
        super().__init__(fleet.address, ["r0"])
        self.victim = victim
        self.left = list(PHASES)
        self.fleet = fleet
        self.phases = phases
        self.running = {"sleeper": fleet.replicas["r0"], "other": fleet.replicas["r1"]}
        self.backend = None
        self.updates_since_kill = 0
        self.is_armed = False

    def watch(self, backend):
        self.backend = backend
        forward_backward = backend.forward_backward
        publish = backend.publish

        async def train(*arguments):
            await self.assert_gpu_is_free()
            await self.reach("training")
            return await forward_backward(*arguments)

        async def update(*arguments):
            self.updates_since_kill += 1
            await self.reach("staging")
            await self.reach("loading")
            return await publish(*arguments)

        backend.forward_backward = train
        backend.publish = update

    async def to_trainer(self):
        await self.reach("falling asleep")
        await super().to_trainer()

    async def to_replicas(self, offload):
        await self.reach("waking")
        await super().to_replicas(offload)
        await self.reach("generating")

    async def assert_gpu_is_free(self):
        sleeper = self.running["sleeper"]
        log = sleeper.log
        if "is ready" in log and sleeper.alive:
            status = await asyncio.to_thread(sleeper.status)
            assert status["replicas"][0]["asleep"], log

    async def reach(self, phase):
        """A kill waits until the fleet is whole again. That of a rank also waits for a new checkpoint."""
        if self.is_armed or not self.left or self.left[0] != phase:
            return
        if self.updates_since_kill < (3 if self.victim == "rank" else 1):
            return
        await until(self.is_whole)
        self.is_armed = True
        if phase in HOOKS:
            self.phases.once(HOOKS[phase], lambda _: self.kill())
        else:
            await asyncio.to_thread(self.kill)

    def is_whole(self):
        statuses = self.fleet.replica_statuses()
        states = [statuses.get(replica.id, {}).get("state") for replica in self.running.values()]
        return set(states) <= {"serving", "sleeping"}

    def kill(self):
        self.left.pop(0)
        victim = self.victim
        if victim == "coordinator":
            self.fleet.coordinator = self.fleet.restart(self.fleet.coordinator)
        elif victim == "rank":
            self.backend._roles["policy"].group.kill()
        else:
            self.running[victim].kill()
            self.running[victim] = self.fleet.add_replica(f"--replaces={'r0' if victim == 'sleeper' else 'r1'}")
        self.updates_since_kill = 0
        self.is_armed = False


@pytest.mark.long
@pytest.mark.parametrize("victim", ["sleeper", "other", "coordinator", "rank"])
async def test_a_kill_in_each_phase_loses_no_request_and_each_prompt_is_trained_once(llama, tmp_path, victim):
    config = write_config(tmp_path, llama, rows=96, max_staleness=1, checkpoint={"every": 1})
    with Phases() as phases, Fleet(tmp_path, llama, env=ENV | phases.env).with_replicas(2) as fleet:
        saboteur = Saboteur(fleet, phases, victim)
        job = Job(fleet, config, *SETTINGS, hook=saboteur.watch)
        job.colocation = saboteur
        try:
            await job.run()
        finally:
            saboteur.close()
    assert saboteur.left == []
    records = job.rows("prompts")
    assert sorted(prompt["row"] for record in records for prompt in record["trained"]) == list(range(96))
    assert [prompt for record in records for prompt in record["dropped"]] == []
    assert [(row["groups/trained"], row["reward/failed"]) for row in job.rows()] == [(4, 0)] * 24
    assert max(row["logprob_gap/mean"] for row in job.rows()) < 0.01
    assert "went to sleep" in fleet.balancer.log
    assert "failed with" not in fleet.balancer.log


HELD = """
import pathlib, time
def score(case):
    while int(case["ground_truth"]) >= 8 and pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.1)
    return len(case["response"])
"""


@pytest.mark.long
def test_baton_train_puts_only_the_trainers_replica_to_sleep_also_after_its_restart(llama, tmp_path):
    (tmp_path / "hold").touch()
    config = write_config(tmp_path, llama, reward=HELD, data={"train": "train.jsonl", "shuffle": False})
    settings = ["colocate=true", "rollout.replicas=2", "trainer.ranks=1", "max_staleness=0", "reward.timeout=600"]
    with Launch("train", config, *settings, "steps=10000", "epochs=1000", env={"BATON_HEARTBEAT_SECONDS": "4"}) as run:
        url = f"http://{run.addresses()['balancer_http']}/status"

        def states():
            return {replica["id"]: replica["state"] for replica in HTTP.get(url).json()["replicas"]}

        run.wait_for(lambda: len(run.rows()) == 2)
        run.descendant("--id=r0").kill()
        run.wait_for(lambda: "r0.1" in states())
        (tmp_path / "hold").unlink()
        seen = set()
        run.wait_for(lambda: seen.update(states().items()) or {("r0.1", "sleeping"), ("r0.1", "serving")} <= seen)
        run.wait_for(lambda: len(run.rows()) >= 6)
    assert "the trainer takes turns with r0, and the other replicas never stop" in run.log
    assert ("r1", "sleeping") not in seen
