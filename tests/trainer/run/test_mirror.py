"""`checkpoint.mirror`, on a real S3 server on loopback."""

import contextlib
import itertools
import shutil

import fsspec
import httpx
import pytest

from baton import BatonError
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.mirror import Mirror
from tests.support.in_process import Job, before_call
from tests.support.programs import free_ports, program
from tests.support.runs import Launch, write_config
from tests.support.services import HTTP, Process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECRET = "only-for-this-test"
_buckets = itertools.count()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    settings = {"MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder), "MINIO_CI_CD": "on"}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    server = Process([program("minio"), "server", folder / "data", "--address", address], folder, settings, "minio")

    def is_up():
        assert server.alive, server.log
        with contextlib.suppress(httpx.TransportError):
            return HTTP.get(f"http://{address}/minio/health/cluster").is_success

    try:
        wait_until(is_up)
        yield f"http://{address}"
    finally:
        server.stop()


@pytest.fixture
def url(endpoint, monkeypatch):
    variables = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    bucket = f"bucket-{next(_buckets)}"
    storage().mkdir(bucket)
    return f"s3://{bucket}/run"


def storage():
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def config(llama, tmp_path, url):
    data = {"train": "train.jsonl", "response_key": "answer"}
    checkpoint = {"every": 2, "keep": 3, "mirror": url}
    return write_config(tmp_path, llama, method="sft", data=data, steps=6, batch={"prompts": 2}, checkpoint=checkpoint)


def test_a_killed_run_whose_folder_is_gone_resumes_with_each_prompt_trained_once(llama, tmp_path, url):
    # The reward hangs on one row for as long as the flag is there, so the first run cannot end.
    reward = f"""
import os, time

def score(case):
    while case["ground_truth"] == "030" and os.path.exists({str(tmp_path / "flag")!r}):
        time.sleep(0.1)
    return len(set(case["response"]))
"""
    (tmp_path / "flag").touch()
    data = {"train": "train.jsonl", "shuffle": False}
    config = write_config(tmp_path, llama, reward=reward, data=data, checkpoint={"every": 3, "mirror": url})
    with Launch("train", config, "reward.timeout=600", "reward.workers=2") as run:
        run.wait_for(lambda: Mirror(url).whole_steps() and len(run.rows()) > 3)
        started = run.descendants()
        run.kill()
    wait_until(lambda: not any(process.is_running() and process.status() != "zombie" for process in started))
    shutil.rmtree(run.run_dir)
    (tmp_path / "flag").unlink()

    with Launch("train", config) as run:
        run.finish()
    assert "fetching step" in run.log
    assert [row["step"] for row in run.rows()] == list(range(1, 11))
    assert sorted(prompt["row"] for row in run.rows("prompts") for prompt in row["trained"]) == list(range(40))
    assert Mirror(url).whole_steps() == [9, 10]


@pytest.mark.parametrize("damage", ["no index", "a file is missing", "a file is cut"])
async def test_a_copy_that_was_cut_off_is_never_taken_for_a_whole_one(config, url, damage):
    first = await Job(None, config).run()
    expected = [row["loss"] for row in first.rows()]
    folder = f"{url}/checkpoints/step-000006"
    largest = max(storage().find(folder), key=storage().size)
    if damage == "a file is cut":
        storage().pipe(largest, storage().cat(largest)[:-1])
    else:
        storage().rm(f"{folder}/checkpoint.json" if damage == "no index" else largest)
    shutil.rmtree(first.run_dir)
    second = await Job(None, config).run()
    assert "resuming from step 4" in second.log
    assert [row["loss"] for row in second.rows()] == pytest.approx(expected, abs=1e-6)
    shutil.rmtree(first.run_dir)
    assert "resuming from step 6" in (await Job(None, config, "steps=7").run()).log


async def test_a_mirror_is_of_one_run_and_another_may_branch_from_it(config, url, tmp_path):
    await Job(None, config, "steps=2").run()
    other = f"run_dir={tmp_path}/other"
    await Job(None, config, other, "checkpoint.mirror=null", "steps=1").run()
    with pytest.raises(ValueError, match="holds another run"):
        await Job(None, config, other).run()
    for settings, cause in {
        "optimizer.learning_rate=0.5": "has another optimizer.learning_rate",
        f"resume_from={tmp_path}/run": "is no branch of",
        f"checkpoint.mirror={tmp_path}/run": "is a run's own folder",
        f"checkpoint.mirror={url}/lr[1]": "as a pattern",
        "checkpoint.mirror=s3://me:secret@bucket/run": "holds a password",
    }.items():
        with pytest.raises(ValueError, match=cause):
            await Job(None, config, f"run_dir={tmp_path}/new", settings).run()
    assert not list((tmp_path / "new").iterdir())
    assert "resuming from step 2" in (await Job(None, config, f"run_dir={tmp_path}/new", "steps=2").run()).log
    branch = await Job(None, config, f"run_dir={tmp_path}/b", f"resume_from={url}", f"checkpoint.mirror={url}-b").run()
    assert "this run branches at step 2" in branch.log
    assert (Mirror(url).whole_steps(), Mirror(f"{url}-b").whole_steps()) == ([2], [2, 4, 6])


async def test_two_runs_that_start_with_one_mirror_are_not_mixed(config, url, tmp_path):
    async def start_another(_):
        RunIdentity().write(tmp_path)
        Mirror(url).claim(tmp_path)

    with pytest.raises(BatonError, match="another run has started with"):
        await Job(None, config, hook=before_call("optim_step", 1, start_another)).run()
    assert Mirror(url).whole_steps() == []


async def test_a_mirror_that_cannot_be_written_is_refused_at_the_start(config, url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    job = Job(None, config)
    with pytest.raises(ValueError, match=r"checkpoint\.mirror: s3://bucket"):
        await job.run()
    assert not job.rows()


async def test_training_outlasts_an_outage_and_the_next_start_catches_up(config, url, monkeypatch):
    async def lose_access(_):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")

    job = Job(None, config, hook=before_call("optim_step", 1, lose_access))
    with pytest.raises(BatonError, match="step 6 is saved, but is not in the mirror"):
        await job.run()
    assert "warning: step 2 is not mirrored, and training goes on" in job.log
    assert (job.run_dir / "model/model.safetensors").exists()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    await Job(None, config).run()
    assert Mirror(url).whole_steps() == [6]
