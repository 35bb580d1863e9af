"""The line in which a service says where it listens. People read it, and so does the launcher."""

import re

_LINE = re.compile(r"baton \w+ listening: (.*)")

# A launcher looks for these in a replica's log. A number comes before the second.
RESTARTING, BARREN = "restarting the engine", "engines in a row made no token"


def announce(role: str, **listeners: str) -> None:
    places = " ".join(f"{kind}={address}" for kind, address in listeners.items())
    print(f"baton {role} listening: {places}", flush=True)


def parse_announcement(line: str) -> dict[str, str] | None:
    match = _LINE.match(line)
    return dict(place.split("=", 1) for place in match[1].split()) if match else None
