"""The objects that record jobs in one namespace: JobSets or RayJobs, with their pods and events."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from tpu_nb._backends.busy import name_taken
from tpu_nb._backends.kubernetes.api import Api, Item, group_path
from tpu_nb._backends.kubernetes.crowds import Crowds
from tpu_nb._backends.kubernetes.earlier import earlier_runs
from tpu_nb._backends.kubernetes.failures import Conflict, Forbidden, NotFound
from tpu_nb._backends.kubernetes.jobsets import JobSets
from tpu_nb._backends.kubernetes.mirrors import LONG, Mirrors
from tpu_nb._backends.kubernetes.pods import attempt_of, created, has_ended, job_info, label, of_run, status_from_pods
from tpu_nb._backends.kubernetes.ray import RayJobs
from tpu_nb._manifests import hold, keys
from tpu_nb._manifests.controllers import JOBSET, controller_of
from tpu_nb._manifests.record import read_record
from tpu_nb._manifests.secret import files_name
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.spec import JobSpec, Manifest
from tpu_nb._protocol.contract import TASK_FILE
from tpu_nb._protocol.names import resource_name
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._protocol.workloads import Workload
from tpu_nb.errors import TpuError

_DELETE_PATIENCE = 20.0
_ABANDONED = timedelta(minutes=10)  # on hold for this long, its notebook has died
_AT_ONCE = 8
_WAITING = (JobStatus.QUEUED, JobStatus.PENDING)


class Store:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._jobsets, self._rayjobs = JobSets(api), RayJobs(api)
        self._all_pods = api.path("pods")
        self._crowds, self._mirrors = Crowds(api), Mirrors(api)

    def resource(self, workload: Workload) -> JobSets | RayJobs:
        return self._jobsets if controller_of(workload) is JOBSET else self._rayjobs

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        jobset = self._latest(name)
        if jobset and uid not in (None, jobset["metadata"]["uid"]):
            return next((run.info for run in earlier_runs(jobset) if run.info.uid == uid), None)
        return next(iter(self.infos([jobset] if jobset else [])), None)

    def listing(self) -> list[Item]:
        return self._jobsets.ours() + self._rayjobs.ours()

    def await_change(self, job: JobInfo, timeout: float) -> None:
        name = resource_name(job.name)
        if job.status in _WAITING and job.hosts <= LONG and not job.forming:  # or each change would wake us
            path, query = self._all_pods, {"labelSelector": f"{keys.JOBSET_NAME}={name}"}
        else:
            path, query = self.resource(job.workload).path, {"fieldSelector": f"metadata.name={name}"}
        if timeout < 1:  # a watch counts in whole seconds
            time.sleep(timeout)
            return
        version = self._api.get(path, **query)["metadata"]["resourceVersion"]
        if self.find(job.name, job.uid) == job:
            self._api.await_event(path, timeout, resourceVersion=version, **query)

    def cancel(self, job: JobInfo, patience: float) -> None:
        """Hosts that leave by themselves keep their logs."""
        path = self._path_of(job)
        mark = {"uid": job.uid, "annotations": {keys.CANCELLED: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}}
        with contextlib.suppress(NotFound, Conflict):
            if not self.record(job):
                return
            self._api.call("PATCH", path, {"metadata": mark})
            deadline = time.monotonic() + patience
            while not has_ended(self._api.get(path)):
                if time.monotonic() >= deadline:
                    if job.queue:  # Kueue would let it run again
                        self.delete(job)
                        return
                    self._api.call("PATCH", path, {"metadata": {"uid": job.uid}, "spec": {"suspend": True}})
                    self._await_release(job)
                    break
                time.sleep(0.2)

    def delete(self, job: JobInfo) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": job.uid}}
        with contextlib.suppress(NotFound, Conflict):
            self._api.call("DELETE", self._path_of(job), options)
            self.resource(job.workload).await_removal(job)
            self._await_release(job)

    def clear_abandoned(self, listing: list[Item], name: str) -> None:
        """Removes the jobs that were never made whole: any of this name, and those whose notebooks have died."""
        for item in filter(hold.is_on_hold, listing):
            if item["metadata"]["name"] == resource_name(name) or datetime.now(UTC) - created(item) > _ABANDONED:
                self._discard(item)

    def empty_task(self, job: JobInfo) -> None:
        """For a job that has ended. Its hosts empty a large task too, if they can.

        The rights that we ship do not allow deleting."""
        paths = [f"{self._api.path('secrets')}/{name}" for name in job.task_secrets or filter(None, [job.small_task])]
        with contextlib.suppress(Forbidden, NotFound):
            if paths and self._api.get(paths[-1]).get("data", {}).get(TASK_FILE):
                for path in paths:
                    self._api.call("PATCH", path, {"data": {TASK_FILE: ""}})

    def check(self, objects: Manifest, spec: JobSpec) -> None:
        """Raises what the server has against the JobSet or RayJob, other than that its name is taken."""
        with contextlib.suppress(Conflict):
            self._api.call(
                "POST", self.resource(spec.workload).path, objects[0], fieldValidation="Strict", dryRun="All"
            )

    def create(self, objects: Manifest, spec: JobSpec) -> JobInfo:
        """The JobSet or RayJob comes first, so that it can own the rest, and stays on hold until that is there."""
        resource = self.resource(spec.workload)
        try:
            held = self._create_on_hold(objects[0], spec)
            name, uid = held["metadata"]["name"], held["metadata"]["uid"]
            owner = {"apiVersion": held["apiVersion"], "kind": held["kind"], "name": name, "uid": uid}
            self._create_owned(objects[1:], owner)
            if spec.task_holder is not spec and (record := read_record(held)):
                for secret in record.task_secrets:
                    self._share(secret, owner)
            job = job_info(self._api.call("PATCH", f"{resource.path}/{name}", hold.letting_go(objects[0], held)))
            assert job
            return job
        except BaseException:
            with contextlib.suppress(TpuError):  # a request may have landed though its answer never came
                found = resource.find(spec.name)
                if found and (record := read_record(found)) and record.secret == files_name(spec):
                    self._discard(found)
            raise

    def record(self, job: JobInfo) -> Item | None:
        """The job's JobSet or RayJob, if this run of it is still there."""
        jobset = self._api.find(self._path_of(job))
        return jobset if jobset and jobset["metadata"]["uid"] == job.uid else None

    def ledger_address(self, job: JobInfo) -> str | None:
        """Also of an earlier run."""
        item = self.record(job)
        if not item and (latest := self._latest(job.name)):
            item = next((run.item for run in earlier_runs(latest) if run.info.uid == job.uid), None)
        return record.ledger if item and (record := read_record(item)) else None

    def pods(self, job: JobInfo, attempt: int | None = None, selector: str = "") -> list[Item]:
        labels = f"{keys.JOBSET_NAME}={resource_name(job.name)}{selector}"
        return of_run(job, self._crowds.pods(self._all_pods, 1 if selector else job.hosts, labels), attempt)

    def first_pod(self, job: JobInfo) -> Item | None:
        """Host 0's newest."""
        pods = self.pods(job, selector="".join(f",{key}=0" for key in controller_of(job.workload).index_labels))
        return max(pods, key=lambda pod: (attempt_of(pod), created(pod)), default=None)

    def events(self, job: JobInfo) -> list[Item]:
        """Those of the JobSet, its Jobs and their pods, oldest first. A user may lack the right to them."""
        ours = re.compile(f"{resource_name(job.name)}({controller_of(job.workload).object_suffix})?")
        with contextlib.suppress(Forbidden):
            events = [
                event
                for event in (self._mirrors if job.hosts > LONG else self._api).items(self._api.path("events"))
                if ours.fullmatch(event["involvedObject"].get("name", "")) and created(event) >= job.created
            ]
            return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))
        return []

    def _latest(self, name: str) -> Item | None:
        return self._jobsets.find(name) or self._rayjobs.find(name)

    def _create_on_hold(self, item: Item, spec: JobSpec) -> Item:
        try:
            path = self.resource(spec.workload).path
            return self._api.call("POST", path, hold.on_hold(item), fieldValidation="Strict")
        except Conflict:
            if other := self.find(spec.name):
                raise name_taken(other) from None
            raise TpuError(
                f"A {item['kind']} that is not tpu_nb's, or that another notebook is just making, has the name "
                f"{spec.name!r}. Choose another."
            ) from None

    def _create_owned(self, objects: Manifest, owner: Item) -> None:
        def create(item: Item) -> None:
            item["metadata"]["ownerReferences"] = [owner]
            self._api.call("POST", self._collection(item), item, fieldValidation="Strict")

        # The Secrets of a sweep's trials can be many. They come last, and their order does not matter.
        in_order = max(number for number, item in enumerate(objects, 1) if item["kind"] != "Secret") + _AT_ONCE
        for item in objects[:in_order]:
            create(item)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(create, objects[in_order:]))

    def _share(self, secret: str, owner: Item) -> None:
        """It then goes with the last of its owners."""
        path = f"{self._api.path('secrets')}/{secret}"
        owners = [*self._api.get(path)["metadata"]["ownerReferences"], owner]
        self._api.call("PATCH", path, {"metadata": {"ownerReferences": owners}})

    def _discard(self, item: Item) -> None:
        if job := job_info(item):
            self.delete(job)

    def _collection(self, item: Item) -> str:
        if item["kind"] in ("Secret", "ConfigMap", "Role", "RoleBinding"):
            return self._api.path(f"{item['kind'].lower()}s", item["apiVersion"])
        known = (self._api.find(group_path(item["apiVersion"])) or {}).get("resources", ())
        for resource in known:
            if resource["kind"] == item["kind"] and resource["namespaced"] and "/" not in resource["name"]:
                return self._api.path(resource["name"], item["apiVersion"])
        raise TpuError(
            f"patch added {a_or_an(item['kind'])}, which no namespace of this cluster can hold. Leave it out."
        )

    def _await_release(self, job: JobInfo) -> None:
        """Until no pod counts as holding a slice. One on a lost node may never finish ending."""
        deadline = time.monotonic() + _DELETE_PATIENCE
        while time.monotonic() < deadline and any("deletionTimestamp" not in pod["metadata"] for pod in self.pods(job)):
            time.sleep(0.1)

    def infos(self, jobsets: list[Item]) -> list[JobInfo]:
        """Oldest first. A job that is still on hold does not exist yet."""
        whole = (jobset for jobset in sorted(jobsets, key=created) if not hold.is_on_hold(jobset))
        jobs = list(filter(None, map(job_info, whole)))
        pending = {resource_name(job.name): job for job in jobs if job.status is JobStatus.PENDING}
        pods: dict[str | None, list[Item]] = {}
        pods.update({name: self.pods(job) for name, job in pending.items() if job.hosts > LONG})
        if small := ",".join(name for name in pending if name not in pods):
            for pod in self._api.items(self._all_pods, labelSelector=f"{keys.JOBSET_NAME} in ({small})"):
                pods.setdefault(label(pod, keys.JOBSET_NAME), []).append(pod)
        refined = {
            job.uid: dataclasses.replace(
                job, status=status_from_pods(job, of_run(job, pods.get(name, ()), job.restarts))
            )
            for name, job in pending.items()
        }
        return [refined.get(job.uid, job) for job in jobs]

    def _path_of(self, job: JobInfo) -> str:
        return f"{self.resource(job.workload).path}/{resource_name(job.name)}"
