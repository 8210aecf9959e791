"""A GKE cluster's slices: its nodes, and the node pools that have none at present."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections import Counter
from dataclasses import dataclass

from tpu_nb._backends.gke.zones import choose_zone
from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.failures import Forbidden
from tpu_nb._backends.kubernetes.fleet import Fleet
from tpu_nb._backends.kubernetes.sites import Offer, Site
from tpu_nb._hardware import Shape, shape_of_machine
from tpu_nb._manifests import AUTOPILOT, STANDARD, Placement, keys
from tpu_nb._model.capacity import FLEX_START, ON_DEMAND, SPOT, reservation
from tpu_nb._model.records import JobInfo
from tpu_nb._model.spec import JobSpec
from tpu_nb._plans import ClusterName
from tpu_nb.errors import TpuError

_MOST_EMPTY_SITES = 100  # of one single-host pool
_OUR_POLICY = re.compile(rf"{keys.US}-\w+-(?P<topology>\d+x\d+x\d+)(?P<cubes>-cubes)?")  # as `policy_name` writes it


@dataclass(frozen=True)
class Pool:
    name: str
    shape: Shape
    offer: Offer
    record: Json

    @property
    def ours(self) -> bool:
        return bool(self.record["config"].get("resourceLabels", {}).get("managed-by") == keys.US)

    @property
    def most_slices(self) -> int:
        scaling = self.record.get("autoscaling", {})
        if self.shape.hosts > 1:
            return 1
        per_zone = scaling.get("maxNodeCount", 0) if scaling.get("enabled") else self.record.get("initialNodeCount", 0)
        return int(scaling.get("totalMaxNodeCount") or per_zone * len(self.record.get("locations", [None])))

    @property
    def is_usable(self) -> bool:
        return self.record.get("status") != "STOPPING"

    @property
    def can_grow(self) -> bool:
        usable = self.is_usable and self.record.get("status") != "ERROR"
        return usable and bool(self.record.get("autoscaling", {}).get("enabled"))


class GkeFleet(Fleet):
    def __init__(self, api: Api, google: Google, where: ClusterName, cluster: Json) -> None:
        super().__init__(api)
        self.mode = AUTOPILOT if cluster.get("autopilot", {}).get("enabled") else STANDARD
        self._google = google
        self._where = where
        self.known_cluster = cluster
        self._policies: dict[str, Json] = {}  # which cannot change

    def cluster(self) -> Json:
        self.known_cluster = self._google.call("GET", "container", self._where.path)
        return self.known_cluster

    def pools(self, cluster: Json | None = None) -> list[Pool]:
        records = (cluster or self.cluster()).get("nodePools", ())
        return [
            Pool(it["name"], shape, _offer(it, self._policy(it).get("acceleratorTopologyMode")), it)
            for it in records
            if (shape := self._shape(it))
        ]

    def sites(self, shape: Shape | None = None) -> list[Site]:
        try:
            sites, blind = super().sites(shape), False
        except Forbidden:
            sites, blind = [], True
        present = Counter(site.pool for site in sites)
        known = {pool.name: pool for pool in self.pools() if not pool.offer.dynamic}
        # The pool is the authority on its capacity: not every kind shows in a node's labels.
        sites = [dataclasses.replace(it, offer=known[it.pool].offer) if it.pool in known else it for it in sites]
        for pool in known.values():
            labels = pool.shape.accelerator, pool.shape.topology
            same_labels = not shape or labels == (shape.accelerator, shape.topology)
            if same_labels and (pool.can_grow or (blind and pool.is_usable and not self.is_emptied(pool))):
                spare = min(pool.most_slices - present[pool.name], _MOST_EMPTY_SITES)
                sites += [Site(pool.name, pool.shape, pool.offer, pool.name)] * spare
        return sites

    def may_grow(self) -> bool:
        return self.mode == AUTOPILOT or bool(
            self.known_cluster.get("autoscaling", {}).get("enableNodeAutoprovisioning")
        )

    def awaits_nodes(self, job: JobInfo, *, was_refused: bool) -> bool:
        present: Counter[str | None] = Counter()
        with contextlib.suppress(Forbidden):
            present.update(site.pool for site in super().sites(job.shape))
        # A pool that has just got its nodes is full, and they take no pod yet.
        return (self.may_grow() and not was_refused) or any(
            pool.can_grow and (not was_refused or present[pool.name] < pool.most_slices)
            for pool in self.pools()
            if pool.shape == job.shape
            and (pool.offer.compute_class or job.capacity in (None, str(pool.offer.capacity)))
        )

    def place(self, spec: JobSpec, jobs: list[JobInfo], *, refuse: bool = True) -> Placement:
        placement = super().place(spec, jobs, refuse=refuse)
        has_zone = placement.compute_class or keys.ZONE in placement.node_selector
        if spec.num_slices == 1 or spec.queue or has_zone or not self.may_grow():
            return placement
        # GKE is to make the pools, and would put each slice wherever it found room.
        with contextlib.suppress(TpuError):
            zone = {keys.ZONE: choose_zone(spec, self._where, self._google, self.known_cluster)}
            return dataclasses.replace(placement, node_selector={**placement.node_selector, **zone})
        return placement

    def is_emptied(self, pool: Pool) -> bool:
        """Whether it has been resized to nothing, and cannot grow. Its own record keeps the size that it began with."""
        groups = pool.record.get("instanceGroupUrls", ())
        if pool.can_grow or pool.record.get("status") != "RUNNING" or not groups:
            return False
        with contextlib.suppress(GoogleError):
            paths = (url[url.index("projects/") :] for url in groups)
            return not any(self._google.call("GET", "compute", path).get("targetSize") for path in paths)
        return False

    def policy_path(self, name: str = "") -> str:
        return f"projects/{self._where.project}/regions/{self._where.region}/resourcePolicies/{name}".rstrip("/")

    def _shape(self, pool: Json) -> Shape | None:
        machine, placement = pool.get("config", {}).get("machineType", ""), pool.get("placementPolicy", {})
        if placement.get("policyName") and not placement.get("tpuTopology") and machine.startswith("tpu"):
            topology = self._policy(pool).get("acceleratorTopology")
            return shape_of_machine(machine, topology) if topology else None
        return shape_of_machine(machine, placement.get("tpuTopology"))

    def _policy(self, pool: Json) -> Json:
        name = pool.get("placementPolicy", {}).get("policyName", "")
        if ours := _OUR_POLICY.fullmatch(name):  # which saves the right to read policies
            mode = keys.PROVISION_ONLY if ours["cubes"] else None
            return {"acceleratorTopology": ours["topology"], "acceleratorTopologyMode": mode}
        if name and name not in self._policies:
            with contextlib.suppress(GoogleError):
                record = self._google.call("GET", "compute", self.policy_path(name))
                self._policies[name] = record.get("workloadPolicy", {})
        return self._policies.get(name, {})


def _offer(pool: Json, topology_mode: str | None) -> Offer:
    config, zones = pool["config"], pool.get("locations", ())
    affinity = config.get("reservationAffinity", {})
    capacity = SPOT if config.get("spot") else FLEX_START if config.get("flexStart") else ON_DEMAND
    if affinity.get("consumeReservationType") == "SPECIFIC_RESERVATION" and (
        found := reservation(affinity["values"][0])
    ):
        capacity = dataclasses.replace(found, block=None, sub_block=None)
    queued = bool(pool.get("queuedProvisioning", {}).get("enabled"))
    return Offer(
        FLEX_START if queued and capacity == ON_DEMAND else capacity,
        zones[0] if len(zones) == 1 else None,
        pool.get("placementPolicy", {}).get("policyName") if config["machineType"].startswith("tpu") else None,
        config.get("labels", {}).get(keys.COMPUTE_CLASS),
        queued,
        topology_mode == keys.PROVISION_ONLY,
    )
