"""How this machine reaches Debian's packages and Python's, so that a clean root can reach them in the same way."""

import ast
import os
import ssl
import subprocess
import sys
from pathlib import Path

_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
# Not find-links, constraints or further indexes: those would change what is installed.
_PIP_OPTIONS = ("index-url", "trusted-host", "proxy", "timeout", "default-timeout")
_APT_OPTIONS = ("Acquire::http::Proxy", "Acquire::https::Proxy", "Acquire::Check-Valid-Until", "Acquire::Check-Date")
_SETTINGS = "/run/machine"


def debian_mirror(release: str) -> list[str]:
    """Returns the mirror that apt has for the release, if any. Without one, debootstrap takes its own."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Release: {release}"]
    return [uri for uri in _output(query).split() if uri.startswith("http")][:1]


def download_settings(folder: Path) -> tuple[dict[str, str], dict[str, Path]]:
    """Returns the variables and the mounts for a step that downloads. It writes their files into `folder`."""
    pip = _pip_options()
    variables = {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}
    for option in _PIP_OPTIONS:
        if option in pip:
            variables["PIP_" + option.upper().replace("-", "_")] = pip[option]

    folder.mkdir()
    apt = _output(["apt-config", "dump", *_APT_OPTIONS])
    authorities = pip.get("cert") or ssl.get_default_verify_paths().cafile
    if authorities:
        (folder / "authorities.pem").write_bytes(Path(authorities).read_bytes())
        variables["PIP_CERT"] = f"{_SETTINGS}/authorities.pem"
        apt += f'Acquire::https::CaInfo "{_SETTINGS}/authorities.pem";\n'
    (folder / "apt.conf").write_text(apt)
    variables["APT_CONFIG"] = f"{_SETTINGS}/apt.conf"
    return variables, {_SETTINGS: folder}


def _pip_options() -> dict[str, str]:
    """Returns what `pip install` would use: a variable overrides the `install` section, and that the `global` one."""
    lines = _output([sys.executable, "-m", "pip", "config", "list"]).splitlines()
    options = {}
    for section in ("global.", "install.", ":env:."):
        for line in lines:
            if line.startswith(section):
                name, _, value = line.removeprefix(section).partition("=")
                options[name] = ast.literal_eval(value)
    return options


def _output(command: list[str]) -> str:
    """Returns nothing on a machine that lacks the program."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        return ""
