"""Takes the place of `docker run`: it reads the options as Docker documents them, and has bubblewrap do the same.

It shows that Baton's side works with such a program. It cannot show what a real engine does.
"""

import argparse
import csv
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("rm", "interactive", "no-healthcheck", "read-only"):
    parser.add_argument(f"--{flag}", action="store_true")
for option in [
    "init",
    "log-driver",
    "network",
    "cap-drop",
    "security-opt",
    "user",
    "pids-limit",
    "memory",
    "memory-swap",
    "workdir",
]:
    parser.add_argument(f"--{option}", required=True)
for option in ("tmpfs", "mount", "env"):
    parser.add_argument(f"--{option}", action="append", default=[])
parser.add_argument("--runtime")
parser.add_argument("--entrypoint", required=True)
parser.add_argument("image")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
assert sys.argv[1] == "run"
given = parser.parse_args(sys.argv[2:])
with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
    print(json.dumps(vars(given)), file=log)
if given.image == "missing":
    sys.exit("docker: Unable to find image 'missing:latest' locally")

user = given.user.partition(":")[0]
words = ["bwrap", "--unshare-user", "--unshare-pid", "--as-pid-1", "--uid", user, "--gid", user, "--clearenv"]
words += ["--unshare-net"] * (given.network == "none")
words += ["--proc", "/proc", "--dev", "/dev", "--setenv", "PATH", f"{sys.base_prefix}/bin:/usr/bin:/bin"]
for folder in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):  # These stand for the image.
    words += ["--ro-bind-try", folder, folder]
for tmpfs in given.tmpfs:
    folder, _, options = tmpfs.partition(":")
    size = dict(option.partition("=")[::2] for option in options.split(","))["size"]
    words += ["--size", str(int(size.removesuffix("m")) << 20), "--tmpfs", folder]
for fields in csv.reader(given.mount):
    mount = dict(field.partition("=")[::2] for field in fields)
    if mount["type"] == "tmpfs":
        words += ["--tmpfs", mount["target"]]
    else:
        words += ["--ro-bind" if "readonly" in mount else "--bind", mount["source"], mount["target"]]
for variable in given.env:
    words += ["--setenv", *variable.split("=", 1)]
words += ["--remount-ro", "/"] * given.read_only
os.execvp("bwrap", [*words, "--chdir", given.workdir, given.entrypoint, *given.arguments])
