"""All the objects of a service. Its Service comes first: that holds the record, and owns the others."""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from tpu_nb._manifests import keys, ray, secret, service_pods, task
from tpu_nb._manifests.jobset import SCRATCH_FOLDER, WORKER_FOLDER, metadata
from tpu_nb._manifests.objects import patched
from tpu_nb._manifests.placement import Placement
from tpu_nb._manifests.service_pods import PORT_NAME, labels, template
from tpu_nb._manifests.volumes import worker_paths
from tpu_nb._model import services as model
from tpu_nb._model.services import ServiceRecord, ServiceSpec
from tpu_nb._model.spec import Manifest, version_of
from tpu_nb._protocol import contract, services
from tpu_nb._protocol.names import resource_name
from tpu_nb._worker.archive import worker_zip

LWS_API, MONITORING_API = "leaderworkerset.x-k8s.io/v1", "monitoring.googleapis.com/v1"
LWS_GROUP_INDEX = "leaderworkerset.sigs.k8s.io/group-index"
WAITING_PER_REPLICA = 5
_RBAC = "rbac.authorization.k8s.io"
# Kubernetes knows no way to pause these, so they are kept in the Service, and made at each start.
MADE_AT_EACH_START = ("RayService", "Job")


def path_of(namespace: str, api_version: str, kind: str, name: str = "") -> str:
    group = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    return f"{group}/namespaces/{namespace}/{kind.lower()}s/{name}".rstrip("/")


def workload_of(it: ServiceRecord) -> tuple[str, str, str]:
    """The API version, kind and name of what runs its replicas on TPUs."""
    if it.kind == "ray":
        return ray.API, "RayService", it.stem
    return (LWS_API, "LeaderWorkerSet", it.stem) if it.shape.hosts > 1 else ("apps/v1", "Deployment", it.stem)


def gpu_workload_of(it: ServiceRecord) -> tuple[str, str, str]:
    return "apps/v1", "Deployment", f"{it.stem}-gpu"


def anchor_name(name: str) -> str:
    """Of its Service. A JobSet makes one too, under the job's own name."""
    return f"{resource_name(name)}--serve"


def state_name(stem: str) -> str:
    return f"{stem}-state"


def service_objects(spec: ServiceSpec, namespace: str, placement: Placement) -> Manifest:
    def named(api_version: str, kind: str, name: str = spec.stem, **body: Any) -> dict[str, Any]:
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata(name, namespace), **body}

    capacity = str(placement.capacity) if placement.capacity else None
    record = spec.record("", capacity)
    config = spec.job.worker_config(hub_address="", scratch=SCRATCH_FOLDER, **worker_paths(spec.job))
    values = secret.contents(spec.job, config) | {
        services.PLAN_FILE: json.dumps(_plan(spec, record, namespace)).encode()
    }
    front_door = {
        "type": "ClusterIP",
        "selector": {keys.SERVICE: spec.stem, keys.TAKES_REQUESTS: "true"},
        "ports": [{"name": "http", "port": services.PORT, "targetPort": PORT_NAME}],
    }
    files: dict[str, Any] = {"binaryData": {contract.WORKER_FILE: base64.b64encode(worker_zip()).decode()}}
    files |= {"data": {contract.RAY_SHIM_FILE: ray.SHIM}} if spec.kind == "ray" else {}
    objects = [
        named("v1", "Service", anchor_name(spec.job.name), spec=front_door),
        named("v1", "Secret", stringData=dict.fromkeys(values, secret.REDACTED)),
        named("v1", "ConfigMap", **files),
        named("v1", "Secret", state_name(spec.stem)),
        named(f"{_RBAC}/v1", "Role", rules=_own_rights(record)),
        named(f"{_RBAC}/v1", "RoleBinding", **_binding(spec, namespace)),
        named(*workload_of(record), spec=_workload(spec, placement)),
    ]
    if spec.shape.hosts > 1 and spec.kind != "ray":  # or a replica's hosts could be of two slices
        objects[-1]["metadata"]["annotations"] = {"leaderworkerset.sigs.k8s.io/exclusive-topology": keys.NODE_POOL}
    if spec.fallback:
        objects.append(named(*gpu_workload_of(record), spec=_deployment(spec, placement, "gpu", 0)))
        watcher = {"ttlSecondsAfterFinished": 0, "template": template(spec, placement, "watcher")}
        objects.append(named("batch/v1", "Job", f"{spec.stem}-fallback", spec=watcher))
    if spec.most > spec.least:
        objects.append(named(MONITORING_API, "PodMonitoring", spec=_scraping(spec)))
        objects.append(named("autoscaling/v2", "HorizontalPodAutoscaler", spec=_autoscaler(spec, record)))
    objects[0]["metadata"]["annotations"] = {keys.RECORD: ""}
    if spec.job.patch:
        objects = patched(objects, spec.job.patch, namespace)
    secret.fill(objects[1], values)
    for name, part in service_pods.parts_of(spec).items():
        objects.append(named("v1", "Secret", name, data={contract.TASK_FILE: base64.b64encode(part).decode()}))
    # Keyed, so that it tells nothing of the tokens in it.
    seen = [
        list(_pod_templates(objects)),
        [it for it in objects if it["kind"] in ("Secret", "ConfigMap")],
        spec.made_by,
    ]
    revision = hmac.new(spec.job.token.encode(), json.dumps(seen).encode(), hashlib.sha256).hexdigest()[:12]
    for pod in _pod_templates(objects):
        pod["metadata"]["labels"][keys.REVISION] = revision
    objects[0]["metadata"]["labels"][keys.SERVICE] = spec.stem
    objects[0]["metadata"]["annotations"][keys.RECORD] = spec.record(revision, capacity).to_json()
    return objects


def _pod_templates(tree: object) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and keys.ROLE in tree.get("metadata", {}).get("labels", ()):
        yield tree
    elif isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _pod_templates(branch)


def _plan(spec: ServiceSpec, record: ServiceRecord, namespace: str) -> services.Plan:
    def pods(roles: str) -> str:
        query = urlencode({"labelSelector": f"{keys.SERVICE}={spec.stem},{keys.ROLE} in ({roles})"})
        return f"{path_of(namespace, 'v1', 'Pod')}?{query}"

    workload = path_of(namespace, *workload_of(record))
    plan = spec.plan(spec.port, spec.kind != "model", task.FOLDER, state_name(spec.stem))
    plan["stop"] = workload if spec.kind == "ray" else f"{workload}/scale"
    if spec.fallback:
        plan["tpu_pods"], plan["tpu_servers"] = pods("server,worker"), pods("server")
        plan["gpu_scale"] = f"{path_of(namespace, *gpu_workload_of(record))}/scale"
        plan["gpu_replicas"], plan["fallback_after"] = spec.least, model.FALLBACK_AFTER
    return plan


def _own_rights(record: ServiceRecord) -> list[dict[str, Any]]:
    """To pause it, and to fall back. They cannot change what it runs."""

    def rule(api_version: str, resource: str, verbs: str, *names: str) -> dict[str, Any]:
        group = api_version.rpartition("/")[0]
        only = {"resourceNames": list(names)} if names else {}
        return {"apiGroups": [group], "resources": [resource], "verbs": verbs.split(), **only}

    version, kind, name = workload_of(record)
    stop = ("rayservices", "delete") if kind == "RayService" else (f"{kind.lower()}s/scale", "get patch")
    rules = [rule("v1", "secrets", "get patch", state_name(record.stem)), rule(version, *stop, name)]
    if record.fallback:
        rules += [rule("apps/v1", "deployments/scale", "get patch", gpu_workload_of(record)[2])]
        rules += [rule("v1", "pods", "list")]
    return rules


def _binding(spec: ServiceSpec, namespace: str) -> dict[str, Any]:
    account = {"kind": "ServiceAccount", "name": spec.job.service_account or "default", "namespace": namespace}
    return {"roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": spec.stem}, "subjects": [account]}


def _workload(spec: ServiceSpec, placement: Placement) -> dict[str, Any]:
    if spec.kind == "ray":
        return _ray_service(spec, placement)
    if spec.shape.hosts == 1:
        return _deployment(spec, placement, "server", spec.least)
    group = {
        "size": spec.shape.hosts,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": template(spec, placement, "server"),
        "workerTemplate": template(spec, placement, "worker"),
    }
    updates = {"type": "RollingUpdate", "rollingUpdateConfiguration": {"maxSurge": 0, "maxUnavailable": 1}}
    return {"replicas": spec.least, "leaderWorkerTemplate": group, "rolloutStrategy": updates}


def _deployment(spec: ServiceSpec, placement: Placement, role: services.Role, replicas: int) -> dict[str, Any]:
    return {
        "replicas": replicas,
        "selector": {"matchLabels": labels(spec, role)},
        # A surge would need a spare slice.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "progressDeadlineSeconds": services.STARTUP_LIMIT,
        "revisionHistoryLimit": 0,
        "template": template(spec, placement, role),
    }


def _ray_service(spec: ServiceSpec, placement: Placement) -> dict[str, Any]:
    head, worker = template(spec, placement, "server"), template(spec, placement, "worker")
    for pod in (head, worker):
        pod["metadata"]["annotations"] |= ray.OWN_COMMAND
        container = pod["spec"]["containers"][0]
        container.pop("startupProbe", None)
        container.update(livenessProbe=ray.ALWAYS | {"periodSeconds": 600}, readinessProbe=dict(ray.ALWAYS))
    head["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
    # KubeRay sends the application once the head is ready.
    dashboard = {"tcpSocket": {"port": contract.RAY_DASHBOARD_PORT}, "periodSeconds": 1}
    head["spec"]["containers"][0]["readinessProbe"] = dashboard
    head["spec"]["containers"][0]["ports"].append({"name": "dashboard", "containerPort": contract.RAY_DASHBOARD_PORT})
    head["spec"]["containers"][0]["ports"].append({"name": "gcs-server", "containerPort": 6379})
    worker["spec"]["containers"][0]["env"].append(
        {"name": "BASH_ENV", "value": f"{WORKER_FOLDER}/{contract.RAY_SHIM_FILE}"}
    )
    workers = {
        "groupName": ray.GROUP,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), spec.least),
        "numOfHosts": spec.shape.hosts,
        "rayStartParams": {},
        "template": worker,
    }
    application = {"name": "app", "import_path": spec.what, "route_prefix": "/"}
    return {
        "serveConfigV2": json.dumps({"proxy_location": "HeadOnly", "applications": [application]}),
        "upgradeStrategy": {"type": "None"},  # a second cluster would need a second slice
        "rayClusterConfig": {
            "rayVersion": version_of("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": {"rayStartParams": {}, "template": head},
            "workerGroupSpecs": [workers],
        },
    }


def _scraping(spec: ServiceSpec) -> dict[str, Any]:
    path = "/metrics" if spec.kind == "model" else services.METRICS_PATH
    endpoint = {"port": PORT_NAME, "path": path, "interval": "15s"}
    return {"selector": {"matchLabels": labels(spec, "server")}, "endpoints": [endpoint]}


def _autoscaler(spec: ServiceSpec, record: ServiceRecord) -> dict[str, Any]:
    gauge = services.VLLM_WAITING if spec.kind == "model" else services.FRONT_WAITING
    waiting = {
        "metric": {"name": f"prometheus.googleapis.com|{gauge}|gauge"},
        "target": {"type": "AverageValue", "averageValue": str(WAITING_PER_REPLICA)},
    }
    return {
        "scaleTargetRef": dict(zip(("apiVersion", "kind", "name"), workload_of(record), strict=True)),
        "minReplicas": spec.least,
        "maxReplicas": spec.most,
        "metrics": [{"type": "Pods", "pods": waiting}],
        "behavior": {
            # Requests go on waiting while a new replica starts, and none waits once the replicas keep up.
            "scaleUp": {"policies": [{"type": "Pods", "value": 1, "periodSeconds": 600}]},
            "scaleDown": {"stabilizationWindowSeconds": 1200},
        },
    }
