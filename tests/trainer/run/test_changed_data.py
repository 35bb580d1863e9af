"""A resume on changed data trains each prompt once an epoch, and names the change."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_trainer.data.contents import FOLDER, Contents
from baton_trainer.data.mixture import Cursor
from baton_trainer.types import Task
from tests.support.in_process import Job
from tests.support.runs import write_config

ROWS = [{"prompt": f"row {number}", "response": "yes", "tests": "assert True"} for number in range(8)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def contents_of(rows, template="{prompt}"):
    contents = Contents()
    for number, row in enumerate(rows):
        contents.add(row, Task(number, row, template.format(**row), [], [], None, []))
    return contents


@pytest.fixture
def config(llama, tmp_path):
    path = write_config(tmp_path, llama, method="sft", epochs=1, batch={"prompts": 2}, data={"train": "train.jsonl"})
    write_rows(tmp_path / "train.jsonl", ROWS)
    return path


async def test_a_run_goes_on_over_reordered_and_added_rows(config):
    added = [{"prompt": f"new {number}", "response": "no"} for number in range(3)]
    trained = []
    for rows, steps in ((ROWS, 2), (added + ROWS[::-1], 3), (ROWS + added, "null")):
        write_rows(config.with_name("train.jsonl"), rows)
        job = await Job(None, config, f"steps={steps}").run()
        numbers = [prompt["row"] for step in job.rows("prompts") for prompt in step["trained"]]
        trained += [rows[number]["prompt"] for number in numbers[len(trained) :]]
    assert sorted(trained) == sorted(row["prompt"] for row in ROWS + added)
    assert "the data changed: the rows are in another order; each prompt" in job.log
    assert "step 6/6" in job.log


async def test_a_copied_checkpoint_finds_its_rows_in_its_own_run(config, tmp_path):
    first = await Job(None, config, "steps=1").run()
    write_rows(config.with_name("train.jsonl"), [ROWS[0] | {"tests": "assert False"}, *ROWS[1:]])
    for name in ("second", "third"):
        shutil.copytree(first.run_dir / "checkpoints", tmp_path / name / "checkpoints")
    second = await Job(None, config, "steps=2", f"run_dir={tmp_path / 'second'}").run()
    assert "the data changed: 1 row with other values in 'tests'" in second.log
    shutil.rmtree(first.run_dir / FOLDER)
    with pytest.raises(ValueError, match="says what rows it had, is missing"):
        await Job(None, config, "steps=2", f"run_dir={tmp_path / 'third'}").run()


@pytest.mark.parametrize(
    ("rows", "template", "description", "old_rows"),
    [
        (ROWS, "{prompt}", "", None),
        ([dict(reversed(row.items())) | {"empty": None} for row in ROWS], "{prompt}", "", None),
        (ROWS[::-1], "{prompt}", "the rows are in another order", [7, 6, 5, 4, 3, 2, 1, 0]),
        ([ROWS[2], ROWS[2], ROWS[5]], "{prompt}", "1 row added, 6 rows removed", [2, -1, 5]),
        ([row | {"tests": ""} for row in ROWS], "{prompt}", "8 rows with other values in 'tests'", None),
        (ROWS, "Q: {prompt}", "8 rows shown to the model in another way", None),
    ],
)
def test_a_change_is_named_and_each_row_is_found_again(tmp_path, rows, template, description, old_rows):
    saved = json.loads(json.dumps(contents_of(ROWS).save(tmp_path)))
    change = contents_of(rows, template).change_since(saved, [tmp_path])
    assert change.description.partition(";")[0] == description
    assert (None if change.old_rows is None else change.old_rows.tolist()) == old_rows


def test_rows_with_one_prompt_are_told_apart_by_their_other_cells(tmp_path):
    rows = [{"prompt": "Play.", "level": level} for level in range(3)]
    change = contents_of(rows[::-1]).change_since(contents_of(rows).save(tmp_path), [tmp_path])
    assert change.old_rows.tolist() == [2, 1, 0]


@given(st.data())
def test_no_series_of_changes_repeats_or_skips_a_row(data):
    """Rows 0 to 3 are always there. Others come and go, never to return, and so do seeds."""
    epochs = 3
    rows = [0, 1, 2, 3]
    consumed = Counter()
    state = None
    for resume in range(1, 6):
        earlier = rows
        if data.draw(st.booleans()):
            kept = [row for row in rows if row < 4 or data.draw(st.booleans())]
            rows = data.draw(st.permutations([*kept, 10 * resume, 10 * resume + 1]))
        cursor = Cursor(len(rows), epochs, seed=data.draw(st.integers(0, 1)), shuffle=True)
        if state is not None:
            old_rows = np.array([earlier.index(row) if row in earlier else -1 for row in rows])
            assert cursor.restore(json.loads(state), None if rows == earlier else old_rows)
        left = cursor.left(epochs)
        is_last = resume == 5
        taken = [cursor.take() for _ in range(99 if is_last else data.draw(st.integers(0, 9)))]
        settled = [position for position in taken if position is not None and (is_last or data.draw(st.booleans()))]
        for position in settled:
            cursor.consume(position)
            epoch, index = cursor.locate(position)
            consumed[epoch, rows[index]] += 1
        assert cursor.left(epochs) == left - len(settled)
        state = json.dumps(cursor.state())
    assert cursor.left(epochs) == 0
    assert set(consumed.values()) == {1}
    assert all((epoch, row) in consumed for epoch in range(epochs) for row in range(4))
    assert all((epochs - 1, row) in consumed for row in rows)
