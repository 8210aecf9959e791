"""The RayJob: a head without chips, a worker replica for each slice, and a pod for each host.

The workers are the JobSet's pods with another way to learn who they are. Host 0 runs the driver, so the RayJob's own
entrypoint only waits to hear how that ended.
"""

from __future__ import annotations

import copy
from typing import Any

from tpu_nb._manifests import keys
from tpu_nb._manifests.jobset import SCRATCH_FOLDER, WORKER_FOLDER, jobset
from tpu_nb._manifests.placement import AUTOPILOT, Placement
from tpu_nb._manifests.volumes import add_volumes
from tpu_nb._model.spec import JobSpec, version_of
from tpu_nb._protocol import contract, environ
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import TpuError

API = "ray.io/v1"
GROUP = "tpu"  # a longer name would make KubeRay cut pods' names short
SLICE_INDEX = "ray.io/worker-group-replica-index"
HOST_INDEX = "ray.io/replica-host-index"
HEAD_OF = "tpu-nb/ray-head-of"

# KubeRay gives each worker an init container that loops until `ray health-check` passes, before Ray is installed.
SHIM = "ray() { true; }\n"

_LINGER = 10  # seconds that an ended job keeps its pods, and so its slice, for those who follow its log
OWN_COMMAND = {"ray.io/overwrite-container-cmd": "true"}
# KubeRay's own probes would kill a pod that is still installing, or is between two attempts.
ALWAYS = {"exec": {"command": ["true"]}, "periodSeconds": 5, "timeoutSeconds": 60, "failureThreshold": 100}


def rayjob(spec: JobSpec, namespace: str, placement: Placement) -> dict[str, Any]:
    if placement.dynamic:
        raise TpuError("submit_ray cannot run on dynamic slices. Use a node pool of this shape, or tpu.submit.")
    model = jobset(spec, namespace, placement)
    template = model["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    model["metadata"]["annotations"].pop(keys.EXCLUSIVE_TOPOLOGY, None)  # the TPU webhook sees to that
    workers = {
        "groupName": GROUP,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), spec.num_slices),
        "numOfHosts": spec.shape.hosts,
        "rayStartParams": {},
        "template": _worker(spec, copy.deepcopy(template)),
    }
    verdict = f"{SCRATCH_FOLDER}/{contract.RAY_VERDICT_FILE}"
    return {
        "apiVersion": API,
        "kind": "RayJob",
        "metadata": model["metadata"],
        "spec": {
            **({"suspend": True} if spec.queue else {}),
            "submissionMode": "HTTPMode",  # the others need an image that has Ray
            "entrypoint": f"until [ -s {verdict} ]; do sleep 1; done; exit $(cat {verdict})",
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": _LINGER,
            "rayClusterSpec": {
                "rayVersion": version_of("ray"),
                "authOptions": {"mode": "token"},  # or any pod of the cluster could run code as this job
                "headGroupSpec": {"rayStartParams": {}, "template": _head(spec, placement, template["spec"])},
                "workerGroupSpecs": [workers],
            },
        },
    }


def _worker(spec: JobSpec, template: dict[str, Any]) -> dict[str, Any]:
    metadata = template.setdefault("metadata", {})
    metadata["annotations"] = metadata.get("annotations", {}) | OWN_COMMAND
    # Our jobs find their pods, and keep apart, by the first. KubeRay sets the second only if a slice has more hosts.
    metadata["labels"] = {keys.JOBSET_NAME: resource_name(spec.name), HOST_INDEX: "0"}
    if "BASH_ENV" in spec.env:
        raise TpuError("tpu_nb sets BASH_ENV itself in a RayJob. Leave it out of env.")
    container = template["spec"]["containers"][0]
    container["command"].append("host")
    container["env"] = [
        *_common_variables(spec, container),
        _from_label(environ.SLICE_VARIABLE, SLICE_INDEX),
        _from_label(environ.HOST_IN_SLICE_VARIABLE, HOST_INDEX),
        {"name": "BASH_ENV", "value": f"{WORKER_FOLDER}/{contract.RAY_SHIM_FILE}"},
    ]
    container.update(livenessProbe=ALWAYS | {"periodSeconds": 600}, readinessProbe=dict(ALWAYS))
    return template


def _head(spec: JobSpec, placement: Placement, host: dict[str, Any]) -> dict[str, Any]:
    """It has a host's image, variables and volumes, since Ray may put an actor that needs no resources there."""
    worker, own_volumes = host["containers"][0], ("worker", "job", "scratch", "shm")
    variables = [it for it in _common_variables(spec, worker) if it["name"] != "JAX_PLATFORMS"]
    # Kueue never admits a job that asks for a resource which its queue has no quota of.
    requests = {} if spec.queue and placement.mode != AUTOPILOT else {"cpu": "500m", "memory": "2Gi"}
    container = {
        "name": "head",
        "image": worker["image"],
        "command": [*worker["command"], "head"],
        "env": [*variables, {"name": "JAX_PLATFORMS", "value": "cpu"}],
        "resources": {"requests": requests},
        "volumeMounts": [mount for mount in worker["volumeMounts"] if mount["name"] in own_volumes],
        "livenessProbe": ALWAYS | {"periodSeconds": 600},
        "readinessProbe": {"tcpSocket": {"port": contract.RAY_DASHBOARD_PORT}, "periodSeconds": 1},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod: dict[str, Any] = {
        **{key: host[key] for key in ("restartPolicy", "enableServiceLinks", "serviceAccountName") if key in host},
        "containers": [container],
        "volumes": [volume for volume in host["volumes"] if volume["name"] in own_volumes],
    }
    # An autoscaler that tidied the head away would restart the whole job.
    annotations = OWN_COMMAND | {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    template = {"metadata": {"labels": {HEAD_OF: resource_name(spec.name)}, "annotations": annotations}, "spec": pod}
    add_volumes(template, spec, placement.mode)
    return template


def _common_variables(spec: JobSpec, container: dict[str, Any]) -> list[dict[str, Any]]:
    """Without those that come from JobSet. Ray sets MEGASCALE_* for the slices that the code joins."""
    from_jobset = (environ.SLICE_VARIABLE, environ.HOST_IN_SLICE_VARIABLE, environ.ATTEMPT_VARIABLE, "MEGASCALE_")
    return [it for it in container["env"] if it["name"] in spec.env or not it["name"].startswith(from_jobset)]


def _from_label(name: str, key: str) -> dict[str, Any]:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{key}']"}}}
