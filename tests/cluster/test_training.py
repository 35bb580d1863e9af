"""`baton train` on a running Ray cluster of two nodes."""

import signal

import pytest

from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support.ray_nodes import ENV, ray_nodes
from tests.support.runs import Launch, write_config

pytestmark = pytest.mark.long

HELD_AFTER_TWO_STEPS = """
import pathlib, time
def score(case):
    while int(case["ground_truth"]) >= 8 and pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.1)
    return len(case["response"])
"""


def test_a_run_goes_on_when_the_node_of_one_replica_is_removed(llama, tmp_path):
    """The trainer's two GPUs fit only on the head, so the other node holds one replica."""
    (tmp_path / "hold").touch()
    config = write_config(tmp_path, llama, reward=HELD_AFTER_TWO_STEPS, data={"train": "train.jsonl", "shuffle": False})
    settings = ["rollout.replicas=2", "trainer.ranks=2", "steps=5", "max_staleness=0", "reward.timeout=600"]
    with (
        ray_nodes(tmp_path, (1, 3), (1, 1)) as cluster,
        Launch("train", config, f"ray.address={cluster.address}", *settings, env=ENV) as run,
    ):
        run.wait_for(lambda: len(run.rows()) == 2)
        cluster.remove_last_node()
        run.wait_for(lambda: "going on without 1 of the replicas" in run.log)
        (tmp_path / "hold").unlink()
        run.finish()
    assert [(row["step"], row["groups/trained"]) for row in run.rows()] == [(step, 4) for step in range(1, 6)]
    assert (run.run_dir / "model/config.json").exists()


def test_the_driver_leaves_a_head_without_cpus_and_still_saves_when_interrupted(llama, tmp_path):
    """The cluster's one GPU is shared by the replica and the trainer."""
    config = write_config(tmp_path, llama, steps=10_000)
    with (
        ray_nodes(tmp_path, (0, 0), (1, 1)) as cluster,
        Launch("train", config, f"ray.address={cluster.address}", env=ENV) as run,
    ):
        run.wait_for(lambda: "step     1/" in run.log)
        raylet = cluster.descendant(f"--node_id={cluster.node_ids[1]}")
        assert raylet in cluster.descendant("baton_launcher train").parents()
        replica = cluster.descendant("baton_launcher rollout")
        assert "--vllm=gpu_memory_utilization=0.35" in replica.cmdline()
        assert replica.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        run.signal(signal.SIGINT)
        assert "saving a checkpoint first" in run.finish(128 + signal.SIGINT).log
        assert not replica.is_running()
    assert RunCheckpoints(run.run_dir).last().notes["step"] == len(run.rows())
