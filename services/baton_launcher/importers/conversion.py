"""The base of the importers: each source key is read once, and unread keys are reported."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import yaml

from baton_launcher.config.overrides import validated, with_dotted
from baton_launcher.config.run_config import RunConfig
from baton_rollout.engines.vllm_kept_sets import MAX_TOP_K
from baton_trainer.config import LossConfig

# Maps a verl or EasyR1 key to a pair: Baton's key, and the default that verl or EasyR1 gives it.
Renamings = Mapping[str, tuple[str, Any]]
KL_ESTIMATORS = {"kl": "k1", "abs": "abs", "mse": "k2", "low_var_kl": "k3", "k1": "k1", "k2": "k2", "k3": "k3"}
_KEEP_ALL = 1_000_000
_LAYOUT_KEYS = ("colocate", "rollout.replicas", "rollout.tensor_parallel_size", "trainer.ranks")


class Conversion(ABC):
    """Another framework's settings on their way to a Baton config, with what the user must be told."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        """`result` starts as verl and EasyR1 behave: on-policy, with old log-probs computed by the trainer."""
        self.unread = dict(source)
        self.result: dict[str, Any] = {"max_staleness": 0, "batch.anchor": "trainer"}
        self.remarks: list[str] = []
        self.refusals: list[str] = []

    @abstractmethod
    def run(self) -> None:
        """Translates the other framework's settings in `unread` into Baton's dotted keys in `result`."""

    def take(self, key: str, default: Any = None) -> Any:
        value = self.unread.pop(key, None)
        return default if value is None or value == "" else value

    def rename(self, renamings: Renamings, old_prefix: str = "", new_prefix: str = "") -> None:
        for old, (new, default) in renamings.items():
            self.result[new_prefix + new] = self.take(old_prefix + old, default)

    def choose(self, key: str, default: str, choices: Mapping[str, str]) -> str | None:
        value = str(self.take(key, default))
        if value not in choices:
            self.refusals.append(f"{key}: Baton has no counterpart of {value!r}; it has {', '.join(choices)}")
        return choices.get(value)

    def drop_unread_loss_keys(self) -> None:
        """verl and EasyR1 take every loss's keys whatever the loss is, and Baton refuses those that it would ignore."""
        function = self.result["loss.function"]
        if function is None:  # It has been refused.
            return
        read_keys = LossConfig(function=function).read_keys
        for key, value in list(self.result.items()):
            section, _, name = key.partition(".")
            if section == "loss" and value is not None and name not in read_keys:
                del self.result[key]
                self.remarks.append(f"no effect: {key} = {value} ({function} does not read it)")

    def set_truncation(self, top_p: float, top_k: int) -> None:
        """On vLLM, Baton trains with `top_p` only beside a `top_k`. The largest one changes the sampling least."""
        if top_p < 1 and top_k <= 0:
            top_k = MAX_TOP_K
            self.remarks.append(f"added: sampling.top_k = {top_k}, which top_p needs on vLLM")
        self.result["sampling.top_p"] = top_p if top_p < 1 else None
        self.result["sampling.top_k"] = max(top_k, 0) or None

    def take_schedule(self, validation_key: str, keep_key: str) -> None:
        """In verl and EasyR1, -1 means "never" for an interval, and "all" for the number of checkpoints to keep."""
        for key, target in {validation_key: "validation.every", "trainer.save_freq": "checkpoint.every"}.items():
            self.result[target] = max(self.take(key, -1), 0) or None
        self.result["checkpoint.keep"] = max(self.take(keep_key, -1), 0) or _KEEP_ALL

    def offer_automatic_layout(self, nodes: int) -> None:
        """The layout stays set, since the source names how many GPUs to use, and `auto` may take all that are idle."""
        if nodes == 1:
            keys = [key for key in _LAYOUT_KEYS if key in self.result]
            self.remarks.append(f"to let Baton choose the layout, leave out {', '.join(keys)}")

    def take_loggers(self, project: str) -> None:
        loggers = self.take("trainer.logger", ["console", "wandb"])
        for logger in [loggers] if isinstance(loggers, str) else loggers:
            if logger in ("tensorboard", "wandb", "mlflow"):
                self.result[f"logging.{logger}"] = True if logger == "tensorboard" else project
            elif logger not in ("console", "file"):
                self.remarks.append(f"not mapped: trainer.logger = {logger}")

    def as_yaml(self) -> str:
        if self.refusals:
            raise ValueError(f"refused: {'. '.join(self.refusals)}")
        settings = with_dotted({}, {key: value for key, value in self.result.items() if value not in (None, {})})
        validated(RunConfig, {"run_dir": "runs"} | settings)
        ordered = {key: settings[key] for key in RunConfig.model_fields if key in settings}
        return yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True)
