"""TRL's GRPOTrainer on one of Baton's configs: `python -m ... RESULT DEVICE GENERATION CONFIG [key=value ...]`.

GENERATION is `vllm` (colocated) or `generate` (transformers' own). As in Baton, weights are float32, products have the
compute dtype, there is no reference model, and each response has its length from `workload`. RESULT gets a row for
each step.
"""

import copy
import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers
import trl

from baton.model import pretrained
from baton.runtime.user_code import load_function
from baton_launcher.config.run_config import load_config
from baton_rollout.engines import vllm_options
from baton_trainer.backend.device import keep_freed_memory
from benchmarks.workload import Lengths


class Stopwatch(transformers.TrainerCallback):
    """Records the time and the tokens of each of the peer's steps."""

    def __init__(self, result):
        self.result = result
        self.rows = []
        self.tokens = 0

    def on_train_begin(self, *_, **__):
        self.last = time.monotonic()

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            began = self.last
            self.last = time.monotonic()
            before = self.tokens
            self.tokens = logs["num_tokens"]
            row = {"time/step": self.last - began, "reward/mean": logs["reward"], "tokens/total": self.tokens - before}
            self.rows.append(row | {"response/length": logs["completions/mean_length"]})
            self.result.write_text(json.dumps(self.rows))


def generation_settings(generation, config):
    if generation == "vllm":
        # TRL's correction costs a second forward pass, which Baton's default does not make either.
        options = {"vllm_max_model_length": config.rollout.max_model_len, "vllm_importance_sampling_correction": False}
        return {"use_vllm": True, "vllm_mode": "colocate", **options}
    return {}


def run_vllm_on_the_cpu(dtype):
    """TRL's colocated vLLM is written for GPUs. Two calls are adapted, so that TRL gets the engine that Baton has."""
    vllm_options.prepare_environment()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm
    from trl.generation import vllm_generation

    def start(model, max_model_len, max_num_seqs, logprobs_mode, **_):
        options = {"max_model_len": max_model_len, "max_num_seqs": max_num_seqs, "logprobs_mode": logprobs_mode}
        return vllm.LLM(model, dtype=dtype, enforce_eager=True, distributed_executor_backend="uni", **options)

    def sync_weights(self):
        """The CPU build repacks its matrices, so they cannot be loaded one at a time as TRL does."""
        with vllm.config.set_current_vllm_config(self.llm.llm_engine.vllm_config):
            runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
            runner.reload_weights(weights_iterator=iter(self.model.state_dict().items()), is_checkpoint_format=True)
        self.llm.reset_prefix_cache()

    vllm_generation.LLM = start
    vllm_generation.VLLMGeneration.sync_weights = sync_weights


def fix_lengths_on_vllm(llm):
    lengths = Lengths()
    generate = llm.generate

    def generate_exactly(prompts, sampling_params, **options):
        settings = [copy.copy(sampling_params) for _ in prompts]
        for prompt, own in zip(prompts, settings, strict=True):
            own.max_tokens = lengths.of_next_sample(prompt["prompt_token_ids"])
            own.ignore_eos = True
            own.stop_token_ids = []
        return generate(prompts, sampling_params=settings, **options)

    llm.generate = generate_exactly


def fix_lengths_on_transformers(model, tokenizer):
    """A response's last token is the end of the turn, and no other is."""
    lengths = Lengths()
    generate = model.generate

    def generate_exactly(input_ids, attention_mask, **options):
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        wanted = torch.tensor([lengths.of_next_sample(prompt) for prompt in prompts], device=input_ids.device)
        ends = input_ids.shape[1] + wanted

        def end_on_time(so_far, scores):
            is_last = so_far.shape[1] + 1 >= ends
            scores[is_last] = -torch.inf
            scores[:, tokenizer.eos_token_id] = torch.where(is_last, 0.0, -torch.inf)
            return scores

        processors = transformers.LogitsProcessorList([end_on_time])
        return generate(input_ids=input_ids, attention_mask=attention_mask, logits_processor=processors, **options)

    model.generate = generate_exactly


def main(result, device, generation, config_file, *overrides):
    config = load_config(config_file, overrides)
    model = pretrained.load_model(config.model, torch.float32)
    tokenizer = pretrained.load_tokenizer(config.model)
    model.set_attn_implementation(config.trainer.attention or "sdpa")
    dtype = pretrained.compute_dtype(config.trainer.dtype, pretrained.load_config(config.model))
    if device == "cpu":
        keep_freed_memory()  # This allocator setting is Baton's, and TRL gains from it too.
        if generation == "vllm":
            run_vllm_on_the_cpu(dtype)
    micro_batch = 1 if device == "cpu" else config.batch.group_size
    arguments = trl.GRPOConfig(
        output_dir=str(Path(result).parent / "trl"),
        max_steps=config.steps,
        seed=config.seed,
        shuffle_dataset=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.batch.prompts * config.batch.group_size // micro_batch,
        num_generations=config.batch.group_size,
        max_completion_length=config.sampling.max_tokens,
        temperature=config.sampling.temperature,
        learning_rate=config.optimizer.learning_rate,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        beta=0,
        use_cpu=device == "cpu",
        bf16=dtype == torch.bfloat16,
        gradient_checkpointing=False,
        pad_to_multiple_of=None if device == "cpu" else "auto",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **generation_settings(generation, config),
    )
    prompts = datasets.Dataset.from_list([json.loads(row) for row in Path(config.data.train).read_text().splitlines()])
    reward = load_function(config.reward.function)
    stopwatch = Stopwatch(Path(result))
    trainer = trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer, callbacks=[stopwatch])
    if generation == "vllm":
        fix_lengths_on_vllm(trainer.vllm_generation.llm)
    else:
        fix_lengths_on_transformers(model, tokenizer)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
