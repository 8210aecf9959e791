"""What the views are drawn from: a job or a slice at one moment. A figure that is not known is None, never 0."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tpu_nb._model.records import JobInfo, Metric, Phase, Usage
from tpu_nb._worker.verdict import Verdict


@dataclass(frozen=True)
class Cube:
    """A 4x4x4 for dynamic slicing. Each host is "free", "used", "degraded" or "unhealthy".

    The hosts of any one partition are next to each other.
    """

    id: str
    state: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Device:
    """One JAX device. `coords` are its chip's place in its slice, which only a real TPU reports."""

    coords: tuple[int, ...] | None = None
    hbm: int | None = None  # bytes in use
    hbm_total: int | None = None
    duty: float | None = None  # percent


@dataclass(frozen=True)
class HostHealth:
    """One host.

    Attributes:
        state: "idle", "busy", "stuck" (in a cell that hangs, has failed or was interrupted), "raised",
            "silent" (it did not answer), "starting", "waiting" (for a node), "lost" or "ended".
        detail: Why it is in that state, if there is more to say.
        node_state: "Ready", "NotReady" or "Cordoned".
        pod_state: Such as "Running" or "Pending".
        process: JAX's index for it.
        ranks: PyTorch's, if it has several.
        place, source: Where its code is, such as "Cell 3, line 2", and the text of that line.
        straggler: Whether the others are waiting for it.
        cpu: Cores in use.
        maintenance: When its node's next maintenance begins.
        warning: A preemption or maintenance that is under way.
        devices: In the order of `jax.local_devices()`.
    """

    host: int
    state: str
    detail: str = ""
    node: str | None = None
    node_state: str | None = None
    pod: str | None = None
    pod_state: str | None = None
    process: int | None = None
    ranks: range | None = None
    place: str | None = None
    source: str | None = None
    straggler: bool = False
    cpu: float | None = None
    ram: int | None = None
    ram_total: int | None = None
    maintenance: datetime | None = None
    warning: str | None = None
    devices: tuple[Device, ...] = ()


@dataclass(frozen=True)
class HealthSnapshot:
    """With no `job`, there are no `hosts` either. `note` says what the job waits for, or why figures are missing."""

    taken: datetime
    simulated: bool
    job: JobInfo | None = None
    hosts: tuple[HostHealth, ...] = ()
    python_restarts: int = 0  # on the same pods; `job.restarts` counts new pods
    note: str = ""
    verdict: Verdict = field(default_factory=Verdict)


@dataclass(frozen=True)
class Layout:
    """Where a mesh or an array lies. A device is named by its host and its index among that host's devices.

    Attributes:
        axes: The mesh's axes and their sizes, in order. Empty for an array that has no mesh.
        positions: Each device's index along those axes.
        shape, dtype, spec: The array's; `shape` is None for a mesh.
        shards: The start and stop, in each dimension, of what each device holds. A device that holds nothing is absent.
        only_host: The host that was asked, if the value lies on its devices alone. Then every host may have one of its
            own, and nothing is known of the others'.
    """

    name: str
    axes: Mapping[str, int] = field(default_factory=dict)
    positions: Mapping[tuple[int, int], tuple[int, ...]] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    spec: str = ""
    shards: Mapping[tuple[int, int], tuple[tuple[int, int], ...]] = field(default_factory=dict)
    only_host: int | None = None


@dataclass(frozen=True)
class JobSnapshot:
    """`metrics` are what the code gave to `host.report`, oldest first."""

    taken: datetime
    simulated: bool
    job: JobInfo
    history: tuple[Phase, ...] = ()
    metrics: tuple[Metric, ...] = ()
    note: str = ""
    displays: tuple[Mapping[str, Any], ...] = ()  # a detached job's latest, each by its MIME types
    is_gone: bool = False  # the cluster has no record of it any more, so the rest is what was last seen
    verdict: Verdict = field(default_factory=Verdict)
    usage: Usage | None = None


@dataclass(frozen=True)
class Spending:
    """Of a slice: the dollars for a chip-hour and so far, and the goodput of the job that holds it."""

    price: float | None = None
    cost: float | None = None
    goodput: float | None = None


@dataclass(frozen=True)
class RunSummary:
    """One row of a comparison: a job, a trial, or one `run` of what a job reported.

    Attributes:
        inputs: As text, by name.
        bounds: By the name of a metric, its lowest and highest value, which `metrics` may be too thin to have.
        seconds: For which it has had its hosts.
        cause: Of its failure.
    """

    name: str
    status: str
    inputs: Mapping[str, str] = field(default_factory=dict)
    metrics: tuple[Metric, ...] = ()
    bounds: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    seconds: float | None = None
    chip_hours: float | None = None
    cost: float | None = None
    cause: str = ""


@dataclass(frozen=True)
class Comparison:
    """`sweep` is the name of the one whose trials the runs are. `note` says where prices are from."""

    taken: datetime
    simulated: bool
    runs: tuple[RunSummary, ...]
    sweep: str | None = None
    note: str = ""


@dataclass(frozen=True)
class HostProfile:
    """One host in a profiled cell, in seconds.

    Attributes:
        step: The usual time of one, if the trace shows any.
        collectives: In which its devices did nothing else. That includes waiting for other hosts.
        idle: In which they did nothing.
        operations: In which each ran on some device.
    """

    seconds: float
    step: float | None
    collectives: float
    idle: float
    operations: Mapping[str, float]
