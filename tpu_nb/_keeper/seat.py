"""One host of a job, on the machine that it has to itself."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import TypedDict

from tpu_nb._keeper import chips, pythons, volumes
from tpu_nb._keeper.keeper import kill_hosts, start_host
from tpu_nb._keeper.store import JobFolder, Record
from tpu_nb._protocol import contract, environ
from tpu_nb._worker.processes import descendants
from tpu_nb.errors import TpuError

SETUP_FILE = "setup.json"
KEEPER_FILE = "keeper.zip"
_PR_SET_CHILD_SUBREAPER = 36


class Setup(TypedDict):
    python: str  # the path of one that the machine has or, such as "3.12", the version to bring
    buckets: list[tuple[str, str, str, bool]]  # the arguments of `volumes.mount`
    claim: str  # what others are told of who has the machine


class State(TypedDict):
    waiting: str  # for what, until it can start
    lost: str  # why it never can again
    code: int | None


class Seat:
    def __init__(self, folder: JobFolder, record: Record, hub: int = -1) -> None:
        self._folder, self._record, self._hub = folder, record, hub
        self._setup: Setup = json.loads((folder.path / SETUP_FILE).read_bytes())
        self.addresses = (environ.LOOPBACK, environ.LOOPBACK)  # its own and host 0's, between the machines
        self._waiting, self._lost = "Preparing", ""
        self._preparing = threading.Thread(target=self._prepare, daemon=True)
        self._claim: socket.socket | None = None
        self._host: subprocess.Popen[bytes] | None = None
        self._mounted: set[int] = set()  # gcsfuse's processes, which serve all attempts
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that no daemon gets away by outliving its parent
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        signal.signal(signal.SIGTERM, self._note_shutdown)

    def state(self) -> State:
        code = self._host.poll() if self._host else None
        if self._host and code is None:
            self._reap_orphans()
        return {"waiting": self._waiting, "lost": self._lost, "code": code}

    def prepare(self) -> None:
        if not self._preparing.ident:
            self._preparing.start()

    def start(self, attempt: int) -> None:
        own, hub = self.addresses
        worker = [self._python, self._folder.path / contract.WORKER_FILE]
        variables = {environ.ADDRESS_VARIABLE: own, environ.HUB_VARIABLE: hub}
        if self._record["num_slices"] > 1 and os.environ.get("JAX_PLATFORMS", "").startswith("tpu"):
            variables |= {name: os.environ.get(name, it) for name, it in self._multislice(hub).items()}
        host = self._record.get("host", 0)
        self._host = start_host(self._folder, self._record, host, attempt, worker, self._hub, **variables)

    def terminate(self) -> None:
        if self._host:
            self._host.terminate()

    def end(self) -> None:
        self._kill(sparing=self._mounted)
        self._host = None
        shutil.rmtree(self._folder.scratch, ignore_errors=True)

    def close(self) -> None:
        for _, _, place, _ in self._setup["buckets"] if self._claim else ():
            volumes.unmount(place)
        self._kill(sparing=set())
        if self._claim:
            self._claim.shutdown(socket.SHUT_RDWR)
            self._claim.close()

    def _multislice(self, hub: str) -> dict[str, str]:
        """These win over the VM's metadata, so they also join slices that were made apart."""
        record = self._record
        return {
            "MEGASCALE_NUM_SLICES": str(record["num_slices"]),
            "MEGASCALE_SLICE_ID": str(record.get("host", 0) * record["num_slices"] // record["hosts"]),
            "MEGASCALE_COORDINATOR_ADDRESS": f"{hub}:{contract.MEGASCALE_PORT}",
            "MEGASCALE_PORT": str(contract.MEGASCALE_PORT),
        }

    def _prepare(self) -> None:
        def say(words: str) -> None:
            self._waiting = words

        try:
            while not (claim := chips.claim(self._setup["claim"])):
                say(f"Waiting, because it is held by {chips.claimant() or 'another job'}")
                time.sleep(0.25)
            self._claim = claim
            while chips.count() and (obstacle := chips.obstacle()):
                say(f"Waiting, because {obstacle}")
                time.sleep(1)
            python = self._setup["python"]
            self._python = Path(python) if os.path.isabs(python) else pythons.bring(python, say)
            for bucket, inside, place, read_only in self._setup["buckets"]:
                say(f"Mounting gs://{bucket}")
                volumes.mount(bucket, inside, place, read_only)
            self._mounted = set(descendants())
        except TpuError as error:
            self._lost = str(error)
        except Exception as error:
            self._lost = f"it could not be prepared: {error}"
        else:
            say("")

    def _note_shutdown(self, *signal: object) -> None:
        self._lost = "its machine is shutting down, as in a preemption, maintenance or a reboot"

    def _kill(self, sparing: set[int]) -> None:
        kill_hosts([self._host] if self._host else [], self._record["uid"])
        deadline = time.monotonic() + 10
        while (left := set(descendants()) - sparing) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)
            time.sleep(0.01)

    def _reap_orphans(self) -> None:
        assert self._host
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != self._host.pid:
            os.waitpid(ended.si_pid, 0)
