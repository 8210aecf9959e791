"""Records of jobs: a folder for each, private to the user."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_nb._protocol import workloads
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import TpuError

FORMAT = 1
ENDED = ("succeeded", "failed", "cancelled")
OUTCOME_FILE = "outcome"

Record = dict[str, Any]


def home() -> Path:
    return Path(os.environ.get("TPU_NB_HOME", "").strip() or "~/.tpu_nb").expanduser().resolve()


def machine_home() -> Path:
    """For all that belongs to jobs on this machine's own chips or over SSH."""
    return home() / "machine"


class JobFolder:
    """The job's creator writes `record.json` once, and from then on only its keeper writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = path / "keeper.lock"  # locked for as long as the keeper lives
        self.cancelled = path / "cancelled"
        self.leaving = path / "leaving"  # the hosts have been asked to end, and get a moment for it
        self.outcome = path / OUTCOME_FILE
        self.scratch = path / "hosts"

    def log(self, host: int) -> Path:
        return self.path / f"host-{host}.log"

    def fill(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self.path / name).touch(0o600)
            (self.path / name).write_bytes(content)

    def read(self) -> Record | None:
        kept = self.is_kept()  # first, because a keeper writes its last status and then lets go
        try:
            record: Record = json.loads((self.path / "record.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        if self.cancelled.exists():
            record["status"] = "cancelled"
        elif not kept and record["status"] not in ENDED:
            record["status"] = "failed"
            cause = "the job's processes were killed, or the machine restarted"
            record["lost"][str(record["restarts"])] = {"0": cause}
        return record

    def write(self, record: Record) -> None:
        partial = self.path / "record.partial"
        partial.write_text(json.dumps(record))
        partial.replace(self.path / "record.json")

    def is_kept(self) -> bool:
        try:
            with open(self.lock, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._earlier = root / ".earlier"

    def folder(self, name: str) -> JobFolder:
        return JobFolder(self.root / resource_name(name))

    def earlier_folder(self, uid: str) -> JobFolder:
        """Of a run that has given its name to a later one."""
        return JobFolder(self._earlier / uid)

    def earlier_records(self) -> list[Record]:
        return Store(self._earlier).records()

    def set_aside(self, folder: JobFolder, uid: str) -> None:
        self._earlier.mkdir(mode=0o700, exist_ok=True)
        folder.path.rename(self._earlier / uid)

    def records(self) -> list[Record]:
        """Oldest first."""
        found = (JobFolder(path).read() for path in self.root.glob("[!.]*"))
        return sorted(filter(None, found), key=lambda record: record["created"])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other kernels that make or remove jobs."""
        try:
            make_private(self.root.parent)
            self.root.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise TpuError(
                f"tpu_nb cannot write to {self.root}: {error.strerror}. Set $TPU_NB_HOME to another folder."
            ) from None
        with locked(self.root / ".lock"):
            yield


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # It keeps this folder out of backups, and out of a working folder that it lies in.
    if not (tag := folder / "CACHEDIR.TAG").exists():  # a full disk must not keep a job from ending
        tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with open(path, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)


def workload_of(record: Record) -> workloads.Workload:
    return workloads.from_record(record["detached"], record.get("ray", False))


def in_the_way(job: Record, records: list[Record]) -> list[Record]:
    """The jobs that must end before this one can start.

    Detached jobs of one shape take turns, as on one real slice. So do the jobs of one queue. A sweep's lanes
    do not, since its user has said how many are to run at once. A job that needs whole machines asks for all the
    memory that is offered.
    """
    others = [other for other in records if other["uid"] != job["uid"] and other["status"] not in ENDED]
    if job["queue"] and (
        same := [other for other in others if other["queue"] == job["queue"] and other["created"] < job["created"]]
    ):
        return same
    ahead = [other for other in others if workload_of(other).queues and other["created"] < job["created"]]
    ahead = [other for other in ahead if not job.get("sweep") or other.get("sweep") != job["sweep"]]
    if workload_of(job).queues and (same := [other for other in ahead if other["shape"] == job["shape"]]):
        return same
    holders = [other for other in others if other["status"] != "queued"]
    return holders if job["memory"] + sum(other["memory"] for other in holders) > job["memory_offered"] else []
