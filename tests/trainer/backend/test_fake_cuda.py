"""The ranks' CUDA branches, on the fake card. It checks where tensors are and what waits, not what is computed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

import pytest
import torch
from transformers import AttentionInterface

from baton import Sample
from baton.model.prompts import PromptEncoder
from baton_trainer.backend import attention, packed_layout
from baton_trainer.backend.spec import FROZEN_ROLES, BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.config import TrainerConfig
from baton_trainer.types import Role
from tests.support import models, vision
from tests.support.backend import NO_COORDINATOR, TEMPERATURE, batch_of, grouped_samples, unclipped, uneven_samples
from tests.support.fake_cuda import driver
from tests.support.fake_cuda.kernels import Kind
from tests.support.fake_cuda.machine import fake_rank
from tests.support.fake_cuda.process import CallFailed, CardProcess
from tests.support.families import FAMILIES
from tests.support.records import with_kept_sets, with_routes

pytestmark = pytest.mark.slow

LAYERS = models.SIZES["num_hidden_layers"]
MICRO_BATCHES = 2


@dataclass(frozen=True)
class Case:
    family: str = "qwen3"
    settings: dict = field(default_factory=dict)
    role: str = "policy"
    images: bool = False
    packs: bool = True
    replays: bool = False  # Whether the samples have routes and kept sets.
    # By file, the host synchronisations of a call beyond the one that reads its result.
    forward_syncs: dict[str, int] = field(default_factory=dict)
    backward_syncs: dict[str, int] = field(default_factory=dict)

    @property
    def config(self):
        return TrainerConfig(**{"dtype": "bfloat16", "ranks": 1, "compile": False} | self.settings)


_RECOMPUTING = {"gradient_checkpointing": True}
_SPREAD = {"ranks": 4, "expert_parallel": 2}
# An uneven all-to-all needs its sizes on the host. Recomputation must not ask again.
_EXCHANGE_SIZES = {"experts.py": LAYERS * MICRO_BATCHES}
# transformers looks for packed sequences in the position ids.
_PLAIN_MASK = {"masking_utils.py": MICRO_BATCHES}
# FSDP waits for the gradient of each of the 25 weights to reach the host.
_GRADIENT_COPIES = {"_fsdp_param_group.py": 25, "_fsdp_collectives.py": 25}
# transformers counts the image tokens, and Qwen's vision tower reads the images' sizes from the card.
_IMAGE_TOKENS = {"import_utils.py": 1}
_QWEN_TOWER = _IMAGE_TOKENS | {"vision_utils.py": 8}

CASES = {
    "one rank": Case(),
    "FSDP": Case("llama", {"ranks": 3, **_RECOMPUTING}),
    "HSDP": Case("gemma3", {"ranks": 8, "shard_size": 4}),
    "context": Case(settings={"ranks": 4, "context_parallel": 2, **_RECOMPUTING}),
    "context, hybrid": Case("qwen3_5", {"ranks": 2, "context_parallel": 2, **_RECOMPUTING}),
    "experts": Case("qwen3_moe", {**_SPREAD, **_RECOMPUTING}, forward_syncs=_EXCHANGE_SIZES),
    "experts and context, sinks": Case("gpt_oss", {**_SPREAD, "context_parallel": 2}, forward_syncs=_EXCHANGE_SIZES),
    "replay": Case("qwen3_moe", _RECOMPUTING, replays=True),
    "offload": Case(settings={"ranks": 2, "cpu_offload": True}, backward_syncs=_GRADIENT_COPIES),
    "LoRA": Case(settings={"lora": {"rank": 8}, **_RECOMPUTING}),
    "LoRA on experts": Case("gpt_oss", {"lora": {"rank": 4}, **_SPREAD, **_RECOMPUTING}, forward_syncs=_EXCHANGE_SIZES),
    "packing off": Case(settings={"packing": False}, packs=False, forward_syncs=_PLAIN_MASK),
    "critic": Case("qwen3_moe", {"ranks": 2}, role="critic"),
    "reference": Case("gemma3_vision", {"ranks": 2}, role="reference"),
    "teacher": Case("qwen3_vl", role="teacher"),
    "images, Qwen3-VL": Case(
        "qwen3_vl",
        images=True,
        forward_syncs=_QWEN_TOWER | {"modeling_qwen3_vl.py": 9},
        # The model adds image features to the states through a mask, and the recomputed tower reads the sizes again.
        backward_syncs={"worker.py": 3, "modeling_qwen3_vl.py": 6},
    ),
    "images, Qwen3.5": Case(
        "qwen3_5",
        images=True,
        forward_syncs=_QWEN_TOWER | {"modeling_qwen3_5.py": 7},
        backward_syncs={"modeling_qwen3_5.py": 6},
    ),
    "images, Gemma 3": Case("gemma3_vision", images=True, packs=False, forward_syncs=_IMAGE_TOKENS),
    "compiled, experts and sinks": Case("gpt_oss", {"compile": "auto", **_SPREAD}, forward_syncs=_EXCHANGE_SIZES),
    "compiled, hybrid": Case("qwen3_5", {"compile": "auto", **_RECOMPUTING}),
}


@dataclass
class Call:
    """What the card recorded during one call of the rank."""

    syncs: Counter[str]
    kernels: Counter[Kind]
    compiled_graphs: int


@dataclass
class Observed:
    packs: bool
    why_not_packed: str | None
    remarks: tuple[str, ...]
    weights_device: str
    calls: dict[str, Call] = field(default_factory=dict)


def run_rank(case, folder, fault):
    """Runs in the card's process. The second micro-batch is empty, as on a rank that has less work than the others."""
    spec = BackendSpec(folder, case.config, needs_reference=True, needs_critic=True, teacher=folder)
    samples = [*grouped_samples(), *uneven_samples()]
    if case.images:
        prompt = [5, PromptEncoder(folder).placeholder_id, 6]
        samples += [Sample(prompt, response, images=[vision.png(0)]) for response in ([7, 8], [9])]
    if case.replays:
        samples = [with_kept_sets(with_routes(sample, LAYERS), 0) for sample in samples]
    batch = batch_of(samples)
    share = [batch, batch.select([])]

    card = fake_rank(case.config.ranks)
    if fault:
        fault()
    rank = RankWorker(case.role, spec, NO_COORDINATOR)
    rank.route_shape()
    capabilities = rank.capabilities(images=False)
    remarks = capabilities.remarks
    if case.images:
        capabilities = rank.capabilities(images=True)
    observed = Observed(
        capabilities.packs, capabilities.why_not_packed, remarks, next(rank.model.parameters()).device.type
    )

    def observe(method, *arguments):
        card.start_recording()
        graphs_before = card.graphs
        getattr(rank, method)(*arguments)
        kernels = Counter(kernel.kind for kernel in card.kernels)
        observed.calls[method] = Call(card.syncs.copy(), kernels, card.graphs - graphs_before)

    if not case.config.compile:  # A pass without gradients has graphs of its own, which take long to compile.
        observe("forward", share, capabilities.packs, TEMPERATURE, False)
    if case.role not in FROZEN_ROLES:
        observe("forward_backward", share, capabilities.packs, unclipped(case.role))
        observe("optim_step", 1e-6, True)
    observe("offload")
    observe("onload")
    return observed


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Runs a case, perhaps with a fault, and asserts all that a case must meet."""
    folders = {family: save(tmp_path_factory.mktemp(family)) for family, save in FAMILIES.items()}
    with CardProcess() as process:

        def check(case, fault=None):
            observed = process.call(run_rank, case, folders[case.family], fault)
            assert observed.weights_device == ("cpu" if case.config.cpu_offload else "cuda")
            assert_fast_path(case, observed)
            assert_no_new_syncs(case, observed)

        yield check


def assert_fast_path(case, observed):
    assert observed.packs == case.packs, f"it fell to the plain path, because {observed.why_not_packed}"
    assert observed.remarks == ()
    if not case.packs:
        return
    linear_layers = 1 if case.family == "qwen3_5" else 0
    attention_calls = (LAYERS - linear_layers) * MICRO_BATCHES
    for method in {"forward", "forward_backward"} & observed.calls.keys():
        kernels = observed.calls[method].kernels
        # Recomputation keeps attention's output, so it adds no call.
        assert kernels[Kind.FLASH_FORWARD] == attention_calls, "attention is not one call of flash attention"
        assert kernels[Kind.FLASH_BACKWARD] == (attention_calls if method == "forward_backward" else 0)
        assert case.images or not kernels[Kind.SDPA]
        assert bool(kernels[Kind.DELTA_RULE]) == bool(linear_layers)
        assert bool(kernels[Kind.GROUPED]) == (case.family in ("qwen3_moe", "gpt_oss"))
        assert bool(kernels[Kind.FUSED]) == bool(case.config.compile)
        assert observed.calls[method].compiled_graphs == 0, "the probe did not compile all that training runs"


def assert_no_new_syncs(case, observed):
    result = Counter({"worker.py": 1})
    expected = {
        "forward": result + Counter(case.forward_syncs),
        "forward_backward": result + Counter(case.forward_syncs) + Counter(case.backward_syncs),
        # With offloading, the gradients' norm is copied to the card for the all-reduce.
        "optim_step": result + result if case.config.cpu_offload else result,
        "offload": Counter({"device.py": 1}),
        "onload": Counter(),
    }
    for method, call in observed.calls.items():
        by_file = Counter(place.partition(":")[0] for place in call.syncs.elements())
        assert by_file == expected[method], f"the host waits for the card in {method}: {dict(call.syncs)}"


@pytest.mark.parametrize("name", CASES)
def test_a_rank_stays_on_the_card_and_on_the_fast_path_without_waiting(check, name):
    check(CASES[name])


def test_the_cases_cover_every_family_and_role():
    assert {case.family for case in CASES.values()} == set(FAMILIES)
    assert {case.role for case in CASES.values()} == set(get_args(Role))


def leave_indices_on_the_host():
    packed_layout.to_device = lambda values, device: torch.as_tensor(values)


def read_a_number_in_every_module():
    def read(module, inputs, output):
        if isinstance(output, torch.Tensor):
            output.sum().item()

    torch.nn.modules.module.register_module_forward_hook(read)


def copy_from_pageable_memory():
    torch.Tensor.pin_memory = lambda tensor: tensor


def break_packed_attention():
    AttentionInterface.register(attention.IMPLEMENTATION, None)


def take_a_card_without_flash_attention():
    driver.H100.major = 7


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (leave_indices_on_the_host, "a tensor on cpu, beside one on cuda:0"),
        (read_a_number_in_every_module, "the host waits for the card in forward: .*:read"),
        (copy_from_pageable_memory, "the host waits for the card in forward: .*:to_device"),
        (break_packed_attention, "it fell to the plain path"),
        (take_a_card_without_flash_attention, "attention is not one call of flash attention"),
    ],
)
def test_a_fault_fails_the_check(check, fault, complaint):
    with pytest.raises((AssertionError, CallFailed), match=complaint):
        check(Case(role="reference"), fault)
