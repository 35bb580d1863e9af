"""A user's own loss and estimator, as a function or a class, on the real backend."""

import copy
import textwrap

import pytest
import torch

from baton_trainer.algorithms.policy_gradient import PolicyGradient
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.types import Group, StepGroups
from tests.support import models
from tests.support.backend import assert_same_gradients, backend_of, take_gradients
from tests.support.groups import TASK, config, of_turns
from tests.support.services import ROOT

EXAMPLES = ROOT / "examples/algorithms"
PROMPT = [0, 9]
BEST = [5, 6, 7]
WORST = [8, 5]
PAIR = Group(TASK, [of_turns(1, (PROMPT, BEST)), of_turns(0, (PROMPT, WORST))])
IMPORTS = """
from baton_trainer.algorithms.advantages import Estimator
from baton_trainer.algorithms.losses import PolicyLoss
from baton_trainer.algorithms.method import Method
"""


@pytest.fixture
def own(tmp_path):
    """Writes code that defines `Mine`, and returns its reference."""

    def write(code):
        (tmp_path / "mine.py").write_text(IMPORTS + textwrap.dedent(code))
        return f"{tmp_path}/mine.py:Mine"

    return write


def loaded(**settings):
    run = config(batch={"max_logprob_gap": None}, **settings)
    run.load_parts()
    return run


def backend_for(llama, run):
    needs = {"needs_reference": run.needs_reference, "needs_critic": run.needs_critic}
    return backend_of(llama, spec=needs, micro_batch_tokens=1)


async def mini_batches(backend, run):
    method = PolicyGradient(run, backend, 10)
    step = await method.prepare(1, StepGroups({0: PAIR}, [0]))
    return [part async for part in method.mini_batches(step)]


def distributions(model, response):
    return model(torch.tensor([PROMPT + response])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)


def log_probs(model, response):
    return distributions(model, response)[range(len(response)), response]


def entropies(model, response):
    found = distributions(model, response)
    return -(found.exp() * found).sum(-1)


async def assert_has_gradient_of(model, backend, run):
    [part] = await mini_batches(backend, run)
    await backend.forward_backward(part.batch, part.loss)
    expected = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    assert_same_gradients(take_gradients(backend.worker()), expected)


async def test_a_function_gets_arguments_ppos_settings_token_ids_and_an_entropy_with_a_gradient(llama, own):
    function = own("""
        def Mine(batch, token):
            return batch.config.clip_low * batch.config.clip_dual * batch.entropy * (batch.token_ids == token)
    """)
    run = loaded(loss={"function": function, "clip_dual": 10, "arguments": {"token": 5}})
    model = models.load(llama)
    (2 * (entropies(model, BEST)[0] + entropies(model, WORST)[1]) / 5).backward()
    async with backend_for(llama, run) as backend:
        await assert_has_gradient_of(model, backend, run)


async def test_the_entropy_example_trains_only_the_unsure_tokens(llama):
    model = models.load(llama)
    entropy = torch.cat([entropies(model, BEST), entropies(model, WORST)])
    threshold = entropy.mean().item()
    ratios = (torch.cat([log_probs(model, BEST), log_probs(model, WORST)]) + 1).exp()
    (-torch.tensor([1, 1, 1, -1, -1]) * ratios * (entropy > threshold) / 5).sum().backward()
    loss = {"function": f"{EXAMPLES}/high_entropy.py:HighEntropyPpo", "arguments": {"min_entropy": threshold}}
    run = loaded(loss=loss | {"clip_low": 1}, advantage={"function": "rloo"})
    async with backend_for(llama, run) as backend:
        await assert_has_gradient_of(model, backend, run)


async def test_the_dpo_example_has_the_gradient_of_dpo(llama):
    run = loaded(
        advantage={"function": f"{EXAMPLES}/dpo.py:Preference", "arguments": {"beta": 0.5}},
        loss={"function": f"{EXAMPLES}/dpo.py:WeightedLikelihood"},
    )
    reference = models.load(llama)
    model = copy.deepcopy(reference)
    async with backend_for(llama, run) as backend:
        # One step parts the policy from the reference.
        [part] = await mini_batches(backend, run)
        await backend.forward_backward(part.batch, part.loss)
        await backend.optim_step(1e-4)
        trained = backend.worker().model.model.state_dict()
        model.load_state_dict({name: weight.full_tensor() for name, weight in trained.items()})

        best = (log_probs(model, BEST) - log_probs(reference, BEST)).sum()
        worst = (log_probs(model, WORST) - log_probs(reference, WORST)).sum()
        assert best - worst > 0.1
        (-torch.nn.functional.logsigmoid(0.5 * (best - worst)) / 5).backward()
        await assert_has_gradient_of(model, backend, run)


async def test_an_estimator_that_asks_for_a_critic_gets_one_that_learns_the_returns(llama, own):
    function = own("""
        class Mine(Estimator):
            needs_critic = True

            def __call__(self, batch):
                return self.returns(batch) - batch.values
    """)
    run = loaded(advantage={"function": function})
    assert BackendSpec.of(run, None, {}).role_names == ["policy", "critic"]
    async with backend_for(llama, run) as backend:
        policy, critic = await mini_batches(backend, run)
    columns = critic.batch.columns
    assert (policy.loss.role, critic.loss.role) == ("policy", "critic")
    assert columns["returns"].tolist() == [1, 1, 1, 0, 0]
    assert columns["advantages"] == pytest.approx(columns["returns"] - columns["values"])


async def test_a_loss_class_sets_its_defaults_and_may_ask_for_a_reference(llama, own):
    function = own("""
        class Mine(PolicyLoss):
            average = "sequence"
            anchor = "trainer"
            needs_reference = True

            def __call__(self, batch):
                return batch.log_probs * batch.reference_log_probs
    """)
    run = loaded(loss={"function": function})
    assert (run.loss.average, run.batch.anchor) == ("sequence", "trainer")
    async with backend_for(llama, run) as backend:
        [part] = await mini_batches(backend, run)
    assert part.batch.columns["reference_log_probs"] == pytest.approx(part.batch.columns["anchor_log_probs"], abs=1e-5)


@pytest.mark.parametrize(
    ("code", "settings", "cause"),
    [
        ("def Mine(batch): ...", {"arguments": {"scale": 2}}, r"loss\.arguments: .*'scale'"),
        ("def Mine(batch, scale): ...", {}, r"loss\.arguments: .*'scale'"),
        ("def Mine(batch): ...", {"clip_lo": 1}, "clip_lo: unknown key"),
        ("class Mine(Estimator): ...", {}, "must be a subclass of PolicyLoss"),
        ("class Mine(PolicyLoss): ...", {}, "must define __call__"),
        ("class Mine(PolicyLoss):\n k: int\n def __call__(self, batch): ...", {"arguments": {"k": "a"}}, "k: Input"),
        ("class Mine(PolicyLoss):\n def __call__(self, batch): ...", {"clip_low": 1}, r"loss\.clip_low: not read"),
    ],
)
def test_a_part_that_does_not_fit_its_settings_is_refused_before_training(own, code, settings, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(loss={"function": own(code), **settings})


def test_validating_a_config_runs_none_of_the_users_code(own):
    function = own("raise SystemExit")
    assert config(loss={"function": function}, advantage={"function": function}).loss.function == function


def test_a_built_in_part_takes_no_arguments_and_no_unknown_key():
    with pytest.raises(ValueError, match="arguments are for your own code"):
        config(loss={"arguments": {"clip_low": 1}})
    with pytest.raises(ValueError, match=r"advantage\.gama\n"):
        config(advantage={"gama": 1})


@pytest.mark.parametrize(
    ("code", "arguments", "cause"),
    [
        ("def Mine(): ...", {}, "must be a subclass of Method"),
        ("class Mine(Method): ...", {}, "must define mini_batches"),
        ("class Mine(Method):\n def mini_batches(self, step): ...", {"keep": 1}, "method_arguments: .*'keep'"),
    ],
)
def test_a_method_that_does_not_fit_is_refused(own, code, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        config(method=own(code), method_arguments=arguments)
