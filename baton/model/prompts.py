"""Text, chats and images as token ids, the same in a replica and in a trainer.

A prompt holds one placeholder token for each image. It is expanded to the image's real token count only just
before the model runs, so callers always keep and send unexpanded ids.
"""

import contextlib
import functools
import inspect
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import PIL.Image
import torch

from baton.errors import context_full
from baton.model import pretrained
from baton.model.chat_format import QUESTION, Chat, ChatFormat, Render, Tools
from baton.request import IMAGE_MARK
from baton.runtime import limits
from baton.types import ModelSource

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
MAX_MARKER_TOKENS = 48
_ALLOWED_KWARGS = {"documents", "continue_final_message", "add_generation_prompt"}


@dataclass(frozen=True)
class Expanded:
    """A prompt whose image placeholders are expanded to their real length."""

    token_ids: list[int]
    images: list[PIL.Image.Image] = field(default_factory=list)
    pixels: dict[str, torch.Tensor] = field(default_factory=dict)
    # These are the names of the model inputs that flag image tokens, such as `token_type_ids`.
    marks: tuple[str, ...] = ()


class PromptEncoder:
    """Turns text, messages and images into a model's token ids, with its own tokenizer and chat template."""

    def __init__(self, model: str | ModelSource, image_options: Mapping[str, Any] | None = None) -> None:
        self.source = ModelSource.of(model)
        self.config = pretrained.load_config(model)
        self.tokenizer = pretrained.load_tokenizer(model)
        self.processor = pretrained.load_processor(model) if pretrained.sees_images(self.config) else None
        self.image_options = dict(image_options or {})
        self.image_id: int | None = self.config.image_token_id if self.processor else None
        self._is_gemma3 = self.config.model_type == "gemma3"
        # A prompt has one such token per image, which `expand` replaces with all of that image's tokens.
        self.placeholder_id = self._find_placeholder() if self.processor else None
        # Placeholders are never sampled, since such a response could not be resumed or trained on.
        of_other_media = [getattr(self.config, name, None) for name in ("video_token_id", "audio_token_id")]
        self.placeholder_ids = frozenset(
            token
            for token in (self.image_id, self.placeholder_id, *of_other_media)
            if self.processor and token is not None
        )

    @property
    def chat_template(self) -> Any:
        return getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return self.format_of(None)

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        return pretrained.eos_token_ids(self.source, self.config, self.tokenizer)

    def format_of(self, chat_template: str | None, **arguments: Any) -> ChatFormat:
        source = str(chat_template or self.chat_template or "")
        return ChatFormat.of(self.renderer(chat_template, **arguments), source, self.tokenizer.get_added_vocab())

    def renderer(self, chat_template: str | None, **arguments: Any) -> Render:
        def render(chat: Chat, *, tools: Tools = (), opens_reply: bool = True) -> str:
            own = {"tools": tools or None, "add_generation_prompt": opens_reply}
            return self._apply(chat, 0, chat_template, arguments | own)

        return render

    def unmarked_ids(self, chat_format: ChatFormat) -> frozenset[int]:
        """Returns the special tokens to drop from decoded text: all but those that mark reasoning or tool calls."""
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(
            token
            for token, added_token in added
            if added_token.special and (token in self.end_ids or not chat_format.is_markup(added_token.content))
        )

    def opened_by(self, prompt_ids: Sequence[int], chat_format: ChatFormat) -> str:
        return chat_format.opened_by(self.tokenizer.decode(prompt_ids[-MAX_MARKER_TOKENS:]))

    def encode(
        self, prompt: str | Chat, images: int = 0, context: int | None = None, **template_arguments: Any
    ) -> list[int]:
        """Tokenizes a prompt. Text gets at most one BOS, and a chat gets only its template's special tokens."""
        text = self.render(prompt, images, **template_arguments)
        if context is not None:
            require_near_context(text, context)
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return list(self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str) and not has_bos))

    def check_template_arguments(self, names: Iterable[str]) -> None:
        """Refuses `chat_template_kwargs` that would replace the template or change how it is applied."""
        taken = {"messages", "conversations", "self", "prompt", "images"}
        taken |= inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - _ALLOWED_KWARGS
        reserved = sorted(taken.intersection(names))
        if reserved:
            raise ValueError(f"chat_template_kwargs: {reserved[0]} cannot be set")

    def render(self, prompt: str | Chat, images: int = 0, chat_template: str | None = None, **arguments: Any) -> str:
        if images and self.processor is None:
            raise ValueError("images: the model takes no images")
        if isinstance(prompt, str):
            return prompt.replace(IMAGE_MARK, self._image_token) if images else prompt
        arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
        return self._apply(prompt, images, chat_template, arguments)

    def require_tools_shown(self, tools: Tools, chat_template: str | None = None, **arguments: Any) -> None:
        if tools and (chat_template or not self.chat_format.shows_tools):
            render = self.renderer(chat_template, **arguments)
            if render([QUESTION], tools=tools) == render([QUESTION]):
                whose = "data.chat_template" if chat_template else f"the chat template of {self.source.name!r}"
                raise ValueError(f"tools: {whose} leaves them out, so the model would never see them")

    def expand(self, prompt_ids: Sequence[int], images: Sequence[bytes]) -> Expanded:
        if self.processor is None:
            if images:
                raise ValueError("images: the model takes no images")
            return Expanded(list(prompt_ids))
        placeholders = sum(token in self.placeholder_ids for token in prompt_ids)
        if placeholders != len(images) or placeholders != sum(token == self.placeholder_id for token in prompt_ids):
            raise ValueError(f"images: got {len(images)}, but the prompt has {placeholders} placeholders")
        if not images:
            return Expanded(list(prompt_ids))
        pictures = [_open_image(index, data) for index, data in enumerate(images)]
        # The processor gets only the image placeholders, separated by EOS, since tokenizing the whole prompt again
        # could change its ids.
        end = self.tokenizer.eos_token
        end_id = self.tokenizer.eos_token_id
        text = (self._image_token + end) * len(images)
        inputs = self.processor(
            text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **self.image_options
        )
        expansions = iter(inputs["input_ids"][0].tolist())
        token_ids: list[int] = []
        for token in prompt_ids:
            token_ids += iter(expansions.__next__, end_id) if token == self.placeholder_id else [token]
        if self._is_gemma3:
            token_ids = self._with_newlines_joined(token_ids)
        pixels = {name: value for name, value in inputs.items() if name not in _PER_TOKEN_INPUTS}
        return Expanded(token_ids, pictures, pixels, tuple(name for name in _PER_TOKEN_INPUTS[2:] if name in inputs))

    def image_inputs(self, prompts: Sequence[Expanded], token_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the model's image inputs for the batch `token_ids`. `prompts` lists only the rows with images."""
        pixels = {name: _pad_and_cat([prompt.pixels[name] for prompt in prompts]) for name in prompts[0].pixels}
        inputs = {name: value.to(token_ids.device) for name, value in pixels.items()}
        image_id = -1 if self.image_id is None else self.image_id
        return inputs | {name: token_ids.eq(image_id).long() for name in prompts[0].marks}

    def _apply(self, chat: Chat, images: int, chat_template: str | None, arguments: Mapping[str, Any]) -> str:
        template = chat_template or self.chat_template
        if template is None:
            raise ValueError("the model has no chat template, so it cannot take messages")
        try:
            text: str = self.tokenizer.apply_chat_template(
                _in_parts(chat, images) if self.processor else list(chat),
                chat_template=template if isinstance(template, str) else None,
                tokenize=False,
                **arguments,
            )
        except Exception as error:
            raise ValueError(f"the chat template refused the messages: {error}") from error
        return text

    def _find_placeholder(self) -> int | None:
        assert self.processor is not None
        written: list[int] = []
        with contextlib.suppress(ValueError):
            plain, marked = (self._apply([{"role": "user", "content": "?"}], count, None, {}) for count in (0, 1))
            others = set(self.tokenizer.encode(plain))
            written = [token for token in self.tokenizer.encode(marked) if token not in others]
        if self.image_id in written:
            return self.image_id
        named = self.tokenizer.convert_tokens_to_ids(str(getattr(self.processor, "image_token", "")))
        for token in dict.fromkeys([*written, getattr(self.config, "boi_token_id", named), named]):
            with contextlib.suppress(Exception):
                text = self.tokenizer.convert_ids_to_tokens(token)
                picture = PIL.Image.new("RGB", (224, 224))
                if self.image_id in self.processor(text=[text], images=[[picture]])["input_ids"][0]:
                    return int(token)
        return self.image_id

    def _with_newlines_joined(self, token_ids: list[int]) -> list[int]:
        """Gemma 3 puts two newlines around an image. Its tokenizer and vLLM merge them with adjacent newlines."""
        one, two, three, four = self.tokenizer.convert_tokens_to_ids(["\n" * count for count in range(1, 5)])
        for pair, joined in (([one, two], three), ([two, one], three), ([two, two], four)):
            result: list[int] = []
            for token in token_ids:
                result.append(token)
                if result[-2:] == pair:
                    result[-2:] = [joined]
            token_ids = result
        return token_ids

    @property
    def _image_token(self) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.placeholder_id))


def require_near_context(text: str, context: int) -> None:
    """Refuses a text that is far too long, before time is spent on tokenizing it."""
    if len(text) > context * limits.CHARACTERS_PER_TOKEN:
        raise context_full(f"{len(text)} characters, which are far more tokens", context)


def _in_parts(chat: Chat, images: int) -> list[dict[str, Any]]:
    """Turns message contents into the lists of text and image parts that vision templates take.

    Each image goes where `<image>` stands, or else before the first user text.
    """
    messages = [dict(message) for message in chat]
    if images and not any(IMAGE_MARK in message["content"] for message in messages):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = IMAGE_MARK * images + first["content"]
    for message in messages:
        pieces = message["content"].split(IMAGE_MARK) if images else [message["content"]]
        parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
        message["content"] = [part for part in parts if part.get("text") != ""] or parts
    return messages


def _pad_and_cat(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenates on the first axis and pads the others with zeros, as processors do for a batch."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    paddings = [
        [side for axis in range(part.ndim - 1, 0, -1) for side in (0, shape[axis] - part.shape[axis])] for part in parts
    ]
    return torch.cat([torch.nn.functional.pad(part, padding) for part, padding in zip(parts, paddings, strict=True)])


def _open_image(index: int, data: bytes) -> PIL.Image.Image:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise ValueError(f"images.{index}: {image.width} x {image.height} is over {limits.IMAGE_PIXELS} pixels")
        return image.convert("RGB")
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError):
        raise ValueError(f"images.{index}: not a whole image in {', '.join(_IMAGE_FORMATS)}") from None
