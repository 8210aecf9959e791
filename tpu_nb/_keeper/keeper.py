"""The process that runs one job: it waits its turn, starts the hosts, restarts them and records their end."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Protocol

from tpu_nb._keeper.store import JobFolder, Record, Store, in_the_way, workload_of
from tpu_nb._protocol import contract, environ, wire
from tpu_nb._worker.processes import describe_exit, kill_group, kill_marked

MARK_VARIABLE = "TPU_NB_LOCAL_JOB"
POLL = 0.05
_LEAVE_PATIENCE = 8.0
_SAME_MOMENT = 0.3


class Crew(Protocol):
    """A job's hosts, wherever they run."""

    def prepare(self) -> str:
        """What they still wait for before a first start. The first call sets that going."""

    def lost(self) -> dict[int, str]:
        """Hosts that can never run again, each with a clause that says why."""

    def start(self, attempt: int) -> None: ...

    def codes(self) -> list[int | None]:
        """How each has exited. It is empty between attempts."""

    def terminate(self) -> None: ...

    def end(self) -> None:
        """Kills what is left of the attempt."""

    def close(self) -> None: ...


class _Cancelled(Exception):
    pass


class _Lost(Exception):
    pass


class Keeper:
    def __init__(self, folder: JobFolder, crew: Crew) -> None:
        self._folder = folder
        self._store = Store(folder.path.parent)
        self._crew = crew
        self._record = folder.read() or {}
        self._is_cancelled = False

    def run(self) -> None:
        status = "failed"
        try:
            self._await_turn()
            self._prepare()
            status = self._run_attempts()
        except _Cancelled:
            status = "cancelled"
            self._await_exits(_LEAVE_PATIENCE if self._folder.leaving.exists() else 0)
        except _Lost:
            self._note_lost(self._crew.lost())
            if workload_of(self._record).checkpoints:  # a machine that is shutting down may leave them time to save
                self._crew.terminate()
                self._await_exits(self._record["grace"])
        finally:
            self._crew.end()
            self._crew.close()
            with contextlib.suppress(OSError):  # the folder may have been deleted under us
                self._update(status=status, finished=datetime.now(timezone.utc).isoformat())

    def cancel(self) -> None:
        self._is_cancelled = True

    def _sleep(self) -> None:
        time.sleep(POLL)
        with contextlib.suppress(OSError):  # only we know what an emptied record said
            if self._folder.lock.exists() and not self._folder.read():
                self._update()
        orphaned = (kernel := self._record.get("kernel")) and os.getppid() != kernel  # whose end is also the job's
        if orphaned or self._is_cancelled or self._folder.cancelled.exists() or not self._folder.lock.exists():
            raise _Cancelled
        if self._crew.lost():
            raise _Lost

    def _update(self, **changes: object) -> None:
        self._record.update(changes)
        self._folder.write(self._record)

    def _note_lost(self, causes: Mapping[int, str]) -> None:
        self._record["lost"][str(self._record["restarts"])] = {str(host): how for host, how in causes.items()}

    def _await_turn(self) -> None:
        while self._record["status"] == "queued":
            with self._store.locked():
                if not in_the_way(self._record, self._store.records()):
                    self._update(status="pending")
                    return
            for _ in range(5):
                self._sleep()

    def _prepare(self) -> None:
        while waiting := self._crew.prepare():
            if waiting != self._record.get("waiting"):
                self._update(waiting=waiting)
            self._sleep()
        self._record.pop("waiting", None)

    def _run_attempts(self) -> str:
        retries = self._record["retries"]
        while True:
            try:
                self._crew.start(self._record["restarts"])
            except OSError as error:
                self._note_lost({0: f"it could not start: {error.strerror}"})
                return "failed"
            self._update(status="running")
            if (failure := self._first_failure()) is None:
                return self._status_in_outcome()
            first, code = failure
            time.sleep(_SAME_MOMENT if code < 0 else 0)
            if self._crew.lost():
                raise _Lost
            lost = [host for host, it in enumerate(self._crew.codes()) if host == first or (code < 0 and it == code)]
            self._note_lost({host: self._describe(host, code) for host in lost})
            if code != contract.EXIT_RESTART:
                retries -= 1
            if retries < 0:
                return "failed"
            self._update(status="pending", restarts=self._record["restarts"] + 1)
            if workload_of(self._record).checkpoints:
                self._let_hosts_finish()
            self._crew.end()

    def _status_in_outcome(self) -> str:
        """Hosts also exit cleanly from a job that must not be tried again."""
        with contextlib.suppress(OSError), open(self._folder.outcome, "rb") as file:
            return contract.final_status(wire.read_frame(file.readinto)[0])
        return "succeeded"

    def _describe(self, host: int, code: int) -> str:
        if code == contract.EXIT_RESTART:
            return "it was told to terminate"
        if code != contract.EXIT_CRASHED:
            return f"its process {describe_exit(code)}"
        with open(self._folder.log(host), errors="replace") as log:
            causes = [line.strip() for line in log if line.startswith(contract.CRASH_WORDS)]
        return causes[-1] if causes else contract.CRASH_WORDS

    def _let_hosts_finish(self) -> None:
        """As Kubernetes does, since they may be writing a checkpoint."""
        self._crew.terminate()
        deadline = time.monotonic() + self._record["grace"]
        while None in self._crew.codes() and time.monotonic() < deadline:
            self._sleep()

    def _await_exits(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while None in self._crew.codes() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _first_failure(self) -> tuple[int, int] | None:
        while True:
            codes = self._crew.codes()
            for host, code in enumerate(codes):
                if code:
                    return host, code
            if None not in codes:
                return None
            self._sleep()


def start_host(
    folder: JobFolder, record: Record, host: int, attempt: int, worker: Sequence[str | Path], hub: int, **variables: str
) -> subprocess.Popen[bytes]:
    """`worker` is the command but for its last word, and `hub` the socket that host 0 listens on."""
    slice_index, place = divmod(host, record["hosts"] // record["num_slices"])
    variables |= {
        MARK_VARIABLE: record["uid"],
        environ.SLICE_VARIABLE: str(slice_index),
        environ.HOST_IN_SLICE_VARIABLE: str(place),
        environ.ATTEMPT_VARIABLE: str(attempt),
    }
    with open(folder.log(host), "ab") as log:
        return subprocess.Popen(
            [*worker, folder.path],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL if host else hub,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def kill_hosts(hosts: Sequence[subprocess.Popen[bytes]], uid: str) -> None:
    """With all that they started."""
    for host in hosts:
        if host.returncode is None:
            kill_group(host.pid)
            host.wait()
    deadline = time.monotonic() + 10
    while kill_marked(MARK_VARIABLE, uid) and time.monotonic() < deadline:
        time.sleep(0.01)
