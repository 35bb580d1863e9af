"""What Baton asks of transformers: a model's config, tokenizer and weights, with errors that name the model."""

import contextlib
import copy
import functools
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from safetensors import safe_open
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from baton.model.adapter import base_of, holder_of
from baton.runtime.device import has_fast_bfloat16, has_gpu
from baton.types import ModelSource

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Where vLLM is installed, transformers would otherwise read Mistral's own tokenizer file, which has no chat template.
_STANDARD_TOKENIZER = {"mistral_format": False}

# Model classes that `load_config` imported under `trust_remote_code`, keyed by the config's type and model name.
# They cannot be imported later, since a config records neither that permission nor the revision.
_remote_classes: dict[tuple[type, str], Any] = {}


@contextlib.contextmanager
def reading(source: ModelSource, part: str) -> Iterator[dict[str, Any]]:
    """Yields `from_pretrained` options. They always set `trust_remote_code`, or transformers would prompt for it."""
    if source.name.startswith(("/", ".", "~")) and not Path(source.name).is_dir():
        raise ValueError(f"model {source.name!r}: no such folder")
    transformers.logging.disable_progress_bar()
    try:
        yield {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if not source.trust_remote_code and "trust_remote_code" in str(error):
            cause = "it needs the model's own code; to run that, set trust_remote_code (--trust-remote-code)"
        elif cause.startswith("Unrecognized model") and _is_adapter_on_hub(source):
            cause = "it is an adapter; download it with `hf download --local-dir`, and set model to that folder"
        at = f" at revision {source.revision!r}" if source.revision else ""
        raise ValueError(f"model {source.name!r}{at}: cannot read its {part}: {cause}") from error


def _is_adapter_on_hub(source: ModelSource) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return cached_file(source.name, "adapter_config.json", revision=source.revision) is not None
    return False


def hide_linear_attention_kernels() -> None:
    """transformers takes flash-linear-attention wherever it can import it, though it needs a GPU and rounds to TF32.

    This works only before the model's code is imported.
    """
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]


def load_config(model: str | ModelSource) -> Any:
    source = base_of(ModelSource.of(model))
    if not has_gpu():
        hide_linear_attention_kernels()
    with reading(source, "config") as options:
        config = transformers.AutoConfig.from_pretrained(source.name, **options)
        _override(config, source.overrides)
    own_classes = getattr(config, "auto_map", {}) if source.trust_remote_code else {}
    reference = own_classes.get("AutoModelForImageTextToText") or own_classes.get("AutoModelForCausalLM")
    with reading(source, "code"):
        found = get_class_from_dynamic_module(reference, source.name, revision=source.revision) if reference else None
    _remote_classes[type(config), config.name_or_path] = found
    return config


def _override(config: Any, overrides: Mapping[str, Any]) -> None:
    """As in vLLM, a dict is merged into a sub-config at every depth, and replaces any other value whole."""
    rope = getattr(config, "rope_parameters", None) or {}
    for key, value in copy.deepcopy(dict(overrides)).items():
        if isinstance(value, dict) and isinstance(getattr(config, key, None), transformers.PreTrainedConfig):
            _merge(getattr(config, key), value)
        else:
            setattr(config, key, value)
    # A YaRN override replaces the whole RoPE dict and usually omits `rope_theta`, so that value is restored.
    if overrides and "rope_theta" in rope:
        theta = overrides.get("rope_theta", rope["rope_theta"])
        replaced = config.rope_parameters is not rope and config.rope_parameters
        config.rope_parameters = {"rope_theta": theta, **replaced} if replaced else rope | {"rope_theta": theta}
        config.standardize_rope_params()


def _merge(target: Any, changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        old = target.get(key) if isinstance(target, dict) else getattr(target, key, None)
        if isinstance(value, dict) and isinstance(old, dict | transformers.PreTrainedConfig):
            _merge(old, value)
        elif isinstance(target, dict):
            target[key] = value
        else:
            setattr(target, key, value)


def load_tokenizer(model: str | ModelSource) -> Any:
    source = holder_of(ModelSource.of(model), "tokenizer_config.json")
    with reading(source, "tokenizer") as options:
        return transformers.AutoTokenizer.from_pretrained(source.name, **options, **_STANDARD_TOKENIZER)


def require_same_tokens(model: ModelSource, other: ModelSource, setting: str) -> None:
    """Raises ValueError unless `other` can score every token of `model`, and each id means the same to both."""
    own = load_tokenizer(model).get_vocab()
    others = load_tokenizer(other).get_vocab()
    differing = [token for token, number in own.items() if others.get(token) != number]
    if differing:
        raise ValueError(
            f"{setting}: {other.name!r} has another tokenizer than {model.name!r}; "
            f"{len(differing)} tokens differ, such as {min(differing, key=own.__getitem__)!r}"
        )
    own_rows = load_config(model).get_text_config().vocab_size
    other_rows = load_config(other).get_text_config().vocab_size
    if other_rows < own_rows:
        raise ValueError(
            f"{setting}: {other.name!r} scores {other_rows} token ids, but the policy can sample {own_rows}"
        )


def require_same_turn_end(student: ModelSource, teacher: ModelSource, setting: str) -> None:
    """Raises ValueError if the two end a reply with different tokens, since the teacher would punish stopping."""
    students_end = turn_end_token(student)
    teachers_end = turn_end_token(teacher)
    if students_end != teachers_end:
        raise ValueError(
            f"{setting}: {teacher.name!r} ends a reply with {teachers_end!r} and {student.name!r} with "
            f"{students_end!r}, so the student would learn never to stop; take a student and a teacher with the same "
            "end token, such as two instruct models or two base models"
        )


def turn_end_token(source: ModelSource) -> str | None:
    """Returns the end token that the chat template puts after a reply, or else the tokenizer's own.

    The list of end tokens does not tell: an instruct model's often has that of its base model too.
    """
    tokenizer = load_tokenizer(source)
    end_ids = eos_token_ids(source, load_config(source), tokenizer)
    for token_id in _ids_after_reply(tokenizer):
        if token_id in end_ids:
            return str(tokenizer.convert_ids_to_tokens(token_id))
    if tokenizer.eos_token is not None:
        return str(tokenizer.eos_token)
    return str(tokenizer.convert_ids_to_tokens(min(end_ids))) if end_ids else None


def _ids_after_reply(tokenizer: Any) -> list[int]:
    reply = "The reply"
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": reply}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except (ValueError, TypeError, jinja2.TemplateError):  # There is no template, or it needs more than this chat.
        return []
    return list(tokenizer.encode(text.partition(reply)[2], add_special_tokens=False))


def load_model(
    model: str | ModelSource, dtype: torch.dtype | str = "auto", kind: Any = None, dequantize: bool = False
) -> Any:
    """An adapter is loaded beside its base model's weights."""
    given = ModelSource.of(model)
    source = base_of(given)
    config = load_config(source)
    if dequantize and quantization_of(config):
        require_trainable(source, config)
        _require_whole_blocks(source, quantization_of(config).get("weight_block_size"))
        config.quantization_config = quantization_of(config) | {"dequantize": True}
    model_type = kind or model_class(config)
    with reading(source, "weights") as options:
        loaded, report = model_type.from_pretrained(
            source.name, config=config, dtype=dtype, output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would initialize missing weights randomly.
        raise ValueError(f"model {source.name!r}: its weights lack {missing[0]}")
    restore_time_step_limits(loaded)
    if given.is_adapter:
        with reading(given, "adapter"):
            loaded.load_adapter(given.name)
    return loaded


def quantization_of(config: Any) -> dict[str, Any]:
    """Returns the settings of a quantized checkpoint, and none for a plain one."""
    for part in (config, config.get_text_config()):
        if getattr(part, "quantization_config", None):
            return dict(part.quantization_config)
    return {}


def require_trainable(source: ModelSource, config: Any) -> None:
    """Raises ValueError if the model is quantized in a way that transformers cannot undo as it loads it."""
    settings = quantization_of(config)
    if not settings:
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    method = settings.get("quant_method", "an unnamed method")
    settings_class = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if settings_class is None or "dequantize" not in inspect.signature(settings_class).parameters:
        raise ValueError(
            f"model {source.name!r} is quantized with {method}, which cannot be trained; "
            "set model to a copy that is not quantized"
        )


def _require_whole_blocks(source: ModelSource, block: list[int] | None) -> None:
    """transformers spreads a matrix's scales evenly over it, which is wrong where the last block is smaller."""
    if not block:
        return
    files = safetensors_files(source)
    for path in sorted(set(files.values())):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  The file is not iterable.
                if f"{name}_scale_inv" not in files or file.get_slice(name).get_dtype() != "F8_E4M3":
                    continue
                shape = file.get_slice(name).get_shape()[-2:]
                if any(size > step and size % step for size, step in zip(shape, block, strict=True)):
                    raise ValueError(
                        f"model {source.name!r}: transformers cannot dequantize {name}, whose shape {shape} is not "
                        f"made of whole blocks of {block}; set model to a bfloat16 copy"
                    )


def restore_time_step_limits(model: Any) -> None:
    """Gives Mamba layers the limits that the config has, which the model was trained with and which vLLM uses.

    transformers gives Nemotron-H's time steps a floor instead, so its slowest states would fade too soon.
    """
    limits = getattr(model.config.get_text_config(), "time_step_limit", None)
    for module in model.modules():
        if limits and hasattr(module, "time_step_limit"):
            module.time_step_limit = tuple(limits)


def load_processor(model: str | ModelSource) -> Any:
    source = holder_of(ModelSource.of(model), "processor_config.json", "preprocessor_config.json")
    with reading(source, "image processor (is the `vision` extra installed?)") as options:
        return transformers.AutoProcessor.from_pretrained(source.name, **options, **_STANDARD_TOKENIZER)


def _remote_class(config: Any) -> Any:
    return _remote_classes.get((type(config), config.name_or_path))


def sees_images(config: Any) -> bool:
    own = _remote_class(config) and "AutoModelForImageTextToText" in config.auto_map
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return hasattr(config, "vision_config") and bool(own or known)


def model_class(config: Any) -> Any:
    """Returns the transformers class for `config`, even one that the user registered with an Auto class."""
    own = _remote_class(config)
    if own:
        return own
    if sees_images(config):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        has_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        hint = " without trust_remote_code" if has_code else ""
        raise ValueError(f"model {config.name_or_path!r}: {config.model_type} is not a causal language model{hint}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def eos_token_ids(model: str | ModelSource, config: Any, tokenizer: Any) -> frozenset[int]:
    source = holder_of(ModelSource.of(model), "generation_config.json")
    try:
        listed = transformers.GenerationConfig.from_pretrained(source.name, revision=source.revision).eos_token_id
    except OSError:
        listed = getattr(config.get_text_config(), "eos_token_id", None)
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token_id for token_id in ids if token_id is not None)


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def compute_dtype(setting: str, config: Any) -> torch.dtype:
    """Returns the dtype for `setting`.

    `auto` is bfloat16 if the device runs that fast, and otherwise float32. On a CPU, the model must also be saved in
    bfloat16.
    """
    if setting != "auto":
        return DTYPES[setting]
    wanted = has_gpu() or config.dtype == torch.bfloat16
    return torch.bfloat16 if wanted and has_fast_bfloat16() else torch.float32


def safetensors_files(source: ModelSource, download: bool = True) -> dict[str, str]:
    """Maps each saved tensor to its file. The result is empty for a model without safetensors.

    For an adapter, these are its base model's files.
    """
    source = base_of(source)
    find = functools.partial(cached_file, source.name, revision=source.revision, local_files_only=not download)
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": download}
    with reading(source, "weights"):
        single = find(SAFE_WEIGHTS_NAME, **optional)
        if single:
            with safe_open(single, "pt") as file:
                return dict.fromkeys(file.keys(), single)
        index = find(SAFE_WEIGHTS_INDEX_NAME, **optional)
        names: dict[str, str] = json.loads(Path(index).read_bytes())["weight_map"] if index else {}
        paths = {name: find(name, **({} if download else optional)) for name in set(names.values())}
    files = {}
    for tensor, name in names.items():
        path = paths[name]
        if path:
            files[tensor] = path
    return files
