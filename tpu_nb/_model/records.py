"""The plain records that back ends return and views draw."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tpu_nb._hardware import Shape
from tpu_nb._protocol.logformat import decode_line
from tpu_nb._protocol.workloads import Workload


class JobStatus(enum.StrEnum):
    QUEUED = "queued"  # behind another job
    PENDING = "pending"  # its turn has come, but not all hosts are up
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __repr__(self) -> str:
        return repr(self.value)


ENDED = frozenset({JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED})


@dataclass(frozen=True)
class JobInfo:
    """One run of a job, as the cluster records it."""

    name: str
    uid: str  # tells this run from earlier ones of the same name
    workload: Workload
    shape: Shape
    num_slices: int
    image: str | None  # as the user gave it; None for the default
    owner: str
    created: datetime
    status: JobStatus
    restarts: int = 0
    capacity: str | None = None  # the kind that it selects, if it selects one
    finished: datetime | None = None
    queue: str | None = None
    dynamic: bool = False  # it runs on Slices that are formed from cubes
    slices: tuple[str, ...] = ()  # those of them that tpu_nb forms itself
    task_secrets: tuple[str, ...] = ()  # they hold a large task, until the job ends
    time_limited: bool = False
    storage: str | None = None  # the address of its `host.storage`
    service_account: str | None = None
    small_task: str = ""  # the Secret that holds any other, beside the job's `env`
    forming: bool = False  # it is held back until they are active
    price: float | None = None  # of a chip-hour, as the user gave it
    ledger: str | None = None  # a lane's, on Kubernetes
    sweep: str | None = None  # the name of the one that it is a lane of
    lane: JobInfo | None = None  # for a trial: the job on whose hosts it runs
    trial: str = ""  # and its key

    @property
    def hosts(self) -> int:
        return self.shape.hosts * self.num_slices

    @property
    def ended(self) -> bool:
        return self.status in ENDED


@dataclass(frozen=True)
class SliceInfo:
    """One TPU slice that a cluster has.

    Attributes:
        name: Its node pool or, for a single-host slice, its node. Off Kubernetes, its TPU VM or first machine.
        shape: Its shape.
        ready: Whether all its hosts can take work.
        job: The name of the job that holds it, or None if it is free.
        owner: Who started that job, where known.
        since: When that job was made.
        capacity: Such as `"spot"` or `"reservation:NAME"`, where known.
        nodes: How many of its nodes exist now.
        chip_hours: Its chips times the hours since the job got them or, with no job, since the nodes came up.
        state: For a dynamic slice, its controller's word, such as `"ACTIVE"`, or `"left behind"` if its job is over.
            For machines that cannot take work, why not, such as `"preempted"`.
    """

    name: str
    shape: Shape
    ready: bool = True
    job: str | None = None
    owner: str | None = None
    since: datetime | None = None
    capacity: str | None = None
    nodes: int = 0
    chip_hours: float | None = None
    state: str | None = None


@dataclass(frozen=True)
class Check:
    """One thing that a cluster or an account may lack.

    Attributes:
        name: What was checked.
        ok: Whether it is there; None if that cannot be seen.
        detail: What was found.
        cure: What to do if it is not there.
        needed_for: The feature that needs it; empty if every job does.
    """

    name: str
    ok: bool | None
    detail: str
    cure: str = ""
    needed_for: str = ""


@dataclass(frozen=True)
class Phase:
    """A stretch of a job's life, which lasts until the next one begins.

    Attributes:
        time: When it began.
        name: `"pending"`, `"starting"` (installing and joining JAX), `"running"`, `"restarting"`, or how the job
            ended: `"succeeded"`, `"failed"` or `"cancelled"`.
        attempt: How often the pods had been replaced by then.
        cause: Why it began, for a restart or an end.
    """

    time: datetime
    name: str
    attempt: int = 0
    cause: str = ""


@dataclass(frozen=True, slots=True)
class Metric:
    """One measurement.

    Attributes:
        time: When it was taken.
        name: The keyword given to `host.report`, or a name such as `"duty_cycle"` from Cloud Monitoring.
        value: The number.
        source: `"report"` or `"monitoring"`.
        unit: Such as `"percent"`, where it is known.
        host: The host that it is about; None for the whole job.
        step: The `step` that was reported with it.
        run: The text that was reported with it as `run`.
    """

    time: datetime
    name: str
    value: float
    source: str = "report"
    unit: str = ""
    host: int | None = None
    step: float | None = None
    run: str | None = None


@dataclass(frozen=True)
class Usage:
    """What a job has used so far, over all its attempts.

    Attributes:
        chip_hours: Its chips, times the hours in which its hosts were up.
        cost: Of those, in US dollars. None if the price is not known, as for Spot and the local cluster.
        goodput: The share of its time, from 0 to 1, that was productive. None if that cannot be told.
        seconds: Its time since it was submitted, as `"productive"` and by what it was lost to: `"queued"`,
            `"starting"`, `"installing"`, `"restarting"`, `"redone"` (steps done twice) and `"idle"` (between cells).
        note: Where the price is from, and what the figures cannot show.
    """

    chip_hours: float
    cost: float | None
    goodput: float | None
    seconds: Mapping[str, float]
    note: str = ""


@dataclass(frozen=True, slots=True)
class LogLine:
    """One line that a host printed, without its line ending.

    Attributes:
        stream: `"stdout"` or `"stderr"`.
        error: Whether tpu_nb wrote it, as the first line about a failure.
        trial: In a sweep, the end of the name of the trial that printed it.
        rank: With `framework="torch"`, the rank that printed it.
    """

    time: datetime
    host: int
    stream: str
    text: str
    error: bool = field(default=False, repr=False, compare=False)
    trial: str = field(default="", repr=False, compare=False)
    rank: int | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"[{'' if self.rank is None else f'rank {self.rank} on '}host {self.host}] {self.text}"


def parse_log_line(raw: str, host: int, fallback_time: datetime) -> LogLine | None:
    """A line of a host's log as users see it; None for the worker's own bookkeeping."""
    record = decode_line(raw)
    if record is None:
        return LogLine(fallback_time, host, "stderr", raw)
    return logged_line(record, host) if "message" in record else None


def logged_line(record: Mapping[str, Any], host: int) -> LogLine:
    printed, is_error = datetime.fromtimestamp(record["t"], UTC), record.get("error") is True
    return LogLine(
        printed, host, record["printed_to"], record["message"], is_error, record.get("trial", ""), record.get("rank")
    )


@dataclass(frozen=True)
class LogScope:
    """Where Cloud Logging files a cluster's logs. What is not known is None."""

    namespace: str
    project: str | None = None
    location: str | None = None
    cluster: str | None = None
