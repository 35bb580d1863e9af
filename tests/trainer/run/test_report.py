import dataclasses
import math
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import Span
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.rollouts import excerpts
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.records import Records
from baton_trainer.run.report import charts
from baton_trainer.run.report.page import render, render_comparison
from baton_trainer.types import Group, Score, Segment, Trajectory
from tests.support.groups import TASK
from tests.support.models import tiny_tokenizer
from tests.support.programs import browser_page
from tests.support.services import BATON

HOSTILE = '</p><script>document.title = "owned"</script><img src="x">{{ 7 * 7 }}'


def sample_of(text, cuts):
    tokenizer = tiny_tokenizer()
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    edges = [0, *cuts, len(token_ids)]
    spans = [Span(edges[at], edges[at + 1], 100 + at, None, HOSTILE, False) for at in range(len(cuts) + 1)]
    trajectory = Trajectory([Segment(tokenizer.encode(HOSTILE), token_ids, [], spans)], None, Score(1, {HOSTILE: 2}))
    group = Group(dataclasses.replace(TASK, ground_truth=HOSTILE), [trajectory])
    formatter = SimpleNamespace(encoder=SimpleNamespace(tokenizer=tokenizer), decode=tokenizer.decode)
    return excerpts.samples([group], {id(group.scored[0]): 0.5}, 1, {"": formatter}, lambda version: version - 100)


def test_a_character_that_two_versions_share_goes_to_the_second():
    [sample] = sample_of("x€y", [2])
    assert [(piece["step"], piece["text"]) for piece in sample["pieces"]] == [(0, "x"), (1, "€y")]


@pytest.mark.slow
def test_the_report_is_one_file_in_which_text_stays_text(tmp_path):
    records = Records(tmp_path)
    for step in range(1, 31):
        row = {"reward/mean": math.nan if step == 2 else step / 30, f"reward/{HOSTILE}/mean": 0, "staleness/max": 1}
        records.append("metrics", {"step": step, **row, "time/train": 3.0, "time/update": 1.0})
        records.append("samples", {"step": step, "samples": sample_of(f"one {HOSTILE}", [4])})
    records.append("validation", {"step": 0, "reward/mean": 0.25, "pass@1": 0.0})
    subprocess.run([*BATON, "report", tmp_path], check=True, timeout=120)
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator(".charts h2").all_inner_texts() == [
            "Reward",
            "Validation",
            "Staleness, in steps",
            "Seconds a step",
        ]
        assert "training: 90.0 s, 75%" in page.inner_text("#time")
        marks = page.locator("article").first.locator("mark")
        assert marks.all_inner_texts() == ["one ", HOSTILE]
        assert len(set(marks.evaluate_all("marks => marks.map(each => getComputedStyle(each).backgroundColor)"))) == 2
        assert page.locator("script, img").count() == 0
        assert (page.errors, page.requested) == ([], [page.url])


@pytest.mark.parametrize("text", ["", "{\n", "[1]\n"])
def test_a_folder_that_is_no_run_is_named(tmp_path, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(ValueError, match="has no steps"):
        render(tmp_path)


def test_single_responses_of_format_1_still_show(tmp_path):
    pieces = [{"version": 5, "step": 0, "replica": "r0", "text": "four"}]
    Records(tmp_path).append("metrics", {"step": 1, "reward/mean": 1})
    Records(tmp_path).append("samples", {"step": 1, "samples": [{"prompt": "2+2", "reward": 1, "pieces": pieces}] * 2})
    assert render(tmp_path).count(">four</mark>") == 2


def test_a_comparison_has_a_line_for_each_run_and_the_settings_that_differ(tmp_path):
    runs = [tmp_path / "a/run", tmp_path / "b/run"]
    for number, run in enumerate(runs, 1):
        notes = {"step": 1, "config": {"seed": 0, "optimizer": {"learning_rate": number}, "model": HOSTILE * number}}
        with Checkpoint.writing(RunCheckpoints(run).folder(1), BackendSpec("m"), notes):
            Records(run).append("metrics", {"step": 1, "reward/mean": number / 4})
    page = render_comparison(runs)
    assert "<th>Last reward</th><td>0.25</td><td>0.5</td>" in page
    assert "<th>optimizer.learning_rate</th><td>1</td><td>2</td>" in page
    assert (page.count("<polyline"), "seed" in page, "<script" in page) == (2, False, False)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32) | st.none(), min_size=1), st.integers(1, 100)
)
def test_every_point_lies_inside_its_chart(values, repeats):
    chart = charts.line_chart("", [{"step": step, "x": value} for step, value in enumerate(values * repeats)], ["x"])
    points = chart.lines["x"] if chart else []
    assert bool(points) == any(value is not None for value in values)
    assert len(points) <= 1000
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)
