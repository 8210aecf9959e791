"""What a notebook does with a store of jobs. It deals in plain data, so that it can be called over SSH.

A name and a uid together mean that very run.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tpu_nb._keeper.store import ENDED, JobFolder, Record, Store, in_the_way
from tpu_nb._protocol import contract
from tpu_nb._protocol.names import resource_name
from tpu_nb._worker.folders import files_in
from tpu_nb.errors import SliceUnavailable

PIECE = 1 << 20

# Why a job was not added: "taken" with the job that has its name, or "busy" with those that it will not wait for.
Refusal = tuple[str, list[Record]]


class Registry:
    def __init__(self, store: Store) -> None:
        self.store = store

    def add(
        self, record: Record, waits_for: Callable[[Record], bool], launch: Callable[[JobFolder], None]
    ) -> Refusal | None:
        """`launch` fills the job's folder, writes the record and starts its keeper."""
        store, folder = self.store, self.store.folder(record["name"])
        with store.locked():
            if (previous := folder.read()) and previous["status"] not in ENDED:
                return "taken", [previous]
            if blockers := in_the_way(record, store.records()):
                if not all(map(waits_for, blockers)):
                    return "busy", blockers
                record["status"] = "queued"
            try:
                if previous:
                    _halt(folder)
                    store.set_aside(folder, previous["uid"])
                _remove(folder)
                folder.path.mkdir(mode=0o700)
            except OSError as error:
                raise cannot_start(error, store.root) from None
            try:
                launch(folder)
            except BaseException as error:  # such as Ctrl-C, after which nobody would know of the job
                _remove(folder)
                if isinstance(error, OSError):
                    raise cannot_start(error, store.root) from None
                raise
        return None

    def find(self, name: str, uid: str | None = None) -> Record | None:
        record = self.store.folder(name).read()
        return self.store.earlier_folder(uid).read() if uid and (not record or record["uid"] != uid) else record

    def records(self) -> list[Record]:
        return self.store.records()

    def earlier_records(self) -> list[Record]:
        return self.store.earlier_records()

    def await_change(self, name: str, uid: str, status: str, restarts: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while (now := self.find(name, uid)) and time.monotonic() < deadline:
            if (now["status"], now["restarts"]) != (status, restarts):
                return
            time.sleep(0.02)

    def read(self, name: str, uid: str, file: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder(name, uid).path / file).read_bytes() if self.find(name, uid) else None
        return None

    def append(self, name: str, uid: str, file: str, data: bytes) -> None:
        with open(self._folder(name, uid).path / file, "ab") as target:  # so that a reader misses nothing
            target.write(data)

    def read_logs(self, name: str, uid: str, offsets: dict[int, int]) -> tuple[bool, dict[int, bytes]] | None:
        """Whether the job still runs, and about a `PIECE` of each host's whole lines. None if it is gone."""
        if not self.find(name, uid):
            return None
        folder, lines = self._folder(name, uid), {}
        is_kept = folder.is_kept()  # first, so that its last lines are not missed
        for host, offset in offsets.items():
            with contextlib.suppress(FileNotFoundError), open(folder.log(host), "rb") as log:
                log.seek(offset)
                lines[host] = b"".join(raw for raw in log.readlines(PIECE) if raw.endswith(b"\n"))
        return is_kept, lines

    def list_files(self, top: str) -> list[tuple[str, int, int, int]]:
        return [(it.name, it.size, it.mode, it.changed) for it in files_in(Path(top))]

    def read_piece(self, top: str, name: str, offset: int) -> bytes:
        with open(Path(top, name), "rb") as file:
            file.seek(offset)
            return file.read(8 * PIECE)

    def cancel(self, name: str, uid: str, patience: float = 0) -> None:
        folder = self.store.folder(name)
        if _is_there(folder, uid):
            _halt(folder, patience)

    def delete(self, name: str, uid: str) -> None:
        self.cancel(name, uid)
        with self.store.locked():
            if _is_there(folder := self._folder(name, uid), uid):
                _remove(folder)

    def _folder(self, name: str, uid: str) -> JobFolder:
        earlier = self.store.earlier_folder(uid)
        return earlier if earlier.path.is_dir() else self.store.folder(name)


def cannot_start(error: OSError, folder: Path) -> SliceUnavailable:
    cure = "Shorten env=" if error.errno == errno.E2BIG else f"Make room in {folder}, or set $TPU_NB_HOME elsewhere"
    return SliceUnavailable(f"The job could not start: {error.strerror}. {cure}.")


def share_task(folder: JobFolder, holder: str) -> None:
    """A sweep's lanes have one copy between them."""
    (folder.path / contract.TASK_FILE).hardlink_to(folder.path.with_name(resource_name(holder)) / contract.TASK_FILE)


def start_keeper(
    folder: JobFolder, record: Record, command: Sequence[str], env: Mapping[str, str], sockets: Sequence[socket.socket]
) -> None:
    """Its further arguments are the folder and the sockets' descriptors."""
    with open(folder.lock, "wb") as lock, open(folder.log(record.get("host", 0)), "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the keeper inherits it, so the job is never seen without one
        folder.write(record)
        descriptors = [it.fileno() for it in sockets]
        keeper = subprocess.Popen(
            [*command, folder.path, *map(str, descriptors)],
            env=env,
            cwd=folder.path,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[*descriptors, lock.fileno()],
            start_new_session=True,  # out of reach of the signals that Jupyter and sshd send to a group
        )
    threading.Thread(target=keeper.wait, name="tpu_nb reaper", daemon=True).start()


def _is_there(folder: JobFolder, uid: str) -> bool:
    """A job whose record has been damaged still has processes to end."""
    record = folder.read()
    return record is None or record["uid"] == uid


def _halt(folder: JobFolder, patience: float = 0) -> None:
    if folder.is_kept():
        if patience:
            folder.leaving.touch()
        if (folder.read() or {}).get("status") not in ENDED:
            folder.cancelled.touch()
        deadline = time.monotonic() + 60
        while folder.is_kept() and time.monotonic() < deadline:
            time.sleep(0.01)


def _remove(folder: JobFolder) -> None:
    _halt(folder)
    shutil.rmtree(folder.path, ignore_errors=True)
