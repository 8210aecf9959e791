"""Ending everything that a process started."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_marked(variable: str, value: str) -> bool:
    """Kills the processes that inherited this environment variable, and says whether there were any.

    That reaches daemons, which have left the process group. It finds nothing on a system without /proc.
    """
    mark = f"{variable}={value}\0".encode()
    found = False
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in environment.read_bytes():
                os.kill(int(environment.parent.name), signal.SIGKILL)
                found = True
    return found


def descendants() -> list[int]:
    """Of this process. It finds none on a system without /proc."""
    children: dict[int, list[int]] = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(status.read_bytes().rpartition(b")")[2].split()[1]), []).append(
                int(status.parent.name)
            )
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def is_frozen(pid: int) -> bool:
    """By SIGSTOP or a debugger."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    return False


def describe_exit(code: int) -> str:
    """A subprocess's return code as a clause."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"
