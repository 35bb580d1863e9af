"""Start-up checks that sequence packing and Baton's own logit computation agree with the model's `forward`.

Each check returns why the model failed it, or None. Every rank must call it, and all get the same verdict.
"""

import io
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
import torch

from baton.errors import one_line
from baton.weights import ranks
from baton_trainer.backend.micro_batch import LayoutBuilder
from baton_trainer.types import SegmentTokens

_TEXT = "A runner hands the baton to the next, who carries it once around the track and then passes it on again."
# Packed hidden states and Baton's logits may differ from the model's own `forward` by these relative errors. The limits
# allow for rounding, but catch a sample that attends to another.
_STATE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_LOGIT_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}


class Probe:
    def __init__(self, builder: LayoutBuilder, dtype: torch.dtype) -> None:
        self._builder = LayoutBuilder(builder.model, builder.prompts, builder.device, context_group=None)
        self._model, self._dtype = builder.model, dtype
        # The tokens must be distinct, or the test sequences would share longer prefixes than intended.
        token_ids = [*builder.prompts.tokenizer.encode(_TEXT, add_special_tokens=False), *range(10, 30)]
        self._ids = np.array(list(dict.fromkeys(token_ids))[:20])

    def check_head(self) -> str | None:
        """Checks that Baton's logits, computed from the hidden states, equal those of the model's `forward`."""

        def compare() -> str | None:
            self._model.use_packed_attention(False)
            inputs = self._builder.build([SegmentTokens(self._ids[:4], self._ids[4:9])], packed=False).inputs
            expected = self._model.own_logits(inputs)
            error = _relative_error(self._model.head(self._model.hidden_states(inputs)), expected)
            return None if error <= _LOGIT_TOLERANCE[self._dtype] else "it scales or changes its logits in its own way"

        return self._run_check(compare)

    def check_packing(self, images: bool) -> str | None:
        """Checks that packed sequences get the hidden states that each gets alone."""
        config = self._model.text_config
        layer_types = getattr(config, "layer_types", None) or ()
        # Models with other layer types are never packed: a short test cannot show how those treat long sequences.
        if others := sorted(set(layer_types) - {"full_attention", "sliding_attention"}):
            return f"it has layers of the type {others[0]}"

        def compare() -> str | None:
            segments = self._segments(images)
            layout = self._builder.build(segments, packed=True)
            # A model with bidirectional attention is never packed: packing would change its outputs, perhaps too little
            # for this check to notice.
            if "token_type_ids" in layout.inputs or (images and getattr(config, "use_bidirectional_attention", None)):
                return "the tokens of an image attend to each other in both directions"
            self._model.use_packed_attention(True)
            packed, windows = self._model.hidden_states(layout.inputs), layout.inputs["packed_layout"].windows
            if not windows:
                return "it has attention code of its own"
            window = getattr(config, "sliding_window", None) or None
            kinds = layer_types or ["sliding_attention"] * len(windows)
            if windows != [window if kind == "sliding_attention" else None for kind in kinds]:
                return "its attention layers do not pass on the sliding window that its config has"
            self._model.use_packed_attention(False)
            errors, done = [], 0
            for segment, path in zip(segments, layout.paths, strict=True):
                alone = self._model.hidden_states(self._builder.build([segment], packed=False).inputs)
                own, done = np.flatnonzero(path >= done), path[-1] + 1
                errors.append(_relative_error(packed[path[own].tolist()], alone[own.tolist()]))
            agrees = all(error <= _STATE_TOLERANCE[self._dtype] for error in errors)
            return None if agrees else f"its hidden states are off by {max(errors):.2g} of their size when packed"

        return self._run_check(compare)

    def _segments(self, images: bool) -> Sequence[SegmentTokens]:
        ids, pictures = self._ids, (_image(),) if images else ()
        prompt = np.insert(ids[:5], 1, self._builder.prompts.placeholder_id or 0) if images else ids[:5]
        return [
            SegmentTokens(prompt, ids[5:10], pictures),
            SegmentTokens(prompt, np.array([ids[5], *ids[10:14]]), pictures),
            SegmentTokens(ids[14:16], ids[16:20]),
        ]

    @torch.no_grad()
    def _run_check(self, compare: Callable[[], str | None]) -> str | None:
        try:
            failure = self._model.with_weights(compare)
        except Exception as error:
            failure = f"it raised {one_line(error)}"
            self._model.reset_iter_state()  # type: ignore[operator]
        self._model.reshard()  # type: ignore[operator]
        return next(filter(None, ranks.all_gather(failure)), None)


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found, expected = found.float(), expected.float()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).mean())


def _image() -> bytes:
    pixels = np.random.default_rng(0).integers(256, size=(112, 168, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
