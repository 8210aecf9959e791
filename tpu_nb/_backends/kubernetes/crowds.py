"""Listing the pods of very large jobs. GKE writes all peers' names into each, so 2,304 of them take 150 MB.

A table of them is small. Those whose rows look alike form a group, of which only a few are read whole: the first to
change and the last. The others get what their group has in common, and never another pod's cause of failure.
"""

from __future__ import annotations

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.mirrors import LONG, Mirrors
from tpu_nb._backends.kubernetes.pods import label
from tpu_nb._manifests import keys

_JOB_LABELS = (keys.JOBSET_NAME, "ray.io/cluster", "leaderworkerset.sigs.k8s.io/name", "batch.kubernetes.io/job-name")
_KIND_LABELS = ("jobset.sigs.k8s.io/replicatedjob-name", "ray.io/node-type", keys.JOBSET_UID, keys.ATTEMPT)
_COMMON_CONDITIONS = ("PodScheduled", "Ready", "ContainersReady")
_AT_EACH_END = 4
_NO_NODE = "<none>"


class Crowds:
    def __init__(self, api: Api) -> None:
        self._api, self._mirrors = api, Mirrors(api)
        self._whole: dict[str, Item] = {}  # the pods that were last read, by UID

    def pods(self, path: str, expected: int, labels: str = "", fields: str = "") -> list[Item]:
        """Those that were read whole come first."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        if expected <= LONG:
            return self._api.items(path, **query)
        # From the API server's cache, which is as current as a watch. Otherwise it may read every pod whole from etcd.
        rows = self._mirrors.items(path, includeObject="Metadata", resourceVersion=0, **query)
        jobs = [_job_of(row) for row in rows]
        crowds = {job for job, count in Counter(jobs).items() if job and count > LONG}
        groups: dict[object, list[Item]] = {}
        for job, row in zip(jobs, rows, strict=True):
            if job in crowds:
                groups.setdefault((job, *_looks(row)), []).append(row)
        apart = ",".join(filter(None, [labels, *(f"{key}!={name}" for key, name in sorted(crowds))]))
        others = [] if crowds.issuperset(jobs) else self._mirrors.items(path, **query | {"labelSelector": apart})
        return others + self._of_groups([sorted(group, key=_change) for group in groups.values()])

    def _of_groups(self, groups: list[list[Item]]) -> list[Item]:
        chosen = [row for it in groups for row in (it[len(it) // 2], *it[:_AT_EACH_END], *it[-_AT_EACH_END:])]
        by_uid = {row["metadata"]["uid"]: row for row in chosen}
        with ThreadPoolExecutor(8) as pool:
            self._whole = whole = {pod["metadata"]["uid"]: pod for pod in pool.map(self._read, by_uid.values()) if pod}
        pods = list(whole.values())
        for group in groups:
            # One that has gone or changed since its row was read has left the group, as its fellows will.
            read = (row for row in (group[len(group) // 2], *group) if row["metadata"]["uid"] in whole)
            best = max(read, key=self._is_current, default=None)
            typical = _common(whole[best["metadata"]["uid"]] if best else {})
            pods += [_like(typical, row) for row in group if row["metadata"]["uid"] not in by_uid]
        return pods

    def _is_current(self, row: Item) -> bool:
        known = self._whole.get(row["metadata"]["uid"])
        return bool(known and known["metadata"]["resourceVersion"] == row["metadata"]["resourceVersion"])

    def _read(self, row: Item) -> Item | None:
        """By a list of one, since the rights that we ship do not allow getting a pod."""
        metadata = row["metadata"]
        if self._is_current(row) and (known := self._whole.get(metadata["uid"])):
            return known
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods"
        return next(iter(self._api.items(path, fieldSelector=f"metadata.name={metadata['name']}")), None)


def _job_of(row: Item) -> tuple[str, str] | None:
    return next(((key, name) for key in _JOB_LABELS if (name := label(row, key))), None)


def _looks(row: Item) -> tuple[object, ...]:
    """A pod whose node is lost shows nothing in its cells, but its status has then been written by a controller."""
    metadata, cells = row["metadata"], row["cells"]
    writers = {it.get("manager") for it in metadata.get("managedFields", ()) if it.get("subresource") == "status"}
    kind = metadata["namespace"], *(label(row, key) for key in _KIND_LABELS)
    state = cells["Ready"], cells["Status"], cells["Node"] == _NO_NODE, "deletionTimestamp" in metadata
    return kind, state, frozenset(writers)


def _change(row: Item) -> tuple[str, int]:
    return row["metadata"].get("deletionTimestamp", ""), int(row["metadata"]["resourceVersion"])


def _common(pod: Item) -> Item:
    def plain(container: Item) -> Item:
        state = {name: {"exitCode": 0} if name == "terminated" else {} for name in container.get("state", ())}
        return {"name": container["name"], "state": state}

    status = pod.get("status", {})
    common = {
        "phase": status.get("phase"),
        "conditions": [it for it in status.get("conditions") or () if it["type"] in _COMMON_CONDITIONS],
        "containerStatuses": list(map(plain, status.get("containerStatuses", ()))),
    }
    return {"spec": pod.get("spec") or {"containers": [{"image": ""}], "volumes": []}, "status": common}


def _like(typical: Item, row: Item) -> Item:
    node = None if row["cells"]["Node"] == _NO_NODE else row["cells"]["Node"]
    return {**typical, "metadata": row["metadata"], "spec": {**typical["spec"], "nodeName": node}}
