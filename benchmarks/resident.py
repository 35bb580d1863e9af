"""A process's resident memory in bytes, as Linux counts it."""

import re
from pathlib import Path


def peak_bytes(pid: int | str = "self") -> int:
    """Not `ru_maxrss`, which starts at the peak of the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
