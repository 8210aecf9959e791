"""Services on Kubernetes. Its controllers keep them up, so this only writes and reads their objects."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from tpu_nb._backends.base import Progress
from tpu_nb._backends.kubernetes import serving_checks, waits
from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.failures import Conflict, Forbidden, NotFound
from tpu_nb._backends.kubernetes.pods import condition, created, label, unschedulable, worker_state
from tpu_nb._backends.kubernetes.ray import RayJobs
from tpu_nb._manifests import Placement, keys
from tpu_nb._manifests.service import (
    LWS_GROUP_INDEX,
    MADE_AT_EACH_START,
    anchor_name,
    gpu_workload_of,
    path_of,
    service_objects,
    state_name,
    workload_of,
)
from tpu_nb._model.records import JobStatus, LogLine, parse_log_line
from tpu_nb._model.services import Replica, ServiceInfo, ServiceRecord, ServiceSpec
from tpu_nb._model.spec import JobSpec, Manifest
from tpu_nb._protocol import contract, services
from tpu_nb._transport.stream import Stream
from tpu_nb._worker.serving.control import decoded, encoded
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError

_STAYS = ("Service", "Secret", "ConfigMap", "Role", "RoleBinding")  # these go with the Service
_POLL = 0.5


class KubernetesServices:
    def __init__(
        self, api: Api, place: Callable[[JobSpec, bool], Placement], tunnel: Callable[[str, int], Stream]
    ) -> None:
        self._api, self._place, self._tunnel = api, place, tunnel

    def apply(self, spec: ServiceSpec, progress: Progress) -> None:
        for folder in (it for it in (*spec.job.volumes, spec.weights) if it and it.kind == "folder"):
            raise TpuError(f'Pods cannot see the folder {folder}. Use "gs://BUCKET/PATH" or "pvc://CLAIM/PATH".')
        anchor = self._api.find(self._path("v1", "Service", anchor_name(spec.job.name)))
        if anchor and not label(anchor, keys.SERVICE):
            raise TpuError(f"The Service {anchor['metadata']['name']} is not tpu_nb's. Choose another name.")
        old = self._read(anchor) if anchor else None
        if old and (kept := self._api.find(self._path("v1", "Secret", old.record.stem))):
            token = base64.b64decode(kept["data"][contract.TOKEN_FILE]).decode()
            spec = dataclasses.replace(spec, job=dataclasses.replace(spec.job, token=token))
        can_scrape = serving_checks.require(self._api, spec, RayJobs(self._api))
        objects = service_objects(spec, self._api.namespace, self._placement(spec, old))
        objects = [it for it in objects if can_scrape or it["kind"] != "PodMonitoring"]
        head, *rest = objects
        record = ServiceRecord.from_json(head["metadata"]["annotations"][keys.RECORD])
        head["metadata"]["annotations"] |= {
            keys.PARTS: json.dumps([_identity(it) for it in rest if it["kind"] not in _STAYS]),
            keys.AT_EACH_START: json.dumps([it for it in rest if it["kind"] in MADE_AT_EACH_START]),
        }
        for item in objects:  # one that is refused must not leave the service half changed
            if item["kind"] not in ("Job", "RoleBinding"):  # a binding is refused until its Role is there
                self._apply(item, dryRun="All")
        if anchor and old:
            self._make_way(anchor, old, record, objects, progress)
        anchor = self._apply(head)
        replicas = min(max(old.wanted if old else 0, spec.least), spec.most)
        for item in (it for it in rest if it["kind"] not in MADE_AT_EACH_START):
            if _identity(item) == workload_of(record):
                item["spec"]["replicas"] = replicas
            elif _identity(item) == gpu_workload_of(record) and old:
                item["spec"]["replicas"] = sum(it.on_gpu for it in old.replicas)
            self._apply(_owned(item, anchor))
            if item["metadata"]["name"] == state_name(record.stem):
                self._begin(record, keep_failure=False)
        self._make_the_rest(anchor, replicas)

    def find(self, name: str) -> ServiceInfo | None:
        return self._read(anchor) if (anchor := self._anchor(name)) else None

    def all(self) -> list[ServiceInfo]:
        return list(map(self._read, self._api.items(self._api.path("services"), labelSelector=keys.SERVICE)))

    def ready(self, record: ServiceRecord) -> list[Replica]:
        return [it for it in _replicas(record, self._pods(record), True) if it.is_ready]

    def scale(self, info: ServiceInfo, replicas: int, progress: Progress) -> None:
        record = info.record
        if not (anchor := self._anchor(record.name)):
            return
        self._begin(record, keep_failure=bool(replicas and info.wanted))
        if record.kind != "ray":
            self._set_replicas(workload_of(record), replicas)
        elif replicas != info.wanted:
            self._remove([workload_of(record)], record, progress if replicas else None)
        if replicas:
            self._make_the_rest(anchor, replicas)
        elif record.fallback:
            self._set_replicas(gpu_workload_of(record), 0)

    def tend(self, info: ServiceInfo) -> None:
        """Replicas that have lost their TPUs get another watcher."""
        is_stranded = info.record.fallback and not any(it.since or it.on_gpu for it in info.replicas)
        if is_stranded and (anchor := self._anchor(info.record.name)):
            self._make_the_rest(anchor, info.wanted)

    def delete(self, info: ServiceInfo, progress: Progress) -> None:
        if anchor := self._anchor(info.record.name):
            with contextlib.suppress(NotFound):
                self._api.call("DELETE", self._path(*_identity(anchor)), propagationPolicy="Background")
            self._remove(_parts(anchor), info.record, progress)

    def dial(self, record: ServiceRecord, replica: Replica) -> Stream:
        return self._tunnel(replica.name, services.PORT if record.kind == "model" else services.FRONT_PORT)

    def lines(self, info: ServiceInfo, most: int) -> list[LogLine]:
        pods = [it for it in self._pods(info.record) if label(it, keys.ROLE) != "watcher"]
        pods.sort(key=lambda it: (label(it, LWS_GROUP_INDEX) or "", label(it, keys.ROLE) == "worker", created(it)))
        return [line for number, pod in enumerate(pods) for line in self._lines_of(pod, number, most)]

    def why_waiting(self, info: ServiceInfo) -> str:
        """Empty once the servers' own logs can tell."""
        record = info.record
        pods = [it for it in self._pods(record) if label(it, keys.REVISION) == record.revision]
        on_gpus = [it for it in pods if label(it, keys.ROLE) == "gpu"]
        pods = [it for it in on_gpus or pods if label(it, keys.ROLE) != "watcher"]
        for status in (status for pod in pods for status in pod["status"].get("containerStatuses", ())):
            if status.get("lastState", {}).get("terminated", {}).get("reason") == "OOMKilled":
                raise TpuError(f"Service {record.name!r} ran out of the host's memory. Use a larger shape.")
        if pods and all("running" in worker_state(pod) for pod in pods):
            return ""
        if refusal := next(filter(None, map(unschedulable, on_gpus)), None):
            return f"No {record.shape} could be had, and no node has a free {record.fallback} yet: {refusal}"
        is_held = any(f"Insufficient {keys.TPU}" in (unschedulable(pod) or "") for pod in pods)
        try:
            job = info.as_job(JobStatus.QUEUED if is_held else JobStatus.PENDING)
            reason = waits.explain(job, pods, self._events(record))
        except waits.NoNode as wait:
            return wait.with_hope() if record.fallback else wait.without_hope()
        except waits.Blocked:
            return f"Waiting for a free {record.shape}. If your live job holds it, tpu.stop() ends that"
        return reason if pods or "JobSet" not in reason else "Waiting for Kubernetes to make the pods"

    def _placement(self, spec: ServiceSpec, old: ServiceInfo | None) -> Placement:
        try:
            return self._place(spec.job, True)
        except SliceBusy as error:
            if not (old and old.replicas):
                print(f"The service will wait for a slice. {error}", file=sys.stderr)
        except SliceUnavailable:
            if not spec.fallback:
                raise
        return self._place(spec.job, False)

    def _make_way(
        self, anchor: Item, old: ServiceInfo, record: ServiceRecord, objects: Manifest, progress: Progress
    ) -> None:
        """An update waits for each replica to be ready before it goes on, which a broken one never is."""
        outdated = set(_parts(anchor)) - set(map(_identity, objects))
        if old.record.revision != record.revision or (record.kind == "ray" and old.wanted != record.least):
            outdated |= {it for it in _parts(anchor) if it[1] in MADE_AT_EACH_START}
            if not any(it.is_ready and not it.on_gpu for it in old.replicas):
                outdated.add(workload_of(old.record))
        self._remove(sorted(outdated), old.record, None)
        while any(self._api.find(self._path(*it)) for it in outdated):
            progress("Removing what the service was before")
            time.sleep(_POLL)

    def _remove(self, parts: list[tuple[str, str, str]], record: ServiceRecord, progress: Progress | None) -> None:
        """With `progress`, it waits until the slices are free."""
        for part in parts:
            with contextlib.suppress(NotFound):
                self._api.call("DELETE", self._path(*part), propagationPolicy="Background")
        while progress and self._pods(record, leaving_too=True):
            progress(f"Waiting for the pods of service {record.name!r} to end")
            time.sleep(_POLL)

    def _make_the_rest(self, anchor: Item, replicas: int) -> None:
        for item in json.loads(anchor["metadata"]["annotations"][keys.AT_EACH_START]):
            for group in item["spec"].get("rayClusterConfig", {}).get("workerGroupSpecs", [])[:1]:
                group.update(dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), replicas))
            with contextlib.suppress(Conflict):
                self._api.call("POST", self._path(item["apiVersion"], item["kind"]), _owned(item, anchor))

    def _begin(self, record: ServiceRecord, keep_failure: bool) -> None:
        state: services.State = {"active": time.time(), "paused": ""}
        if not keep_failure:
            state["failure"] = None
        self._api.call("PATCH", self._path("v1", "Secret", state_name(record.stem)), {"data": encoded(state)})

    def _read(self, anchor: Item) -> ServiceInfo:
        record = ServiceRecord.from_json(anchor["metadata"]["annotations"][keys.RECORD])
        workload = self._api.find(self._path(*workload_of(record))) or {"spec": {}}
        state = decoded(self._api.find(self._path("v1", "Secret", state_name(record.stem))) or {})
        wanted, failure = workload["spec"].get("replicas", 0), state.get("failure")
        if groups := workload["spec"].get("rayClusterConfig", {}).get("workerGroupSpecs"):
            wanted, failure = groups[0]["replicas"], failure or _ray_failure(record, workload)
        replicas = _replicas(record, self._pods(record), record.kind != "ray" or bool(condition(workload, "Ready")))
        address = f"http://{anchor['metadata']['name']}.{self._api.namespace}.svc:{services.PORT}"
        failure = failure if failure and failure["revision"] == record.revision else None
        return ServiceInfo(record, created(anchor), wanted, replicas, failure, state.get("paused", ""), address)

    def _anchor(self, name: str) -> Item | None:
        anchor = self._api.find(self._path("v1", "Service", anchor_name(name)))
        return anchor if anchor and label(anchor, keys.SERVICE) else None

    def _pods(self, record: ServiceRecord, leaving_too: bool = False) -> list[Item]:
        pods = self._api.items(self._api.path("pods"), labelSelector=f"{keys.SERVICE}={record.stem}")
        return [pod for pod in pods if leaving_too or "deletionTimestamp" not in pod["metadata"]]

    def _events(self, record: ServiceRecord) -> list[Item]:
        with contextlib.suppress(Forbidden):
            events = self._api.items(self._api.path("events"))
            ours = (it for it in events if it["involvedObject"].get("name", "").startswith(record.stem))
            return sorted(ours, key=lambda event: int(event["metadata"]["resourceVersion"]))
        return []

    def _lines_of(self, pod: Item, number: int, most: int) -> list[LogLine]:
        if not worker_state(pod).keys() & {"running", "terminated"} and not _restarts(pod):
            return []
        query = {"container": keys.CONTAINER, "tailLines": most}
        try:
            with self._api.stream("GET", f"{self._api.path('pods')}/{pod['metadata']['name']}/log", None, query) as log:
                raws = log.read().decode(errors="replace").splitlines()
        except Forbidden:
            raise
        except TpuError as error:
            raws = [f"[This log cannot be read. {error}]"]
        return [line for raw in raws if (line := parse_log_line(raw, number, datetime.now(UTC)))]

    def _set_replicas(self, workload: tuple[str, str, str], replicas: int) -> None:
        self._api.call("PATCH", f"{self._path(*workload)}/scale", {"spec": {"replicas": replicas}})

    def _apply(self, item: Item, **query: str) -> Item:
        path = self._path(*_identity(item))
        return self._api.call(
            "PATCH", path, item, fieldManager=keys.US, force="true", fieldValidation="Strict", **query
        )

    def _path(self, api_version: str, kind: str, name: str = "") -> str:
        return path_of(self._api.namespace, api_version, kind, name)


def _identity(item: Item) -> tuple[str, str, str]:
    return item["apiVersion"], item["kind"], item["metadata"]["name"]


def _parts(anchor: Item) -> list[tuple[str, str, str]]:
    return [(version, kind, name) for version, kind, name in json.loads(anchor["metadata"]["annotations"][keys.PARTS])]


def _owned(item: Item, anchor: Item) -> Item:
    owner = {"apiVersion": "v1", "kind": "Service", **{key: anchor["metadata"][key] for key in ("name", "uid")}}
    return item | {"metadata": item["metadata"] | {"ownerReferences": [owner]}}


def _restarts(pod: Item) -> int:
    return sum(it.get("restartCount", 0) for it in pod["status"].get("containerStatuses", ()))


def _replicas(record: ServiceRecord, pods: list[Item], may_be_ready: bool) -> tuple[Replica, ...]:
    return tuple(
        Replica(
            pod["metadata"]["name"],
            may_be_ready and condition(pod, "Ready") is not None,
            datetime.fromisoformat(start) if (start := pod["status"].get("startTime")) else None,
            label(pod, keys.REVISION) == record.revision,
            label(pod, keys.ROLE) == "gpu",
            _restarts(pod),
        )
        for pod in pods
        if label(pod, keys.TAKES_REQUESTS) and pod["status"].get("phase") not in ("Failed", "Succeeded")
    )


def _ray_failure(record: ServiceRecord, ray_service: Item) -> services.Failure | None:
    for cluster in ("activeServiceStatus", "pendingServiceStatus"):
        for app in ray_service.get("status", {}).get(cluster, {}).get("applicationStatuses", {}).values():
            if app.get("status") == "DEPLOY_FAILED":
                parts = [app, *app.get("serveDeploymentStatuses", {}).values()]
                lines = [line for part in parts for line in part.get("message", "").splitlines()]
                return {"revision": record.revision, "how": "Ray Serve could not deploy it", "lines": lines}
    return None
