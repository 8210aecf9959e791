"""The slices that a cluster has, who holds them, and which a job should get."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from tpu_nb._backends.busy import slice_busy
from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.crowds import Crowds
from tpu_nb._backends.kubernetes.failures import Forbidden, NotFound
from tpu_nb._backends.kubernetes.mirrors import Mirrors
from tpu_nb._backends.kubernetes.pods import created, label
from tpu_nb._backends.kubernetes.sites import Offer, Site, sites_of
from tpu_nb._hardware import Shape, topology_label
from tpu_nb._manifests import STANDARD, Placement, as_asked, classes, keys
from tpu_nb._manifests.record import requested_chips
from tpu_nb._model.capacity import SPOT
from tpu_nb._model.records import JobInfo, JobStatus, SliceInfo
from tpu_nb._model.spec import JobSpec, PoolRequest
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import SliceBusy, SliceUnavailable

CLASSES = f"/apis/{classes.CLASS_API}/computeclasses"
_AUTOSCALER_STATUS = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"
_PLACED = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed,metadata.namespace!=kube-system"
# With no `capacity`, what is paid for already comes first, and what can be taken away last.
_PREFERENCE = ("reservation", "on-demand", "flex-start", "spot")

Holders = Mapping[str, JobInfo | Item]


class Fleet:
    mode: str | None = None

    def __init__(self, api: Api) -> None:
        self._api = api
        self._crowds, self._mirrors = Crowds(api), Mirrors(api)

    def sites(self, shape: Shape | None = None) -> list[Site]:
        """With a `shape`, those that have its labels. It raises `Forbidden` for a user who cannot list nodes."""
        return sites_of(self.nodes(shape))

    def nodes(self, shape: Shape | None) -> list[Item]:
        selector = keys.ACCELERATOR
        if shape:
            selector += f"={shape.accelerator},{keys.TOPOLOGY}={topology_label(shape)}"
        return self._mirrors.items("/api/v1/nodes", labelSelector=selector, resourceVersion=0)

    def may_grow(self) -> bool:
        """Whether an autoscaler may add slices that `sites` does not list. When in doubt, it may."""
        with contextlib.suppress(Forbidden):
            return self._api.find(_AUTOSCALER_STATUS) is not None or "gke" in self._api.get("/version")["gitVersion"]
        return True

    def fit(self, shape: Shape) -> Shape:
        if shape.generation in ("v5e", "v6e") and shape.topology == (2, 4):
            offered = {site.shape for site in self.sites(shape)}
            if offered and shape not in offered:
                return offered.pop()
        return shape

    def classes(self, request: PoolRequest | JobSpec) -> list[str]:
        """Our ComputeClasses that serve it, the best first. It raises `Forbidden` for a user who cannot list them."""
        selector = ",".join(f"{key}={value}" for key, value in classes.class_selector(request.shape).items())
        with contextlib.suppress(NotFound):
            found = classes.serving(request, self._api.items(CLASSES, labelSelector=selector))
            return [item["metadata"]["name"] for item in found]
        return []

    def awaits_nodes(self, job: JobInfo, *, was_refused: bool) -> bool:
        """Whether nodes may be on order for it, though the autoscaler has not said so, or `was_refused`."""
        return not was_refused and "gke" in self._api.get("/version")["gitVersion"]

    def slices(self, jobs: list[JobInfo]) -> list[SliceInfo]:
        sites: list[Site] = []
        with contextlib.suppress(Forbidden):
            sites = self.sites()
        pods = self._pods_on(sites)
        holders = self._holders(pods, jobs)
        infos = [_slice_info(site, holders.get(site.name), pods.get(site.name, [])) for site in sites]
        # A user who cannot list nodes still sees the slices under this namespace's jobs.
        for job in jobs:
            if job.status is JobStatus.RUNNING and job not in holders.values():
                for index in range(job.num_slices):
                    empty = [it for it in infos if it.shape == job.shape and not it.nodes]
                    if same := [it for it in empty if job.capacity in (None, it.capacity)]:
                        infos.remove(same[0])
                    infos.append(_held(SliceInfo(f"{job.name}-{index}", job.shape, nodes=job.shape.hosts), job, ()))
        return list(dict.fromkeys(infos))  # a single-host pool has the same empty site for each node that it may add

    def place(self, spec: JobSpec, jobs: list[JobInfo], *, refuse: bool = True) -> Placement:
        """Refuses what is sure not to start. What only the scheduler or an autoscaler can tell is left to them."""
        rivals = [job for job in jobs if not job.ended and job.shape == spec.shape]
        waiting = functools.partial(_waiting, spec, rivals)
        asked = as_asked(spec, self.mode)
        if asked.compute_class:
            with contextlib.suppress(Forbidden):
                if found := self.classes(spec):
                    asked = dataclasses.replace(asked, compute_class=found[0])
                elif refuse:
                    raise SliceUnavailable(
                        "A list of capacities needs a ComputeClass, and the cluster has none for this one. "
                        "cluster.provision(...), with the same arguments, creates it."
                    )
            return dataclasses.replace(asked, may_wait=True)
        try:
            sites = [site for site in self.sites(spec.shape) if site.shape == spec.shape]
        except Forbidden:  # the only pool may be a Spot pool that its admin has tainted
            asked = dataclasses.replace(asked, may_be_spot=True)
            return asked if spec.queue else waiting(asked)
        asked = dataclasses.replace(asked, may_be_spot=any(site.offer.capacity == SPOT for site in sites))
        if spec.queue:
            return self._in_queue(spec, asked, sites, refuse)
        holders = self.holders(sites, jobs)
        offer, group = _best_group(spec, sites, holders, rivals)
        if len(group) < spec.num_slices:
            with contextlib.suppress(Forbidden):
                if not spec.capacity and (found := self.classes(spec)):
                    return Placement(compute_class=found[0], mode=self.mode, may_wait=True)
            if refuse and not self.may_grow():
                raise self._lacking(spec)
            return waiting(asked)
        # Autopilot's nodes are named gk3-...
        on_standard = any(node["metadata"]["name"].startswith("gke-") for node in group[0].nodes)
        mode = self.mode or (STANDARD if on_standard else None)
        capacity = next(iter(spec.capacity), offer.capacity)
        placement = Placement(capacity, node_selector=offer.selector(), mode=mode)
        if _free(offer, group, holders, rivals) >= spec.num_slices:
            return placement
        if refuse and not self.may_grow():
            own_live = [job for job in rivals if job.workload.takes_cells and job.owner == spec.owner]
            left = len(group) - sum(job.num_slices for job in own_live if job.capacity in (None, str(offer.capacity)))
            if not spec.workload.queues or left < spec.num_slices:
                busy = self.busy(spec.shape, jobs)
                raise (
                    SliceBusy(f"{busy}\nIf it is this slice's own live job, tpu.stop() ends it.") if own_live else busy
                )
        return waiting(placement)

    def busy(self, shape: Shape, jobs: list[JobInfo]) -> SliceBusy:
        rivals = [job for job in jobs if not job.ended and job.shape == shape]
        lines: list[str] = []
        with contextlib.suppress(Forbidden):
            sites = self.sites(shape)
            lines = strangers(sites, self.holders(sites, jobs))
        if not rivals:
            lines = lines or ["A workload of another namespace holds it, or an ended job is still leaving it."]
            lines.append("Ask its owner to end it, or use tpu.submit, which waits its turn.")
        return slice_busy(f"The cluster has no free {shape}.", rivals, lines)

    def holders(self, sites: list[Site], jobs: list[JobInfo], *, certain: bool = False) -> Holders:
        """By site: our job that holds it, or else a pod of whatever does.

        Unless it must be `certain`, a user who cannot see other namespaces gets those of this one.
        """
        return self._holders(self._pods_on(sites, certain), jobs)

    def _pods_on(self, sites: list[Site], certain: bool = False) -> dict[str, list[Item]]:
        """Those that have chips, by site."""
        if not any(site.nodes for site in sites):
            return {}
        nodes = len(self.nodes(None))  # not only of these sites, since all pods are listed
        try:
            pods = self._crowds.pods("/api/v1/pods", nodes, fields=_PLACED)
        except Forbidden:
            if certain:
                raise
            pods = self._crowds.pods(self._api.path("pods"), nodes, fields=_PLACED)
        site_of = {node["metadata"]["name"]: site.name for site in sites for node in site.nodes}
        found: dict[str, list[Item]] = {}
        for pod in pods:
            site = site_of.get(pod["spec"]["nodeName"])
            if site and "deletionTimestamp" not in pod["metadata"] and requested_chips(pod["spec"]):
                found.setdefault(site, []).append(pod)
        return found

    def _holders(self, pods: Mapping[str, list[Item]], jobs: list[JobInfo]) -> Holders:
        by_name = {(self._api.namespace, resource_name(job.name)): job for job in jobs}
        holders: dict[str, JobInfo | Item] = {}
        for site, pod in ((site, pod) for site, there in pods.items() for pod in there):
            job = by_name.get((pod["metadata"]["namespace"], label(pod, keys.JOBSET_NAME) or ""))
            if not job or not job.ended:
                holders[site] = job or pod
        return holders

    def _in_queue(self, spec: JobSpec, asked: Placement, sites: list[Site], refuse: bool) -> Placement:
        """Kueue's flavors choose among the pools, so the job selects only what was asked for and what all need."""
        offers = [site.offer for site in sites if site.offer.suits(spec.capacity, spec.zone)]
        if not offers:
            if refuse and not self.may_grow():
                raise self._lacking(spec)
            return asked
        first, *others = (dataclasses.replace(offer, zone=spec.zone).selector().items() for offer in offers)
        common = dict(entry for entry in first if all(entry in other for other in others))
        return dataclasses.replace(asked, node_selector=common)

    def _lacking(self, spec: JobSpec) -> SliceUnavailable:
        def describe(shape: Shape, count: int, *details: object) -> str:
            words = ", ".join(str(detail) for detail in details if detail)
            return f"{count} × {shape}{f' ({words})' if words else ''}"

        offered = Counter((site.shape, site.offer.capacity, site.offer.zone) for site in self.sites())
        has = ", ".join(describe(shape, count, *details) for (shape, *details), count in offered.items())
        return SliceUnavailable(
            f"The cluster cannot give {describe(spec.shape, spec.num_slices, *spec.capacity, spec.zone)}: it has "
            f"{has or 'no TPU nodes'}. Choose from those, or add node pools with cluster.provision(...). "
            "cluster.plan(...) gives the commands for an admin."
        )


def strangers(sites: list[Site], holders: Holders) -> list[str]:
    """A sentence on each holder that is not one of this namespace's jobs."""
    others = [_slice_info(site, it) for site in sites if isinstance(it := holders.get(site.name), dict)]
    return [f"{it.job} of {it.owner} has held {it.name} since {it.since:%Y-%m-%d %H:%M} UTC." for it in others]


def _best_group(spec: JobSpec, sites: list[Site], holders: Holders, rivals: list[JobInfo]) -> tuple[Offer, list[Site]]:
    """Among the groups of slices that are alike, the one that can start the job soonest."""
    groups: dict[Offer, list[Site]] = {}
    for site in sites:
        offer = site.offer
        if offer.suits(spec.capacity, spec.zone) and not offer.compute_class and not offer.queued:
            # The slices of a Multislice must share a zone. A single slice can be in any.
            zone = offer.zone if spec.num_slices > 1 else spec.zone
            groups.setdefault(dataclasses.replace(offer, zone=zone), []).append(site)

    def rank(entry: tuple[Offer, list[Site]]) -> tuple[bool, bool, int, int]:
        offer, group = entry
        up = sum(site.ready and site.name not in holders for site in group)
        too_few = len(group) < spec.num_slices, _free(offer, group, holders, rivals) < spec.num_slices
        return *too_few, -min(up, spec.num_slices), _PREFERENCE.index(offer.capacity.kind)

    return min(groups.items(), key=rank, default=(Offer(), []))


def _free(offer: Offer, group: list[Site], holders: Holders, rivals: list[JobInfo]) -> int:
    # A job that was made a moment ago has no pods yet, but is ahead of this one all the same.
    held = Counter(holder.uid for holder in holders.values() if isinstance(holder, JobInfo))
    coming = sum(job.num_slices - held[job.uid] for job in rivals if job.capacity in (None, str(offer.capacity)))
    return sum(site.name not in holders for site in group) - coming


def _waiting(spec: JobSpec, rivals: list[JobInfo], placement: Placement) -> Placement:
    """For a job that may have to wait. A Multislice must not sit on some slices while it waits for the rest."""
    apart = tuple(resource_name(job.name) for job in rivals if spec.workload.queues and spec.num_slices > 1)
    return dataclasses.replace(placement, apart_from=apart, may_wait=True)


def _slice_info(site: Site, holder: JobInfo | Item | None, pods: Sequence[Item] = ()) -> SliceInfo:
    info = SliceInfo(site.name, site.shape, site.ready, capacity=str(site.offer.capacity), nodes=len(site.nodes))
    if isinstance(holder, JobInfo):
        # It may have waited long for the slice. The pods of a later attempt do not tell when the first got it.
        starts = [start for pod in pods if (start := pod["status"].get("startTime")) and not holder.restarts]
        return _held(info, holder, site.nodes, datetime.fromisoformat(min(starts)) if starts else None)
    if holder:
        service = (stem := label(holder, keys.SERVICE)) and f"service {stem.rpartition('-')[0]}"
        name = label(holder, keys.JOBSET_NAME) or service or holder["metadata"]["name"]
        owner = f"namespace {holder['metadata']['namespace']}"
        info = dataclasses.replace(info, job=name, owner=owner, since=created(holder))
    return _with_chip_hours(info, site.nodes)


def _held(info: SliceInfo, job: JobInfo, nodes: tuple[Item, ...], since: datetime | None = None) -> SliceInfo:
    capacity = info.capacity or job.capacity
    info = dataclasses.replace(info, job=job.name, owner=job.owner, since=since or job.created, capacity=capacity)
    return _with_chip_hours(info, nodes)


def _with_chip_hours(info: SliceInfo, nodes: tuple[Item, ...]) -> SliceInfo:
    if not (starts := [*map(created, nodes), *filter(None, [info.since])]):
        return info
    hours = max(0, (datetime.now(UTC) - max(starts)).total_seconds()) / 3600
    return dataclasses.replace(info, chip_hours=hours * info.shape.chips)
