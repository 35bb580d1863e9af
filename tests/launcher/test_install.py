"""The package works away from its checkout, and the deployment files say what the commands take."""

import shlex
import subprocess
import sys
import zipfile

import pytest
import typer
import yaml

from baton_launcher.cli import app
from tests.support.services import ROOT


@pytest.mark.slow
def test_the_wheel_holds_the_demo_and_can_plan_it(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT], check=True, timeout=300
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = "import baton_launcher.cli as cli, os; assert cli.__file__.startswith(os.getcwd()); cli.main()"
    command = [sys.executable, "-c", script, "train", "arithmetic", "--dry-run"]
    assert "train: 76 prompts" in subprocess.check_output(command, cwd=tmp_path / "site", text=True, timeout=600)


def test_each_compose_command_parses():
    commands = typer.main.get_command(app).commands
    for service in yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values():
        name, *arguments = shlex.split(service["command"])
        assert commands[name].make_context(name, arguments).params
