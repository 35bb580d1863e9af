"""Start-up checks that sequence packing, compiling and Baton's own logits agree with the model's `forward`.

Each check returns why the model failed it, or None. Every rank must call it, and all get the same verdict.
"""

import copy
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from baton.errors import one_line
from baton.model import pretrained
from baton.model.mixtures import RouteRecorder
from baton.weights import ranks
from baton_trainer.backend import attention
from baton_trainer.backend.device import sum_of_squares
from baton_trainer.backend.linear_attention import linear_attention_of, pack_linear_attention
from baton_trainer.backend.micro_batch import LayoutBuilder, MicroBatch, ModelInput
from baton_trainer.backend.packed_layout import PackedLayout
from baton_trainer.backend.routers import GivenRoutes
from baton_trainer.backend.routes import RouteShape
from baton_trainer.types import SegmentTokens, TokenBatch

_TEXT = "A runner hands the baton to the next, who carries it once around the track and then passes it on again."
# Packed hidden states and Baton's logits may differ from the model's own `forward` by these relative errors. The limits
# allow for rounding, but catch a sample that attends to another.
_STATE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_LOGIT_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}
# Kernels are tuned for the length that they first see, so on a GPU the trial pass has up to this many tokens a rank.
_TRIAL_TOKENS = 8192
# Such an error says nothing about the model, and a slower path would only hide it.
_ABOUT_THE_MACHINE = re.compile("device|cuda|cublas|cudnn|nccl|gloo|triton|memory", re.IGNORECASE)


class Probe:
    """Runs a few test sequences through each fast path, and compares the results with the plain one."""

    def __init__(self, builder: LayoutBuilder, dtype: torch.dtype, micro_batch_tokens: int) -> None:
        self._builder = builder
        self._unsplit = LayoutBuilder(builder.model, builder.prompts, builder.device, context_group=None)
        self._model: Any = builder.model
        self._dtype = dtype
        self.route_shape: RouteShape | None = None  # `check_replay` finds it.
        self._trial_tokens = min(micro_batch_tokens, _TRIAL_TOKENS) if builder.device.type == "cuda" else 0
        # The tokens must be distinct, or the test sequences would share longer prefixes than intended.
        token_ids = [*builder.prompts.tokenizer.encode(_TEXT, add_special_tokens=False), *range(10, 30)]
        self._ids = np.array(list(dict.fromkeys(token_ids))[:20])

    def check_head(self) -> str | None:
        """Checks that Baton's logits, computed from the hidden states, equal those of the model's `forward`."""

        def compare() -> str | None:
            self._model.use_packed_attention(False)
            inputs = self._unsplit.build([SegmentTokens(self._ids[:4], self._ids[4:9])], packed=False).inputs
            expected = self._model.own_logits(inputs)
            self._model.bans = self._model.bans[: expected.shape[1]]  # Some models cut off their head's padding.
            error = _relative_error(self._model.logits_from(self._model.hidden_states(inputs)), expected)
            return None if error <= _LOGIT_TOLERANCE[self._dtype] else "it scales or changes its logits in its own way"

        return self._verdict(lambda: self._without_gradients(compare))

    def check_packing(self, images: bool) -> str | None:
        """Checks that packed sequences get the hidden states that each gets alone."""
        config = self._model.text_config
        reason = _unknown_layers(self._model, config)
        if reason:
            return reason

        def compare() -> str | None:
            segments = self._segments(images)
            layout = self._unsplit.build(segments, packed=True)
            # A model with bidirectional attention is never packed: packing would change its outputs, perhaps too little
            # for this check to notice.
            if "token_type_ids" in layout.inputs or (images and getattr(config, "use_bidirectional_attention", None)):
                return "the tokens of an image attend to each other in both directions"
            self._model.use_packed_attention(True)
            states = self._model.hidden_states(layout.inputs)
            reason = _unreported_layers(config, layout.inputs["packed_layout"])
            return reason or self._compare(states, layout, segments, layout.paths)

        return self._verdict(lambda: self._without_gradients(compare))

    def check_replay(self) -> str | None:
        """Checks that a mixture's experts get the tokens that are given to them, whatever its routers would choose."""
        recorder = RouteRecorder(self._model.model)

        def compare() -> str | None:
            self._model.use_packed_attention(False)
            inputs = self._unsplit.build([SegmentTokens(self._ids[:4], self._ids[4:9])], packed=False).inputs
            self._model.hidden_states(inputs)
            own = recorder.last_routes()
            if own is None:
                return "its layers do not choose equally many experts from one stack each"
            self.route_shape = RouteShape(own.shape[1], own.shape[2], recorder.experts)
            others = (own.long() + 1) % recorder.experts
            known = torch.ones(len(own), dtype=torch.bool, device=own.device)
            self._model.hidden_states(inputs | {"routes": GivenRoutes(others, known)})
            used = recorder.last_routes()
            assert used is not None
            differences = [(used[:, layer] != others[:, layer]).sum() for layer in recorder.mixture_layers]
            return "its router does not choose experts with `topk`" if torch.stack(differences).sum().item() else None

        try:
            return self._verdict(lambda: self._without_gradients(compare))
        finally:
            recorder.remove()

    def check_training(self) -> str | None:
        """Checks one pass as training runs it: compiled or not, split by context, recomputed, and backward.

        It clears the gradients, so it must come before any training.
        """
        segments = self._segments(images=False)
        context = self._builder.context_group.size() if self._builder.context_group else 1
        # The compared sequences lie in the middle, where the border between two context ranks cuts them.
        before = self._fillers(self._trial_tokens * context // 2, seed=0)
        after = self._fillers(self._trial_tokens * context // 2, seed=1)

        def train() -> str | None:
            batch = MicroBatch(TokenBatch([*before, *segments, *after]), self._builder, packed=True)
            trained = [weight for weight in self._model.parameters() if weight.requires_grad]
            outputs: list[Any] = []
            self._model.use_packed_attention(True)
            with (
                self._model.model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)),
                torch.set_grad_enabled(bool(trained)),
            ):
                scores, _ = self._model(batch.layout.inputs, batch.targets, 1.0)
                if trained:
                    scores.sum().backward()
            squares = sum_of_squares(weight.grad.to_local() for weight in trained if weight.grad is not None)
            is_finite = math.isfinite(squares.item())
            self._model.zero_grad()
            states = outputs[0].last_hidden_state.detach().flatten(0, 1)
            paths = batch.layout.paths[len(before) : len(before) + len(segments)]
            mismatch = self._without_gradients(lambda: self._compare(states, batch.layout, segments, paths))
            return mismatch or (None if is_finite else "its gradient is not finite")

        return self._verdict(train)

    def _compare(
        self, states: torch.Tensor, layout: ModelInput, segments: Sequence[SegmentTokens], paths: Sequence[Any]
    ) -> str | None:
        """Compares this rank's packed `states` with a plain pass over each of the sequences."""
        self._model.use_packed_attention(False)
        errors = []
        done = layout.positions.start
        for segment, path in zip(segments, paths, strict=True):
            alone = self._model.hidden_states(self._unsplit.build([segment], packed=False).inputs)
            own = np.flatnonzero((done <= path) & (path < layout.positions.stop))
            done = max(done, path[-1] + 1)
            if len(own):
                errors.append(
                    _relative_error(states[(path[own] - layout.positions.start).tolist()], alone[own.tolist()])
                )
        if all(error <= _STATE_TOLERANCE[self._dtype] for error in errors):
            return None
        return f"its hidden states are off by {max(errors):.2g} of their size when packed"

    def _segments(self, images: bool) -> Sequence[SegmentTokens]:
        ids = self._ids
        pictures = (_image(),) if images else ()
        prompt = np.insert(ids[:5], 1, self._builder.prompts.placeholder_id or 0) if images else ids[:5]
        return [
            SegmentTokens(prompt, ids[5:10], pictures),
            SegmentTokens(prompt, np.array([ids[5], *ids[10:14]]), pictures),
            SegmentTokens(ids[14:16], ids[16:20]),
        ]

    def _fillers(self, tokens: int, seed: int) -> list[SegmentTokens]:
        """Returns random sequences that are short enough for any model's context, with about so many tokens in all."""
        chance = np.random.default_rng(seed)
        ordinary = np.setdiff1d(np.arange(len(self._model.bans)), list(self._builder.prompts.placeholder_ids))
        return [SegmentTokens(chance.choice(ordinary, 1), chance.choice(ordinary, 128)) for _ in range(tokens // 128)]

    @torch.no_grad()
    def _without_gradients(self, work: Callable[[], str | None]) -> str | None:
        failure: str | None = self._model.with_weights(work)
        return failure

    def _verdict(self, check: Callable[[], str | None]) -> str | None:
        try:
            failure = check()
        except Exception as error:
            if _is_about_the_machine(error):
                raise
            failure = _as_reason(error)
            self._model.reset_iter_state()
            self._model.zero_grad()
        # Other code builds models from this config, and one with attention code of its own knows no packed kind.
        self._model.use_packed_attention(False)
        self._model.reshard()
        return next(filter(None, ranks.all_gather(failure)), None)


def require_packing(config: Any) -> None:
    """Refuses context parallelism before any weights load, for a model that the ranks would refuse it for."""
    reason = why_unpackable(config)
    if reason:
        raise ValueError(cannot_split_context(reason))


def why_unpackable(config: Any) -> str | None:
    """Returns why a model cannot be packed, as far as a pass without weights shows it."""
    with torch.device("meta"):
        model = pretrained.model_class(config)._from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()
        text = model.config.get_text_config()
        reason = _unknown_layers(model, text)
        if reason:
            return reason
        pack_linear_attention(model)
        text._attn_implementation = attention.IMPLEMENTATION
        positions = torch.arange(8)[None]
    layout = PackedLayout([np.arange(8)], [8], positions.device)
    try:
        with torch.no_grad():
            model.base_model(input_ids=positions, position_ids=positions, packed_layout=layout, use_cache=False)
    except RuntimeError:  # The model reads a value, which a tensor without storage does not have.
        return None
    except Exception as error:
        return _as_reason(error)
    return _unreported_layers(text, layout)


def cannot_split_context(reason: str) -> str:
    return f"trainer.context_parallel: it needs a model that can be packed, but {reason}"


def _unknown_layers(model: Any, config: Any) -> str | None:
    """Layers of other types are never packed: a short test cannot show how they treat long sequences."""
    layer_types = list(getattr(config, "layer_types", None) or ())
    others = set(layer_types) - {"full_attention", "sliding_attention"}
    if layer_types.count("linear_attention") == len(linear_attention_of(model)):
        others.discard("linear_attention")
    return f"it has layers of the type {min(others)}" if others else None


def _unreported_layers(config: Any, layout: PackedLayout) -> str | None:
    """Checks, after a packed pass, that each layer came to Baton's code with the settings that the config has."""
    if not layout.windows and not layout.recurrent_layers:
        return "it has attention code of its own"
    layer_types = list(getattr(config, "layer_types", None) or ["sliding_attention"] * len(layout.windows))
    if layout.recurrent_layers != layer_types.count("linear_attention"):
        return "its linear attention is not told where each sample begins"
    window = getattr(config, "sliding_window", None) or None
    expected = [window if kind == "sliding_attention" else None for kind in layer_types if kind != "linear_attention"]
    if layout.windows != expected:
        return "its attention layers do not pass on the sliding window that its config has"
    return None


def _is_about_the_machine(error: Exception) -> bool:
    if isinstance(error, torch._dynamo.exc.TorchDynamoException):  # Its message describes tensors, with their device.
        return isinstance(getattr(error, "inner_exception", None), MemoryError | torch.OutOfMemoryError)
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_ABOUT_THE_MACHINE.search(str(error)))
    )


def _as_reason(error: Exception) -> str:
    return str(error) if isinstance(error, attention.UnsupportedAttention) else f"it raised {one_line(error)}"


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found = found.float()
    expected = expected.float()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).mean())


def _image() -> bytes:
    pixels = np.random.default_rng(0).integers(256, size=(112, 168, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
