"""Turns of a chat as one growing list of token ids. Its names without an underscore are public."""

from collections.abc import Awaitable, Callable, Sequence

from baton import Generation
from baton_trainer.data.prompting import Prompting


class Conversation:
    def __init__(
        self,
        generate: Callable[..., Awaitable[Generation]],
        prompting: Prompting,
        opening: list[int],
        images: Sequence[bytes],
    ) -> None:
        self.replies: list[Generation] = []
        self._generate = generate
        self._prompting = prompting
        self._token_ids = opening
        self._images = images
        self._unread: list[dict[str, str]] = []

    @property
    def room(self) -> int:
        """How many tokens the context leaves for the next reply."""
        return self._prompting.room_after(self._next_prompt(), self._images)

    def add(self, content: str, role: str = "user", **fields: str) -> None:
        """A message after the last reply. Its tokens are masked from the loss."""
        if not self.replies:
            raise ValueError("a message can be added only after a reply; give the first ones to `chat`")
        self._unread.append({"role": role, "content": str(content), **fields})

    async def reply(self, *, max_tokens: int | None = None, stop: Sequence[str] | None = None) -> Generation:
        reply = await self._generate(self._next_prompt(), max_tokens=max_tokens, stop=stop)
        self._token_ids, self._unread = reply.prompt_ids + reply.token_ids, []
        self.replies.append(reply)
        return reply

    def _next_prompt(self) -> list[int]:
        return self._token_ids + (self._prompting.bridge(self._token_ids[-1], self._unread) if self.replies else [])
