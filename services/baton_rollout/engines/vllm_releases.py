"""All that differs between the releases of vLLM that Baton supports, 0.32 to 0.36.

Each difference is found by looking for the feature, since the releases between the two ends are not tested.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# 0.36 would write a reload straight into the live tensors. It then checks only that each parameter was named, and
# keeps none of the counts from which Baton learns that a part of one was not loaded.
REQUIRED_ENVIRONMENT = {"VLLM_RELOAD_MODE": "layerwise"}


def uses_v1_runner(vllm_config: Any) -> bool:
    """0.32 runs its older model runner on a CPU. 0.36 has only the newer."""
    return not getattr(vllm_config, "use_v2_model_runner", True)


def v1_logits_processor() -> Any:
    """Returns the base class of the older runner's logits processors, or `object` where that runner is gone."""
    name = "vllm.v1.sample.logits_processor"
    return importlib.import_module(name).AdapterLogitsProcessor if importlib.util.find_spec(name) else object


@dataclass(slots=True)
class StepScores:
    """The log-probs of one step's outputs. 0.32 puts them in each output, and 0.36 packs them beside the outputs.

    The fields are the further keywords with which 0.36 calls `process_outputs`.
    """

    packed_logprobs: Any = None
    first_output_idx: int = 0

    def of(self, place: int, output: Any) -> Any:
        if self.packed_logprobs is None:
            return output.new_logprobs
        return self.packed_logprobs.slice_request(self.first_output_idx + place, len(output.new_token_ids))

    def keywords_for(self, places: Sequence[int], outputs: Sequence[Any]) -> dict[str, Any]:
        """Returns the keywords with which `process_outputs` takes only the outputs at `places`."""
        if self.packed_logprobs is None:
            return {}
        rows = []
        for new_place, place in enumerate(places):
            rows.append((new_place, self.first_output_idx + place, len(outputs[place].new_token_ids)))
        return {"packed_logprobs": self.packed_logprobs.gather_requests(rows, len(places))}
