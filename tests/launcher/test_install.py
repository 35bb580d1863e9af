"""The package works away from its checkout."""

import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.programs import browser_page
from tests.support.run_page import viewing
from tests.support.runs import Launch
from tests.support.services import ROOT


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_learns_the_demo_and_shows_it(origin, tmp_path):
    """Only Baton is installed anew. Its dependencies are those of this environment."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    package = f"baton-rl @ git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*uv, "build", "--wheel", "-o", tmp_path, ROOT], check=True, timeout=300)
        [package] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site, package]
    subprocess.run([*uv, *install], check=True, timeout=300)
    installed = {"PYTHONPATH": str(site)}
    where = [
        sys.executable,
        "-c",
        "import baton_launcher, baton_trainer as t; print(baton_launcher.__file__, t.__file__)",
    ]
    found = subprocess.check_output(where, cwd=tmp_path, env=os.environ | installed, text=True, timeout=120)
    assert all(path.startswith(str(site)) for path in found.split())
    assert (site / "baton_balancer/live.html").exists()

    with Launch("train", "arithmetic", f"run_dir={tmp_path / 'run'}", env=installed, folder=tmp_path) as run:
        first, *_, last = run.finish(seconds=1800).rows("validation")
    assert last["reward/mean"] > first["reward/mean"] + 0.1
    with viewing(run.run_dir, env=installed) as url, browser_page() as page:
        page.goto(f"{url}#step=16")
        expect(page.locator("#charts .scatterlayer .trace").first).to_be_attached(timeout=60_000)
        expect(page.locator("#groups .question").first).to_contain_text(" plus ", timeout=60_000)


@pytest.mark.slow
def test_the_tests_for_a_bare_gpu_import_none_of_the_heavy_packages():
    """These are too large, with all that they need, to be brought as wheels to a machine with no network."""
    absent = ["ray", "vllm", "datasets"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "--collect-only", "--disable-plugin-autoload", "tests/device"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
