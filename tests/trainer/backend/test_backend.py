"""The backend's verbs on one rank in this process, against one plain transformers pass for each sample."""

import asyncio
import logging
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from baton import BatonError, Sample
from baton.cluster.group import WorkerFailure
from baton_trainer.backend import attention, delta_rule, head, linear_attention, role
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.probe import why_unpackable
from baton_trainer.types import TokenBatch
from tests.support import backend as support
from tests.support import families, models, vision
from tests.support.backend import TEMPERATURE, backend_of, batch_of, check_against_plain, unclipped

MIXED = support.grouped_samples() + support.conversation() + support.uneven_samples()


def distinct_tokens(samples):
    sequences = [(*each.prompt_ids, *each.response_ids[:-1]) for each in samples]
    return len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 60, "gradient_checkpointing": True},
        {"cpu_offload": True, "gradient_checkpointing": True},
        {"packing": False, "micro_batch_tokens": 100},
    ],
    ids=str,
)
async def test_no_cut_changes_the_gradient(llama, monkeypatch, settings):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 1)
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 16)
    monkeypatch.setattr(attention, "_SHORT_KEYS", 40)
    monkeypatch.setattr(attention, "_SHORT_QUERY_BLOCK", 12)
    monkeypatch.setattr(role, "_BYTES_PER_CALL", 2000)
    async with backend_of(llama, **settings) as backend:
        await check_against_plain(backend, llama, batch_of(MIXED), entropy_bonus=0.1)


@pytest.mark.parametrize("family", families.FAMILIES)
async def test_each_family_has_the_plain_gradient_and_shares_prefixes(family, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 16)
    monkeypatch.setattr(attention, "_SHORT_KEYS", 40)
    monkeypatch.setattr(attention, "_SHORT_QUERY_BLOCK", 12)
    folder = families.FAMILIES[family](tmp_path)
    async with backend_of(folder) as backend:
        metrics = await check_against_plain(backend, folder, batch_of(MIXED))
    assert metrics["tokens/total"] == sum(len(each.prompt_ids) + len(each.response_ids) for each in MIXED)
    assert metrics["tokens/computed"] == distinct_tokens(MIXED)


async def test_a_prefix_longer_than_the_budget_is_still_computed_once(llama):
    samples = [Sample([5 + at % 200 for at in range(5000)], [first, 7, 8]) for first in range(10, 18)]
    async with backend_of(llama, micro_batch_tokens=4096) as backend:
        metrics = await backend.forward_backward(batch_of(samples), unclipped())
    assert metrics["tokens/computed"] == 5000 + 8 * 2


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3_vision"])
@pytest.mark.parametrize("recomputes", [False, True])
async def test_samples_with_images_share_a_micro_batch_and_their_images(family, recomputes, tmp_path):
    folder, pictures = families.FAMILIES[family](tmp_path), [vision.png(0), vision.png(1), vision.png(2, 64, 128)]
    async with backend_of(folder, micro_batch_tokens=200, gradient_checkpointing=recomputes) as backend:
        encode = backend.prompts_of("policy").encode
        sets = [pictures[:1], pictures[1:2], [pictures[0], pictures[2]], []]
        samples = [
            Sample(
                encode([{"role": "user", "content": "Look:" + "<image> and" * len(each)}], len(each)),
                reply,
                images=each,
            )
            for each in sets
            for reply in ([11, 12, 13], [11, 14])
        ]
        await check_against_plain(backend, folder, batch_of(samples))
        if family == "qwen3_vl":
            seen, tower = [], backend.worker().model.model.base_model.visual
            tower.register_forward_pre_hook(lambda _, __, named: seen.append(len(named["grid_thw"])), with_kwargs=True)
            runs = []
            tower.blocks[0].attn.register_forward_hook(lambda *_: runs.append(1))
            await backend.forward_backward(batch_of(samples), unclipped())
            assert seen == [4]  # One pass, in which each group's images are encoded once.
            assert len(runs) == 1 + recomputes


async def test_a_critic_and_an_adapter_have_the_plain_gradient(qwen3):
    batch = batch_of(support.conversation(), [0, 0, 0, 1, 1, 1], "sequence")
    async with backend_of(qwen3, spec={"needs_critic": True}, lora={"rank": 4}) as backend:
        adapted, _ = support.shake_new_weights(backend.worker(), models.load(qwen3))
        await check_against_plain(backend, qwen3, batch, adapted)
        body, head = support.shake_new_weights(backend.worker("critic"), models.load(qwen3))
        await backend.forward_backward(batch, unclipped("critic"))
        expected = support.plain_gradients(body, qwen3, batch, value_head=head)
        support.assert_same_gradients(support.take_gradients(backend.worker("critic")), expected)


async def test_a_critic_of_another_family_gets_a_layout_of_its_own(llama, tmp_path):
    folder, batch = families.save_odd("bloom", tmp_path), batch_of(support.grouped_samples())
    async with backend_of(llama, spec={"needs_critic": True}, critic={"model": folder}) as backend:
        body, head = support.shake_new_weights(backend.worker("critic"), families.load(folder))
        policy, critic = [await backend.forward_backward(batch, unclipped(each)) for each in ("policy", "critic")]
        expected = support.plain_gradients(body, folder, batch, value_head=head)
        support.assert_same_gradients(support.take_gradients(backend.worker("critic")), expected)
    assert policy["tokens/computed"] == distinct_tokens(support.grouped_samples()) < critic["tokens/computed"]


@pytest.mark.parametrize("kind", families.ODD_MODELS)
async def test_the_probe_packs_only_models_that_agree_and_says_so(kind, tmp_path, caplog):
    """A dry run, which has no weights, comes to the same verdict."""
    packs = families.ODD_MODELS[kind][1]
    plain = models.load(families.save_odd(kind, tmp_path))
    assert (why_unpackable(plain.config) is None) == packs
    samples = support.grouped_samples()
    with caplog.at_level(logging.WARNING, "baton_trainer"):
        async with backend_of(tmp_path, packing=True) as backend:
            metrics = await check_against_plain(backend, tmp_path, batch_of(samples), plain)
    assert (metrics["tokens/computed"] == distinct_tokens(samples), "plain path" not in caplog.text) == (packs, packs)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_moe", "qwen3_5"])
async def test_rounding_in_bfloat16_does_not_fail_the_probe(family, tmp_path):
    async with backend_of(families.FAMILIES[family](tmp_path), dtype="bfloat16") as backend:
        assert backend.worker().capabilities(images=False).why_not_packed is None


async def test_the_probe_sees_state_that_passes_from_one_sample_to_the_next(tmp_path, monkeypatch):
    def as_one_sequence(*arguments):
        *tensors, recurrences = arguments
        return delta_rule.delta_rule(*tensors, delta_rule.Recurrences([sum(recurrences.lengths)], tensors[0].device))

    async with backend_of(families.FAMILIES["qwen3_5"](tmp_path)) as backend:
        monkeypatch.setattr(linear_attention, "delta_rule", as_one_sequence)
        assert "hidden states are off" in backend.worker().capabilities(images=False).why_not_packed


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
    ],
    ids=repr,
)
async def test_the_probe_never_answers_an_error_of_the_machine_with_the_plain_path(error, llama, monkeypatch):
    async with backend_of(llama) as backend:
        monkeypatch.setattr(attention, "has_flash_attention", mock.Mock(side_effect=error))
        with pytest.raises(type(error)):
            backend.worker().capabilities(images=False)


async def test_the_probe_sees_a_gradient_that_is_not_finite(llama):
    async with backend_of(llama) as backend:
        norm = backend.worker().model.model.model.norm
        norm.register_full_backward_hook(lambda _, of_inputs, __: (of_inputs[0] * torch.nan,))
        assert backend.worker().capabilities(images=False).why_not_packed == "its gradient is not finite"


async def test_the_probe_sees_a_window_that_only_the_mask_would_apply(llama):
    async with backend_of(llama) as backend:
        backend.worker().model.text_config.sliding_window = 4096
        assert "sliding window" in backend.worker().capabilities(images=False).why_not_packed


class HostWaits(TorchDispatchMode):
    """Counts the operations that make the host wait for a GPU: reading a value, or a shape that depends on one."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_mask = operation is torch.ops.aten.index.Tensor and any(
            getattr(i, "dtype", 0) == torch.bool for i in args[1]
        )
        is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        self.count += by_mask or bool(is_data_dependent and operation is not torch.ops.aten.index.Tensor)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss"])
async def test_the_loops_over_micro_batches_and_logit_chunks_never_wait_for_the_device(family, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 1)
    batch, reads = batch_of(support.grouped_samples()), []
    async with backend_of(families.FAMILIES[family](tmp_path)) as backend:
        for name in ("tolist", "numpy", "cpu"):
            original = getattr(torch.Tensor, name)
            monkeypatch.setattr(torch.Tensor, name, lambda self, call=original: reads.append(call) or call(self))
        with HostWaits() as waits:
            backend.worker().forward_backward([batch] * 3, True, unclipped(entropy_bonus=0.1))
            assert (waits.count, len(reads)) == (0, 1)
            torch.ones(1).item()
        assert waits.count == 1


async def step(backend, batch, rate=1e-3, loss=None):
    metrics = await backend.forward_backward(batch, loss := loss or unclipped())
    return metrics | await backend.optim_step(rate, loss.role)


async def test_gradients_add_up_until_the_optimizer_steps(llama):
    batch = batch_of(MIXED)
    async with backend_of(llama) as backend:
        halves = [await backend.forward_backward(batch.select(range(at, len(batch), 2)), unclipped()) for at in (0, 1)]
        in_halves = (await backend.optim_step(0))["grad_norm"], sum(each["loss"] for each in halves)
        whole = await step(backend, batch, 0)
        assert in_halves == pytest.approx((whole["grad_norm"], whole["loss"]), rel=1e-4)
        assert (await backend.optim_step(1))["skipped"] == 1


async def test_tiny_steps_from_a_bfloat16_checkpoint_track_float32(llama, tmp_path):
    models.load(llama).bfloat16().save_pretrained(tmp_path)
    models.tiny_tokenizer().save_pretrained(tmp_path)
    plain, batch = models.load(tmp_path), batch_of(support.uneven_samples((20, 30)))
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-6, weight_decay=0)
    async with backend_of(tmp_path, dtype="bfloat16") as backend:
        start = support.weights_of(backend.worker())
        for _ in range(10):
            await step(backend, batch, 1e-6)
            support.plain_gradients(plain, tmp_path, batch)
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
            optimizer.step()
        ends, state = (support.weights_of(backend.worker()), plain.state_dict()), backend.worker()._optimizer.state
    moved, expected = (torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in ends)
    assert (moved - expected).norm() < 0.25 * expected.norm()
    assert {value.dtype for each in state.values() for value in each.values()} == {torch.float32}


async def test_under_lora_the_reference_is_the_original_and_published_weights_are_merged(llama):
    plain, merged, batch = models.load(llama), models.load(llama), batch_of(support.uneven_samples((9, 9)))
    async with backend_of(llama, spec={"needs_reference": True}, lora={"rank": 4}) as backend:
        for _ in range(2):
            await step(backend, batch, 0.01)
        weights = support.weights_of(backend.worker())
        reference, policy = [await backend.forward(batch, each, TEMPERATURE) for each in ("reference", "policy")]
    assert weights.keys() == dict(plain.named_parameters()).keys()
    merged.load_state_dict(weights, strict=False)
    np.testing.assert_allclose(reference, support.plain_log_probs(plain, llama, batch), atol=1e-4)
    np.testing.assert_allclose(policy, support.plain_log_probs(merged, llama, batch), atol=1e-4)
    assert np.abs(policy - reference).max() > 0.01


async def test_the_critic_learns_its_targets(llama):
    returns = np.float32([1, 1, -1, -1])
    columns = {"values": 0 * returns, "returns": returns, "loss_mask": returns != 0, "loss_weights": abs(returns) / 4}
    batch = TokenBatch.of([Sample([0, 9], [5, 6]), Sample([0, 77], [5, 6])], **columns)
    async with backend_of(llama, spec={"needs_critic": True}) as backend:
        for _ in range(40):
            await step(backend, batch, 3e-3, unclipped("critic"))
        np.testing.assert_allclose(await backend.forward(batch, "critic"), returns, atol=0.2)


@pytest.mark.parametrize("form", ["several files", "pickle", "tied under the head's name"])
async def test_weights_load_from_each_form_of_file(llama, tmp_path, form):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    plain = models.load(llama)
    if form == "several files":
        plain.save_pretrained(folder, max_shard_size="50kB")
    elif form == "pickle":
        torch.save(plain.state_dict(), folder / "pytorch_model.bin")
    else:
        save_tensors(folder, {name: each for name, each in plain.state_dict().items() if "embed_tokens" not in name})
    async with backend_of(folder) as backend:
        torch.testing.assert_close(support.weights_of(backend.worker()), dict(plain.named_parameters()), atol=0, rtol=0)


def save_tensors(folder, tensors):
    from safetensors.torch import save_file

    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), r"its weights lack model\.norm\.weight"),
        (
            lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}),
            r"saved model\.norm\.weight does not have",
        ),
    ],
)
async def test_a_missing_or_misshapen_weight_is_named(llama, tmp_path, change, cause):
    folder, tensors = shutil.copytree(llama, tmp_path / "model"), models.load(llama).state_dict()
    change(tensors)
    save_tensors(folder, tensors)
    with pytest.raises(WorkerFailure, match=cause):
        async with backend_of(folder):
            pass


async def test_a_model_with_its_own_code_trains_only_if_it_is_trusted(tmp_path):
    folder = models.save_remote_code(tmp_path)
    with pytest.raises(ValueError, match="trust_remote_code"):
        async with backend_of(folder):
            pass
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).eval()
    batch = batch_of(support.grouped_samples())
    async with backend_of(folder, spec={"trust_remote_code": True}) as backend:
        found = await backend.forward(batch)
        await backend.save_model(tmp_path / "saved")
    last = batch.segments[-1]
    expected = plain(torch.tensor(last.prompt_ids[None])).logits[0, -1].log_softmax(-1)[last.response_ids[0]]
    assert found[-1] == pytest.approx(expected.item(), abs=1e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    torch.testing.assert_close(saved.state_dict(), plain.state_dict())


@pytest.fixture
def held_writes(monkeypatch):
    """No checkpoint reaches the disk until the event is set."""
    release, write = threading.Event(), torch.distributed.checkpoint.FileSystemWriter.write_data

    def held(*arguments):
        assert release.wait(60)
        return write(*arguments)

    monkeypatch.setattr(torch.distributed.checkpoint.FileSystemWriter, "write_data", held)
    yield release
    release.set()


async def test_training_goes_on_while_a_checkpoint_of_the_earlier_state_is_written(llama, tmp_path, held_writes):
    batch = batch_of(support.uneven_samples((5, 6)))
    async with backend_of(llama) as backend:
        await step(backend, batch)
        at_save = support.weights_of(backend.worker())
        written = await backend.save(tmp_path / "saved", {"mine": 1})
        await step(backend, batch)
        assert not (tmp_path / "saved").exists()
        held_writes.set()
        await written
        await backend.load(tmp_path / "saved")
        torch.testing.assert_close(support.weights_of(backend.worker()), at_save, atol=0, rtol=0)
        assert (backend.optimizer_steps, Checkpoint.read(tmp_path / "saved").notes) == (1, {"mine": 1})


async def test_a_rank_that_dies_behind_a_save_is_reported_to_the_next_call(llama, tmp_path, held_writes):
    batch = batch_of(support.uneven_samples((5, 6)))
    async with backend_of(llama) as backend:
        await step(backend, batch)
        written = await backend.save(tmp_path / "saved", {})
        backend.groups["policy"].kill()
        [lost] = await asyncio.gather(written, return_exceptions=True)
        with pytest.raises(BatonError, match="started again from") as told:
            await backend.forward(batch)
        assert (lost.code, told.value.code, backend.optimizer_steps) == ("trainer_restarted", "trainer_restarted", 0)
        assert not (tmp_path / "saved").exists()


async def test_a_failed_write_is_named_and_costs_no_state(llama, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.distributed.checkpoint.FileSystemWriter, "write_data", full)
    async with backend_of(llama) as backend:
        await step(backend, batch := batch_of(support.uneven_samples((5, 6))))
        with pytest.raises(BatonError, match=r"cannot write .*saved.*: No space left"):
            await (await backend.save(tmp_path / "saved", {}))
        await step(backend, batch)
        assert (backend.optimizer_steps, list(tmp_path.iterdir())) == (2, [])


async def test_a_change_to_the_config_reaches_the_trained_model(llama):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    plain, batch = transformers.AutoModelForCausalLM.from_pretrained(llama, **rope), batch_of(MIXED[:2])
    async with backend_of(llama, spec={"config_overrides": rope}) as backend:
        found = await backend.forward(batch, temperature=TEMPERATURE)
    np.testing.assert_allclose(found, support.plain_log_probs(plain, llama, batch), atol=1e-4)
    assert np.abs(found - support.plain_log_probs(models.load(llama), llama, batch)).max() > 0.01
