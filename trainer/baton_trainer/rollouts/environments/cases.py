"""What a reward function is shown of a reply, or of an episode."""

import json
from collections.abc import Mapping
from typing import Any

from baton import Generation
from baton_trainer.data.formatter import PromptFormatter, ReplyText
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.types import Task, Trajectory


def case_of(formatter: PromptFormatter, task: Task, text: str, length: int, reply: Generation | None) -> Case:
    """Returns a reward function's input. `text` is what to score: the reply, or a text from the environment."""
    read = formatter.read(reply) if reply and text == reply.text else ReplyText(text, text, text)
    reasoning, content = formatter.format.split(read.to_parse)
    ids = reply.token_ids if reply else formatter.encoder.tokenizer.encode(text, add_special_tokens=False)
    return {
        "response": read.marked,
        "reasoning": reasoning,
        "content": content,
        "plain_response": text,
        "raw_response": read.raw,
        "response_ids": ids,
        "response_length": length,
        "stop_reason": reply.stop_reason if reply else "stop",
        "ground_truth": task.ground_truth,
        "prompt": task.prompt,
        "row": task.row,
        "messages": [{"role": "assistant", "content": text}],
        "episode": text,
        "episode_ids": ids,
    }


def case_of_episode(formatter: PromptFormatter, task: Task, trajectory: Trajectory) -> Case:
    """As `case_of`, with all that happened after the prompt if the episode had tools."""
    last = trajectory.last_reply
    case = case_of(formatter, task, trajectory.text, trajectory.length, last)
    if last is None or not trajectory.messages:
        return case
    messages = list(trajectory.messages)
    token_ids = trajectory.segments[0].response_ids
    tokenizer = formatter.encoder.tokenizer
    if len(trajectory.segments) > 1:  # No sequence holds the whole episode, so it is put together as text.
        token_ids = tokenizer.encode("\n".join(map(_as_text, messages)), add_special_tokens=False)
    episode = tokenizer.decode(token_ids, skip_special_tokens=True)
    if trajectory.text.strip() not in (last.text.strip(), messages[-1]["content"].strip()):
        messages.append({"role": "assistant", "content": trajectory.text})
        episode += f"\n{trajectory.text}"
    return case | {"messages": messages, "episode": episode, "episode_ids": token_ids}


def _as_text(message: Mapping[str, Any]) -> str:
    reasoning = f"<think>{message['reasoning_content']}</think>" if message.get("reasoning_content") else ""
    calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    content = (
        f"<tool_response>{message['content']}</tool_response>" if message["role"] == "tool" else message["content"]
    )
    return "\n".join(filter(None, [reasoning, content, *calls]))
