from pathlib import Path

import pytest
import yaml

from baton_launcher.config.run_config import RunConfig, load_config
from baton_launcher.importers import convert
from baton_launcher.planning.placement import place

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(str(tmp_path / "c.yaml"), overrides)

    return load


def test_defaults_then_yaml_then_the_command_line(load):
    text = "\ufeffmodel: m\r\nsteps: 5\r\nkl:\r\noptimizer: {learning_rate: 1e-5, warmup_steps: 2}\r\n"
    text += "data: {answer_key: no}"
    config = load(text, "steps=7", "optimizer.warmup_steps=3", "data.system_prompt=Note: a # b", "sampling.stop=[a, b]")
    assert (config.steps, config.seed, config.optimizer.learning_rate, config.optimizer.warmup_steps) == (7, 0, 1e-5, 3)
    assert (config.data.answer_key, config.data.system_prompt, config.sampling.stop) == (
        "no",
        "Note: a # b",
        ["a", "b"],
    )


def test_values_are_taken_as_people_type_them(load):
    text = "model: m\nsampling: {stop: END}\ntrainer: {lora: {targets: q_proj}, packing: no}\n"
    text += "reward: {arguments: {a: 'no'}}"
    config = load(text, "run_dir=20240305", "data.chat_template_arguments={effort: 'off'}")
    assert (config.run_dir.name, config.sampling.stop, config.trainer.lora.targets) == ("20240305", ["END"], ["q_proj"])
    assert (config.trainer.packing, config.data.chat_template_arguments) == (False, {"effort": "off"})
    assert config.reward.arguments == {"a": "no"}


BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "override", "cause"),
    [
        ("data: {chat_template_arguments: {enable_thinking: no}}", "seed=1", "enable_thinking: no could be text or a"),
        ("", "rollout.vllm.enforce_eager=Off", "enforce_eager: Off could be text or a switch"),
        ("reward: {arguments: {strict: no}}", "seed=1", "reward.arguments.strict: no could be text or a switch"),
        ("", "environment.arguments.hints=[a, yes]", "environment.arguments.hints.1: yes could be text"),
        ("steps: true", "seed=1", "^steps: it must be a number, not true"),
        ("", "optimizer.learning_rate=false", "learning_rate: it must be a number"),
        ("", "run_dir=1.10", "run_dir: it reads as the number 1.1"),
        ("reward: &a {arguments: *a}", "seed=1", r"c\.yaml: reward\.arguments.* holds itself"),
        pytest.param(f"seed: {'[' * 5000}{']' * 5000}", "seed=1", r"c\.yaml is nested", id="deep"),
        pytest.param(BOMB, "seed=1", "its anchors repeat to more than", id="wide"),
    ],
)
def test_what_is_ambiguous_or_endless_is_refused(load, text, override, cause):
    with pytest.raises(ValueError, match=cause):
        load(f"model: m\n{text}", override)


def test_one_key_of_the_critics_optimizer_leaves_its_other_defaults(load):
    assert load("model: m", "trainer.critic.optimizer.warmup_steps=5").trainer.critic.optimizer.learning_rate == 1e-5


def test_paths_in_the_file_are_found_beside_it(load, tmp_path):
    (tmp_path / "r.py").touch()
    (tmp_path / "d").mkdir()
    config = load("model: org/name\nreward: {function: 'r.py:f'}\ndata: {train: d@train, validation: org/set@test}")
    assert (config.model, config.reward.function) == ("org/name", f"{tmp_path}/r.py:f")
    assert (config.data.train, config.data.validation) == (f"{tmp_path}/d@train", "org/set@test")


def test_among_arguments_only_what_looks_like_a_path_is_one(load, tmp_path):
    for name in ("a.py", "run.sh", "notes"):
        (tmp_path / name).touch()
    arguments = {"list": ["a.py:f", "run.sh", "./notes", "notes", "absent.py", 3]}
    config = load(yaml.safe_dump({"model": "m", "models": {"mine": {"function": "a.py:Mine", "arguments": arguments}}}))
    found = [f"{tmp_path}/{name}" for name in ("a.py:f", "run.sh", "notes")]
    assert config.models["mine"].function == f"{tmp_path}/a.py:Mine"
    assert config.models["mine"].arguments == {"list": [*found, "notes", "absent.py", 3]}


@pytest.mark.parametrize(
    ("text", "override", "cause"),
    [
        ("model: m", "rollout.replica=2", "^rollout.replica: unknown key$"),
        ("model: m", "steps=many", "^steps: "),
        ("model: m", "steps", "key.path=value"),
        ("model: m", "optimizer.learning_rate=nan", "^optimizer.learning_rate: "),
        ("model: m", "loss.function=pop", "^loss.function: 'pop' is not file.py:function"),
        ("model: m", "coordinator=localhost", "host:port"),
        ("model: m", "rollout.vllm.logprobs_mode=raw_logits", "logprobs_mode is set by Baton"),
        ("model: m", "batch.group_size=1", "at least 2"),
        ("model: m\nrevision: 1.10", "seed=1", "^revision: it reads as the number 1.1; put it in quotes"),
        ("model: m", "trainer={ranks: 4, context_parallel: 3}", "context_parallel is 3, which does not divide ranks"),
        ("model: m", "trainer={ranks: 4, shard_size: 2, expert_parallel: 4}", "does not divide shard_size, 2"),
        ("steps: 1", "seed=1", "^model: "),
        ("model: m\nsteps: 1\nsteps: 2", "seed=1", "line 3: steps is set twice"),
        ("model: m\n\tsteps: 1", "seed=1", r"c\.yaml, line 2"),
        ("model: é".encode("latin-1"), "seed=1", "not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, text, override, cause):
    with pytest.raises(ValueError, match=cause):
        load(text, override)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_is_valid_by_name_and_has_places_on_its_nodes_of_eight_gpus(path):
    config = load_config(path.stem, [])
    assert config.reward.function in ("math", "code", []) or Path(config.reward.function.rpartition(":")[0]).is_file()
    assert place(config, [8, 8] if config.ray.address else [8], replicas=True, trainer=True).roles["policy"]


@pytest.mark.parametrize(
    ("overrides", "gpus", "nodes", "replicas", "roles", "shared"),
    [
        ([], [1], [1], [[0]], {"policy": [0]}, True),
        (["rollout.replicas=2", "trainer.ranks=2"], [0], [1, 1, 2], [[0], [1]], {"policy": [2, 3]}, False),
        (["rollout.tensor_parallel_size=2", "trainer.ranks=3"], [4], [4], [[0, 1]], {"policy": [1, 2, 3]}, True),
        (
            ["trainer.ranks=3", "kl.coefficient=1"],
            [2, 2],
            [1, 2, 1],
            [[0]],
            {"policy": [1, 2, 3], "reference": [1, 2, 3]},
            False,
        ),
        (
            ["advantage.function=gae", "trainer.critic.ranks=2"],
            [8],
            [1, 1, 2],
            [[0]],
            {"policy": [1], "critic": [2, 3]},
            False,
        ),
    ],
)
def test_roles_are_apart_where_there_are_enough_gpus(load, overrides, gpus, nodes, replicas, roles, shared):
    found = place(load("model: m", *overrides), gpus, replicas=True, trainer=True)
    assert (found.nodes, [list(each) for each in found.replicas], found.shared) == (nodes, replicas, shared)
    assert {role: list(places) for role, places in found.roles.items()} == roles


def test_too_few_gpus_are_named_with_the_fix(load):
    with pytest.raises(ValueError, match=r"trainer 4, but there are 2; lower"):
        place(load("model: m", "trainer.ranks=4"), [2], replicas=True, trainer=True)


def test_an_easyr1_value_of_the_wrong_type_is_refused_and_lora_targets_may_be_a_list(tmp_path):
    (path := tmp_path / "e.yaml").write_text("worker: {actor: {model: {model_path: org/model}}}")
    for mistake in ("trainer.nnodes=two", "trainer.n_gpus_per_node=0", "worker.reward.reward_function=5"):
        with pytest.raises(ValueError, match="refused: a value has the wrong type"):
            convert([str(path), mistake]).as_yaml()
    for targets in ("[q_proj, v_proj]", "q_proj, v_proj"):
        conversion = convert([str(path), f"worker.actor.model.lora.target_modules={targets}"])
        assert conversion.result["trainer.lora.targets"] == ["q_proj", "v_proj"]


@pytest.mark.parametrize(("function", "clips"), [("gspo", {"clip_low": 0.2, "clip_high": 0.3}), ("sapo", {})])
def test_an_easyr1_loss_gets_only_the_keys_that_it_reads(tmp_path, function, clips):
    path = tmp_path / "e.yaml"
    path.write_text("worker: {rollout: {n: 2}, actor: {model: {model_path: org/model}}}")
    text = convert([str(path), f"worker.actor.loss_type={function}"]).as_yaml()
    assert yaml.safe_load(text)["loss"] == {"function": function, "average": "token", **clips}


def test_an_easyr1_config_keeps_its_meaning(tmp_path):
    source = {
        "data": {"train_files": "org/maths@train", "prompt_key": "problem", "rollout_batch_size": 64, "video_fps": 2},
        "algorithm": {"use_kl_loss": True, "kl_penalty": "low_var_kl", "kl_coef": 0.01, "online_filtering": True},
        "worker": {
            "actor": {"global_batch_size": 16, "model": {"model_path": "org/model"}, "optim": {"lr": 2e-6}},
            "rollout": {"n": 5, "top_p": 0.99, "val_override_config": {"temperature": 0.6, "n": 1}},
            "reward": {"reward_function": "./r.py:compute_score", "reward_function_kwargs": {"weight": 0.1}},
        },
        "trainer": {"total_epochs": 3, "val_freq": -1, "save_freq": 5, "logger": ["console", "swanlab"]},
    }
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(source))
    conversion = convert([str(tmp_path / "e.yaml"), "worker.actor.loss_avg_mode=seq"])
    text, remarks = conversion.as_yaml(), conversion.remarks
    config = RunConfig(**yaml.safe_load(text))
    assert (config.max_staleness, config.loss.clip_low, config.loss.clip_high, config.loss.average) == (
        0,
        0.2,
        0.3,
        "sequence",
    )
    assert (config.batch.prompts, config.batch.mini_batch_prompts, config.batch.group_size) == (64, 16, 5)
    assert (config.kl.coefficient, config.kl.estimator, config.kl.into) == (0.01, "k3", "loss")
    assert (config.optimizer.learning_rate, config.optimizer.weight_decay, config.epochs) == (2e-6, 0.01, 3)
    assert (config.validation.temperature, config.validation.top_p, config.validation.every) == (0.6, 0.99, None)
    assert (config.reward.batch, config.reward.arguments, config.filter.high) == (True, {"weight": 0.1}, 0.99)
    unmapped = [remark.split()[2] for remark in remarks if remark.startswith("not mapped")]
    assert sorted(unmapped) == ["data.video_fps", "trainer.logger"]
    assert (config.sampling.top_p, config.sampling.top_k) == (0.99, 256)


def test_a_dataset_takes_what_it_leaves_unset_from_the_top_level():
    config = load_config("mixed_datasets", ["data.prompt_key=q", "reward.arguments.x=1", "reward.timeout=5"])
    sums, sequences = config.sources.values()
    assert (sums.data.prompt_key, sums.reward.arguments, sums.data.chat) == ("q", {"x": 1}, None)
    assert (sequences.reward.timeout, sequences.reward.arguments, sequences.data.chat) == (5, {}, False)
    assert sums.environment.function == f"{EXAMPLES}/environments/second_try.py:play"


def test_models_take_their_gpus_before_the_rest_is_placed():
    config = load_config("reward_model", ["models.sentiment.gpu=true"])
    assert (place(config, [4], True, True).shared, place(config, [3], True, True).shared) == (False, True)
    with pytest.raises(ValueError, match="models: they need 2 GPUs"):
        place(config, [2], True, True)


def test_uneven_nodes_are_filled_and_those_without_gpus_do_not_count():
    assert place(load_config("serve", ["trainer.ranks=7"]), [4, 2, 2], True, True).nodes == [1, 4, 2, 1]
    assert place(load_config("serve", []), [0, 1], True, True).shared
