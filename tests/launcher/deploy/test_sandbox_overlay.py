"""The compose overlays for sandboxes. No engine runs here, so the test itself applies their seccomp profile."""

import os
import subprocess
import sys

import pytest

from tests.launcher.deploy.test_compose import DEPLOY, resolve
from tests.support.programs import program


@pytest.mark.parametrize(
    ("files", "job"),
    [
        (["compose.yaml", "compose.sandbox.yaml"], "train"),
        (["compose.train.yaml", "compose.train.sandbox.yaml"], "run"),
    ],
)
def test_only_a_service_without_gpus_keys_or_runs_gets_a_changed_profile(files, job):
    services = resolve(files)
    sandboxes = services.pop("sandboxes")
    assert not any(
        "security_opt" in service or "sandboxes" in service.get("networks", ()) for service in services.values()
    )
    assert not sandboxes.keys() & {"privileged", "cap_add", "deploy", "environment", "ipc", "ports"}
    assert {volume["source"] for volume in sandboxes["volumes"]} == {"sandboxes", str(DEPLOY.parent / "examples")}
    assert services[job]["environment"]["BATON_SANDBOX_SOCKET"] == sandboxes["command"][-1]
    assert {"sandboxes", "runs"} <= {volume["source"] for volume in services[job]["volumes"]}


# It becomes what the service is: a user without privileges, under the profile.
UNDER_THE_PROFILE = """
import asyncio, ctypes, json, sys
from baton_trainer.rollouts.rewards.code.scoring import score
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.rollouts.sandboxes.seccomp import _Condition

profile, left_out = json.loads(sys.argv[1]), sys.argv[2]
library = ctypes.CDLL("libseccomp.so.2")
library.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(library.seccomp_init(0x50000 | profile["defaultErrnoRet"]))
for rule in profile["syscalls"]:
    operators = {"SCMP_CMP_LE": 3, "SCMP_CMP_EQ": 4}
    conditions = [_Condition(each["index"], operators[each["op"]], each["value"], 0) for each in rule.get("args", ())]
    for name in set(rule["names"]) - {left_out}:
        number = library.seccomp_syscall_resolve_name(name.encode())
        array = (_Condition * len(conditions))(*conditions)
        assert not library.seccomp_rule_add_array(context, 0x7FFF0000, number, len(conditions), array), name
assert not library.seccomp_load(context)

case = {"content": "```python\\nimport numpy, os, threading\\nthreading.Thread().start()\\nuid = os.getuid()\\n```"}
case |= {"row": {"tests": "assert uid == 1000"}, "ground_truth": None}
print(asyncio.run(score(case, SandboxOpener(), seconds=120))["overall"])
"""


@pytest.mark.parametrize("left_out", ["", "mount", "pivot_root", "umount2", "unshare"])
def test_a_plain_user_gets_a_sandbox_under_the_profile_and_needs_each_call_that_it_adds(left_out):
    command = [sys.executable, "-c", UNDER_THE_PROFILE, (DEPLOY / "sandbox-seccomp.json").read_text(), left_out]
    if os.getuid() == 0:  # A user namespace makes a plain user of root, who can still read this Python.
        command = [program("unshare"), "--user", "--map-user=1234", "--map-group=1234", *command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "SandboxUnavailable" in done.stderr if left_out else done.stdout == "1.0\n", done.stderr
