"""The back end of JobSets and RayJobs."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from tpu_nb._backends.base import (
    MOST_EARLIER_RUNS,
    LogsGone,
    Progress,
    SecretGone,
    StoredFiles,
    ended_long_ago,
    find_again,
)
from tpu_nb._backends.busy import name_taken
from tpu_nb._backends.kubernetes import bundles, dynamic, earlier, losses, waits
from tpu_nb._backends.kubernetes.api import Api, Item, group_path
from tpu_nb._backends.kubernetes.checks import kubernetes_checks, lacking_rights
from tpu_nb._backends.kubernetes.failures import Conflict, Forbidden, NotFound
from tpu_nb._backends.kubernetes.fetching import fetch
from tpu_nb._backends.kubernetes.fleet import Fleet
from tpu_nb._backends.kubernetes.hosts import host_states
from tpu_nb._backends.kubernetes.installer import Installer
from tpu_nb._backends.kubernetes.kueue import Kueue
from tpu_nb._backends.kubernetes.logs import JobLogs
from tpu_nb._backends.kubernetes.notices import notices
from tpu_nb._backends.kubernetes.services import KubernetesServices
from tpu_nb._backends.kubernetes.sites import Offer, Site
from tpu_nb._backends.kubernetes.slicer import Slicer
from tpu_nb._backends.kubernetes.store import Store
from tpu_nb._backends.kubernetes.tunnel import open_tunnel
from tpu_nb._hardware import Shape
from tpu_nb._manifests import (
    STANDARD,
    Placement,
    as_asked,
    job_objects,
    keys,
    ledger,
    network,
    on_cubes,
    ray,
    redacted,
    rights,
)
from tpu_nb._manifests.controllers import controller_of
from tpu_nb._manifests.record import read_record
from tpu_nb._manifests.slices import to_be_formed
from tpu_nb._model.records import Check, JobInfo, JobStatus, LogLine, LogScope, SliceInfo
from tpu_nb._model.snapshots import Cube, HostHealth
from tpu_nb._model.spec import JobSpec, Manifest, PoolRequest, current_user
from tpu_nb._plans import ClusterName, Existing, Plan, make_plan
from tpu_nb._protocol import contract, facts, logformat, sweeps, wire
from tpu_nb._protocol.contract import final_status
from tpu_nb._protocol.names import resource_name
from tpu_nb._transport.stream import HostDown, Stream, greet
from tpu_nb.errors import SliceUnavailable, TpuError


def has_expired(job: JobInfo) -> bool:
    """Whether it ended long ago, and no controller will remove it."""
    # A JobSet that was cancelled by force is only suspended, so its own expiry never begins. A RayJob has none.
    stays = job.status is JobStatus.CANCELLED or not controller_of(job.workload).keeps_pods
    return stays and ended_long_ago(job)


class KubernetesBackend:
    simulated = False

    def __init__(self, target: str, api: Api, log_scope: LogScope, fleet: Fleet | None = None) -> None:
        self.target = target
        self.log_scope = log_scope
        self._api = api
        self._fleet = fleet or Fleet(api)
        self._kueue = Kueue(api)
        self._slicer = Slicer(api, self.find)
        self._store = Store(api)
        self.services = KubernetesServices(api, self._place_replica, self._tunnel)
        self._endings: dict[str, JobStatus] = {}  # by uid

    def user(self) -> str:
        return current_user()  # a kubeconfig's own name for the user is often shared

    def check(self) -> Iterator[Check]:
        return kubernetes_checks(self._api, self._fleet)

    def plan(self, request: PoolRequest) -> Plan:
        scope = self.log_scope
        where = ClusterName(*filter(None, (scope.project, scope.location, scope.cluster)))
        note = 'Through kube:// only pools that have nodes are seen. connect("gke://...") sees them all.'
        sites = [site for site in self._visible_sites(request) if not site.offer.compute_class]
        offer, count = (Counter(site.offer for site in sites).most_common(1) or [(Offer(), 0)])[0]
        fitting = [site.name for site in sites if site.offer == offer]
        capacity = offer.capacity if count else None
        existing = Existing(where, scope.namespace, capacity=capacity, zone=offer.zone, fitting=fitting)
        return make_plan(request, existing, [note])

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        if not (request.dynamic and self.cubes()) and self.plan(request)._missing():
            raise SliceUnavailable(
                f"Node pools are made by Google's API, which {self.target} does not reach. Connect to "
                '"gke://PROJECT/LOCATION/CLUSTER" instead, or give the cluster\'s admin cluster.plan(...).'
            )
        return "Nothing is missing."

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        stop()
        return f'Nothing was removed: {self.target} does not reach node pools. Connect to "gke://..." for that.'

    def install(self, controllers: Sequence[str], progress: Progress) -> str:
        installer = Installer(self._api, progress)
        return "\n".join(
            installer.install(release, bundle) if bundle or release.version else self._install_ray(progress)
            for release, bundle in bundles.chosen(controllers)
        )

    def slices(self) -> list[SliceInfo]:
        jobs = self.jobs()
        formed = dynamic.formed(self._slicer, jobs, self._api.namespace)
        return self._fleet.slices([job for job in jobs if formed is None or not job.dynamic]) + (formed or [])

    def cubes(self) -> list[Cube]:
        return dynamic.cubes(self._slicer)

    def fit(self, shape: Shape) -> Shape:
        with contextlib.suppress(TpuError):
            return self._fleet.fit(shape)
        return shape

    def manifest(self, spec: JobSpec) -> Manifest:
        placement = as_asked(spec, self._fleet.mode)
        with contextlib.suppress(TpuError):
            placement = self._place(spec, self.jobs(), refuse=False)
        return redacted(job_objects(spec, self._api.namespace, placement)) + to_be_formed(placement.slices, spec.shape)

    def start(self, spec: JobSpec) -> JobInfo:
        for folder in (volume for volume in spec.volumes if volume.kind == "folder"):
            raise TpuError(f'Pods cannot see the folder {folder}. Use "gs://BUCKET/PATH" or "pvc://CLAIM/PATH".')
        listing = self._store.listing()
        jobs = self._store.infos(listing)
        previous = next((job for job in jobs if resource_name(job.name) == resource_name(spec.name)), None)
        if previous and not previous.ended:
            raise name_taken(previous)
        placement = self._place(spec, jobs, refuse=True)
        if spec.lane and not placement.grants_roles and not ledger.in_bucket(spec, placement):
            raise SliceUnavailable(
                "A sweep's pods must record which trials are done, and this account may not give them a Role for that. "
                'cluster.check() has the cure, or use storage="gs://..." on gke://.'
            )
        objects = job_objects(spec, self._api.namespace, placement)
        self._prepare(spec, placement)
        if placement.slices:
            self._slicer.check_room(spec, jobs)
        if previous:
            self._store.check(objects, spec)  # a job that is refused must not cost the last run's results
            earlier.carry(objects, self._runs_to_keep(previous, listing))
        for job in jobs:
            if job is previous or has_expired(job):
                self.delete(job)
            elif job.ended and job.task_secrets and not (spec.lane and spec.lane.sweep == job.sweep):
                self._empty_task(job, jobs)
        self._store.clear_abandoned(listing, spec.name)
        for notice in notices(spec, placement, jobs):
            print(notice, file=sys.stderr)
        return self._store.create(objects, spec)

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        return self._as_it_ended(job) if (job := self._store.find(name, uid)) else None

    def jobs(self) -> list[JobInfo]:
        return list(map(self._as_it_ended, self._store.infos(self._store.listing())))

    def earlier_runs(self) -> list[JobInfo]:
        return [run.info for item in self._store.listing() for run in earlier.earlier_runs(item)]

    def tend(self, job: JobInfo) -> str | None:
        if job.ended:
            self._empty_task(job)
        return self._slicer.tend(job) if job.slices else None

    def await_change(self, job: JobInfo, timeout: float) -> None:
        self._store.await_change(job, timeout)

    def why_waiting(self, job: JobInfo) -> str:
        if job.slices and not job.ended and (reason := self._slicer.why_waiting(job)):
            return reason
        if (
            job.queue
            and job.status is JobStatus.QUEUED
            and (self._store.record(job) or {}).get("spec", {}).get("suspend")
        ):
            states = dynamic.states_in_words(self._slicer, job, self._api.namespace) if job.dynamic else []
            return ". ".join([self._kueue.why_waiting(job, self._store.events(job)), *states])
        try:
            explain = self._store.resource(job.workload).why_waiting
            return explain(job, self._store.pods(job, job.restarts), self._store.events(job))
        except waits.NoNode as wait:
            if self._fleet.awaits_nodes(job, was_refused=wait.was_refused):
                return wait.with_hope()
            return wait.without_hope()
        except waits.Blocked as blocked:
            if job.queue or job.dynamic:
                return f"Its turn has come, but another workload has not left the {job.shape} yet"
            others = [other for other in self.jobs() if other.uid != job.uid]
            ahead = [it for it in others if not it.ended and it.shape == job.shape and it.status != JobStatus.QUEUED]
            # A job that has run waits for its slice to come back. A new one has a user, who should hear soon.
            own_live = any(other.workload.takes_cells and other.owner == job.owner for other in ahead)
            if not job.restarts and not job.workload.queues and blocked.seconds >= waits.AUTOSCALER_PATIENCE:
                if self._fleet.awaits_nodes(job, was_refused=True):
                    return waits.on_order(job, blocked.seconds)
                raise self._fleet.busy(job.shape, others) from None
            if not ahead:
                return f"Waiting for a free {job.shape}: another workload holds it, or is still leaving it"
            advice = ". That is your own live job, and tpu.stop() ends it" if own_live else ""
            return f"Queued behind {', '.join(repr(other.name) for other in ahead)}{advice}"

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        if whole_job := self._why_suspended(job):
            return dict.fromkeys(range(job.hosts), whole_job)
        pods = self._store.pods(job, attempt)
        causes = {} if certain and losses.may_be_whole(job, pods) else losses.from_pods(job, pods)
        return causes or self._store.resource(job.workload).why_lost(job, attempt, lambda: self._store.events(job))

    def token(self, job: JobInfo) -> str:
        if not (jobset := self._store.record(job)) or not (record := read_record(jobset)):
            return ""  # the job has gone, as the next look at it shows
        secret = self._api.find(f"{self._api.path('secrets')}/{record.secret}") if record.secret else None
        if not (token := (secret or {}).get("data", {}).get(contract.TOKEN_FILE)):
            raise SecretGone(job, f"The Secret {record.secret} has been deleted or emptied")
        return base64.b64decode(token).decode()

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        if not (pod := self._store.first_pod(job)) or pod["status"].get("phase") != "Running":
            raise HostDown("host 0 is not running")
        return self._tunnel(pod["metadata"]["name"], port or contract.HUB_PORT)

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        def look() -> tuple[JobInfo, list[Item]]:
            if now := find_again(self, job):
                if follow and now.status is JobStatus.PENDING:
                    self.why_waiting(now)  # which raises if no line can ever come
                return now, self._store.pods(job)
            return dataclasses.replace(job, status=JobStatus.CANCELLED), []

        def hub() -> Stream:
            token, stream = self.token(job), self.dial(job)
            greet(stream, job.name, token, {"type": "hello", "role": "observer"})
            return stream

        now, pods = look()
        if now.ended and not pods:
            raise LogsGone(f"The pods of job {job.name!r} are gone. On GKE, job.logs_url() still has their logs.")
        return JobLogs(self._api, hosts, look, hub).read(follow)

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        nodes: list[Item] = []
        with contextlib.suppress(Forbidden):
            nodes = self._fleet.nodes(job.shape)
        return list(host_states(job, self._store.pods(job, job.restarts), nodes))

    def outcome(self, job: JobInfo) -> bytes | None:
        kept = self._ledger(address) if (address := self._store.ledger_address(job)) else None
        header = next(wire.stored_frames(kept))[0] if kept else {}
        is_whole = (
            "reason" in header
            and not header.keys() & {"outputs_left_out", "extras_left_out"}
            and header["attempt"] == job.restarts
        )
        return kept if is_whole or not controller_of(job.workload).keeps_pods else self._logged_outcome(job) or kept

    def lane_files(self, lane: JobInfo) -> dict[str, bytes]:
        data = (self._api.find(f"{self._api.path('secrets')}/{lane.small_task}") or {}).get("data", {})
        return {
            name: base64.b64decode(data[name]) for name in (sweeps.PLAN_FILE, sweeps.CANCELLED_FILE) if name in data
        }

    def ledger(self, lane: JobInfo, trial: str = "") -> bytes | None:
        return self._ledger(sweeps.trial_ledger(lane.ledger, trial) if trial else lane.ledger) if lane.ledger else None

    def write_cancelled(self, lane: JobInfo, keys: bytes) -> None:
        path = f"{self._api.path('secrets')}/{lane.small_task}"
        while secret := self._api.find(path):
            data = base64.b64encode(base64.b64decode(secret["data"][sweeps.CANCELLED_FILE]) + keys).decode()
            version = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            with contextlib.suppress(Conflict):
                self._api.call("PATCH", path, {"metadata": version, "data": {sweeps.CANCELLED_FILE: data}})
                return

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        return fetch(self._api, self._tunnel, job, path, self._fleet.mode, progress)

    def cancel(self, job: JobInfo, patience: float = 0) -> None:
        self._store.cancel(job, patience)
        self._empty_task(job)
        self._slicer.release(job)

    def delete(self, job: JobInfo) -> None:
        self._store.delete(job)
        self._slicer.release(job)

    def _install_ray(self, progress: Progress) -> str:
        if self._api.find(group_path(ray.API)):
            return "KubeRay is there already."
        raise TpuError(
            'On GKE, Ray is an add-on, which connect("gke://...").install("ray") turns on. Elsewhere, give install the '
            "file or URL of what `kubectl kustomize` makes of KubeRay's ray-operator/config/default."
        )

    def _empty_task(self, job: JobInfo, jobs: list[JobInfo] | None = None) -> None:
        """A sweep's lanes share theirs."""
        others = (self.jobs() if jobs is None else jobs) if job.sweep else []
        if not any(it.uid != job.uid and not it.ended and it.task_secrets == job.task_secrets for it in others):
            self._store.empty_task(job)

    def _as_it_ended(self, job: JobInfo) -> JobInfo:
        """Kubernetes starts a failed job again, so one that must stay ended exits cleanly. Its outcome tells."""
        if job.status is not JobStatus.SUCCEEDED or not (job.workload.takes_cells or job.time_limited or job.sweep):
            return job
        if job.uid not in self._endings:
            with contextlib.suppress(Forbidden):
                outcome = self.ledger(job) if job.sweep else self.outcome(job)
                head = next(wire.stored_frames(outcome))[0] if outcome else {}
                self._endings[job.uid] = JobStatus(final_status(cast(facts.Ending, head)))
        return dataclasses.replace(job, status=self._endings.get(job.uid, job.status))

    def _runs_to_keep(self, previous: JobInfo, listing: list[Item]) -> list[tuple[earlier.Run, bytes | None]]:
        [item] = (it for it in listing if it["metadata"]["uid"] == previous.uid)
        runs = [*earlier.earlier_runs(item), earlier.Run(self._as_it_ended(previous), item)][-MOST_EARLIER_RUNS:]
        kept = []
        for run in (run for run in runs if not ended_long_ago(run.info)):
            record = read_record(run.item)
            in_bucket = record and (record.ledger or "").startswith("gs://")
            kept.append((run, None if in_bucket else self.outcome(run.info)))
        return kept

    def _logged_outcome(self, job: JobInfo) -> bytes | None:
        if not (pod := self._store.first_pod(job)) or pod["status"].get("phase") == "Pending":
            return None
        path = f"{self._api.path('pods')}/{pod['metadata']['name']}/log"
        query = {"container": keys.CONTAINER, "tailLines": logformat.OUTCOME_MAX_LINES}
        with contextlib.suppress(NotFound), self._api.stream("GET", path, None, query) as response:
            return logformat.decode_outcome(response.read().split(b"\n"))
        return None

    def _ledger(self, address: str) -> bytes | None:
        secret = None if address.startswith("gs://") else self._api.find(f"{self._api.path('secrets')}/{address}")
        stored = (secret or {}).get("data", {}).get(contract.LEDGER_KEY)
        return zlib.decompress(base64.b64decode(stored)) if stored else None

    def _place(self, spec: JobSpec, jobs: list[JobInfo], *, refuse: bool) -> Placement:
        if dynamic.uses_cubes(spec, self._fleet, self._slicer):
            return self._with_rights(spec, on_cubes(spec, STANDARD))
        return self._with_rights(spec, self._fleet.place(spec, jobs, refuse=refuse))

    def _place_replica(self, spec: JobSpec, refuse: bool) -> Placement:
        jobs: list[JobInfo] = []
        with contextlib.suppress(SliceUnavailable):  # a service needs no JobSet controller
            jobs = self.jobs()
        return self._fleet.place(spec, jobs, refuse=refuse)

    def _why_suspended(self, job: JobInfo) -> str | None:
        if job.queue:
            return self._kueue.eviction(job)
        jobset = self._store.record(job) if job.slices else None
        return jobset["metadata"]["annotations"].get(keys.SUSPENDED_FOR) if jobset else None

    def _prepare(self, spec: JobSpec, placement: Placement) -> None:
        """What must be there before the job is made."""
        self._store.resource(spec.workload).prepare(spec, placement)
        if spec.queue:
            self._kueue.check_queue(spec)
            if placement.dynamic:
                dynamic.check_name(spec.name)
        if spec.network not in network.MORE_NICS:
            return
        for item in network.admin_objects(spec.network, spec.shape, self._api.namespace):
            plural, version = f"{item['kind'].lower()}s", item["apiVersion"]
            is_namespaced = "namespace" in item["metadata"]
            folder = self._api.path(plural, version) if is_namespaced else f"{group_path(version)}/{plural}"
            with contextlib.suppress(Forbidden):  # then the wait will say so
                if not self._api.find(f"{folder}/{item['metadata']['name']}"):
                    raise SliceUnavailable(
                        f"network={spec.network!r} needs the {item['kind']} {item['metadata']['name']}. "
                        "cluster.plan(...), with this slice's arguments, has it for the cluster's admin."
                    )

    def _with_rights(self, spec: JobSpec, placement: Placement) -> Placement:
        return dataclasses.replace(placement, grants_roles=self._grants_roles)

    @functools.cached_property
    def _grants_roles(self) -> bool:
        return not lacking_rights(self._api, rights.FOR_THE_LEDGER, self._api.namespace)

    def _tunnel(self, pod: str, port: int) -> Stream:
        return open_tunnel(self._api, pod, port)

    def _visible_sites(self, request: PoolRequest) -> Iterator[Site]:
        with contextlib.suppress(Forbidden):
            for site in self._fleet.sites(request.shape):
                if site.shape == request.shape and site.offer.suits(request.capacity, request.zone):
                    yield site
