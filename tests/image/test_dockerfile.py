"""What `make test-image` makes of a Dockerfile, without making a root."""

import pytest

from tests.image.dockerfile import Step, base_of, copy_context, read_steps
from tests.support.services import ROOT


def test_every_step_of_the_dockerfile_can_be_carried_out():
    steps = read_steps((ROOT / "deploy/Dockerfile").read_text())
    assert base_of(steps) == ("3.11", "bookworm")
    assert steps[-1] == Step("ENTRYPOINT", {}, '["baton"]')


def test_a_step_goes_on_over_lines_and_comments():
    steps = read_steps("RUN --mount=type=bind,target=/source \\\n  one \\\n  # Why.\n  && two --flag\n\nUSER 1000\n")
    assert steps == [
        Step("RUN", {"mount": "type=bind,target=/source"}, "one   && two --flag"),
        Step("USER", {}, "1000"),
    ]


@pytest.mark.parametrize("line", ["ADD a b", "COPY --from=builder a b", "RUN --network=none true"])
def test_an_unknown_step_is_refused(line):
    with pytest.raises(ValueError, match=line):
        read_steps(line)


def test_a_second_stage_is_refused():
    with pytest.raises(ValueError, match="only stand in for one"):
        base_of(read_steps("FROM python:3.11-slim-bookworm\nFROM python:3.11-slim-bookworm"))


def test_the_context_leaves_out_what_docker_would(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("runs/a", "baton/runs/a", "deploy/.env", "deploy/.env.example", ".venv-test/a"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    (checkout / ".dockerignore").write_text((ROOT / ".dockerignore").read_text())
    context = tmp_path / "context"
    copy_context(checkout, context)
    copied = {str(path.relative_to(context)) for path in context.rglob("*") if path.is_file()}
    assert copied == {".dockerignore", "baton/runs/a", "deploy/.env.example"}
