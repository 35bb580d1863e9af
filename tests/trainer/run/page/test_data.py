"""What the run page is given."""

import itertools
import math

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from baton_trainer import timeline
from baton_trainer.run.archive.files import StepFiles
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.page.document import as_json
from baton_trainer.run.page.groups import KeptGroups
from baton_trainer.run.page.lanes import lanes_of
from baton_trainer.run.page.server import app_of
from baton_trainer.run.records import Records
from tests.support.run_page import made_up_run, made_up_step, report_content


@pytest.fixture
def run_dir(tmp_path):
    return made_up_run(tmp_path / "run")


@pytest.mark.parametrize("text", ["", "{\n", "[1]\n"])
def test_a_folder_that_is_no_run_is_named(tmp_path, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(ValueError, match="has no steps"):
        report_content(tmp_path)


def test_a_report_keeps_to_its_size_with_the_extremes_first_and_the_rest_spread(run_dir):
    for step in range(1, 66):
        made_up_step(run_dir, step, [[1, 1], [0, -50 if step == 38 else 0], [2, 3]], "x" * 5000)
    [steps] = report_content(run_dir, megabytes=0.22)["steps"]
    assert len(as_json(steps)) <= 220_000
    assert sorted(map(int, steps["training"])) == [1, 9, 17, 25, 33, 38, 41, 49, 57, 65]
    assert [group["group"] for group in steps["training"]["38"]["groups"]] == [2, 1]
    assert steps["training"]["38"]["count"] == 3


def test_steps_without_text_and_damaged_ones_are_named(run_dir):
    files = StepFiles(run_dir / "rollouts")
    for step in range(1, 8):
        made_up_step(run_dir, step, [[0, 1]], metrics={"entropy": math.nan})
    for step in (1, 2, 3):
        files.drop_text(step)
    files.path(7).write_bytes(b"PAR1")
    content = report_content(run_dir)
    steps = content["steps"][0]["training"]
    assert content["overview"]["runs"][0]["without_text_up_to"] == 3
    assert [steps[step]["has_text"] for step in "34"] == [False, True]
    assert "step-000007.parquet cannot be read" in steps["7"]["error"]


def test_a_search_goes_on_where_it_stopped_and_misses_nothing(run_dir):
    for step in range(1, 31):
        made_up_step(run_dir, step, [[0, 1, 2]], "x" * 500 + ("Straße (.*" if step % 3 else "") + "y" * 500)
    groups = KeptGroups(run_dir, "training")
    pages = [groups.search("STRAßE (.*", None)]
    while pages[-1]["before"] is not None:
        pages.append(groups.search("STRAßE (.*", pages[-1]["before"]))
    hits = [hit for page in pages for hit in page["hits"]]
    assert len(pages) > 1
    assert [hit["step"] for hit in hits] == [step for step in range(30, 0, -1) if step % 3 for _ in range(3)]
    assert {hit["excerpt"] for hit in hits} == {"x" * 80 + "Straße (.*" + "y" * 80}


def test_the_server_answers_loopback_only_and_names_what_it_lacks(run_dir):
    made_up_step(run_dir, 1, [[0, 1]])
    client = TestClient(app_of([run_dir]), base_url="http://127.0.0.1")
    assert client.get("/step?run=0&kind=training&step=1").json()["count"] == 1
    for path in ("/", "/overview", "/group?run=0&kind=training&step=1&group=0"):
        assert client.get(path, headers={"Host": "rebound.example"}).status_code == 403
    for query, cause in {
        "run=0&kind=training&step=2": "no rollouts of step 2",
        "run=-1&kind=training&step=1": "no run -1",
        "run=0&kind=../x&step=1": "kind",
    }.items():
        reply = client.get(f"/step?{query}")
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


def test_a_secret_in_a_setting_is_not_shown(tmp_path):
    def settings(name):
        arguments = {"url": f"https://me:secret@{name}/x", "api_key": name, "env": {"ANY": name}}
        return {"reward": {"arguments": arguments}, "data": {"prompt_key": name}}

    runs = [made_up_run(tmp_path / name, **settings(name)) for name in "ab"]
    shown = [first for _, first, _ in report_content(*runs)["overview"]["differences"]]
    assert shown == ['"https://a/x"', "hidden", "hidden", '"a"']


def named_lanes(run_dir, *intervals):
    Records(run_dir).append("timeline", {"step": 1, "intervals": list(intervals)})
    found = lanes_of(run_dir)
    return {
        lane["name"]: [(found["activities"][activity], *times) for activity, *times in lane["stretches"]]
        for lane in found["lanes"]
    }


def test_a_replicas_lane_says_why_it_waited(run_dir):
    RunIdentity(places={"policy": "GPUs 0-1", "r0": "GPU 0"}).write(run_dir)
    lanes = named_lanes(
        run_dir,
        [timeline.TRAINER, timeline.WAITING, 0, 4],
        [timeline.TRAINER, timeline.TRAINING, 4, 8],
        [timeline.TRAINER, timeline.WAITING, 20, 23],  # The run was stopped between.
        ["r0", timeline.GENERATING, 0, 3],
        ["r0", timeline.GENERATING, 20, 23],
        ["r0", timeline.LOADING, 21, 22],
        [timeline.EVERY_REPLICA, timeline.ASLEEP, 5, 8],
    )
    assert list(lanes) == ["the trainer, GPUs 0-1", "r0, GPU 0"]
    assert lanes["r0, GPU 0"] == [
        ("generating", 0, 3),
        ("idle: the step waits for rewards, tools or other replicas", 3, 4),
        ("idle: no more may be sampled until the next weights", 4, 5),
        (timeline.ASLEEP, 5, 8),
        ("generating", 20, 21),
        ("loading weights", 21, 22),
        ("generating", 22, 23),
    ]


@given(
    st.lists(
        st.tuples(st.sampled_from([timeline.GENERATING, timeline.LOADING]), st.integers(0, 30), st.integers(1, 9)),
        min_size=1,
    )
)
def test_a_lane_covers_the_run_once(tmp_path_factory, busy):
    of_trainer = [[timeline.TRAINER, timeline.WAITING, 5, 12], [timeline.TRAINER, timeline.SAVING, 12, 25]]
    of_replica = [["r0", activity, began, began + length] for activity, began, length in busy]
    lane = named_lanes(tmp_path_factory.mktemp("run"), *of_trainer, *of_replica)["r0"]
    assert (lane[0][1], lane[-1][2]) == (5, 25)
    assert all(earlier[2] == later[1] and earlier[0] != later[0] for earlier, later in itertools.pairwise(lane))
    seconds = {second for _, began, length in busy for second in range(began, began + length) if 5 <= second < 25}
    assert sum(ended - began for activity, began, ended in lane if not activity.startswith("idle")) == len(seconds)
