"""What a back end and the worker agree on: how it is started, what it is given and how it ends.

A host runs `python3 WORKER_FILE FOLDER`, where FOLDER holds CONFIG_FILE, TOKEN_FILE and, for a detached job,
TASK_FILE. `environ.py` says which host it is. Hosts that share a machine get WORKER_FILE unpacked.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

from tpu_nb._protocol import workloads

WORKER_FILE = "worker.zip"
CONFIG_FILE = "config.json"
TOKEN_FILE = "token"
TASK_FILE = "task"

# A RayJob's pods add "head" or "host" to the command.
RAY_ATTEMPTS_PORT = 8491
RAY_DASHBOARD_PORT = 8265
RAY_VERDICT_FILE = "verdict"  # in the head's scratch folder: the code that the RayJob's entrypoint exits with
RAY_SHIM_FILE = "no-ray-yet.sh"

TRACE_NAME = "_tpu_nb_trace"  # the variable that a profiled cell leaves its trace in

PAGER_KEY = "tpu_nb_page"  # in the metadata of a display that belongs in the pager
DOCUMENT_PART, FILES_PART = -1, -2  # in an outcome, beside the hosts' parts of its outputs

HUB_PORT = 8490
MEGASCALE_PORT = 8080
OUTCOME_FORMAT = 1
LEDGER_KEY = "ledger"
LEDGER_LIMIT = 1_000_000  # compressed bytes; a Secret holds 1 MiB
LOGGED_OUTPUTS = 4 << 20  # the kubelet keeps only the last 10 MB of a log

# The code failed, which counts against `retries`. Only host 0 exits with it, and last: a failed pod makes Kubernetes
# delete the pods that still run, and their logs with them.
EXIT_FAILED = 1
# Not the code's fault (SIGTERM, a lost peer, chips that stay busy): start all hosts again, for free.
EXIT_RESTART = 75
# The worker itself failed. That counts against `retries`, or a lasting fault would restart the job for ever.
EXIT_CRASHED = 70
CRASH_WORDS = "tpu_nb's worker failed"  # begin the line of its log that says why


class Timeouts(NamedTuple):
    """The worker's waits, in seconds. They travel with the job, so that a test can shorten them."""

    silence: float = 30  # long enough for a machine that is only overloaded; nothing else shows a node that dropped off
    peer: float = 30  # hosts that lost a peer hold back, since the first pod to fail decides if a restart is free
    error: float = 3  # after one host has raised, for the others to raise too, or finish
    deaths: float = 0.5  # after one Python has died, for the news of others that died with it
    level: float = 60  # after an interrupt, for the slowest host to finish an iteration
    halt: float = 4  # after an interrupt, until the notebook gets its prompt back anyway


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """The same for every host of a job."""

    name: str
    num_slices: int
    hosts_per_slice: int
    devices_per_host: int
    kind: str  # the name of its workload
    joins: bool  # the framework, before the first cell
    idle_timeout: float
    orphan_timeout: float
    pip: list[str]  # lines of a requirements file
    pins: dict[str, str]  # the notebook's versions, for what the image lacks
    hub_address: str  # host 0, as the other hosts reach it
    scratch: str  # each host makes a folder of its own in this one
    framework: str = "jax"
    ranks_per_host: int = 1  # executors
    topology: list[int] = dataclasses.field(default_factory=list)  # of one slice, in chips
    devices_per_chip: int = 1
    storage: str | None = None  # the folder of this job's name
    bucket: str | None = None  # in which that lies
    task_file: str | None = None  # in place of TASK_FILE, for a task that is too large for one Secret
    task_secrets: list[str] = dataclasses.field(default_factory=list)  # then it is a folder with a part from each
    constraints: list[str] = dataclasses.field(default_factory=list)  # the versions that a lock file has
    folder: str = "."  # where cells start, below the top of what is sent
    preloads: bool = True  # the framework; otherwise the code imports it, and can set its variables first
    borrows: bool = False  # the hosts have the notebook's packages, which a real host would lack
    links: dict[str, str] = dataclasses.field(default_factory=dict)  # mounts, by their names in the working folder
    hub_port: int = HUB_PORT
    # A host that has a machine to itself clears what libtpu leaves behind. Otherwise it keeps to loopback.
    own_machine: bool = True
    # In place of a kubelet. Then host 0 takes its listening socket as standard input, and a host ends with its parent.
    has_keeper: bool = False
    kept_packages: str | None = None  # a folder in which installs outlast the job
    tools: str | None = None  # one that may have a pip, for a Python that has none
    replaces_jax: bool = False  # the machines' own differ, so all get the pinned one
    # Where the journal and the outcome are kept. With no keeper, host 0 also ends its log with them.
    outcome_file: str | None = None
    outcome_secret: str | None = None
    outputs_limit: int = LOGGED_OUTPUTS
    grace: float = 30  # seconds from SIGTERM to the end, in which detached code can checkpoint
    retries: int = 0  # only a RayJob's head counts them itself
    stall_after: float = 120  # for a detached job; a live cell brings its own
    end_hangs: bool = True
    time_limit: float | None = None
    is_lane: bool = False  # of a sweep; `sweeps.py` has the further files that it gets
    lane_secret: str | None = None  # which holds those files, if the pods may read it from the API server
    timeouts: Timeouts = Timeouts()  # noqa: RUF009

    @property
    def hosts(self) -> int:
        return self.num_slices * self.hosts_per_slice

    @property
    def members(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def workload(self) -> workloads.Workload:
        return workloads.BY_NAME[self.kind]

    @classmethod
    def from_json(cls, text: bytes) -> WorkerConfig:
        fields = json.loads(text)
        return cls(**{**fields, "timeouts": Timeouts(*fields["timeouts"])})

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def has_failed(ending: Mapping[str, object]) -> bool:
    return ending.get("reason") in ("failed", "time_limit") or (ending.get("reason") == "orphaned" and "end" in ending)


def final_status(ending: Mapping[str, object]) -> str:
    return "failed" if has_failed(ending) else "cancelled" if ending.get("reason") == "cancelled" else "succeeded"
