"""What a notebook and the launcher in a service's pods agree on."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

Kind = Literal["model", "command", "ray"]
# A worker takes no requests. The watcher runs once, and falls back to GPUs if no TPU replica finds a node.
Role = Literal["server", "worker", "gpu", "watcher"]

FORMAT = 1
PLAN_FILE = "service.json"
PORT = 8000  # the Service's, vLLM's and Ray Serve's
FRONT_PORT = 8493  # at which the launcher passes requests on to any other server
READY_PATH, METRICS_PATH = "/.tpu-nb/ready", "/.tpu-nb/metrics"
REVISION_VARIABLE = "TPU_NB_REVISION"
STARTUP_LIMIT = 3600
AWAITS_PORT = "Waiting for the command to listen on port"  # begins a line of the log

# Requests that wait, and a histogram of the seconds until they are first answered.
VLLM_WAITING, VLLM_LATENCY = "vllm:num_requests_waiting", "vllm:time_to_first_token_seconds"
VLLM_RUNNING, VLLM_TOKENS = "vllm:num_requests_running", "vllm:prompt_tokens_total"
FRONT_WAITING, FRONT_LATENCY = "tpu_nb_requests_waiting", "tpu_nb_first_byte_seconds"


class Plan(TypedDict):
    kind: Kind
    port: int  # the server's own
    has_front: bool
    hosts: int
    chips_per_host: int
    pod_type: str  # and the next, for Ray
    topology: str
    idle_timeout: float
    import_from: list[str]
    files: str  # a folder with the parts of the working folder's archive
    state: str  # the Secret that holds the `State` or, off Kubernetes, the file
    stop: NotRequired[str]  # the path in the API of the TPU replicas' scale, or of the RayService
    gpu_scale: NotRequired[str]
    gpu_replicas: NotRequired[int]
    fallback_after: NotRequired[float]
    tpu_pods: NotRequired[str]  # the path that lists them
    tpu_servers: NotRequired[str]  # and those of them that take requests


class State(TypedDict, total=False):
    """What replicas tell each other and the notebook. Each value is stored as JSON under a key of its own."""

    active: float  # when the service last had a request, or was started
    paused: str  # why, if a replica has paused it
    failure: Failure | None
    port: int  # off Kubernetes: the front's, once the server is ready


class Failure(TypedDict):
    """A server that ended before it was ever ready."""

    revision: str
    how: str
    lines: list[str]


def sums(exposition: str) -> dict[str, float]:
    """Prometheus' text, with each metric added up over its labels."""
    totals: dict[str, float] = {}
    for line in exposition.splitlines():
        name = line.partition("{")[0].partition(" ")[0]
        try:
            totals[name] = totals.get(name, 0) + float(line.removeprefix(name).rpartition("}")[2].split()[0])
        except (ValueError, IndexError):  # a comment
            continue
    return totals
