"""Vision models, whose names in memory differ from those on disk: serving, updates, resume and training."""

import asyncio
import base64
import json

import pytest
import transformers

from baton import WeightPublisher
from tests.support import engines, models, vision
from tests.support.parity import TOLERANCE
from tests.support.runs import train, write_config
from tests.support.services import HTTP, Fleet
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is this?"
CHAT = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    return vision.save_tiny_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"))


@pytest.mark.parametrize("engine", engines.ENGINES)
@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("smolvlm", marks=pytest.mark.long)])
async def test_images_keep_parity_through_an_update_and_a_resume(name, engine, qwen3_vl, tmp_path):
    folder, options = (qwen3_vl, {}) if name == "qwen3_vl" else (SMOLVLM, {"do_image_splitting": False})
    flags = ["--max-model-len=4096", *(f"--image-option={key}={value}" for key, value in options.items())]
    flags += ["--vllm=skip_mm_profiling=true"] * (engine == "vllm")
    processor, base = transformers.AutoProcessor.from_pretrained(folder), vision.load(folder)
    changed = models.perturbed(base, 1, only="vis", share=0.05)  # Only the vision tower.
    seen = [vision.png(0)]
    others = [[], [vision.png(1, 64, 128), vision.png(2)]] if name == "qwen3_vl" else []

    async def ask(images, max_tokens=4, **fields):
        settings = {"max_tokens": max_tokens, "ignore_eos": True}
        return await client.generate(messages=CHAT, images=images, sampling_params=settings, **fields)

    def gap(response, images, model=None):
        return vision.gap(
            response, lambda span: model or (changed if span.version else base), processor, QUESTION, images, **options
        )

    with Fleet(tmp_path, folder, engine, {"BATON_HEARTBEAT_SECONDS": "30"}).with_replicas(1, *flags) as fleet:
        async with fleet.client() as client:
            running = asyncio.create_task(ask(seen, 3500, request_id="long"))
            await until(fleet.decoding)
            with WeightPublisher(fleet.address, "grpc") as publisher:
                await asyncio.to_thread(publisher.update_weights, changed, 1)
            after = await asyncio.gather(*(ask(images) for images in [seen, *others]))
            await client.abort("long")
            resumed = await running
        for image, cause in {"http://localhost/a.png": "not fetched", "AAAA": "not a whole image"}.items():
            reply = HTTP.post(f"{fleet.balancer.url}/generate", json={"messages": CHAT, "images": [image]})
            assert (reply.status_code, cause in reply.text) == (400, True)
        body = {"prompt_ids": resumed.prompt_ids, "images": [base64.b64encode(seen[0]).decode()] * 2}
        assert "got 2, but the prompt has 1" in HTTP.post(f"{fleet.balancer.url}/generate", json=body).text
    assert [span.global_steps for span in resumed.spans] == [None, 1]
    for response, images in zip([resumed, *after], [seen, seen, *others], strict=True):
        assert gap(response, images) < TOLERANCE
    assert gap(after[0], seen, base) > 10 * TOLERANCE


@pytest.mark.vllm
@pytest.mark.long
def test_a_run_on_two_ranks_trains_on_rows_with_and_without_images(qwen3_vl, tmp_path):
    data = vision.write_rows_with_images(tmp_path / "images.parquet")
    config = write_config(
        tmp_path, qwen3_vl, data=data, batch={"prompts": 3, "group_size": 3}, steps=5, max_staleness=0
    )
    run = train(
        config,
        "rollout.engine=vllm",
        "rollout.vllm.skip_mm_profiling=true",
        "trainer.ranks=2",
        "trainer.micro_batch_tokens=200",
    )
    assert [row["logprob_gap/mean"] < TOLERANCE for row in run.rows()] == [True] * 5
    before, after = vision.load(qwen3_vl).state_dict(), vision.load(run.run_dir / "model").state_dict()
    assert not any(after[name].equal(before[name]) for name in before if name.endswith("qkv.weight"))


@pytest.mark.long
def test_smolvlm_trains_on_image_files_with_parity(tmp_path):
    (tmp_path / "a.png").write_bytes(vision.png(0))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": QUESTION, "image": "a.png"}))
    config = write_config(
        tmp_path,
        SMOLVLM,
        reward="import random\ndef score(case): return random.random()",
        data={"train": "rows.jsonl", "image_key": "image"},
        image_options={"do_image_splitting": False},
        batch={"prompts": 1, "group_size": 2},
    )
    run = train(config, "steps=3", "max_staleness=0", "trainer.freeze_vision=true", "optimizer.learning_rate=1e-5")
    assert [row["logprob_gap/mean"] < TOLERANCE < row["grad_norm"] for row in run.rows()] == [True] * 3
