"""A model's pool, with replicas that the test answers for; and the built-in models on tiny weights."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest
import transformers

from baton.cluster.group import WorkerFailure
from baton.runtime import tasks
from baton_trainer.config import HelperModelConfig
from baton_trainer.rollouts.helper_models.built_in import Classifier, Judge, Reference
from baton_trainer.rollouts.helper_models.pool import ModelPool, ModelWorker
from tests.support import models, parity
from tests.support.waiting import until


class Replicas:
    def __init__(self, **settings):
        self.batches, self.starts, self.open = [], 0, asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.pool = ModelPool("m", HelperModelConfig(**settings), self.start)

    def start(self, index):
        async def run(method, items):
            if method == "load":
                return None
            items = [*map(pickle.loads, items)]
            self.batches.append((index, items))
            await self.open.wait()
            if "poison" in items:
                raise WorkerFailure("rank 0 died", died=True)
            return [(pickle.dumps(item * 2), None) for item in items]

        def on_first(method, items, *_, seconds):
            return asyncio.run_coroutine_threadsafe(run(method, items), self.loop)

        self.starts += 1
        return SimpleNamespace(on_first=on_first, kill=lambda: None)


async def test_calls_are_batched_spread_and_bounded():
    replicas = Replicas(replicas=2, batch_size=8, queue=12)
    answers = asyncio.gather(*(replicas.pool.ask(number, None) for number in range(40)))
    async with tasks.background(replicas.pool.serve()):
        await until(lambda: len(replicas.batches) == 2)
        assert sorted((index, len(items)) for index, items in replicas.batches) == [(0, 6), (1, 6)]
        replicas.open.set()
        assert await answers == [2 * number for number in range(40)]
    assert max(len(items) for _, items in replicas.batches) <= 8


async def test_sticky_items_stay_on_their_replica():
    replicas = Replicas(replicas=3)
    replicas.open.set()
    homes = [replicas.pool.next_sticky_replica() for _ in range(3)]
    async with tasks.background(replicas.pool.serve()):
        await asyncio.gather(*(replicas.pool.ask(home, home) for home in homes * 5))
    assert {(index, item) for index, items in replicas.batches for item in items} == {(0, 0), (1, 1), (2, 2)}


async def test_an_item_that_kills_its_replica_costs_only_itself():
    replicas = Replicas()
    replicas.open.set()
    async with tasks.background(replicas.pool.serve()):
        a, poison, b = await asyncio.gather(
            *(replicas.pool.ask(item, None) for item in ("a", "poison", "b")), return_exceptions=True
        )
    assert (a, str(poison), b, replicas.starts) == ("aa", "model m: rank 0 died", "bb", 3)


def test_an_item_that_raises_costs_only_itself(tmp_path):
    (tmp_path / "mine.py").write_text("class Invert:\n def __call__(self, items): return [1 / each for each in items]")
    (worker := ModelWorker()).load("m", HelperModelConfig(function=f"{tmp_path}/mine.py:Invert"))
    outcomes = [failure or pickle.loads(result) for result, failure in worker.run([*map(pickle.dumps, [1, 0, 2])])]
    assert outcomes == [1, "ZeroDivisionError: division by zero", 0.5]


def test_a_batch_gives_each_item_what_it_would_get_alone(llama, tmp_path):
    config = transformers.AutoConfig.from_pretrained(llama, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    models.tiny_tokenizer().save_pretrained(tmp_path)
    items = ["a", "a longer text", [{"role": "user", "content": "hi"}]]
    rate, judge = Classifier(str(tmp_path)), Judge(llama, max_tokens=4)
    assert rate(items) == pytest.approx([rate([item])[0] for item in items], abs=1e-4)
    assert judge(items) == [judge([item])[0] for item in items]
    replies = [
        SimpleNamespace(prompt_ids=[0, 7], token_ids=[8]),
        SimpleNamespace(prompt_ids=[0], token_ids=[9, 10, 11]),
    ]
    for reply, found in zip(replies, Reference(llama)(replies), strict=True):
        assert found == pytest.approx(
            parity.log_probs(models.load(llama), reply.prompt_ids, reply.token_ids).tolist(), abs=1e-4
        )
    with pytest.raises(ValueError, match=r"its weights lack score\.weight"):
        Classifier(llama)
