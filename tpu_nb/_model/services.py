"""A service: what is asked for, what the cluster stores of it, and how it is now."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from datetime import datetime

from tpu_nb._hardware import Shape, ray_pod_type, topology_label
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.spec import JobSpec
from tpu_nb._model.volumes import Volume
from tpu_nb._protocol import services, workloads
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import TpuError

FALLBACK_AFTER = 600.0
NEVER = 1e9  # an idle_timeout that is infinite


@dataclass(frozen=True)
class ServiceSpec:
    job: JobSpec  # its name, and the slice's options
    kind: services.Kind
    what: str  # the name that clients give for the model, the command as text, or the import path
    args: tuple[str, ...] = ()  # for vLLM, or the whole command
    model: str = ""  # its name on the Hub, or where its `weights` are
    weights: Volume | None = None
    made_by: str = ""  # the run that has left them, since the next leaves others in the same place
    port: int = services.PORT
    least: int = 1
    most: int = 1
    fallback: str | None = None  # a GPU's name
    gpus: int = 1
    files: bytes = field(default=b"", repr=False)  # the working folder, as a .tar.gz
    import_from: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.job.shape

    @property
    def stem(self) -> str:
        """Of its objects' names. Those of a deleted service of the same name may not have gone yet."""
        run = hashlib.sha256(self.job.token.encode()).hexdigest()[:6]
        return f"{resource_name(self.job.name)[:24].rstrip('-')}-{run}"

    def plan(self, port: int, has_front: bool, files: str, state: str) -> services.Plan:
        return {
            "kind": self.kind,
            "port": port,
            "has_front": has_front,
            "hosts": self.shape.hosts,
            "chips_per_host": self.shape.chips_per_host,
            "pod_type": ray_pod_type(self.shape),
            "topology": topology_label(self.shape),
            "idle_timeout": self.job.idle_timeout,
            "import_from": list(self.import_from),
            "files": files,
            "state": state,
        }

    def record(self, revision: str, capacity: str | None) -> ServiceRecord:
        job, own = self.job, {name: getattr(self, name) for name in ("kind", "what", "least", "most", "fallback")}
        return ServiceRecord(
            name=job.name,
            stem=self.stem,
            revision=revision,
            shape=job.shape,
            owner=job.owner,
            idle_timeout=job.idle_timeout,
            capacity=capacity,
            price=job.price,
            **own,
        )


@dataclass(frozen=True)
class ServiceRecord:
    name: str
    stem: str
    revision: str  # which changes when the replicas must start anew
    kind: services.Kind
    what: str
    shape: Shape
    owner: str
    least: int
    most: int
    fallback: str | None
    idle_timeout: float
    capacity: str | None
    price: float | None

    def to_json(self) -> str:
        shape = {"shape": str(self.shape), "chips_per_host": self.shape.chips_per_host}
        return json.dumps({"format": services.FORMAT, **vars(self), **shape})

    @classmethod
    def from_json(cls, text: str) -> ServiceRecord:
        stored = json.loads(text)
        if stored["format"] > services.FORMAT:
            raise TpuError(f"Service {stored.get('name')!r} was made by a later release of tpu_nb. Upgrade to use it.")
        stored["shape"] = Shape.parse(stored["shape"], chips_per_host=stored["chips_per_host"])
        return cls(**{it.name: stored[it.name] for it in dataclasses.fields(cls)})


@dataclass(frozen=True)
class Replica:
    name: str  # of the pod that takes its requests
    is_ready: bool
    since: datetime | None  # when it got its node
    is_current: bool = True  # and not of an earlier revision
    on_gpu: bool = False
    restarts: int = 0


@dataclass(frozen=True)
class ServiceInfo:
    record: ServiceRecord
    created: datetime
    wanted: int  # replicas on TPUs
    replicas: tuple[Replica, ...] = ()
    failure: services.Failure | None = None
    paused: str = ""  # why, if it has paused itself
    address: str = ""  # for other pods of the cluster

    @property
    def status(self) -> str:
        ready = [it for it in self.replicas if it.is_ready]
        if self.failure and not any(it.is_current for it in ready):
            return "failed"
        if not self.wanted:
            return "paused"
        return "ready" if ready and all(it.is_current for it in ready) else "starting"

    def as_job(self, status: JobStatus = JobStatus.PENDING) -> JobInfo:
        """One replica, for what prices a job or says why it waits."""
        it = self.record
        job = JobInfo(it.name, it.stem, workloads.DETACHED, it.shape, 1, None, it.owner, self.created, status)
        return dataclasses.replace(job, capacity=it.capacity, price=it.price)


@dataclass(frozen=True)
class Load:
    waiting: float
    answered: float
    seconds: float  # until the first token or byte, over all that were answered


@dataclass(frozen=True)
class ServiceSnapshot:
    info: ServiceInfo | None  # None once it is deleted
    name: str
    loads: dict[str, Load]  # by replica
    stage: str
    hourly: float | None  # dollars for each replica on TPUs
    price_source: str
    simulated: bool
    now: datetime
