"""TRL's GRPOTrainer on one of Baton's configs: `python -m ... RESULT DEVICE CONFIG [key=value ...]`.

As in Baton, weights are float32, products have the compute dtype, and there is no reference model.
It writes a row for each step to RESULT.
"""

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
from baton_trainer.backend.device import keep_freed_memory


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.rows, self.last = [], time.monotonic()

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            began, self.last = self.last, time.monotonic()
            self.rows.append({"time/step": self.last - began, "reward/mean": logs["reward"]})


def prompts_of(config):
    system = {"role": "system", "content": config.data.system_prompt}
    rows = map(json.loads, Path(config.data.train).read_text().splitlines())
    return datasets.Dataset.from_list(
        [{"prompt": [system, {"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in rows]
    )


def reward_of(config, tokenizer):
    score = load_function(config.reward.function)

    def score_one(completion, token_ids, answer):
        stop_reason = "stop" if token_ids[-1] == tokenizer.eos_token_id else "length"
        case = {"response": completion[0]["content"], "response_length": len(token_ids), "ground_truth": answer}
        return score(case | {"stop_reason": stop_reason})["overall"]

    def reward(completions, completion_ids, answer, **_):
        return list(map(score_one, completions, completion_ids, answer))

    return reward


def main(result, device, config_file, *overrides):
    config, stopwatch = load_config(config_file, overrides), Stopwatch()
    model, tokenizer = pretrained.load_model(config.model, torch.float32), pretrained.load_tokenizer(config.model)
    model.set_attn_implementation(config.trainer.attention or "sdpa")
    if device == "cpu":
        keep_freed_memory()  # Not TRL's own, but it gains from it as Baton does.
    arguments = trl.GRPOConfig(
        output_dir=str(Path(result).parent / "trl"),
        max_steps=config.steps,
        seed=config.seed,
        per_device_train_batch_size=config.batch.prompts * config.batch.group_size,
        num_generations=config.batch.group_size,
        max_completion_length=config.sampling.max_tokens,
        temperature=config.sampling.temperature,
        learning_rate=config.optimizer.learning_rate,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        beta=0,
        use_cpu=device == "cpu",
        bf16=pretrained.compute_dtype(config.trainer.dtype, pretrained.load_config(config.model)) == torch.bfloat16,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    reward, prompts = reward_of(config, tokenizer), prompts_of(config)
    trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer, callbacks=[stopwatch]).train()
    Path(result).write_text(json.dumps(stopwatch.rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
