"""The back end for `gke://PROJECT/LOCATION/CLUSTER`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from tpu_nb._backends import buckets
from tpu_nb._backends.base import LogsGone, Progress, StoredFiles
from tpu_nb._backends.gke.checks import check_dynamic_slicing, google_checks, lacks_version
from tpu_nb._backends.gke.cloud_logging import read_logs
from tpu_nb._backends.gke.deletion import delete_cluster
from tpu_nb._backends.gke.endpoints import endpoints
from tpu_nb._backends.gke.fleet import GkeFleet
from tpu_nb._backends.gke.monitoring import read_metrics
from tpu_nb._backends.gke.operations import Operations
from tpu_nb._backends.gke.provisioning import Provisioner, pause, run
from tpu_nb._backends.gke.quota import shortfall
from tpu_nb._backends.gke.survey import survey
from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes import KubernetesBackend
from tpu_nb._backends.kubernetes.api import check_namespace, group_path
from tpu_nb._backends.kubernetes.installer import Installer
from tpu_nb._backends.kubernetes.pods import host_of
from tpu_nb._backends.kubernetes.tunnel import open_tunnel
from tpu_nb._manifests import Placement, ray, task_address
from tpu_nb._manifests.pools import as_pools
from tpu_nb._manifests.releases import KUBERAY
from tpu_nb._model.capacity import ON_DEMAND
from tpu_nb._model.records import Check, JobInfo, JobStatus, LogLine, LogScope, Metric
from tpu_nb._model.spec import JobSpec, PoolRequest
from tpu_nb._plans import ClusterName, Plan, make_plan
from tpu_nb._transport.stream import NoWayIn, Stream, Unreachable
from tpu_nb.errors import SliceUnavailable, TpuError

_API_PATIENCE = 300.0
_UNREADY = {
    "PROVISIONING": "is still being created. tpu_nb.create_cluster waits for it",
    "STOPPING": "is being deleted. cluster.delete() waits for that",
    "ERROR": "has failed. tpu_nb.create_cluster replaces one that it made",
}


def connect_to_gke(path: str, namespace: str | None, credentials: object) -> GkeBackend:
    where, namespace = ClusterName.parse(path), check_namespace(namespace)
    google = Google(where.project, credentials)
    try:
        cluster = google.find("container", where.path)
    except GoogleError as error:
        if error.is_disabled and not error.is_elsewhere:
            raise TpuError(f'{error}\nIf there is no cluster yet: tpu_nb.create_cluster("{where.target}")') from None
        raise
    if not cluster:
        raise _no_such_cluster(google, where)
    if state := _UNREADY.get(cluster.get("status", "")):
        print(f"Cluster {where.cluster} {state}.", file=sys.stderr)
    return GkeBackend(google, where, cluster, namespace)


class GkeBackend(KubernetesBackend):
    _fleet: GkeFleet

    def __init__(self, google: Google, where: ClusterName, cluster: Json, namespace: str) -> None:
        self._google = google
        self._where = where
        self._forwarders = endpoints(cluster, where, google, namespace)
        self._user: str | None = None
        api = self._forwarders[0]
        super().__init__(
            where.target,
            api,
            LogScope(namespace, where.project, where.location, where.cluster),
            GkeFleet(api, google, where, cluster),
        )
        self._provisioner = Provisioner(google, where, self._fleet, api)

    def user(self) -> str:
        """The Google account, since every Colab machine has another name."""
        with contextlib.suppress(TpuError):
            self._user = self._user or self._api.user()
        return self._user or super().user()

    def check(self) -> Iterator[Check]:
        yield from google_checks(self._google, self._where)
        yield from super().check()

    def plan(self, request: PoolRequest) -> Plan:
        request = self._recognised(request)
        if request.dynamic:
            check_dynamic_slicing(self._fleet.known_cluster, request.shape, self._where)
        existing = survey(as_pools(request), self._where, self._google, self._fleet, self._api)
        capacity = next(iter(request.capacity), existing.capacity or ON_DEMAND)
        return make_plan(request, existing, shortfall(self._google, self._where.region, request, capacity))

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        progress("Looking at the cluster")
        return self._provisioner.apply(self.plan(request), as_pools(self._recognised(request)), progress)

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        jobs: list[JobInfo] = []
        with contextlib.suppress(SliceUnavailable):  # with no JobSet controller there are no jobs
            jobs = self.jobs()
        request = as_pools(self._recognised(request))
        if request.dynamic:
            self._provisioner.check_cubes(request, self._slicer, own)
        else:
            self._provisioner.check_removal(request, jobs, own)
        stop()
        if request.dynamic:
            self._slicer.await_dismantling(progress)  # a Slice blocks the deletion of its pools
        return self._provisioner.remove(request, progress)

    def await_api(self, progress: Progress) -> None:
        """A new cluster's name and the rights in it take a moment to spread."""
        deadline = time.monotonic() + _API_PATIENCE
        while True:
            try:
                self._api.get("/version")
                return
            except Unreachable as error:
                if time.monotonic() > deadline:
                    raise
                progress(f"Waiting for the new cluster to answer. {str(error).splitlines()[0]}")
                pause()

    def delete_cluster(self, progress: Progress) -> str:
        return delete_cluster(self._google, self._where, self._fleet, self._api, progress)

    def start(self, spec: JobSpec) -> JobInfo:
        if spec.buckets:
            for check in google_checks(self._google, self._where):
                if check.ok is False and check.name in ("Workload Identity", "Cloud Storage FUSE"):
                    raise SliceUnavailable(f"gs:// needs {check.name}, which is off. The admin runs:\n  {check.cure}")
            for volume in spec.buckets if spec.task_holder is spec else ():
                buckets.check_exists(self._google, volume.root)
        return super().start(spec)

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        job, _ = self._run_and_successor(job)
        # Pods go one by one: with their node, or because another host failed.
        left = {host_of(job, pod) for pod in self._store.pods(job)} if job.ended else set(hosts)
        if left.intersection(hosts) and (gone := [host for host in hosts if host not in left]):
            with contextlib.suppress(LogsGone):  # then the pods' reader marks these hosts
                yield from read_logs(self._google, job, self.log_scope, gone)
                hosts = [host for host in hosts if host in left]
        try:
            yield from super().logs(job, hosts, follow)
        except LogsGone:
            yield from read_logs(self._google, self._run_and_successor(job)[0], self.log_scope, hosts)

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        if (storage := str(job.storage)).startswith("gs://") and buckets.may_read(self._google, storage):
            return buckets.files_at(self._google, f"{storage}/{path}".removesuffix("/."))
        return super().stored_files(job, path, progress)  # the pods' account may read what the user's may not

    def metrics(self, job: JobInfo) -> list[Metric]:
        job, successor = self._run_and_successor(job)
        return read_metrics(self._google, job, self.log_scope, until=successor.created if successor else None)

    def _install_ray(self, progress: Progress) -> str:
        """The add-on, since only that has the webhook for TPUs."""
        if not self._fleet.cluster().get("addonsConfig", {}).get("rayOperatorConfig", {}).get("enabled"):
            if self._api.find(group_path(ray.API)):
                return "KubeRay was installed by other means, and was left as it is."
            update = {"desiredAddonsConfig": {"rayOperatorConfig": {"enabled": True}}}
            run(Operations(self._google, self._where).update_cluster(update, "Turning on GKE's Ray add-on"), progress)
        Installer(self._api, progress).await_kind(KUBERAY)
        return "GKE's Ray add-on is on."

    def _run_and_successor(self, job: JobInfo) -> tuple[JobInfo, JobInfo | None]:
        """This run as it is now, and the later one that has taken its name."""
        found = self.find(job.name)
        if found and found.uid == job.uid:
            return found, None
        job = self.find(job.name, job.uid) or job
        return (job if job.ended else dataclasses.replace(job, status=JobStatus.CANCELLED)), found

    def _recognised(self, request: PoolRequest) -> PoolRequest:
        """A request for tpu7x means cubes where the cluster has only those."""
        if request.dynamic is not None or request.shape.generation != "tpu7x":
            return request
        offered = [pool for pool in self._fleet.pools() if pool.offer.suits(request.capacity, request.zone)]
        has_shape = any(pool.shape == request.shape and not pool.offer.dynamic for pool in offered)
        return dataclasses.replace(request, dynamic=not has_shape and any(pool.offer.dynamic for pool in offered))

    def _prepare(self, spec: JobSpec, placement: Placement) -> None:
        if placement.dynamic:
            check_dynamic_slicing(self._fleet.known_cluster, spec.shape, self._where)
        super()._prepare(spec, placement)
        if spec.task and spec.task_holder is spec and (address := task_address(spec, placement)):
            buckets.upload(self._google, address, spec.task)

    def _with_rights(self, spec: JobSpec, placement: Placement) -> Placement:
        needs = lacks_version(self._fleet.known_cluster, "gs:// storage with host networking")
        # A lack of rights must show now, and not when the results are wanted.
        reads = spec.storage in spec.buckets and buckets.may_read(self._google, str(spec.storage))
        return dataclasses.replace(super()._with_rights(spec, placement), fuse_needs=needs, reads_buckets=reads)

    def _ledger(self, address: str) -> bytes | None:
        return buckets.download(self._google, address) if address.startswith("gs://") else super()._ledger(address)

    def _tunnel(self, pod: str, port: int) -> Stream:
        """That the DNS endpoint passes a port-forward is not documented, so the other endpoint stands by."""
        failures: list[NoWayIn] = []
        for api in list(self._forwarders):
            try:
                tunnel = open_tunnel(api, pod, port)
            except NoWayIn as error:
                failures.append(error)
            else:
                self._forwarders = [api, *(other for other in self._forwarders if other is not api)]
                return tunnel
        refusal = NoWayIn("; ".join(map(str, failures)))
        if "No agent available" in str(refusal):
            refusal.advice = "GKE's konnectivity-agent pods carry it, and they need a node without TPUs to run on."
        elif len(failures) == 1:
            refusal.advice += (
                " The cluster's admin can open both endpoints: gcloud container clusters update "
                f"{self._where.cluster} {self._where.flags} --enable-dns-access --enable-ip-access"
            )
        raise refusal


def _no_such_cluster(google: Google, where: ClusterName) -> TpuError:
    clusters = []
    with contextlib.suppress(GoogleError):
        clusters = google.call("GET", "container", f"projects/{where.project}/locations/-/clusters").get("clusters", [])
    targets = ", ".join(f"gke://{where.project}/{it['location']}/{it['name']}" for it in clusters[:20])
    make = f'tpu_nb.create_cluster("{where.target}") makes it.'
    advice = f"It has {targets}. {make}" if targets else make
    return TpuError(f"Project {where.project} has no cluster {where.cluster} in {where.location}. {advice}")
