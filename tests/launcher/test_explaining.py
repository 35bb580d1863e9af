"""What a run says of its data before it starts, and of itself while it goes on."""

import json
import subprocess
import sys

import pytest

from baton import BatonError, Sample, TrainerClient
from baton.runtime.device import has_gpu
from baton_launcher.cli import jobs
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy.supervisor import Supervisor
from baton_trainer.run.display import Display
from baton_trainer.run.warnings import RunWarnings
from tests.support import chat_models, families, groups
from tests.support.in_process import Job
from tests.support.runs import Launch, write_config
from tests.support.services import Fleet
from tests.support.waiting import wait_until


async def dry_run(capsys, folder, model, files, *overrides):
    for name, rows in files.items():
        (folder / "data").mkdir(exist_ok=True)
        (folder / "data" / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = write_config(folder, model, data={"train": "data", "validation": "data"}, reward="")
    await jobs.train(load_config(str(config), ["reward.function=math", *overrides]), dry_run=True)
    return capsys.readouterr().out.replace(f"{folder}/data/", "")


@pytest.mark.slow
async def test_a_dry_run_shows_what_the_model_will_see(tmp_path, capsys):
    tool = {"name": "add", "parameters": {}}
    rows = [
        {"prompt": f"Q{n}", "answer": answer, "tools": [tool], "level": 1} for n, answer in enumerate(["1", "\\boxed{"])
    ]
    files = {"training.jsonl": rows, "testing.jsonl": rows[:1], "extra.jsonl": rows}
    model = chat_models.save_with_template("qwen3_5_think", tmp_path / "model")
    text = await dry_run(capsys, tmp_path, model, files)
    for line in (
        "train: 2 prompts, 2 with tools; from training.jsonl",
        "held-out: 1 prompt, 1 with tools; from testing.jsonl",
        "files that no split uses: extra.jsonl",
        "warning: 1 of the held-out prompts are also in the training data",
        "tool calls: they are read as qwen_xml",
        "  | Q0<|im_end|>\n  | <|im_start|>assistant\n  | <think>",
        "  columns that only your own reward or environment can use: 'level'",
        "  0 of 2 gold answers that were tried do not match themselves",
    ):
        assert f"\n{line}\n" in text


@pytest.mark.skipif(has_gpu(), reason="Only vLLM's CPU build is refused.")
async def test_a_dry_run_refuses_speculative_decoding_on_a_cpu(llama, tmp_path):
    speculation = ["rollout.engine=vllm", "rollout.vllm.speculative_config.method=ngram"]
    config = load_config(str(write_config(tmp_path, llama)), speculation)
    with pytest.raises(ValueError, match=r"rollout\.vllm: .* CPU build samples from the wrong distribution"):
        await jobs.train(config, dry_run=True)


@pytest.mark.slow
async def test_the_plan_says_which_layers_lora_adapts(qwen3_moe, tmp_path, capsys):
    files = {name: [{"prompt": name, "answer": "####"}] for name in ("train.json", "val.json")}
    text = await dry_run(capsys, tmp_path, qwen3_moe, files, "trainer.lora.rank=2", "rollout.engine=transformers")
    assert "LoRA weights on q_proj, k_proj, v_proj, o_proj, experts; frozen: all" in text
    assert "1 of 1 gold answers that were tried do not match themselves, such as '####'" in text


async def test_a_folder_whose_files_would_be_in_both_splits_is_refused(llama, tmp_path, capsys):
    with pytest.raises(ValueError, match=r"a\.jsonl would be both trained on and held out"):
        await dry_run(capsys, tmp_path, llama, {"a.jsonl": [{"prompt": "?", "answer": 1}]})


@pytest.mark.parametrize(
    ("metric", "healthy", "bad", "key"),
    [
        ("response/truncated", 0.3, 0.9, "sampling.max_tokens"),
        ("groups/equal_rewards", 0.3, 0.9, "batch.group_size"),
        ("reward/failed", 0, 2, "reward.timeout"),
        ("tools/used", 0.1, 0, "tool_parser"),
        ("time/trainer_wait_share", 0.4, 0.9, "rollout.replicas"),
        ("time/replica_wait_share", 0.4, 0.9, "trainer.ranks"),
    ],
)
def test_each_sign_is_told_once_with_the_key_to_change(metric, healthy, bad, key):
    advice = RunWarnings(groups.config(), colocated=False, say=(said := []).append)
    for value, count in ((healthy, 0), (bad, 1)):
        for _ in range(8):
            advice.observe({metric: value})
        assert len(said) == count
    assert key in said[0] and metric in said[0]


def test_escapes_in_a_rewards_key_stay_text(capsys):
    Display().say("held-out: \x1b]0;owned\x07\x9b2J 1.0")
    assert capsys.readouterr().out == "held-out: \\x1b]0;owned\\x07\\x9b2J 1.0\n"


def test_an_engines_restart_is_told_once_with_the_exception_that_caused_it(tmp_path, monkeypatch):
    code = """if True:
        import signal
        from baton.runtime import events
        print("(EngineCore) RuntimeError: no kernel\\nEngineDeadError: see above", flush=True)
        events.report("engine_restart", message="restarting; 2 engines in a row made no token", tokenless_engines=2)
        signal.pause()
    """
    popen, command = subprocess.Popen, [sys.executable, "-c", code]
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen(command, **options))
    (supervisor := Supervisor()).start("r0", ["rollout"], {}, tmp_path)
    try:
        [restart] = wait_until(supervisor.restarts)
        assert supervisor.restarts() == []
    finally:
        supervisor.stop()
    assert restart.tokenless_engines == 2
    assert restart.message.endswith(f"made no token (RuntimeError: no kernel); see {tmp_path / 'r0.log'}")


@pytest.mark.long
@pytest.mark.vllm
def test_an_engine_that_dies_on_every_request_ends_the_run_with_the_cause(tmp_path):
    """vLLM's CPU kernel for linear attention takes no float32."""
    families.FAMILIES["qwen3_5"](model := tmp_path / "model")
    settings = ["rollout.engine=vllm", "rollout.check_reload=false", "rollout.max_model_len=256"]
    settings.append("rollout.vllm.skip_mm_profiling=true")
    patient = {"BATON_REPLICA_WAIT_SECONDS": "600"}  # On a busy machine, the engine's restarts outlast the default.
    with Launch("train", write_config(tmp_path, str(model)), *settings, env=patient) as run:
        lines = run.finish(1).log.splitlines()
    assert "Error: " in next(line for line in lines if "replica r0 is restarting the engine" in line)
    assert lines[-1].startswith("baton: error: the engine keeps dying")


@pytest.mark.slow
async def test_kept_samples_are_whole_groups_and_an_evaluation_writes_every_response(llama, tmp_path):
    config = write_config(tmp_path, llama, steps=1)
    with Fleet(tmp_path, llama).with_replicas(1) as fleet:
        job = await Job(fleet, config).run()
        for _ in range(2):
            await jobs.evaluate(load_config(str(config), [f"coordinator={fleet.address}", "validation.samples=3"]))
    [row] = job.rows()
    samples = [sample for sample in job.rollouts() if sample["group"] == 0]
    number = samples[0]["row"]
    assert {(each["prompt"], each["ground_truth"]) for each in samples} == {
        (f"<s>user: task {number}\nassistant: ", f"{number:03}")
    }
    assert [(set(each["reward_parts"]), each["stop_reason"] in ("stop", "length")) for each in samples] == [
        ({"accuracy"}, True)
    ] * 8
    advantages = [sample["advantage"] for sample in sorted(samples, key=lambda sample: sample["reward"])]
    assert advantages == pytest.approx(sorted(advantages))
    assert sum(each["advantage"] for each in samples) == pytest.approx(0, abs=1e-4)
    assert row.keys() >= {"groups/equal_rewards", "time/trainer_wait_share", "time/replica_wait_share"}
    assert "raise sampling.max_tokens" in job.log
    responses = [json.loads(line) for line in (job.run_dir / "eval/responses-2.jsonl").read_text().splitlines()]
    assert [each["row"] for each in responses] == sorted([0, 1, 2, 3] * 3)
    mean = sum(each["reward"] for each in responses) / 12
    assert json.loads((job.run_dir / "eval/scores-2.json").read_text())["reward/mean"] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda client, samples: client.train_step(samples, loss="sft"), "loss must be a dict"),
        (lambda client, samples: client.train_step(samples, loss={"arguments": {1j}}), "loss must be JSON"),
        (lambda client, samples: client.train_step(samples, loss={"clip_low": "a"}), r"loss\.clip_low cannot be 'a'"),
        (lambda client, samples: client.train_step(samples, learning_rate="1e-6"), "learning_rate cannot be '1e-6'"),
        (lambda client, samples: client.compute_log_probs(samples, temperature=[1]), "temperature cannot be"),
        (lambda client, samples: client.train_step(samples[0]), "samples must be a list of Sample, not Sample"),
        (lambda client, samples: client.compute_values([{}]), "sample 0: it must be a Sample, not dict"),
        (lambda client, _: client.update_weights(1, interrupt=True), "interrupt cannot be True"),
        (lambda client, _: client.save_checkpoint("a", {"b": object()}), "notes must be JSON"),
        (lambda client, _: client.save_model(None), "path must be text"),
    ],
)
async def test_a_wrong_argument_to_the_trainers_client_is_named_before_any_call(call, cause):
    with pytest.raises(BatonError, match=cause) as refusal:
        await call(TrainerClient("127.0.0.1:1"), [Sample([1], [2])])
    assert refusal.value.code == "invalid_request"
