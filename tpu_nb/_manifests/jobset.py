"""The JobSet: a Job for each slice, a pod for each host."""

from __future__ import annotations

import sys
from typing import Any

from tpu_nb._hardware import topology_label
from tpu_nb._manifests import keys, secret, task
from tpu_nb._manifests.network import add_network, network_of
from tpu_nb._manifests.placement import AUTOPILOT, Placement, scheduling
from tpu_nb._manifests.record import write_record
from tpu_nb._manifests.secret import files_name
from tpu_nb._manifests.volumes import add_volumes
from tpu_nb._model.spec import JobSpec
from tpu_nb._protocol import contract, environ
from tpu_nb._protocol.environ import ADDRESS_VARIABLE
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import TpuError

API_VERSION = "jobset.x-k8s.io/v1alpha2"

WORKER_FOLDER = "/tpu-nb/worker"
JOB_FOLDER = "/tpu-nb/job"
SCRATCH_FOLDER = "/tpu-nb/scratch"

ICI_PORT = 8471
METRICS_PORT = 8431  # GKE collects TPU metrics only from a pod that declares it

DEFAULT_IMAGE = f"python:{sys.version_info.major}.{sys.version_info.minor}"
DAY = 24 * 3600


def first_host(spec: JobSpec) -> str:
    """Host 0's DNS name."""
    name = resource_name(spec.name)
    return f"{name}-{keys.REPLICATED_JOB}-0-0.{name}"


def metadata(name: str, namespace: str) -> dict[str, Any]:
    return {"name": name, "namespace": namespace, "labels": {keys.MANAGED_BY: keys.US}}


def queue_labels(spec: JobSpec) -> dict[str, str]:
    return {key: name for key, name in ((keys.KUEUE_QUEUE, spec.queue), (keys.KUEUE_PRIORITY, spec.priority)) if name}


def jobset(spec: JobSpec, namespace: str, placement: Placement) -> dict[str, Any]:
    annotations = {keys.RECORD: write_record(spec, placement)}
    # Each node of a single-host pool is a slice of its own, so one job must not claim the whole pool.
    if spec.shape.hosts > 1 and not placement.dynamic:
        annotations[keys.EXCLUSIVE_TOPOLOGY] = keys.NODE_POOL
    elif len(placement.slices) > 1:
        annotations[keys.EXCLUSIVE_TOPOLOGY] = keys.SLICE
    head = metadata(resource_name(spec.name), namespace) | {"annotations": annotations}
    head["labels"] |= queue_labels(spec)
    not_our_fault = [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {
            "action": "FailJob",
            "onExitCodes": {"containerName": keys.CONTAINER, "operator": "In", "values": [contract.EXIT_RESTART]},
        },
    ]
    job = {
        "parallelism": spec.shape.hosts,
        "completions": spec.shape.hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": not_our_fault},
        "template": _pod_template(spec, placement),
    }
    free_restart = {
        "name": "restartForFree",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    return {
        "apiVersion": API_VERSION,
        "kind": "JobSet",
        "metadata": head,
        "spec": {
            **({"suspend": True} if spec.queue or placement.slices else {}),
            "ttlSecondsAfterFinished": spec.workload.record_days * DAY,
            "failurePolicy": {"maxRestarts": spec.restarts, "rules": [free_restart]},
            "replicatedJobs": [{"name": keys.REPLICATED_JOB, "replicas": spec.num_slices, "template": {"spec": job}}],
        },
    }


def _pod_template(spec: JobSpec, placement: Placement) -> dict[str, Any]:
    files = [{"key": key, "path": key} for key in secret.file_keys(spec)]
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": spec.grace,
        # Otherwise any Service of the namespace sets NAME_PORT, and JAX and libtpu read several such variables.
        "enableServiceLinks": False,
        **scheduling(spec.shape, placement),
        "containers": [_container(spec, placement)],
        "volumes": [
            {"name": "worker", "configMap": {"name": files_name(spec)}},
            {"name": "job", "secret": {"secretName": files_name(spec), "items": files}},
            {"name": "scratch", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
    if spec.service_account:
        pod["serviceAccountName"] = spec.service_account
    task.mount(pod, task.secret_names(spec, placement))
    template = {"spec": pod}
    if placement.dynamic:
        template["metadata"] = {"annotations": {keys.SLICE_TOPOLOGY: topology_label(spec.shape)}}
    add_network(template, network_of(spec, placement))
    add_volumes(template, spec, placement.mode)
    return template


def _container(spec: JobSpec, placement: Placement) -> dict[str, Any]:
    chips: dict[str, Any] = {keys.TPU: spec.shape.chips_per_host}
    # Autopilot makes the request a limit, and evicts a pod that passes it. Its cap of 10 GiB is not for TPU pods.
    disk = {"ephemeral-storage": "100Gi" if placement.mode == AUTOPILOT else "10Gi"}
    if spec.queue and placement.mode != AUTOPILOT:
        disk = {}  # Kueue never admits a job that asks for a resource which its queue has no quota of
    return {
        "name": keys.CONTAINER,
        "image": spec.image or DEFAULT_IMAGE,
        "command": ["python3", f"{WORKER_FOLDER}/{contract.WORKER_FILE}", JOB_FOLDER],
        "env": _env(spec),
        "ports": [
            {"containerPort": port} for port in (ICI_PORT, contract.MEGASCALE_PORT, METRICS_PORT, contract.HUB_PORT)
        ],
        "resources": {"requests": chips | disk, "limits": chips},
        "volumeMounts": [
            {"name": "worker", "mountPath": WORKER_FOLDER, "readOnly": True},
            {"name": "job", "mountPath": JOB_FOLDER, "readOnly": True},
            {"name": "scratch", "mountPath": SCRATCH_FOLDER},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _env(spec: JobSpec) -> list[dict[str, Any]]:
    identity = {
        environ.SLICE_VARIABLE: _from_annotation(keys.SLICE_INDEX),
        environ.HOST_IN_SLICE_VARIABLE: _from_annotation(keys.HOST_INDEX),
        environ.ATTEMPT_VARIABLE: _from_annotation(keys.ATTEMPT),
        ADDRESS_VARIABLE: {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    }
    if taken := sorted(identity.keys() & spec.env.keys()):
        raise TpuError(f"tpu_nb sets {' and '.join(taken)} itself. Leave that out of env.")
    # Left to itself, JAX falls back to the CPU with only a warning. Every platform that is listed must start, and
    # jax.debug.print needs the second.
    defaults: dict[str, dict[str, Any]] = {"JAX_PLATFORMS": {"value": "tpu,cpu"}}
    if spec.num_slices > 1:
        defaults |= {
            "MEGASCALE_NUM_SLICES": {"value": str(spec.num_slices)},
            "MEGASCALE_SLICE_ID": _from_annotation(keys.SLICE_INDEX),
            "MEGASCALE_COORDINATOR_ADDRESS": {"value": first_host(spec)},
            "MEGASCALE_PORT": {"value": str(contract.MEGASCALE_PORT)},
        }
    # Kubernetes expands $(NAME) in a `value`, but not in what comes from a Secret.
    given = {
        name: {"valueFrom": {"secretKeyRef": {"name": files_name(spec), "key": key}}}
        for name, key in secret.env_keys(spec).items()
    }
    return [{"name": name, **source} for name, source in (identity | defaults | given).items()]


def _from_annotation(key: str) -> dict[str, Any]:
    return {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}}
