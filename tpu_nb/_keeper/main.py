"""The entry point of what is sent to a machine."""

from __future__ import annotations

import socket
import sys
from pathlib import Path

from tpu_nb._keeper import follower
from tpu_nb._keeper.crew import MachineCrew
from tpu_nb._keeper.keeper import Keeper
from tpu_nb._keeper.store import JobFolder


def main() -> None:
    role, path, *descriptors = sys.argv[1:]
    folder, sockets = JobFolder(Path(path)), [socket.socket(fileno=int(it)) for it in descriptors]
    if role == "lead":
        Keeper(folder, MachineCrew(folder, *sockets)).run()
    else:
        follower.follow(folder, *sockets)
