"""Previews a run before it starts: its data and steps, the text that the model will see, and what is trained."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.plan import Plan
from baton_rollout.served_model import served_length
from baton_trainer.backend.lora import targets_for
from baton_trainer.config import EXPERTS
from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.mixture import Mixture
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.inputs import Inputs

_FILES_NAMED = 6
_PROMPT_CHARACTERS = 4000
_ANSWERS_TRIED = 500


def describe_run(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    batch = config.batch
    commit = config.backend_spec().commits.get(config.model)
    yield f"model: {config.model}" + (f", at commit {commit}" if commit else "")
    yield from describe_data(config, inputs)
    optimizer_steps = batch.ppo_epochs * math.ceil(batch.prompts / (batch.mini_batch_prompts or batch.prompts))
    samples = batch.prompts * batch.group_size if config.generates else batch.prompts
    yield (
        f"steps: {Mixture(config, inputs.sizes).total_steps}, each of {batch.prompts} prompts, "
        f"{samples} samples and {optimizer_steps} optimizer step{'s' if optimizer_steps > 1 else ''}"
    )
    yield config.method_class.describe(config)
    if config.rollout_quantization:
        yield config.describe_quantization()
    yield f"run_dir: {config.run_dir}"
    if config.coordinator is None or config.rollout.max_model_len:
        served_length(config.model, inputs.encoder.config, config.rollout)


def describe_data(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    splits = {"train": inputs.train, "held-out": inputs.held_out}
    for split, datasets in splits.items():
        for name, tasks in datasets.items():
            counts = {"with images": tasks.with_images, "with tools": tasks.with_tools}
            counts["overlong ones dropped"] = tasks.overlong
            remarks = "".join(f", {count} {kind}" for kind, count in counts.items() if count)
            files = _listed(tasks.table.files) or tasks.source
            yield f"{_titled(split, name)}: {len(tasks)} prompt{'s' if len(tasks) > 1 else ''}{remarks}; from {files}"
            yield from _describe_unused(tasks, inputs.unused_columns(config, name, tasks))
    tables = [tasks.table for datasets in splits.values() for tasks in datasets.values()]
    used = {file.resolve() for table in tables for file in table.files}
    unused = sorted({file for table in tables for file in table.folder_files if file.resolve() not in used})
    if unused:
        yield f"files that no split uses: {_listed(unused)}"
    held_out = [digest for tasks in inputs.held_out.values() for digest in tasks.contents.prompts]
    trained = set(held_out).intersection(itertools.chain(*(tasks.contents.prompts for tasks in inputs.train.values())))
    count = sum(digest in trained for digest in held_out)
    if count:
        yield f"warning: {count} of the held-out prompts are also in the training data"
    for name, tasks in (inputs.held_out | inputs.train).items():
        if config.generates and inputs.offers_tools(name, tasks):
            yield f"{_titled('tool calls', name)}: {_describe_parser(inputs.formatters[name])}"


def describe_trained_weights(planned: Plan) -> str:
    trainer = planned.config.trainer
    size = planned.work.sizes["policy"]
    if trainer.lora.rank:
        source = planned.work.spec.source_of("policy")
        targets = targets_for(source, trainer.lora)
        count = size.adapter(trainer.lora.model_copy(update={"targets": targets}))
        line = f"trained: {_count(count)} LoRA weights on {', '.join(targets)}; "
        line += f"frozen: all {_count(size.weights)} of the model"
        if size.experts and EXPERTS not in targets:
            line += ", with its experts, which LoRA does not adapt"
            if planned.why_frozen_experts and not source.is_adapter:
                line += f", because {planned.why_frozen_experts}"
        return line
    frozen = size.vision if trainer.freeze_vision else 0
    which = f"the vision tower, {_count(frozen)}" if frozen else "none"
    return f"trained: {_count(size.weights - frozen)} weights; frozen: {which}"


async def describe_prompts(config: RunConfig, inputs: Inputs) -> list[str]:
    lines: list[str] = []
    for name, tasks in inputs.train.items():
        formatter = inputs.formatters[name]
        task = tasks[0]
        dataset = config.sources[name]
        if isinstance(tasks, Demonstrations):
            lines += _describe_demonstration(tasks, formatter, name)
            continue
        text = formatter.encoder.tokenizer.decode(task.prompt_ids)
        expanded = formatter.encoder.expand(task.prompt_ids, task.images)
        pictures = "".join(f", an image of {image.width} x {image.height}" for image in expanded.images)
        lines.append(f"{_titled('the first prompt', name)}: {len(expanded.token_ids)} tokens{pictures}")
        lines += _quoted(text)
        if dataset.environment.function != "single_turn":
            lines.append(f"  environment {dataset.environment.function} may add to it")
        lines.append(f"  its answer: {str(task.ground_truth)[:_PROMPT_CHARACTERS]!r}")
        markers = formatter.format.markers
        lines.append(f"  reasoning: between {markers.opening} and {markers.closing}, if a reply has any")
        if not inputs.offers_tools(name, tasks):
            lines.append(f"  tool calls: none are offered; {_describe_parser(formatter)}")
        if dataset.reward.function == "math" and inputs.loaded_environments[name].needs_reward:
            lines.append(f"  {await _check_gold_answers(tasks, inputs, name)}")
    return lines


def _describe_demonstration(rows: Demonstrations, formatter: PromptFormatter, dataset: str) -> Iterator[str]:
    decode = formatter.encoder.tokenizer.decode
    yield f"{_titled('the first conversation', dataset)}: the loss is on the tokens between «« and »»"
    for segment in rows.segments(rows[0]):
        text = decode(segment.prompt_ids)
        done = 0
        token_ids = segment.response_ids
        for span in segment.spans:
            text += f"{decode(token_ids[done : span.start])}««{decode(token_ids[span.start : span.end])}»»"
            done = span.end
        yield from _quoted(text)


def _describe_unused(tasks: Tasks, columns: list[str]) -> Iterator[str]:
    users = "nothing uses" if tasks.HAS_RESPONSES else "only your own reward or environment can use"
    for kind, names in (("columns", columns), ("message keys", tasks.unused_message_keys)):
        if names:
            yield f"  {kind} that {users}: {', '.join(map(repr, names))}"


def _quoted(text: str) -> list[str]:
    if len(text) > _PROMPT_CHARACTERS:
        text = f"{text[: _PROMPT_CHARACTERS // 2]}\n[...]\n{text[-_PROMPT_CHARACTERS // 2 :]}"
    return [f"  | {line}" for line in text.split("\n")]


async def _check_gold_answers(tasks: Tasks, inputs: Inputs, dataset: str) -> str:
    """Scores some rows' reference answers as if they were responses, and reports how many fail."""
    from baton_trainer.rollouts.rewards.maths import reply_with

    truths = [tasks.answer(index) for index in range(0, len(tasks), math.ceil(len(tasks) / _ANSWERS_TRIED))]
    scores = await inputs.rewards[dataset].score(
        [{"response": reply_with(truth), "ground_truth": truth} for truth in truths]
    )
    wrong = [truth for truth, score in zip(truths, scores, strict=True) if score.overall != 1]
    example = f", such as {str(wrong[0])[:200]!r}" if wrong else ""
    return f"{len(wrong)} of {len(truths)} gold answers that were tried do not match themselves{example}"


def _describe_parser(formatter: PromptFormatter) -> str:
    chosen = formatter.format.tool_parser
    if not formatter.shows_tools:
        return "the chat template shows no tools"
    if chosen is None:
        return "no tool_parser reads the calls that the chat template teaches"
    return f"they are read as {chosen}"


def _titled(title: str, dataset: str) -> str:
    return f"{title} ({dataset})" if dataset else title


def _listed(files: Sequence[Path]) -> str:
    more = f" and {len(files) - _FILES_NAMED} more" if len(files) > _FILES_NAMED else ""
    return ", ".join(map(str, files[:_FILES_NAMED])) + more


def _count(weights: int) -> str:
    return f"{weights / 1e9:.2f} billion" if weights >= 1e9 else f"{weights:,}"
