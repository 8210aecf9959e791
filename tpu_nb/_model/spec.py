"""All that a back end needs to start a job, or to provision for one."""

from __future__ import annotations

import functools
import getpass
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_nb._hardware import Shape
from tpu_nb._model.capacity import Capacity
from tpu_nb._model.volumes import Volume
from tpu_nb._protocol.contract import Timeouts, WorkerConfig
from tpu_nb._protocol.names import resource_name
from tpu_nb._protocol.workloads import LIVE, Workload

Manifest = list[dict[str, Any]]

LIVE_RESTARTS = 3
TIMEOUTS = Timeouts()
_MOST_LANE_RESTARTS = 100
_ALWAYS_PINNED = ("jax", "numpy", "ipython", "cloudpickle")
_TESTED = {"ray": "2.61.0"}  # for what the notebook need not have


def current_user() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


@dataclass(frozen=True)
class PoolRequest:
    shape: Shape
    num_slices: int = 1
    capacity: tuple[Capacity, ...] = ()
    zone: str | None = None
    scale_to_zero: bool = True
    move_back: bool = False
    boot_disk: str | None = None  # a disk image's path
    network: str | None = None
    queue: str | None = None
    dynamic: bool | None = None
    idle_timeout: float = field(default=1800, compare=False)  # after which a TPU VM deletes itself


@dataclass(frozen=True)
class Lane:
    """What makes a job one of those that run a sweep's trials."""

    sweep: str
    plan: bytes = field(repr=False)
    keys: tuple[str, ...]  # of its own trials
    first: JobSpec | None = None  # the lane whose copy of the task it uses


@dataclass(frozen=True)
class JobSpec:
    name: str
    named: bool  # False if we made the name up
    shape: Shape
    num_slices: int = 1
    workload: Workload = LIVE
    task: bytes | None = field(default=None, repr=False)  # a detached job's code and data; None for a live job
    retries: int = LIVE_RESTARTS
    has_outputs: bool = False
    image: str | None = None
    pip: tuple[str, ...] = field(default=(), repr=False)  # an index URL can hold a password
    constraints: tuple[str, ...] = ()
    folder: str = "."
    preloads: bool = True
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    service_account: str | None = None
    capacity: tuple[Capacity, ...] = ()
    zone: str | None = None
    move_back: bool = False  # this and the next choose among ComputeClasses
    boot_disk: str | None = None
    network: str | None = None
    queue: str | None = None
    priority: str | None = None
    dynamic: bool | None = None  # None leaves it to what the cluster has
    storage: Volume | None = None
    mounts: Mapping[str, Volume] = field(default_factory=dict)
    init_jax: bool = True  # or whichever framework it is
    framework: str = "jax"
    idle_timeout: float = 1800
    orphan_timeout: float = 7200
    stall_after: float = 120
    time_limit: float | None = None
    end_hangs: bool = True
    price: float | None = None
    lane: Lane | None = None
    # Changes the objects in place and returns None, or returns new ones.
    patch: Callable[[Manifest], Manifest | None] | None = None
    owner: str = field(default_factory=current_user)
    token: str = field(default_factory=secrets.token_hex, repr=False)

    @property
    def grace(self) -> int:
        """Seconds from SIGTERM to the end. Code that ignores it waits them out, so many need storage to save to."""
        return 120 if self.workload.checkpoints and self.storage else 30

    @property
    def restarts(self) -> int:
        """How often the cluster starts its pods again after a failure. A lane counts its trials' retries itself."""
        return min((3 + self.retries) * len(self.lane.keys), _MOST_LANE_RESTARTS) if self.lane else self.retries

    @property
    def ranks_per_host(self) -> int:
        return self.shape.devices // self.shape.hosts if self.framework == "torch" else 1

    @property
    def task_holder(self) -> JobSpec:
        return (self.lane and self.lane.first) or self

    @property
    def own_storage(self) -> str | None:
        """The address of `host.storage`."""
        return f"{self.storage}/{resource_name(self.name)}" if self.storage else None

    @property
    def volumes(self) -> list[Volume]:
        return [*filter(None, [self.storage]), *self.mounts.values()]

    @property
    def buckets(self) -> list[Volume]:
        return [volume for volume in self.volumes if volume.kind == "gs"]

    def worker_config(self, **placement: Any) -> WorkerConfig:
        """`placement` is the back end's part of the config: `hub_address`, `scratch` and what follows them."""
        return WorkerConfig(
            name=self.name,
            num_slices=self.num_slices,
            hosts_per_slice=self.shape.hosts,
            devices_per_host=self.shape.devices // self.shape.hosts,
            kind=self.workload.name,
            joins=self.init_jax,
            framework=self.framework,
            ranks_per_host=self.ranks_per_host,
            topology=list(self.shape.topology),
            devices_per_chip=self.shape.devices // self.shape.chips,
            idle_timeout=self.idle_timeout,
            orphan_timeout=self.orphan_timeout,
            stall_after=self.stall_after,
            time_limit=self.time_limit,
            end_hangs=self.end_hangs,
            grace=self.grace,
            pip=list(self.pip),
            constraints=list(self.constraints),
            folder=self.folder,
            preloads=self.preloads,
            pins={name: version_of(name) for name in (*_ALWAYS_PINNED, *self.workload.packages)},
            retries=self.retries,
            is_lane=self.lane is not None,
            timeouts=TIMEOUTS,
            **placement,
        )


@functools.cache
def version_of(package: str) -> str:
    """The notebook's, which hosts install where their image has none."""
    import importlib.metadata  # slow to import

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return _TESTED[package]
