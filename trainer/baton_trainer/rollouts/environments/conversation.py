"""A chat with the policy over several turns."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton import Generation
from baton.model.chat_format import Chat, Tools
from baton.request import StructuredOutputs
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.reasoning import in_templates_place
from baton_trainer.rollouts.environments.splicing import Splicer


@dataclass(frozen=True)
class TurnRequest:
    """What one reply is generated from."""

    prompt_ids: list[int]
    images: Sequence[bytes] = ()
    max_tokens: int | None = None
    stop: Sequence[str] | None = None
    structure: StructuredOutputs | None = None
    new_messages: Chat = ()  # What the prompt has gained since the reply before, such as tools' results.


class Conversation:
    """A chat that keeps the sampled ids of its replies, unless the template drops or rewrites their reasoning."""

    def __init__(
        self,
        take_turn: Callable[[TurnRequest], Awaitable[Generation]],
        formatter: PromptFormatter,
        opening: str | Chat,
        opening_ids: list[int],
        images: Sequence[bytes],
        tools: Tools,
    ) -> None:
        self.replies: list[Generation] = []
        self._take_turn = take_turn
        self._formatter = formatter
        self._images = images
        self._tools = tools
        self._unread: list[dict[str, str]] = []
        self._next_ids: list[int] | None = opening_ids
        self._next_text: str | None = None
        self._splicer = Splicer(formatter)
        # Only reasoning makes a template rewrite earlier turns. For other models, the chat is never rendered again.
        self._renders_history = formatter.chats and formatter.own_format.reasoning is not None
        self._history: list[Any] = [{"role": "user", "content": opening}] if isinstance(opening, str) else list(opening)
        if self._renders_history:
            self._next_text = formatter.render_task(self._history, len(images), tools)

    @property
    def room(self) -> int:
        """The number of tokens that the context has left for the next reply."""
        return self._formatter.room_after(self._next_prompt(), self._images)

    def add(self, content: str, role: str = "user", **fields: str) -> None:
        """Adds a message after the last reply. Its tokens are masked from the loss."""
        if not self.replies:
            raise ValueError("a message can be added only after a reply; give the first ones to `chat`")
        self._unread.append({"role": role, "content": str(content), **fields})
        self._next_ids = None

    async def reply(self, *, max_tokens: int | None = None, stop: Sequence[str] | None = None) -> Generation:
        prompt_ids = self._next_prompt()
        kept = await self._take_turn(TurnRequest(prompt_ids, self._images, max_tokens, stop, None, self._unread))
        if self._renders_history:
            self._remember(kept)
        self.replies.append(kept)
        self._unread = []
        self._next_ids = None
        self._next_text = None
        return with_plain_prompt(kept)

    def _remember(self, reply: Generation) -> None:
        if self._next_text is not None:
            self._splicer.note(self._next_text, reply)
        message = self._formatter.message_of(reply, self._tools)
        self._history += self._unread
        last = self._history[-1]
        if not self.replies and last["role"] == "assistant" and not last.get("tool_calls"):  # The reply continued it.
            message = {**self._history.pop(), **message, "content": last["content"] + message["content"]}
        self._history.append(in_templates_place(message, self._formatter.own_format))

    def _next_prompt(self) -> list[int]:
        if self._next_ids is not None:
            return self._next_ids
        self._next_text = self._rendered() if self._renders_history else None
        if self._next_text is not None:
            self._next_ids = self._splicer.encode(self._next_text)
        else:
            last = self.replies[-1]
            self._next_ids = last.prompt_ids + last.token_ids + self._formatter.bridge(last.token_ids[-1], self._unread)
        return self._next_ids

    def _rendered(self) -> str | None:
        """Returns None if the template refuses or omits the new messages, as it may the result of an unparsed call."""

        def with_messages(messages: Chat) -> str:
            chat = _with_call_ids([*self._history, *messages])
            return self._formatter.prompt_text(chat, len(self._images), self._tools)

        try:
            text = with_messages(self._unread)
            changed = [message | {"content": f"{message['content']}?"} for message in self._unread]
            return None if changed and with_messages(changed) == text else text
        except ValueError:
            return None


def with_plain_prompt(reply: Generation) -> Generation:
    """A kept reply shares its prompt's ids with earlier ones. The caller's copy has a list of its own."""
    return replace(reply, prompt_ids=list(reply.prompt_ids))


def _with_call_ids(chat: Chat) -> Chat:
    """Numbers the calls, and gives each result its call's id. Mistral's templates need nine characters."""
    numbers = itertools.count()
    unanswered: list[str] = []
    messages = []
    for message in map(dict, chat):
        if message.get("tool_calls"):
            message["tool_calls"] = [{"id": f"{next(numbers):09}", **call} for call in message["tool_calls"]]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages
