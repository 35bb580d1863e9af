"""A tiny random Qwen3-VL, images, and parity through transformers' own processor."""

import io

import PIL.Image
import torch
import transformers

from tests.support import models

_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}\n"
    "{% endfor %}assistant: "
)


def save_tiny_qwen3_vl(folder):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    return save_tiny_qwen("qwen3_vl", folder, {"rope_parameters": rope}, {"deepstack_visual_indexes": [0]})


def save_tiny_qwen(kind, folder, text_changes, tower_changes):
    config, processor = tiny_qwen_parts(kind, text_changes, tower_changes)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def tiny_qwen_parts(kind, text_changes, tower_changes):
    """A config and a processor. Qwen3-VL and Qwen3.5 have the same kind of tower, and the same processor."""
    tokenizer = models.tiny_tokenizer()
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    start, end, image, video = tokenizer.convert_tokens_to_ids(_MARKS)
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=models.SIZES | text_changes,
        vision_config=tower | {"num_position_embeddings": 16, "initializer_range": 0.1} | tower_changes,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    patches = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
        chat_template=_TEMPLATE,
    )


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def png(seed, width=96, height=64):
    pixels = torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    PIL.Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def placeholder_ids(config):
    """The tokens that a replica never samples."""
    names = ["image_token_id", "video_token_id", "audio_token_id"]
    if config.model_type == "gemma3":
        names.append("boi_token_id")
    return [getattr(config, name) for name in names if hasattr(config, name)]


@torch.no_grad()
def text_gap(response, model):
    logits = model(torch.tensor([response.prompt_ids + response.token_ids[:-1]])).logits[0, -len(response.token_ids) :]
    logits[:, placeholder_ids(model.config)] = -torch.inf
    expected = logits.log_softmax(-1)[range(len(logits)), response.token_ids]
    return float((expected - torch.tensor(response.log_probs)).abs().max())


@torch.no_grad()
def gap(response, model_of, processor, text, images, **options):
    """The largest over all spans. The prompt is built the plain way, from a chat with the images first."""
    parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    pictures = [[PIL.Image.open(io.BytesIO(each)) for each in images]] if images else None
    inputs = dict(processor(text=[prompt], images=pictures, add_special_tokens=False, return_tensors="pt", **options))
    tokens, length = torch.tensor(response.token_ids), inputs["input_ids"].shape[1]
    tails = {"input_ids": tokens, "attention_mask": 1 + 0 * tokens}
    for name, tail in (tails | dict.fromkeys(("mm_token_type_ids", "token_type_ids"), 0 * tokens)).items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], tail[None]], 1)
    gaps = []
    for span in response.spans:
        model = model_of(span)
        logits = model(**inputs).logits[0, length - 1 : -1]
        logits[:, placeholder_ids(model.config)] = -torch.inf
        expected = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        gaps.append((expected - torch.tensor(response.log_probs))[span.start : span.end].abs().max().item())
    return max(gaps)


def write_rows_with_images(path):
    """Twelve rows, with no image, one or two. Returns the `data` section that reads them."""
    import datasets

    images = [[{"bytes": png(row, 64 + 32 * (row % 3))}] * (row % 3) for row in range(12)]
    rows = {"prompt": [f"task {row} " + "<image>" * len(each) for row, each in enumerate(images)], "images": images}
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    datasets.Dataset.from_dict(rows, features).to_parquet(path)
    return {"train": str(path), "image_key": "images"}
