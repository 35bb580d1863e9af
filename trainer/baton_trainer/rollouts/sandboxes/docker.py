"""A sandbox that is a Docker container. It has been tested against a stand-in, and never run on a Docker engine."""

import csv
import io
import os
import shutil

from pydantic import Field

from baton.runtime.access import environment_without_keys
from baton_trainer.config import Arguments
from baton_trainer.rollouts.sandboxes.base import FOLDER, SandboxUnavailable
from baton_trainer.rollouts.sandboxes.kept import SPARE_PROCESSES, USER, VARIABLES, WRITABLE, Channel, KeptSandbox
from baton_trainer.rollouts.sandboxes.views import View, views

_KEEPER_MEGABYTES = 64


class Docker(KeptSandbox):
    """The container ends, and is removed, when its input closes. So it also ends if the run is killed."""

    class Settings(Arguments):
        # It needs `python3`, of 3.8 or later, and `bash`.
        image: str = Field(default="python:3.12-slim", pattern=r"^\w")
        # Another runtime that the engine has, such as gVisor's `runsc`.
        runtime: str | None = None

    async def open_channel(self) -> Channel:
        program = shutil.which("docker")
        if program is None:
            raise SandboxUnavailable("docker was not found; install it, or set sandbox.function to bubblewrap")
        config = self.config
        # A container's memory includes its folders.
        megabytes = config.memory_megabytes + config.disk_megabytes + _KEEPER_MEGABYTES
        words = [program, "run", "--rm", "--interactive", "--init=false", "--log-driver=none", "--no-healthcheck"]
        words += ["--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        words += [f"--user={USER}:{USER}", f"--pids-limit={config.processes + SPARE_PROCESSES}"]
        words += [f"--memory={megabytes}m", f"--memory-swap={megabytes}m", f"--workdir={FOLDER}"]
        if self.settings.runtime:
            words.append(f"--runtime={self.settings.runtime}")
        for folder in WRITABLE:
            words.append(f"--tmpfs={folder}:exec,size={config.disk_megabytes}m,uid={USER},gid={USER}")
        words += map(_mount, views(config.mounts, self.spec.hidden))
        words += [f"--env={name}={value}" for name, value in VARIABLES.items()]
        python, *arguments = self.keeper_command("python3", has_own_user_namespace=False)
        words += [f"--entrypoint={python}", self.settings.image, *arguments]
        return await Channel.to_command(words, env=environment_without_keys())

    def explain(self, errors: str) -> str:
        return f"{errors}. This user must be able to run the image {self.settings.image} with `docker run`"


def _mount(view: View) -> str:
    if view.is_cover and view.source.is_dir():
        fields = ["type=tmpfs", "tmpfs-mode=0555", f"target={view.path}"]
    else:
        source = os.devnull if view.is_cover else view.source
        fields = ["type=bind", "readonly", f"source={source}", f"target={view.path}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(
        fields
    )  # Docker reads this option as CSV, and a path may hold a comma.
    return f"--mount={line.getvalue()}"
