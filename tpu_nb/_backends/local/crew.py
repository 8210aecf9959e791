"""The hosts of a local job: all on this machine, as children of their keeper."""

from __future__ import annotations

import contextlib
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tpu_nb._keeper.keeper import Keeper, kill_hosts, start_host
from tpu_nb._keeper.store import JobFolder
from tpu_nb._protocol import contract


class LocalCrew:
    def __init__(self, folder: JobFolder, hub: int) -> None:
        self._folder, self._hub = folder, hub
        self._record = folder.read() or {}
        self._hosts: list[subprocess.Popen[bytes]] = []

    def prepare(self) -> str:
        return ""

    def lost(self) -> dict[int, str]:
        return {}

    def start(self, attempt: int) -> None:
        folder, worker = self._folder, self._folder.scratch / "worker"
        shutil.unpack_archive(folder.path / contract.WORKER_FILE, worker)  # the hosts share it, and its bytecode
        for host in range(self._record["hosts"]):
            self._hosts.append(start_host(folder, self._record, host, attempt, [sys.executable, worker], self._hub))

    def codes(self) -> list[int | None]:
        return [host.poll() for host in self._hosts]

    def terminate(self) -> None:
        for host in self._hosts:
            host.terminate()

    def end(self) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        kill_hosts(self._hosts, self._record["uid"])
        self._hosts.clear()
        shutil.rmtree(self._folder.scratch, ignore_errors=True)  # as a pod's disk goes with the pod

    def close(self) -> None:
        pass


def main() -> None:
    folder = JobFolder(Path(sys.argv[1]))
    keeper = Keeper(folder, LocalCrew(folder, int(sys.argv[2])))
    signal.signal(signal.SIGTERM, lambda *_: keeper.cancel())
    keeper.run()
