"""The pods of a service. Each runs the launcher, which runs the server."""

from __future__ import annotations

import dataclasses
from typing import Any

from tpu_nb._manifests import keys, secret, task, vllm
from tpu_nb._manifests.jobset import DEFAULT_IMAGE, JOB_FOLDER, METRICS_PORT, SCRATCH_FOLDER, WORKER_FOLDER
from tpu_nb._manifests.placement import AUTOPILOT, Placement, scheduling
from tpu_nb._manifests.volumes import add_volumes
from tpu_nb._model.services import ServiceSpec
from tpu_nb._protocol import contract, environ, services
from tpu_nb._protocol.services import Role

PORT_NAME = "serve"  # by which KubeRay knows it, too
GPU, GPU_KIND = "nvidia.com/gpu", "cloud.google.com/gke-accelerator"
_PART = 1_000_000
_PROBE_EVERY = 2


def parts_of(spec: ServiceSpec) -> dict[str, bytes]:
    """Of the working folder, by the names of their Secrets."""
    starts = range(0, len(spec.files), _PART)
    return {f"{spec.stem}-files-{number}": spec.files[at : at + _PART] for number, at in enumerate(starts)}


def labels(spec: ServiceSpec, role: Role) -> dict[str, str]:
    takes_requests = {keys.TAKES_REQUESTS: "true"} if role in ("server", "gpu") else {}
    return {keys.SERVICE: spec.stem, keys.ROLE: role, **takes_requests}


def template(spec: ServiceSpec, placement: Placement, role: Role) -> dict[str, Any]:
    job, on_tpus = spec.job, role == "worker" or (role == "server" and spec.kind != "ray")
    container = _container(spec, role, on_tpus)
    files = [{"key": key, "path": key} for key in (contract.CONFIG_FILE, services.PLAN_FILE)]
    pod: dict[str, Any] = {
        "terminationGracePeriodSeconds": job.grace + 5,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL
        "containers": [container],
        "volumes": [
            {"name": "worker", "configMap": {"name": spec.stem}},
            {"name": "job", "secret": {"secretName": spec.stem, "items": files}},
            {"name": "scratch", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
        **({"serviceAccountName": job.service_account} if job.service_account else {}),
    }
    whole = {"metadata": {"labels": labels(spec, role), "annotations": {}}, "spec": pod}
    if role == "watcher":
        container["resources"] = {"requests": {"cpu": "50m", "memory": "64Mi"}}
        pod["restartPolicy"] = "OnFailure"
        return whole
    disk = {"ephemeral-storage": "100Gi" if placement.mode == AUTOPILOT else "10Gi"}
    if on_tpus:
        chips = {keys.TPU: job.shape.chips_per_host}
        container["resources"] = {"requests": chips | disk, "limits": chips}
        pod |= scheduling(job.shape, placement)
    elif role == "gpu":
        container["resources"] = {"requests": {GPU: spec.gpus} | disk, "limits": {GPU: spec.gpus}}
        pod["nodeSelector"] = {GPU_KIND: spec.fallback}
        pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    else:
        container["resources"] = {"requests": {"cpu": "500m", "memory": "2Gi"}}
    task.mount(pod, list(parts_of(spec)))
    mounts = {vllm.WEIGHTS_FOLDER: spec.weights} if spec.weights else {}
    add_volumes(whole, dataclasses.replace(job, mounts={**job.mounts, **mounts}), placement.mode)
    return whole


def _container(spec: ServiceSpec, role: Role, on_tpus: bool) -> dict[str, Any]:
    image, command = spec.job.image or DEFAULT_IMAGE, list(spec.args)
    if spec.kind == "model" and role == "watcher":
        image, command = DEFAULT_IMAGE, []
    elif spec.kind == "model":
        image = vllm.GPU_IMAGE if role == "gpu" else spec.job.image or vllm.TPU_IMAGE
        command = vllm.command(spec, role == "gpu") if role != "worker" else []
    port = services.PORT if spec.kind == "model" else services.FRONT_PORT
    container: dict[str, Any] = {
        "name": keys.CONTAINER,
        "image": image,
        "command": ["python3", f"{WORKER_FOLDER}/{contract.WORKER_FILE}", JOB_FOLDER, "serve", role],
        "args": [word.replace("$", "$$") for word in command],  # Kubernetes would expand $(NAME)
        "env": _env(spec, role, on_tpus),
        "ports": [{"containerPort": METRICS_PORT}] * on_tpus,
        "volumeMounts": [
            {"name": "worker", "mountPath": WORKER_FOLDER, "readOnly": True},
            {"name": "job", "mountPath": JOB_FOLDER, "readOnly": True},
            {"name": "scratch", "mountPath": SCRATCH_FOLDER},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
    if role in ("server", "gpu"):
        path = "/health" if spec.kind == "model" else services.READY_PATH
        probe = {"httpGet": {"path": path, "port": port}, "periodSeconds": _PROBE_EVERY, "timeoutSeconds": 10}
        container |= {
            "ports": [{"name": PORT_NAME, "containerPort": port}, *container["ports"]],
            "startupProbe": probe | {"failureThreshold": services.STARTUP_LIMIT // _PROBE_EVERY},
            "readinessProbe": probe | {"failureThreshold": 2},
            "livenessProbe": probe | {"periodSeconds": 10, "failureThreshold": 12},
        }
    return container


def _env(spec: ServiceSpec, role: Role, on_tpus: bool) -> list[dict[str, Any]]:
    def from_secret(key: str) -> dict[str, Any]:
        return {"valueFrom": {"secretKeyRef": {"name": spec.stem, "key": key}}}

    def from_field(path: str) -> dict[str, Any]:
        return {"valueFrom": {"fieldRef": {"fieldPath": path}}}

    values = vllm.variables(spec, role == "gpu") if spec.kind == "model" else {}
    if spec.kind != "model" and role != "gpu":
        values["JAX_PLATFORMS"] = "tpu,cpu" if on_tpus else "cpu"
    found: dict[str, dict[str, Any]] = {name: {"value": value} for name, value in values.items()}
    if "TPU_MULTIHOST_BACKEND" in values:  # or any pod of the cluster could run code there
        found |= {"RAY_AUTH_MODE": {"value": "token"}, "RAY_AUTH_TOKEN": from_secret(contract.TOKEN_FILE)}
    found |= {name: from_secret(key) for name, key in secret.env_keys(spec.job).items() if role != "watcher"}
    found[environ.ADDRESS_VARIABLE] = from_field("status.podIP")
    found[services.REVISION_VARIABLE] = from_field(f"metadata.labels['{keys.REVISION}']")
    return [{"name": name, **source} for name, source in found.items()]
