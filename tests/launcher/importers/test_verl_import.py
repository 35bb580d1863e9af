"""`baton import-config` on launch scripts as people write them."""

import pytest
import yaml

from baton_launcher.importers import convert
from baton_launcher.importers.script import run_script

SCRIPT = r"""#!/usr/bin/env bash
# GRPO on one node; it's a comment with a quote.
set -xeuo pipefail
export WANDB_MODE=offline
MODEL=${MODEL:-Qwen/Qwen3-8B}
max_response=$((1024 * 4))
name="run_$(git rev-parse HEAD)"
first=$HOME/gsm8k/train.parquet; second=$HOME/math/train.parquet
files="['$first', '$second']"
mkdir -p logs && touch ran > logs/out

DATA=(
    data.train_files="$files"   # both sets
    data.val_files=$HOME/gsm8k/test.parquet
    data.max_response_length=${max_response}
    data.filter_overlong_prompts=True
    data.truncation='error'
)
DEVICE=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)
if [ "$DEVICE" = gpu ]; then
    DATA+=(actor_rollout_ref.actor.use_torch_compile=False)
fi

PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo "${DATA[@]}" \
    actor_rollout_ref.model.path=$MODEL \
    actor_rollout_ref.actor.optim.lr=3e-6 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32 \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=$(( (max_response + 512) * 2 )) \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_coef=0.01 \
    actor_rollout_ref.actor.clip_ratio_high=0.28 \
    actor_rollout_ref.actor.fsdp_config.param_offload=False \
    actor_rollout_ref.ref.fsdp_config.param_offload=True \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=5 \
    custom_reward_function.path=my/reward.py \
    +custom_reward_function.reward_kwargs.bonus=0.5 \
    +data.apply_chat_template_kwargs.enable_thinking=False \
    +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True \
    +reward_model.reward_kwargs.overlong_buffer_cfg.len=512 \
    trainer.logger='["console","tensorboard"]' \
    trainer.experiment_name="$name" \
    trainer.test_freq=5 \
    trainer.total_epochs=15 "$@" 2>&1 | tee log.txt
"""
NEEDED = ["actor_rollout_ref.model.path=m", "data.train_files=t.parquet"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_script_keeps_its_meaning_and_leaves_no_file(tmp_path, monkeypatch, newline):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/data")
    monkeypatch.delenv("MODEL", raising=False)
    (tmp_path / "run.sh").write_text(SCRIPT, newline=newline)
    conversion = convert(["run.sh", "trainer.n_gpus_per_node=4"], may_run=True)
    assert yaml.safe_load(conversion.as_yaml()) == {
        "model": "Qwen/Qwen3-8B",
        "run_dir": "checkpoints/verl_examples/gsm8k",
        "epochs": 15,
        "max_staleness": 0,
        "data": {
            "train": ["/data/gsm8k/train.parquet", "/data/math/train.parquet"],
            "validation": "/data/gsm8k/test.parquet",
            "prompt_key": "prompt",
            "answer_key": "reward_model.ground_truth",
            "chat_template_arguments": {"enable_thinking": False},
            "max_prompt_tokens": 512,
            "overlong": "drop",
        },
        "reward": {"function": "my/reward.py:compute_score", "arguments": {"bonus": 0.5}, "overlong_tokens": 512},
        "sampling": {"max_tokens": 4096},
        "batch": {"anchor": "trainer", "prompts": 1024, "mini_batch_prompts": 256, "group_size": 5},
        "advantage": {"function": "grpo"},
        "loss": {"function": "ppo", "average": "token", "clip_high": 0.28},
        "kl": {"coefficient": 0.01, "estimator": "k3"},
        "optimizer": {"learning_rate": 3e-6, "weight_decay": 0.01},
        "trainer": {"gradient_checkpointing": True, "micro_batch_tokens": 9216, "ranks": 4},
        "validation": {"every": 5},
        "checkpoint": {"keep": 1_000_000},
        "logging": {"tensorboard": True},
        "colocate": True,
        "rollout": {"max_model_len": 4608, "replicas": 2, "tensor_parallel_size": 2},
    }
    remarks = "\n".join(conversion.remarks)
    for listed in ("micro_batch_size_per_gpu", "ref.fsdp_config", "rollout.name", "use_torch_compile", "git rev-parse"):
        assert listed in remarks
    assert [path.name for path in tmp_path.iterdir()] == ["run.sh"]


def test_overrides_alone_get_verls_defaults():
    config = yaml.safe_load(convert([*NEEDED, "critic.optim.lr=2e-5", "algorithm.use_kl_in_reward=True"]).as_yaml())
    assert (config["advantage"], config["kl"]["into"]) == ({"function": "gae"}, "reward")
    assert config["trainer"]["critic"] == {"optimizer": {"learning_rate": 2e-5, "weight_decay": 0.01}}


@pytest.mark.parametrize(("filtered", "overlong"), [(True, "drop"), (False, "error")])
def test_a_prompt_that_verl_would_cut_is_dropped_or_stops_the_run(filtered, overlong):
    conversion = convert([*NEEDED, "data.truncation=left", f"data.filter_overlong_prompts={filtered}"])
    assert yaml.safe_load(conversion.as_yaml())["data"]["overlong"] == overlong
    assert any("never cuts a prompt" in remark for remark in conversion.remarks) != filtered


@pytest.mark.parametrize(
    ("top_p", "top_k", "expected"),
    [(1.0, -1, {}), (0.9, 20, {"top_p": 0.9, "top_k": 20}), (0.9, -1, {"top_p": 0.9, "top_k": 256})],
)
def test_top_p_converts_with_a_top_k(top_p, top_k, expected):
    overrides = [f"actor_rollout_ref.rollout.top_p={top_p}", f"actor_rollout_ref.rollout.top_k={top_k}"]
    assert yaml.safe_load(convert([*NEEDED, *overrides]).as_yaml())["sampling"] == {"max_tokens": 512, **expected}


def test_fp8_rollouts_convert():
    config = yaml.safe_load(convert([*NEEDED, "+actor_rollout_ref.rollout.quantization=fp8"]).as_yaml())
    assert config["rollout"]["quantization"] == "fp8"


def test_each_entry_of_a_mapping_is_kept():
    overrides = ["+data.apply_chat_template_kwargs.first=1", "+data.apply_chat_template_kwargs.second=2"]
    data = yaml.safe_load(convert([*NEEDED, *overrides]).as_yaml())["data"]
    assert data["chat_template_arguments"] == {"first": 1, "second": 2}


def test_a_reference_to_another_key_takes_its_value():
    overrides = ["trainer.default_local_dir=out/${trainer.experiment_name}", "trainer.experiment_name=first"]
    assert yaml.safe_load(convert([*NEEDED, *overrides]).as_yaml())["run_dir"] == "out/first"


def test_the_single_turn_agent_loop_changes_nothing():
    override = "actor_rollout_ref.rollout.agent.default_agent_loop=single_turn_agent"
    assert convert([*NEEDED, override]).as_yaml() == convert(NEEDED).as_yaml()


@pytest.mark.parametrize("section", ["actor_rollout_ref.actor", "+actor_rollout_ref.actor.policy_loss"])
def test_sapos_temperatures_convert(section):
    overrides = ["actor_rollout_ref.actor.policy_loss.loss_mode=sapo", f"{section}.tau_pos=2", f"{section}.tau_neg=3"]
    loss = yaml.safe_load(convert([*NEEDED, *overrides]).as_yaml())["loss"]
    assert (loss["function"], loss["tau_positive"], loss["tau_negative"]) == ("sapo", 2, 3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("gspo", {"average": "sequence", "clip_low": 0.2, "clip_high": 0.28}),
        ("cispo", {"average": "token", "clip_low": 0.2, "clip_high": 0.28}),
        ("sapo", {"average": "sequence", "tau_positive": 2}),
    ],
)
def test_a_loss_gets_verls_defaults_and_only_the_keys_that_it_reads(function, expected):
    keys = [f"policy_loss.loss_mode={function}", "clip_ratio_high=0.28", "clip_ratio_c=10", "tau_pos=2"]
    conversion = convert([*NEEDED, *(f"actor_rollout_ref.actor.{key}" for key in keys)])
    assert yaml.safe_load(conversion.as_yaml())["loss"] == {"function": function, **expected}
    assert f"no effect: loss.clip_dual = 10 ({function} does not read it)" in conversion.remarks


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("reward_model.enable=True", "name the reward model under `models`"),
        ("actor_rollout_ref.actor.optim.lrr=1", "optim.lrr = 1: Baton does not know this key"),
        ("algorithm.adv_estimator=opo", "no counterpart of 'opo'"),
        ("actor_rollout_ref.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "not both"),
        ("actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent", "default_agent_loop = tool_agent: write"),
        ("actor_rollout_ref.rollout.agent.agent_loop_config_path=a.yaml", "agent_loop_config_path = a.yaml: write"),
        ("actor_rollout_ref.rollout.multi_turn.tool_config_path=a.yaml", "tool_config_path = a.yaml: write"),
        ("actor_rollout_ref.rollout.multi_turn.interaction_config_path=a.yaml", "interaction_config_path = a.yaml"),
        ("+actor_rollout_ref.ref.model.path=other", "ref.model.path = other: Baton's reference is"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=a", "merge verl's checkpoint"),
        ("actor_rollout_ref.actor.qat.enable=True", "qat.enable = True: Baton has no counterpart"),
        ("actor_rollout_ref.actor.optim.min_lr=1e-7", "min_lr = 1e-07"),
        ("+actor_rollout_ref.actor.optim.override_optimizer_config.eps=1", "eps = 1: Baton does not know"),
        ("actor_rollout_ref.model.lora.rank=8 actor_rollout_ref.model.lora.target_modules=[x]", "name transformers'"),
        ("data.val_files=['']", "a file's name is empty"),
        ("data.val_files=${data.other}", "refers to a key whose value is not given"),
        ("trainer.nnodes=two", "wrong type"),
    ],
)
def test_a_key_that_would_change_the_meaning_is_refused(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        convert([*NEEDED, *overrides.split()]).as_yaml()


LAUNCH = "python3 -m verl.trainer.main_ppo " + " ".join(NEEDED)


def converted(folder, text, *arguments, encoding="utf-8"):
    (folder / "run.sh").write_text(text, encoding=encoding)
    return yaml.safe_load(convert([str(folder / "run.sh"), *arguments], may_run=True).as_yaml())


def test_a_script_is_not_run_unasked(tmp_path):
    (tmp_path / "run.sh").write_text(f"echo > {tmp_path}/ran")
    with pytest.raises(ValueError, match=r"`baton import-config \S+/run.sh steps=1 --run`"):
        convert([str(tmp_path / "run.sh"), "steps=1"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        'case "${SIZE:-small}" in small) N=4 ;; *) exit 1 ;; esac\nLAUNCH KEY=$N',
        "N=0; for _ in $(seq 4); do N=$((N + 1)); done\nLAUNCH KEY=$N",
        'set -u; declare -A N=([small]=4); EXTRA=(); EXTRA+=("KEY=${N[$1]}")\nLAUNCH "${EXTRA[@]}"',
        'start() { local n=$1; exec LAUNCH KEY="$n"; }\nstart 4',
        'source "$(dirname "${BASH_SOURCE[0]}")/common.sh"\nLAUNCH KEY=$COMMON',
        "set -e; ulimit -n 99999999; conda activate x\nray job submit --no-wait -- LAUNCH KEY=4",
        'set -eu; source .venv/bin/activate; . "$PWD/common.sh"\nLAUNCH KEY=${BY_SIZE[$1]}',
        "source common.sh large && LAUNCH KEY=$((${#GIVEN} - 1))",
        '. ./common.sh; [ "$GIVEN" = small ] && LAUNCH KEY=4',
        'pkill -f verl.trainer.main_ppo\nsrun --overlap bash -c "LAUNCH KEY=4"',
        "mkdir -p logs/a\nnohup LAUNCH KEY=4 > logs/a/out 2>&1 &",
        "set -eo pipefail; exec > >(tee -a out) 2>&1\ncommand -v python3\nLAUNCH KEY=4 | tee out",
    ],
)
def test_what_bash_decides_needs_no_override(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "common.sh").write_text("COMMON=4; declare -A BY_SIZE=([small]=4); GIVEN=${1:-}")
    script = text.replace("LAUNCH", LAUNCH).replace("KEY", "actor_rollout_ref.rollout.n")
    assert converted(tmp_path, script, "small")["batch"]["group_size"] == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_may_have_a_byte_order_mark(tmp_path, encoding):
    assert converted(tmp_path, LAUNCH, encoding=encoding)["model"] == "m"


def test_the_scripts_working_folder_stands_for_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert converted(tmp_path, LAUNCH + " data.val_files=$PWD/v.json")["data"]["validation"] == f"{tmp_path}/v.json"


def test_an_ordinary_script_changes_none_of_the_users_files(tmp_path):
    (tmp_path / "old.log").write_text("kept")
    lines = ["export PATH=/usr/bin:/bin:$PATH", f"cd {tmp_path}", "rm old.log", "mkdir -p new", "echo x > old.log"]
    converted(tmp_path, "\n".join([*lines, LAUNCH + " | tee old.log"]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.log", "run.sh"]
    assert (tmp_path / "old.log").read_text() == "kept"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LAUNCH + " trainer.nnodes=$(scontrol show hostnames)", "nnodes: it depends on the output of scontrol"),
        (LAUNCH + " +data.mm_processor_kwargs.size=$(jq .size)", "kwargs: it depends on the output of jq;"),
        (LAUNCH + " $(make flags)", "takes arguments from the output of make"),
        (LAUNCH + " --config-name mine", "verl's config mine"),
        ("set -xu\n" + LAUNCH + " $NO_SUCH", "failed before it started verl: .*NO_SUCH"),
        (LAUNCH + " trainer.nnodes=$(sinfo -h | wc -l)", "nnodes: it depends on the output of sinfo"),
        ("set -e; source absent.sh\n" + LAUNCH, "failed before it started verl: .*absent.sh: No such file"),
        ("torchrun -m verl.trainer.sft_trainer data.train_files=a", "starts verl.trainer.sft_trainer; only"),
        ("python train.py", "0 times"),
        (f"for _ in 1 2; do {LAUNCH}; done", "2 times"),
    ],
)
def test_what_the_run_does_not_tell_is_not_guessed(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        converted(tmp_path, text)


def test_a_file_that_a_script_cannot_read_is_listed(tmp_path):
    (tmp_path / "run.sh").write_text(f"source {tmp_path}/absent.sh\n{LAUNCH}")
    assert f"source {tmp_path}/absent.sh" in convert([str(tmp_path / "run.sh")], may_run=True).remarks[0]


@pytest.mark.parametrize(
    ("download", "expected"),
    [
        ('M=$HOME/new; hf download org/tiny --local-dir "$M"', "org/tiny"),
        ("M=models/new; huggingface-cli download org/tiny --local-dir=$M/", "org/tiny"),
        ("M=$(hf download org/tiny)", "org/tiny"),
        ('M=$HOME; hf download org/tiny --local-dir "$M"', "HOME"),
        ('M=$HOME/new; hf download org/tiny --revision v1 --local-dir "$M"', "HOME/new"),
    ],
)
def test_a_model_that_the_script_would_download_is_named_by_the_hub(tmp_path, monkeypatch, download, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = converted(tmp_path, f"{download}\n{LAUNCH} actor_rollout_ref.model.path=$M")
    assert config["model"] == expected.replace("HOME", str(tmp_path))


def test_gpus_are_counted_by_the_machines_own_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU %s\\n' 0 1 2 3\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert converted(tmp_path, LAUNCH + " trainer.n_gpus_per_node=$(nvidia-smi -L | wc -l)")["trainer"]["ranks"] == 4


CLUSTER_JOB = r"""#!/bin/bash
set -euxo pipefail
: "${HOSTS:=2}" "${SCALE:=medium}"
case $SCALE in
    tiny) answer=1024 ;;
    medium | large) answer=$((6 << 10)) ;;
    *) echo "no such scale" >&2; exit 2 ;;
esac
[ -f "$HOME/sums.parquet" ] || python3 make_sums.py --to "$HOME"
root=actor_rollout_ref
layout=(model_engine=megatron $root.rollout.expert_parallel_size=4 +$root.rollout.moe_tensor_parallel_size=1)
for role in actor ref; do
    layout+=($root.$role.megatron.{tensor,expert}_model_parallel_size=2)
done
optimizer=(optimizer=adam lr_decay_style=cosine override_optimizer_config.overlap_cpu_optimizer_d2h_h2d=True)
runner=(python3)
if command -v uv > /dev/null; then
    runner=(uv run python3)
    layout+=(ray_kwargs.ray_init.runtime_env.py_executable="uv run --quiet")
fi
mkdir -p logs
ray job submit --working-dir "$PWD" -- "${runner[@]}" -m verl.trainer.main_ppo \
    --config-path=config --config-name=ppo_megatron_trainer.yaml \
    "${layout[@]}" "${optimizer[@]/#/++$root.actor.optim.}" \
    algorithm.adv_estimator=rloo data.train_files="$HOME/sums.parquet" data.truncation=right \
    $root.model.path=org/mixture $root.model.lora.rank=16 $root.model.mtp.enable=False \
    +$root.model.override_config.model_config.rope_parameters.factor=2.0 \
    +$root.model.override_config.attn_implementation=sdpa \
    $root.rollout.{prompt_length=512,response_length=$answer,n=8} \
    trainer.nnodes=$HOSTS trainer.resume_from_path=old/ trainer.logger=[console] \
    "$@" |& tee -a "logs/$(date +%F).txt"
"""


def test_a_job_for_megatron_on_a_cluster_converts_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "job.sh").write_text(CLUSTER_JOB)
    conversion = convert([str(tmp_path / "job.sh")], may_run=True)
    config = yaml.safe_load(conversion.as_yaml())
    assert (config["sampling"], config["ray"]) == ({"max_tokens": 6144}, {"address": "auto"})
    assert config["optimizer"]["schedule"] == "cosine"
    assert (config["trainer"]["ranks"], config["trainer"]["lora"]) == (16, {"rank": 16, "alpha": 32})
    assert config["rollout"]["vllm"] == {"hf_overrides": {"rope_parameters": {"factor": 2.0}}}
    assert f"not run: `python3 make_sums.py --to {tmp_path}`" in conversion.remarks[0]


def test_a_script_that_never_ends_is_stopped(tmp_path):
    (tmp_path / "run.sh").write_text("while true; do sleep 1; done &")
    with pytest.raises(ValueError, match=r"did not end within 0\.2 s"):
        run_script(tmp_path / "run.sh", [], seconds=0.2)
