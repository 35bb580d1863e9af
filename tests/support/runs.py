"""`baton train`, `up` and `trainer` as real processes, on tiny models."""

import json
from pathlib import Path

import yaml

from tests.support.services import BATON, QUICK_TIMEOUTS, Process
from tests.support.waiting import wait_until

# Any tiny model can learn this: the share of lower-case letters in its response.
REWARD = """
def score(case):
    letters = sum("a" <= each <= "z" for each in case["response"])
    return {"overall": min(letters / case["response_length"], 1), "accuracy": float(letters > 3)}
"""


def write_config(folder, model, rows=40, reward=REWARD, **changes):
    folder = Path(folder)
    lines = [json.dumps({"prompt": f"task {number}", "answer": f"{number:03}"}) + "\n" for number in range(rows + 4)]
    (folder / "train.jsonl").write_text("".join(lines[:rows]))
    (folder / "held_out.jsonl").write_text("".join(lines[rows:]))
    (folder / "reward.py").write_text(reward)
    config = {
        "model": model,
        "run_dir": str(folder / "run"),
        "data": {"train": "train.jsonl", "validation": "held_out.jsonl"},
        "reward": {"function": "reward.py:score", "workers": 1},
        "sampling": {"max_tokens": 8},
        # One step moves a tiny model far, so its stale tokens have a wide gap.
        "batch": {"prompts": 4, "group_size": 8, "max_logprob_gap": 1},
        "optimizer": {"learning_rate": 1e-3},
        "trainer": {"dtype": "float32"},
        "rollout": {"engine": "transformers", "dtype": "float32"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | changes))
    return folder / "config.yaml"


class Launch(Process):
    """A launcher command. Leaving the `with` block ends it."""

    def __init__(self, command, config, *overrides, env=None, folder=None):
        folder = folder or Path(config).parent
        super().__init__(
            [*BATON, command, config, *overrides],
            folder,
            {"BATON_SETTLE_SECONDS": QUICK_TIMEOUTS["BATON_SETTLE_SECONDS"]} | (env or {}),
            command,
        )
        self.run_dir = folder / "run"

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            for log in [self.log_path, *self.run_dir.glob("logs/*.log")]:
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")

    def wait_for(self, condition):
        def holds():
            alive, value = self.alive, condition()
            assert value or alive, self.log
            return value

        return wait_until(holds, 600)

    def addresses(self):
        self.wait_for((self.run_dir / "addresses.json").exists)
        return json.loads((self.run_dir / "addresses.json").read_text())

    def finish(self, status=0, seconds=800):
        assert self.popen.wait(seconds) == status, self.log
        return self

    def rows(self, name="metrics"):
        path = self.run_dir / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def train(config, *overrides, **options):
    with Launch("train", config, *overrides, **options) as run:
        return run.finish()


def reward_gain(rows):
    return (sum(row["reward/mean"] for row in rows[-3:]) - sum(row["reward/mean"] for row in rows[:3])) / 3
