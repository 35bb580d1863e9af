"""`baton train` on a running Ray cluster of two nodes."""

import signal

import pytest

from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support.ray_nodes import ENV, ray_nodes
from tests.support.runs import Launch, write_config
from tests.support.services import HTTP

pytestmark = pytest.mark.long

HELD_AFTER_TWO_STEPS = """
import pathlib, time
def score(case):
    while int(case["ground_truth"]) >= 8 and pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.1)
    return len(case["response"])
"""


def test_a_run_goes_on_when_a_node_is_lost_and_its_replica_starts_on_the_next_that_joins(llama, tmp_path):
    """The trainer's two GPUs fit only on the head, so the other node holds one replica."""
    (tmp_path / "hold").touch()
    config = write_config(tmp_path, llama, reward=HELD_AFTER_TWO_STEPS, data={"train": "train.jsonl", "shuffle": False})
    settings = ["rollout.replicas=2", "trainer.ranks=2", "steps=5", "max_staleness=0", "reward.timeout=600"]
    passed_on = {"HF_TOKEN": "a-token", "NCCL_IB_HCA": "mlx5", "NCCL_DEBUG": "of the launcher"}
    with (
        ray_nodes(tmp_path, (6, 3), (2, 1), env={"NCCL_DEBUG": "of the node"}) as cluster,
        Launch("train", config, f"ray.address={cluster.address}", *settings, env=ENV | passed_on) as run,
    ):
        run.wait_for(lambda: len(run.rows()) == 2)
        cluster.remove_last_node()
        run.wait_for(lambda: "starts again when there is room" in run.log)
        cluster.add_node(2, 1)
        status = f"http://{run.addresses()['balancer_http']}/status"
        [returned] = run.wait_for(
            lambda: [
                each
                for each in HTTP.get(status).json()["replicas"]
                if "-2" in each["id"] and each["state"] == "serving"
            ]
        )
        assert returned["global_steps"] == 2
        env = cluster.descendant(f"--id={returned['id']}").environ()
        assert [env.get(name) for name in [*passed_on, "OMP_NUM_THREADS"]] == ["a-token", "mlx5", "of the node", None]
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
        assert '"gpu_memory_utilization":0.35' in " ".join(replica.cmdline())
        assert replica.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        run.signal(signal.SIGINT)
        assert "saving a checkpoint first" in run.finish(128 + signal.SIGINT).log
        assert not replica.is_running()
    assert RunCheckpoints(run.run_dir).last().notes["step"] == len(run.rows())
