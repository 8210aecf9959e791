"""What the rest of the package needs from a cluster, by job.

Every back end is a `Backend`: it runs jobs, and says what is wrong with them. It has the other protocols only where
they mean something. All methods may be called from any thread, and fail with a `TpuError` that names the cure. A
`JobInfo` argument means that very run: a later job of the same name is never touched in its place.

Only `start`, `cancel`, `delete`, `tend`, `write_cancelled`, `provision`, `deprovision`, `install` and `delete_cluster`
change anything. `stored_files` may run a pod of its own for a moment.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Protocol, runtime_checkable

from tpu_nb._hardware import Shape
from tpu_nb._model.records import Check, JobInfo, LogLine, LogScope, Metric, SliceInfo
from tpu_nb._model.services import Replica, ServiceInfo, ServiceRecord, ServiceSpec
from tpu_nb._model.snapshots import Cube, HostHealth
from tpu_nb._model.spec import JobSpec, Manifest, PoolRequest
from tpu_nb._plans import Plan
from tpu_nb._transport.stream import Stream
from tpu_nb._worker.folders import Entry
from tpu_nb.errors import TpuError

Progress = Callable[[str], None]  # says what a long call waits for
StoredFiles = Generator[tuple[Entry, Iterable[bytes]], None, None]

MOST_EARLIER_RUNS = 20  # of one name
_EXPIRY = timedelta(days=7)


class LogsGone(TpuError):
    """The cluster has none of a job's logs any more."""


class SecretGone(TpuError):
    def __init__(self, job: JobInfo, what: str) -> None:
        super().__init__(
            f"{what}, so no notebook can connect to job {job.name!r} again, and its variables are out of reach. "
            f"End it, and start anew: cluster.job({job.name!r}).cancel()"
        )


class Running(Protocol):
    target: str  # as `connect` takes it

    @property
    def simulated(self) -> bool:
        """Whether its devices are CPUs."""

    def user(self) -> str:
        """Who owns the jobs that are started from here. Never fails."""

    def start(self, spec: JobSpec) -> JobInfo:
        """Creates the job, and returns without waiting for it. An ended one of that name becomes an earlier run.

        If it is interrupted, or the notebook dies, the job is either whole or holds nothing.

        Raises:
            TpuError: An active job has this name.
            SliceUnavailable: The cluster cannot run this shape.
            SliceBusy: Other jobs hold the slices. A job with a `queue` waits instead. So does one whose workload
                queues, unless the same owner's live job is what it would wait for.
        """

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        """The latest run of this name or, with a `uid`, that very run."""

    def jobs(self) -> list[JobInfo]:
        """The latest run of each name, oldest first."""

    def earlier_runs(self) -> list[JobInfo]:
        """Those that have given their names to later ones."""

    def await_change(self, job: JobInfo, timeout: float) -> None:
        """Returns when the job may have changed since `job` was read, and after `timeout` seconds at the latest."""

    def token(self, job: JobInfo) -> str:
        """Raises `SecretGone` if the job is there and its secret is not."""

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        """Connects to host 0's hub or `port`. While nothing listens, this or the first read gives `OSError` or EOF."""

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        """Batches of lines, each line once and in order per host. `follow` goes on until the job has ended."""

    def outcome(self, job: JobInfo) -> bytes | None:
        """What host 0 last stored: the journal and, once an attempt has ended, how."""

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        """Of a file or folder in the job's storage. Read each before the next. It may raise an `OSError`."""

    def cancel(self, job: JobInfo, patience: float = 0) -> None:
        """Records the job as cancelled and frees its slices, by force if its hosts have not left in `patience` s."""

    def delete(self, job: JobInfo) -> None:
        """Ends the job, removes every trace of it, and waits until the name can be used again."""


class Diagnosing(Protocol):
    def check(self) -> Iterator[Check]: ...

    def slices(self) -> list[SliceInfo]: ...

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        """What the cluster knows of the hosts that it has started. One that should be up counts as "silent"."""

    def why_waiting(self, job: JobInfo) -> str:
        """One line on what a queued or pending job waits for, the same for as long as the reason is.

        Raises:
            SliceUnavailable: It can never start, as with an image that does not exist.
            SliceBusy: It is a new live job, and only now has it turned out that others hold the slices.
        """

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        """The hosts of this attempt that the cluster took away or saw crash, each with a clause that says how.

        Hosts that went only because another did are left out. It is empty if there are none, or no trace is left.
        With `certain`, it is also empty if the cluster has only lost touch with hosts that may still be running.
        """


class Backend(Running, Diagnosing, Protocol):
    pass


@runtime_checkable
class Sweeping(Protocol):
    """For a back end whose `start` takes the spec of a lane. `_protocol/sweeps.py` says what a lane stores."""

    def lane_files(self, lane: JobInfo) -> Mapping[str, bytes]:
        """Its plan and its cancelled trials, by their file names. It is empty if they are gone."""

    def ledger(self, lane: JobInfo, trial: str = "") -> bytes | None:
        """What its hub last stored for the lane itself, or for the trial with this key."""

    def write_cancelled(self, lane: JobInfo, keys: bytes) -> None:
        """Adds these lines to its cancelled trials."""


@runtime_checkable
class Provisioning(Protocol):
    def plan(self, request: PoolRequest) -> Plan: ...

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        """Creates what is missing, and says what that was."""

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        """Calls `stop` to end the job `own`, removes what `provision` made, and says what that was.

        Raises:
            SliceBusy: Another job needs it. Nothing was stopped or removed.
        """


class Services(Protocol):
    def apply(self, spec: ServiceSpec, progress: Progress) -> None:
        """Makes it, or updates the one of that name."""

    def find(self, name: str) -> ServiceInfo | None: ...

    def all(self) -> list[ServiceInfo]: ...

    def ready(self, record: ServiceRecord) -> list[Replica]:
        """It is asked for each connection, so it reads no more than it must."""

    def scale(self, info: ServiceInfo, replicas: int, progress: Progress) -> None: ...

    def tend(self, info: ServiceInfo) -> None:
        """Called while a notebook waits for it."""

    def delete(self, info: ServiceInfo, progress: Progress) -> None: ...

    def dial(self, record: ServiceRecord, replica: Replica) -> Stream: ...

    def lines(self, info: ServiceInfo, most: int) -> list[LogLine]:
        """The last of each host."""

    def why_waiting(self, info: ServiceInfo) -> str:
        """Empty once the servers' own logs can tell. It raises if they can never start."""


@runtime_checkable
class Serving(Protocol):
    services: Services


def serving(backend: Backend) -> Services:
    if not isinstance(backend, Serving):
        raise TpuError(
            f"Services need Kubernetes or the local cluster, and this is {backend.target}. Run the server as a job: "
            'job = tpu.submit(["vllm", "serve", MODEL]), and reach it at job.forward(8000).'
        )
    return backend.services


@runtime_checkable
class BilledWhileUp(Protocol):
    """For machines whose bill does not end with their job."""

    def end_of_bill(self, job: JobInfo) -> str: ...


@runtime_checkable
class Installing(Protocol):
    def install(self, controllers: Sequence[str], progress: Progress) -> str:
        """Each is a name, or the path or URL of a manifest. It says what it did."""


@runtime_checkable
class Deleting(Protocol):
    def delete_cluster(self, progress: Progress) -> str:
        """It says what is gone and what is left, and raises `SliceBusy` if anything would be lost."""


@runtime_checkable
class Exporting(Protocol):
    """Describes a job to other tools: kubectl and Logs Explorer."""

    log_scope: LogScope

    def manifest(self, spec: JobSpec) -> Manifest:
        """The Kubernetes objects for this job, with secrets redacted."""


@runtime_checkable
class Slicing(Protocol):
    """For a cluster whose machines can make up a shape in more than one way."""

    def fit(self, shape: Shape) -> Shape:
        """This cluster's version of a shape given as text: 2x4 can be one host or two. Never fails."""

    def cubes(self) -> list[Cube]:
        """The tpu7x cubes that are set aside for dynamic slicing."""


@runtime_checkable
class Fixed(Protocol):
    """For plain machines, which are used whole and have none of Kubernetes' options."""

    def whole_slices(self) -> list[tuple[Shape, int]]:
        """Each shape that can be had, with its number of slices."""

    def check_options(self, options: Mapping[str, object]) -> None: ...

    def check_fit(self, request: PoolRequest) -> None:
        """Raises `SliceUnavailable`, with what is there, unless this can be had."""


@runtime_checkable
class Located(Protocol):
    zone: str  # which prices depend on


@runtime_checkable
class Tending(Protocol):
    def tend(self, job: JobInfo) -> str | None:
        """Does for a job what no controller does: it forms and mends dynamic slices, and clears up after the end.

        It says what the job waits for, if it is for those slices, and raises `SliceUnavailable` if they keep failing.
        """


@runtime_checkable
class Measuring(Protocol):
    def metrics(self, job: JobInfo) -> list[Metric]:
        """What the cluster itself has measured."""


def provisioning(backend: Backend) -> Provisioning:
    if not isinstance(backend, Provisioning):
        raise TpuError(f"{backend.target} makes and removes no machines. Use those that it has: cluster.slice(...)")
    return backend


def sweeping(backend: Backend) -> Sweeping:
    if not isinstance(backend, Sweeping):
        raise TpuError(f"{backend.target} runs no sweeps. Call tpu.submit for each point.")
    return backend


def exporting(backend: Backend) -> Exporting:
    if not isinstance(backend, Exporting):
        raise TpuError(f"Jobs on {backend.target} have no Kubernetes objects, and no logs but job.logs().")
    return backend


def tend(backend: Backend, job: JobInfo) -> str | None:
    return backend.tend(job) if isinstance(backend, Tending) else None


def find_again(backend: Backend, job: JobInfo) -> JobInfo | None:
    """This run as it is now, unless it is gone."""
    return backend.find(job.name, job.uid)


def ended_long_ago(job: JobInfo) -> bool:
    return job.ended and datetime.now(UTC) - (job.finished or job.created) > _EXPIRY
