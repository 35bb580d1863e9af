"""A step at `max_staleness: 0` on the task in `workload`, with and without training on arrival."""

from baton.model import pretrained
from benchmarks import workload
from benchmarks.figures import compare, in_turns
from benchmarks.training import TIMED_STEPS, baton_steps, seconds_a_step


def run(setting, folder):
    config = workload.write_config(folder, setting, pretrained.load_tokenizer(setting.model), 1 + TIMED_STEPS)

    def measure(name, *overrides):
        return lambda: seconds_a_step(name, baton_steps(config, "max_staleness=0", *overrides))

    contenders = {"on arrival": measure("on arrival"), "at once": measure("at once", "batch.train_on_arrival=false")}
    compare("seconds a step", in_turns(setting, contenders, warm_up=False), "on arrival", "at once")
