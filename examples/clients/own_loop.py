"""A plain PyTorch loop that uses only Baton's replicas: REINFORCE toward responses with digits in them."""

import os

import torch
from transformers import AutoModelForCausalLM

from baton import RolloutClient, WeightPublisher

name = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # What the replicas were started with.
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
rollouts = RolloutClient(os.environ.get("BATON_BALANCER", "127.0.0.1:7001"))

with WeightPublisher(os.environ.get("BATON_COORDINATOR", "127.0.0.1:7000")) as publisher:
    publisher.update_weights(model, global_steps=0)
    for step in range(1, 4):
        responses = rollouts.generate_batch(["My favourite number is"] * 8, {"max_tokens": 8})
        rewards = torch.tensor([float(any(map(str.isdigit, response.text))) for response in responses])
        for response, advantage in zip(responses, rewards - rewards.mean(), strict=True):
            logits = model(torch.tensor([response.prompt_ids + response.token_ids[:-1]])).logits[0]
            sampled = torch.tensor(response.token_ids)
            (advantage * torch.nn.functional.cross_entropy(logits[-len(sampled) :], sampled)).backward()
        optimizer.step()
        optimizer.zero_grad()
        report = publisher.update_weights(model, global_steps=step)
        print(f"step {step}: reward {rewards.mean():.2f}, published as version {report.version}")
