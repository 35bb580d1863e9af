"""What Baton asks of transformers: a model's config, tokenizer and weights, with errors that name the model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextlib.contextmanager
def _reading(model: str, part: str) -> Iterator[None]:
    if model.startswith(("/", ".", "~")) and not Path(model).is_dir():
        raise ValueError(f"model {model!r}: no such folder")
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # The hub, the file system and three parsers each have their own types.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ValueError(f"model {model!r}: cannot read its {part}: {cause}") from error


def load_config(model: str) -> Any:
    with _reading(model, "config"):
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)


def load_tokenizer(model: str) -> Any:
    with _reading(model, "tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)


def load_model(model: str, dtype: torch.dtype | str = "auto", kind: Any = None) -> Any:
    """`kind` is a transformers class. By default, the model is a language model."""
    model_type = kind or model_class(load_config(model))
    with _reading(model, "weights"):
        loaded, report = model_type.from_pretrained(model, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random.
        raise ValueError(f"model {model!r}: its weights lack {missing[0]}")
    return loaded


def load_processor(model: str) -> Any:
    with _reading(model, "image processor (is the `vision` extra installed?)"):
        return transformers.AutoProcessor.from_pretrained(model, trust_remote_code=False)


def sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def model_class(config: Any) -> Any:
    if sees_images(config):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"model {config.name_or_path!r}: {config.model_type} is not a causal language model")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def eos_token_ids(model: str, config: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that the tokenizer or the generation config calls the end."""
    try:
        listed = transformers.GenerationConfig.from_pretrained(model).eos_token_id
    except OSError:
        listed = getattr(config.get_text_config(), "eos_token_id", None)
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(each for each in ids if each is not None)


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def compute_dtype(setting: str, config: Any) -> torch.dtype:
    """`auto` is bfloat16 on a GPU; on a CPU, only for a bfloat16 model and where it is fast."""
    if setting != "auto":
        return DTYPES[setting]
    wanted = torch.cuda.is_available() or config.dtype == torch.bfloat16
    return torch.bfloat16 if wanted and _bfloat16_is_fast() else torch.float32


def _bfloat16_is_fast() -> bool:
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def gpu_uuids(count: int) -> list[str]:
    """Those of the first `count` visible GPUs."""
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(min(count, visible))]
