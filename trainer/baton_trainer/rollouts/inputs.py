"""What a run reads, checks and starts before any weights load: its data, environments and reward workers."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from huggingface_hub.constants import HF_HOME

from baton import RolloutClient
from baton.model import pretrained
from baton.model.mixtures import is_mixture
from baton.model.prompts import PromptEncoder
from baton.runtime import access, tasks
from baton.types import ModelSource
from baton_trainer.config import DatasetConfig, TrainingConfig
from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.tasks import Tasks
from baton_trainer.data.text_files import normal_name
from baton_trainer.rollouts.environments.loading import LoadedEnvironment, load_environment
from baton_trainer.rollouts.environments.route_requests import RouteRequests
from baton_trainer.rollouts.environments.runner import Environment
from baton_trainer.rollouts.environments.services import RolloutServices
from baton_trainer.rollouts.helper_models.pool import ModelPool, find_model
from baton_trainer.rollouts.rewards.code.layouts import columns_read, tests_of
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.rollouts.sandboxes.base import SandboxSpec
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.timeline import Timeline

_CLOSING_SECONDS = 10  # A sandbox may outlast its episode's timeout by this long, if the episode's thread is stuck.


@dataclass(frozen=True)
class Inputs:
    """A run's tasks, environments, formatters and rewards, each keyed by dataset name.

    A run without the `datasets` setting has a single dataset, whose name is the empty string.
    """

    encoder: PromptEncoder
    train: dict[str, Tasks]
    held_out: dict[str, Tasks]
    loaded_environments: dict[str, LoadedEnvironment]
    formatters: dict[str, PromptFormatter]
    rewards: dict[str, RewardPool] = field(default_factory=dict)

    @classmethod
    @contextlib.asynccontextmanager
    async def opened(
        cls, config: TrainingConfig, source: ModelSource, max_model_len: int | None, training: bool
    ) -> AsyncIterator[Self]:
        """Raises ValueError for an invalid input. The reward workers live as long as the block."""
        inputs = await tasks.in_daemon_thread(lambda: cls.read(config, source, max_model_len, training))
        async with contextlib.AsyncExitStack() as exits:
            for name, dataset in config.sources.items():
                rows = inputs.train.get(name) or inputs.held_out.get(name)
                if rows and config.generates:
                    columns = list(rows.table[0][1])
                    environment = inputs.loaded_environments[name]
                    sandboxes = inputs.sandboxes(config, name)
                    rewards = RewardPool.running(dataset, columns, sandboxes, environment.needs_reward)
                    inputs.rewards[name] = await exits.enter_async_context(rewards)
                    if "code" in dataset.reward.functions:
                        _require_tests(dataset, rows)
                    if environment.needs_sandbox or inputs.rewards[name].needs_sandbox:
                        await sandboxes.require()
            yield inputs

    def environments(
        self,
        config: TrainingConfig,
        client: RolloutClient,
        helpers: Mapping[str, ModelPool],
        timeline: Timeline | None = None,
    ) -> dict[str, Environment]:
        replay = config.trainer.routing_replay
        routes = RouteRequests(is_required=replay is True) if replay and is_mixture(self.encoder.config) else None

        def services(name: str) -> RolloutServices:
            sandboxes = self.sandboxes(config, name)
            return RolloutServices(
                client, self.rewards[name], helpers, self.formatters[name], sandboxes, routes, timeline
            )

        return {
            name: Environment(name, source.environment, self.loaded_environments[name], services(name))
            for name, source in config.sources.items()
            if name in self.rewards
        }

    def sandboxes(self, config: TrainingConfig, name: str) -> SandboxOpener:
        """A dataset's sandboxes hide the data of every dataset, and the files that the config names as its graders."""
        hidden = [config.run_dir, Path(HF_HOME), *access.key_files()]
        for rows in (*self.train.values(), *self.held_out.values()):
            hidden += [*rows.table.files, *rows.table.folder_files, *rows.table.stored_folders]
        for dataset in config.sources.values():
            hidden += [Path(function.rpartition(":")[0]) for function in dataset.reward.functions if ".py:" in function]
        dataset = config.sources[name]
        paths = tuple(path.absolute() for path in hidden)
        return SandboxOpener(SandboxSpec(dataset.sandbox, paths, dataset.environment.timeout + _CLOSING_SECONDS))

    def unused_columns(self, config: TrainingConfig, name: str, rows: Tasks) -> list[str]:
        reward = config.sources[name].reward
        read = list(self.loaded_environments[name].columns)
        if "code" in reward.functions:
            read += columns_read(reward.arguments.get("tests_key"))
        return [column for column in rows.unused_columns if normal_name(column) not in map(normal_name, read)]

    def offers_tools(self, name: str, rows: Tasks) -> bool:
        return self.loaded_environments[name].offers_tools or rows.with_tools > 0

    @classmethod
    def read(cls, config: TrainingConfig, source: ModelSource, max_model_len: int | None, training: bool) -> Self:
        sources = config.sources
        if training and not any(dataset.ratio for dataset in sources.values()):
            raise ValueError("datasets: every ratio is 0, so nothing would be trained on")
        for name, dataset in config.trained_sources.items():
            if training and dataset.data.train is None:
                prefix = f"datasets.{name}." if name else ""
                raise ValueError(f"{prefix}data.train: it is not set")
        if not training and not any(dataset.data.validation for dataset in sources.values()):
            raise ValueError("data.validation: it is not set")
        environments = {name: load_environment(dataset.environment) for name, dataset in sources.items()}
        for name, model in config.models.items():
            find_model(name, model)
            if model.function == "reference":
                reference = ModelSource.of(model.arguments["model"])
                pretrained.require_same_tokens(source, reference, f"models.{name}.arguments.model")
        encoder = PromptEncoder(source, config.image_options)
        context = max_model_len or pretrained.context_length(encoder.config) or 2**31
        formatters = {
            name: PromptFormatter(encoder, dataset.data, context, config.tool_parser)
            for name, dataset in sources.items()
        }

        def open_split(split: str, response_tokens: int) -> dict[str, Tasks]:
            return {
                name: _open(
                    dataset, environments[name], split, formatters[name], response_tokens if config.generates else None
                )
                for name, dataset in (config.trained_sources if split == "train" else sources).items()
                if getattr(dataset.data, split) is not None
            }

        inputs = cls(
            encoder,
            open_split("train", config.sampling.max_tokens) if training else {},
            open_split("validation", config.validation.max_tokens or config.sampling.max_tokens),
            environments,
            formatters,
        )
        for train, held_out in itertools.product(inputs.train.values(), inputs.held_out.values()):
            _require_disjoint(train, held_out)
        for name, rows in (*inputs.train.items(), *inputs.held_out.items()):
            if config.generates and inputs.offers_tools(name, rows):
                _require_parser(formatters[name])
            check_rows = environments[name].check_rows
            if config.generates and check_rows is not None:
                check_rows(rows)
        return inputs

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(tasks) for name, tasks in self.train.items()}

    @property
    def longest_prompt(self) -> int:
        return max(tasks.longest_prompt for tasks in (*self.train.values(), *self.held_out.values()))


def _require_tests(dataset: DatasetConfig, rows: Tasks) -> None:
    """Only the first row is read, since a dataset's tests may be many gigabytes."""
    try:
        tests_of(rows[0].row, rows[0].ground_truth, dataset.reward.arguments.get("tests_key"))
    except ValueError as error:
        raise ValueError(f"reward code, on the first row of {rows.source}: {error}") from None


def _require_parser(formatter: PromptFormatter) -> None:
    if formatter.shows_tools and formatter.format.tool_parser is None:
        raise ValueError(
            "tool_parser: none reads the calls that the chat template teaches, so no call would be seen; set "
            "data.chat_template to a template with a known form of calls, or name a parser to use all the same"
        )
    taught = formatter.own_format.tool_parser
    chosen = formatter.format.tool_parser
    if formatter.shows_tools and taught not in (None, chosen):
        raise ValueError(
            f"tool_parser: it is {chosen}, but the chat template teaches {taught}, so no call would be seen; remove "
            f"the key, or set data.chat_template to a template that writes calls as {chosen}"
        )


def _require_disjoint(train: Tasks, held_out: Tasks) -> None:
    """Refuses a file that is both trained on and held out, unless both settings name it explicitly."""
    train_files = {file.resolve() for file in train.table.files}
    held_out_files = {file.resolve() for file in held_out.table.files}
    shared = sorted(train_files & held_out_files)
    if shared and (train.table.folder_files or held_out.table.folder_files):
        raise ValueError(
            f"{shared[0]} would be both trained on and held out; name the files of data.train and data.validation, "
            "or put train and validation into their names"
        )


def _open(
    dataset: DatasetConfig,
    environment: LoadedEnvironment,
    split: str,
    formatter: PromptFormatter,
    response_tokens: int | None,
) -> Tasks:
    """If `response_tokens` is None, the rows are demonstrations that hold their own responses."""
    data = dataset.data
    context = formatter.context
    if response_tokens is None:
        return Demonstrations(
            getattr(data, split), split, data, formatter, min(data.max_prompt_tokens or context, context)
        )
    if "math" in dataset.reward.functions and environment.needs_reward:
        data = data.model_copy(update={"answer_key": data.answer_key or "answer"})
    if response_tokens >= context:
        raise ValueError(f"max_tokens is {response_tokens}, which leaves no prompt in a context of {context}")
    max_tokens = min(data.max_prompt_tokens or context, context - response_tokens)
    return Tasks(getattr(data, split), split, data, formatter, max_tokens, environment.list_rows)
