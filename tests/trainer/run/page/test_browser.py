"""The run page in Chromium."""

import subprocess

import pytest
from playwright.sync_api import expect

from baton_trainer.run.archive.files import StepFiles
from baton_trainer.run.records import Records
from tests.support.programs import browser_page
from tests.support.run_page import made_up_run, made_up_step, viewing
from tests.support.runs import REWARD, Launch, write_config
from tests.support.services import BATON

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)><a href='//x'>{{ 7 * 7 }} %{y} $x$ &amp;"
PLANTED = REWARD.replace(
    "    letters =",
    """    if case["ground_truth"] == "271" and not globals().setdefault("seen", []):
        seen.append(True)
        return -9.0
    letters =""",
)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with browser_page() as page:
        yield page


@pytest.fixture
def page(browser):
    browser.goto("about:blank")
    browser.requested.clear()
    browser.errors.clear()
    yield browser
    assert browser.errors == []


def report_of(*run_dirs):
    output = run_dirs[0].parent / "page.html"
    subprocess.run([*BATON, "report", *run_dirs, "--output", output], check=True, timeout=120)
    return output.as_uri()


def chart(page, title):
    section = page.locator("#charts section").filter(has=page.get_by_text(title, exact=True))
    section.scroll_into_view_if_needed()
    expect(section.locator(".scatterlayer .trace").first).to_be_attached()
    return section


def point_at(page, section, step):
    """Moves the mouse to a step of a chart."""
    box = section.locator(".nsewdrag").bounding_box()
    first, last = section.locator(".chart").evaluate("plot => plot.layout.xaxis.range")
    position = (box["x"] + box["width"] * (step - first) / (last - first), box["y"] + box["height"] / 2)
    page.mouse.move(*position, steps=3)
    return position


def test_a_planted_outlier_in_200_steps_is_found_from_the_page_alone(page, llama, tmp_path):
    data = {"train": "train.jsonl", "shuffle": False}
    config = write_config(tmp_path, llama, rows=400, reward=PLANTED, data=data, batch={"prompts": 2, "group_size": 2})
    with Launch("train", config, "max_staleness=0", "optimizer.learning_rate=1e-5") as run:
        run.finish()
    assert f"baton view {run.run_dir}" in run.log
    assert "the live page: http://127.0.0.1:" in run.log
    [planted] = [row for row in StepFiles(run.run_dir / "rollouts").rows(136) if row["reward"] == -9]

    with viewing(run.run_dir) as url:
        for address in (url, report_of(run.run_dir)):
            page.goto(address)
            expect(page.locator("#summary tr").first).to_have_text("steps200")
            page.locator("#summary tr", has_text="lowest single reward").get_by_text("step 136").click()
            group = page.locator(".group[open]", has_text="reward -9")
            expect(group.locator(".question").first).to_have_text("task 271")
            worst = group.locator(".sample", has_text="worst: reward -9")
            shown = "".join(turn["text"] for turn in planted["turns"])
            assert worst.locator(".response").text_content() == page.evaluate("visible", shown)

            page.fill("#words", "TASK 271")
            page.press("#words", "Enter")
            expect(page.locator("#found")).to_contain_text("Found in 2 samples")
            page.locator("#hits tr", has_text="reward -9").locator("a").click()
            expect(page.locator(".sample.chosen")).to_contain_text("reward -9")

            page.locator("#time").scroll_into_view_if_needed()
            expect(page.locator("#window")).to_contain_text("steps 132 to 139")
            expect(page.locator("#shares tr", has_text="the trainer")).to_contain_text("training")
            expect(page.locator("#shares tr", has_text="r0")).to_contain_text("idle: no more may be sampled")
            expect(page.locator("#lanes .barlayer .point").first).to_be_attached()
    assert all(request.startswith((url, "file:", "data:")) for request in page.requested)


def test_a_chart_shows_values_zooms_opens_a_step_and_follows_the_run(page, tmp_path):
    run_dir = made_up_run(tmp_path / "run")
    with viewing(run_dir) as url:
        page.goto(url)
        expect(page.locator("#summary")).to_contain_text("steps0")
        for step in range(1, 21):
            rewards = [[3, 3], [2, 4, 0, 1], [1, None], [5, 1000 * step + 3]]
            made_up_step(run_dir, step, rewards, metrics={"reward/mean": 1000 * step + 3, "reward/same/mean": 0})
        expect(page.locator("#summary")).to_contain_text("steps20")

        reward = chart(page, "Reward")
        position = point_at(page, reward, 7)
        expect(reward.locator(".hoverlayer")).to_contain_text("step 7")
        expect(reward.locator(".hoverlayer")).to_contain_text("7,003")
        assert (
            reward.locator(".js-line").evaluate_all("lines => new Set(lines.map(l => l.style.strokeDasharray)).size")
            == 2
        )
        page.mouse.click(*position)
        expect(page.locator("#groups")).to_contain_text("Step 7. Groups: 4.")
        assert page.locator(".group > summary > b").all_inner_texts() == [
            "best: mean 3,504, 5 to 7,003",
            "worst: mean 1.75, 0 to 4",
            "mean 3, 3 to 3",
            "mean 1, 1 to 1",
        ]
        samples = page.locator(".group").nth(1).locator(".sample")
        expect(samples.locator("b")).to_have_text(["best: reward 4", "worst: reward 0", "reward 2", "reward 1"])
        assert all(sample.bounding_box()["x"] + sample.bounding_box()["width"] < 1120 for sample in samples.all())

        reward.scroll_into_view_if_needed()
        point_at(page, reward, 5)
        page.mouse.down()
        point_at(page, reward, 10)
        page.mouse.up()
        made_up_step(run_dir, 21, [[1]])
        expect(page.locator("#summary")).to_contain_text("steps21")
        page.wait_for_function("plot => plot.data[0].x.length === 21", arg=reward.locator(".chart").element_handle())
        assert reward.locator(".chart").evaluate("plot => plot.layout.xaxis.range") == pytest.approx([5, 10], abs=0.2)
    expect(page.locator("#notice")).to_contain_text("No news from baton view since")


def test_text_stays_text_everywhere(page, tmp_path):
    runs = [made_up_run(tmp_path / name, model=HOSTILE * len(name)) for name in ("<img src=x>", "<b>run")]
    texts = dict.fromkeys(("question", "prompt", "ground_truth", "failure", "dataset", "role", "dropped"), HOSTILE)
    texts |= {"stop_reason": HOSTILE, "reward_parts": [(HOSTILE, 1)]}
    for run_dir in runs:
        made_up_step(run_dir, 1, [[0, 1]], HOSTILE, {f"reward/{HOSTILE}/mean": 1}, **texts)
        made_up_step(run_dir, 2, [[0, 1]], "שלום \u202e42\x1b", {f"reward/{HOSTILE}/mean": 1})
        intervals = [["the trainer", "training", 0, 2], [HOSTILE, "generating", 0, 1]]
        Records(run_dir).append("timeline", {"step": 1, "intervals": intervals})
    with viewing(*runs) as url:
        for address in (url, report_of(*runs)):
            page.goto(f"{address}#step=1")
            assert page.title() == "<img src=x> and <b>run · Baton"
            for part in (".question", ".failure", ".response"):
                expect(page.locator(part).first).to_have_text(HOSTILE)
            reward = chart(page, "Reward")
            assert f"<b>run: reward/{HOSTILE}/mean" in reward.locator(".legendtext").all_text_contents()
            point_at(page, reward, 1.05)
            expect(reward.locator(".hoverlayer")).to_contain_text(HOSTILE)
            page.fill("#words", "<img")
            page.press("#words", "Enter")
            expect(page.locator("#hits tr").first).to_contain_text(HOSTILE)
            page.locator("#time").scroll_into_view_if_needed()
            expect(page.locator("#lanes .ytick").last).to_have_text(HOSTILE)
            assert page.locator("img, a[href*='//x'], svg a:not(.modebar-btn)").count() == 0

            page.click("#later")
            response = page.locator(".response").first
            expect(response).to_have_text("שלום ⟨U+202E⟩42⟨U+001B⟩")
            assert response.evaluate("text => getComputedStyle(text).direction") == "rtl"


def test_runs_are_overlaid_with_their_losses_and_the_settings_that_differ(page, tmp_path):
    first = made_up_run(tmp_path / "a/run", seed=0, optimizer={"learning_rate": 1}, reward={"arguments": {"bonus": 2}})
    second = made_up_run(tmp_path / "b/run", seed=0, optimizer={"learning_rate": 2})
    for loss, run_dir in enumerate((first, second), 1):
        for step in (1, 2):
            Records(run_dir).append("metrics", {"step": step, "loss": loss / step})
    page.goto(report_of(first, second))
    expect(page.locator("#summary tr", has_text="loss, first and last").locator("td")).to_have_text(
        ["1 → 0.5", "2 → 1"]
    )
    expect(page.locator("#summary tr", has_text="optimizer.learning_rate").locator("td")).to_have_text(["1", "2"])
    expect(page.locator("#summary tr", has_text="reward.arguments.bonus").locator("td")).to_have_text(["2", "not set"])
    expect(page.locator("#summary")).not_to_contain_text("seed")
    expect(chart(page, "Loss").locator(".scatterlayer .trace")).to_have_count(2)
    assert page.requested == [page.url]
