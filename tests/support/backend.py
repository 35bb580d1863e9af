"""The real backend on tiny models, batches for it, and gradients from one plain pass for each sample."""

import contextlib
import copy
import random

import numpy as np
import torch

from baton import Sample
from baton.model import expert_lora
from baton.model.prompts import PromptEncoder
from baton.weights.capturing.sources import TensorReader
from baton_trainer.algorithms.objectives import loss_weights
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LossConfig, TrainerConfig
from baton_trainer.types import Loss, TokenBatch
from tests.support import families
from tests.support.local_rank import in_process
from tests.support.parity import TOLERANCE

TEMPERATURE = 0.7
NO_COORDINATOR = "127.0.0.1:1"


class WatchedLauncher:
    """A launcher whose groups the test can reach."""

    def __init__(self, launch):
        self.launch, self.groups = launch, {}

    def __call__(self, role, spec):
        self.groups[role] = self.launch(role, spec)
        return self.groups[role]


@contextlib.asynccontextmanager
async def backend_of(folder, launch=None, spec=None, **trainer):
    """`backend.worker(role)` is the rank in this process."""
    launcher = WatchedLauncher(launch or in_process(NO_COORDINATOR))
    config = TrainerConfig(**{"dtype": "float32"} | trainer)
    with contextlib.closing(RankBackend(BackendSpec(str(folder), config, **spec or {}), launcher)) as backend:
        await backend.start()
        backend.groups, backend.worker = launcher.groups, lambda role="policy": launcher.groups[role]._worker
        yield backend


def uneven_samples(lengths=(1, 2, 150, 7, 40)):
    choices = random.Random(0)
    return [
        Sample(choices.choices(range(3, 250), k=choices.randint(1, 30)), choices.choices(range(3, 250), k=length))
        for length in lengths
    ]


def grouped_samples():
    """Two groups under one system prompt. Some responses begin alike, one is another's beginning, and two are equal."""
    responses = ([11, 12, 13, 14], [11, 12, 13, 14], [11, 12], [11, 15, 13, 14, 16, *range(40, 60)], [19])
    return [Sample([*range(100, 130), *ask], response) for ask in ([7, 8, 9], [7, 30]) for response in responses]


def conversation():
    """Two trajectories of three turns. Each turn's prompt leaves out how the reply before it began."""
    samples = []
    for start in (20, 60):
        prompt = list(range(100, 125))
        for turn in range(3):
            reply = list(range(start + 10 * turn, start + 10 * turn + 7))
            samples.append(Sample(prompt, reply))
            prompt = [*prompt, *reply[3:], 200, 201 + turn]
    return samples


def batch_of(samples, trajectories=None, average="token"):
    """Every fifth token is masked, and holds NaN. Sampling was near enough for no ratio to overflow."""
    batch, chance = TokenBatch.of(samples), np.random.default_rng(0)
    size = int(batch.offsets[-1])
    mask = np.arange(size) % 5 != 1
    columns = {name: chance.normal(size=size) for name in ("advantages", "values", "returns")}
    columns["log_probs"] = chance.uniform(-7, -5, size)
    columns = {name: np.where(mask, column, np.nan).astype(np.float32) for name, column in columns.items()}
    batch = batch.with_columns(loss_mask=mask, **columns)
    owners = np.arange(len(batch)) if trajectories is None else np.array(trajectories)
    return batch.with_columns(loss_weights=loss_weights(batch, owners, average))


def unmasked_batch_of(samples):
    """Every token is trained on."""
    batch = TokenBatch.of(samples)
    ones = np.ones(int(batch.offsets[-1]), np.float32)
    return batch.with_columns(loss_mask=ones > 0, loss_weights=ones / len(ones), advantages=ones, log_probs=-6 * ones)


def unclipped(role="policy", **settings):
    config = LossConfig(clip_low=1, clip_high=1e9, clip_dual=1e9, value_clip=1e9, **settings)
    return Loss(config, role, TEMPERATURE)


def plain_inputs(folder, segment, encoders={}):  # noqa: B006
    """One sample as transformers takes it, and the ids that are never sampled."""
    prompts = encoders.get(folder) or encoders.setdefault(folder, PromptEncoder(folder))
    prompt = prompts.expand(list(map(int, segment.prompt_ids)), segment.images)
    token_ids = torch.tensor([[*prompt.token_ids, *map(int, segment.response_ids)]])
    images = prompts.image_inputs([prompt], token_ids) if segment.images else {}
    return {"input_ids": token_ids, "use_cache": False, **images}, list(prompts.placeholder_ids)


def plain_scores(model, folder, segment):
    """The log-probabilities of the whole vocabulary, before each response token."""
    inputs, banned = plain_inputs(str(folder), segment)
    logits = model(**inputs).logits[0, -len(segment.response_ids) - 1 : -1] / TEMPERATURE
    return logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -1e9).log_softmax(-1)


@torch.no_grad()
def plain_log_probs(model, folder, batch):
    scores = [
        plain_scores(model, folder, each)[range(len(each.response_ids)), each.response_ids] for each in batch.segments
    ]
    return torch.cat(scores).numpy()


def plain_gradients(model, folder, batch, entropy_bonus=0.0, value_head=None):
    """Of the unclipped loss, or with `value_head` of the critic's. They are named as in the trained model."""
    modules = {"model": model.base_model, "value_head": value_head} if value_head else {"model": model}
    (root := torch.nn.ModuleDict(modules)).zero_grad()
    for index, segment in enumerate(batch.segments):
        own = {name: torch.tensor(column) for name, column in batch.select([index]).columns.items()}
        mask, count = own["loss_mask"], len(segment.response_ids)
        if value_head:
            hidden = model.base_model(**plain_inputs(str(folder), segment)[0]).last_hidden_state[0, -count - 1 : -1]
            losses = (value_head(hidden)[mask, 0] - own["returns"][mask]).square() / 2
        else:
            scores = plain_scores(model, folder, segment)
            ratio = (scores[range(count), segment.response_ids][mask] - own["log_probs"][mask]).exp()
            losses = -ratio * own["advantages"][mask] + entropy_bonus * (scores.exp() * scores).sum(-1)[mask]
        (losses * own["loss_weights"][mask]).sum().backward()
    trained = {name: each for name, each in root.named_parameters() if each.requires_grad}
    found = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trained.items()}
    for own_names, peft_names, experts in expert_factors(root):
        factors = expert_lora.from_peft(*map(found.pop, peft_names), experts)
        found.update(zip(own_names, factors, strict=True))
    return found


def expert_factors(model):
    """For each matrix of experts that peft adapts: its factors' names in the trainer and in peft, and the experts."""
    for path, wrapper in model.named_modules():
        if hasattr(wrapper, "parameter_name"):
            stack = path.replace(".base_layer", "")
            own_names = [f"{stack}.{name}" for name in expert_lora.factor_names(wrapper.parameter_name)]
            yield own_names, [f"{path}.lora_{part}.default.weight" for part in "AB"], wrapper.num_experts


def take_gradients(worker):
    found = {name: each.grad.full_tensor() for name, each in worker.model.named_parameters() if each.requires_grad}
    worker.model.zero_grad()
    return found


def assert_same_gradients(found, expected):
    """Within 1e-4 of each tensor's size. A tensor whose gradient is nearly zero is judged by the others' size."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(each.norm() for each in expected.values())
    errors = {
        name: float((found[name] - each).norm() / each.norm().clamp(min=floor)) for name, each in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    return max(errors.values())


async def check_against_plain(backend, folder, batch, plain=None, **loss):
    plain = plain or families.load(folder)
    found = await backend.forward(batch, temperature=TEMPERATURE)
    np.testing.assert_allclose(found, plain_log_probs(plain, folder, batch), atol=TOLERANCE / 10)
    metrics = await backend.forward_backward(batch, unclipped(**loss))
    expected = plain_gradients(plain, folder, batch, **loss)
    assert_same_gradients(take_gradients(backend.worker()), expected)
    return metrics


def weights_of(worker):
    return {name: tensor.clone() for name, tensor in TensorReader().read(worker.model.model)}


@torch.no_grad()
def shake_new_weights(worker, model):
    """A new adapter or value head is zero, which hides most gradients. Returns the plain model and head to match."""
    import peft
    from torch.distributed.tensor import distribute_tensor

    generator, whole = torch.Generator().manual_seed(1), {}
    for name, weight in worker.model.named_parameters():
        if ".lora_" in name or name.startswith("value_head"):
            whole[name] = 0.1 * torch.randn(weight.shape, generator=generator)
            weight.copy_(distribute_tensor(whole[name], weight.device_mesh, weight.placements, src_data_rank=None))
    if worker.model.value_head is not None:
        head = torch.nn.Linear(whole["value_head.weight"].shape[1], 1)
        head.load_state_dict({name.removeprefix("value_head."): each for name, each in whole.items()})
        return model, head
    whole = {name.removeprefix("model."): tensor for name, tensor in whole.items()}
    modules = [name.partition(".lora_A.")[0] for name in whole if ".lora_A." in name]
    parameters = [name.replace(".lora_A_", ".") for name in whole if ".lora_A_" in name]
    rank = next(tensor.shape[-1] for name, tensor in whole.items() if ".lora_B" in name)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules, target_parameters=parameters)
    adapted = peft.inject_adapter_in_model(config, copy.deepcopy(model))
    for own_names, peft_names, _ in expert_factors(adapted):
        whole.update(zip(peft_names, expert_lora.to_peft(*map(whole.pop, own_names)), strict=True))
    assert not adapted.load_state_dict(whole, strict=False).unexpected_keys
    return adapted, None
