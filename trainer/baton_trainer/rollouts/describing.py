"""Turns trajectories into the rows that a run keeps of them. `run/archive/schema.py` lists the columns."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton import Span
from baton.model.prompts import MAX_MARKER_TOKENS
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.shared_ids import common_length
from baton_trainer.types import Group, Segment, Trajectory, question_of

_CHARACTER_BYTES = 4


@dataclass(frozen=True)
class _Stretch:
    """Tokens that one replica sampled with one version, or without a span, tokens that the environment added."""

    before: list[int]  # The token before them, without which some tokenizers drop a leading space.
    token_ids: list[int]
    span: Span | None


@dataclass(frozen=True)
class Describer:
    """Works in any thread. `advantages` has each trained trajectory's mean advantage, by its `id`."""

    formatters: Mapping[str, PromptFormatter]
    step_of: Callable[[int], int]
    advantages: Mapping[int, float]

    def rows(self, groups: Iterable[tuple[Group, str | None]], with_text: bool) -> list[dict[str, Any]]:
        """Each group comes with the reason for which it was dropped, or None."""
        rows = []
        for number, (group, reason) in enumerate(groups):
            of_group = {"group": number, "dataset": group.dataset, "row": group.task.row_number, "dropped": reason}
            texts = self._texts(group) if with_text else [{}] * len(group.trajectories)
            for sample, (trajectory, text) in enumerate(zip(group.trajectories, texts, strict=True)):
                rows.append(of_group | {"sample": sample} | self._figures(trajectory) | text)
        return rows

    def _figures(self, trajectory: Trajectory) -> dict[str, Any]:
        score = trajectory.score
        spans = []
        offset = 0
        for segment in trajectory.segments:
            for span in segment.spans:
                source = {"version": span.version, "replica": span.replica}
                spans.append(source | {"start": offset + span.start, "end": offset + span.end})
            offset += len(segment.response_ids)
        return {
            "role": _storable(trajectory.role),
            "reward": trajectory.reward,
            "reward_parts": [(_storable(name), value) for name, value in score.others.items()] if score else [],
            "advantage": self.advantages.get(id(trajectory)),
            "scored_by": "environment" if trajectory.scored_at is None else "reward",
            "scored_at": trajectory.scored_at,
            "failed": bool(score and score.failure),
            "stop_reason": trajectory.last_reply.stop_reason if trajectory.last_reply else None,
            "length": trajectory.length,
            "replies": trajectory.replies,
            "forks": max(len(trajectory.segments) - 1, 0),
            "tool_calls": trajectory.tool_calls,
            "spans": spans,
            "began": int(trajectory.began * 1000),
            "seconds": trajectory.seconds,
        }

    def _texts(self, group: Group) -> list[dict[str, Any]]:
        task = group.task
        formatter = self.formatters[group.dataset]
        of_task = {
            "prompt_digest": task.prompt_digest,
            "question": _storable(question_of(task.prompt)),
            "ground_truth": None if task.ground_truth is None else _storable(task.ground_truth),
        }
        prompts: dict[bytes, str] = {}
        texts = []
        for trajectory in group.trajectories:
            segments = trajectory.segments
            prompt_ids = np.asarray(segments[0].prompt_ids if segments else task.prompt_ids, np.int32)
            if prompt_ids.tobytes() not in prompts:
                prompts[prompt_ids.tobytes()] = formatter.decode_whole(prompt_ids.tolist())
            failure = trajectory.score.failure if trajectory.score else None
            own = {
                "prompt": prompts[prompt_ids.tobytes()],
                "prompt_ids": prompt_ids,
                "response": _storable(trajectory.text),
                "failure": failure and _storable(failure),
                "turns": self._turns(segments, formatter),
                "messages": json.dumps(list(trajectory.messages), default=str) if trajectory.messages else None,
                "token_ids": np.array([token for segment in segments for token in segment.response_ids], np.int32),
                "last_reply": _last_reply(trajectory),
            }
            texts.append(of_task | own)
        return texts

    def _turns(self, segments: Sequence[Segment], formatter: PromptFormatter) -> list[dict[str, Any]]:
        stretches = _with_whole_characters(list(_stretches(segments)), formatter)
        lists = [ids for stretch in stretches for ids in (stretch.before, stretch.before + stretch.token_ids)]
        # This call lets other threads run meanwhile, which `decode` does not.
        decoded = formatter.encoder.tokenizer.backend_tokenizer.decode_batch(lists, skip_special_tokens=False)
        turns = []
        for stretch, before, whole in zip(stretches, decoded[::2], decoded[1::2], strict=True):
            turn: dict[str, Any] = {"text": whole.removeprefix(before)}
            if stretch.span is not None:
                turn["version"] = stretch.span.version
                turn["step"] = self.step_of(stretch.span.version)
                turn["replica"] = stretch.span.replica
            turns.append(turn)
        return turns


def _stretches(segments: Sequence[Segment]) -> Iterator[_Stretch]:
    """After a fork, the conversation goes on with what the new prompt does not share with the sequence before."""
    for earlier, segment in itertools.pairwise([None, *segments]):
        assert segment is not None
        prompt_ids = np.asarray(segment.prompt_ids)
        if earlier is not None:
            shared = common_length(np.concatenate([np.asarray(earlier.prompt_ids), earlier.response_ids]), prompt_ids)
            yield _Stretch(prompt_ids[:shared][-1:].tolist(), prompt_ids[shared:].tolist(), None)
        token_ids = prompt_ids[-1:].tolist() + segment.response_ids
        done = 0
        for span in segment.spans:
            if done < span.start:
                yield _Stretch(token_ids[done : done + 1], token_ids[done + 1 : span.start + 1], None)
            yield _Stretch(token_ids[span.start : span.start + 1], token_ids[span.start + 1 : span.end + 1], span)
            done = span.end


def _with_whole_characters(stretches: list[_Stretch], formatter: PromptFormatter) -> list[_Stretch]:
    """A character whose bytes two versions sampled goes to the second."""
    for at in range(len(stretches) - 1):
        first = stretches[at]
        second = stretches[at + 1]
        if first.span is None or second.span is None:
            continue
        token_ids = first.before + first.token_ids
        for moved in range(min(_CHARACTER_BYTES, len(token_ids))):
            kept = token_ids[: len(token_ids) - moved]
            if not formatter.decode_whole(kept[-_CHARACTER_BYTES:]).endswith("\ufffd"):
                stretches[at] = _Stretch(first.before, kept[1:], first.span)
                stretches[at + 1] = _Stretch(kept[-1:], token_ids[len(kept) :] + second.token_ids, second.span)
                break
    return stretches


def _last_reply(trajectory: Trajectory) -> dict[str, Any] | None:
    """Returns None if the row's other columns already are that reply's."""
    reply = trajectory.last_reply
    if reply is None or (trajectory.replies == 1 and reply.text == trajectory.text):
        return None
    return {"text": reply.text, "token_ids": reply.token_ids, "prompt_end": reply.prompt_ids[-MAX_MARKER_TOKENS:]}


def _storable(value: object) -> str:
    """A user's code may give a number for a text, or a lone surrogate. Parquet takes neither."""
    text = str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()
