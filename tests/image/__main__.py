"""`make test-image`: carries out the Dockerfile in a clean Debian root, and runs `checks.py` there as the image's user.

It needs no container engine, and only the standard library.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.image.dockerfile import Build, base_of, copy_context, read_steps
from tests.image.root import Root

CHECKOUT = Path(__file__).resolve().parents[2]
GB = 10**9
_ROOM = 18 * GB  # pip holds the wheels until it has unpacked them all.
_DRIVER_FOLDER = "/usr/local/nvidia/lib64"
_TEST_PACKAGES = ["hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make test-image ARGS=", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("/var/tmp"), help="where the root is made, and deleted")
    parser.add_argument("--minutes", type=float, default=60, help="the time after which it gives up")
    options = parser.parse_args()
    require_machine(options.folder)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    started = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="baton-image-", dir=options.folder.resolve()) as scratch:
            root = Root(Path(scratch), 60 * options.minutes)
            # Both are copied now, so that the checkout may change during the run.
            context = Path(scratch, "context")
            copy_context(CHECKOUT, context)
            tests = Path(scratch, "tests")
            shutil.copytree(CHECKOUT / "tests", tests, ignore=shutil.ignore_patterns("__pycache__"))
            entrypoint = build(root, context)
            build_minutes = (time.monotonic() - started) / 60
            size = root.size()
            check(root, entrypoint, context, tests)
    except subprocess.TimeoutExpired:
        sys.exit(f"the last step above was not done after {options.minutes:g} minutes in all; raise --minutes")
    except subprocess.CalledProcessError as error:
        sys.exit(f"the last step above failed with status {error.returncode}")
    except KeyboardInterrupt:
        sys.exit("stopped")
    minutes = (time.monotonic() - started) / 60
    announce(f"passed in {minutes:.0f} minutes; the image took {build_minutes:.0f} of them, and {size / GB:.1f} GB")


def require_machine(folder: Path) -> None:
    if os.geteuid():
        sys.exit("debootstrap and chroot need root: run `sudo make test-image`")
    for program, package in {"debootstrap": "debootstrap", "ip": "iproute2", "unshare": "util-linux"}.items():
        if not shutil.which(program):
            sys.exit(f"{program} is missing; install the package {package}")
    if not folder.is_dir() or shutil.disk_usage(folder).free < _ROOM:
        sys.exit(f"{folder} is not a folder with {_ROOM // GB} GB free; name another with --folder")


def build(root: Root, context: Path) -> list[str]:
    """Returns the image's entry point."""
    steps = read_steps((context / "deploy/Dockerfile").read_text())
    announce("debootstrap")
    root.bootstrap(*base_of(steps))
    image = Build(root, context)
    for step in steps:
        announce(f"{step.instruction} {step.text}")
        image.carry_out(step)
    return image.entrypoint


def check(root: Root, entrypoint: list[str], context: Path, tests: Path) -> None:
    """The tests and pytest go into the user's home, so Baton and its dependencies are those of the image."""
    announce("the entry point")
    root.run([*entrypoint, "--help"])

    announce("pytest and the tests")
    pip = ["pip", "install", "--quiet", "--no-cache-dir", "--constraint=/source/requirements/constraints.txt"]
    root.run([*pip, "--target=checks", *_TEST_PACKAGES], mounts={"/source": context}, online=True)
    shutil.copytree(tests, root.file("checks/tests"))
    shutil.copy(context / "pyproject.toml", root.file("checks"))

    announce("the simulated card's driver, where GKE mounts a real one")
    variables = {"PYTHONPATH": f"{root.workdir}/checks", "MAX_JOBS": "1"}
    root.file(_DRIVER_FOLDER).mkdir(parents=True)
    root.file(_DRIVER_FOLDER).chmod(0o777)
    script = f"from tests.support.simulated_card.runtime import write_driver; write_driver({_DRIVER_FOLDER!r})"
    root.run(["python", "-c", script], variables)

    announce("the checks, with no network")
    root.run(["python", "-m", "pytest", "--verbose", "--disable-warnings", "checks/tests/image/checks.py"], variables)


def announce(text: str) -> None:
    print(f"==> {text}", flush=True)


if __name__ == "__main__":
    main()
