"""What a GKE cluster already has for a request, and where the rest should go."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from tpu_nb._backends.gke.checks import check_pool_creation, node_identity
from tpu_nb._backends.gke.fleet import GkeFleet, Pool
from tpu_nb._backends.gke.operations import has_failed
from tpu_nb._backends.gke.zones import choose_zone
from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.failures import Forbidden
from tpu_nb._backends.kubernetes.fleet import CLASSES
from tpu_nb._backends.kubernetes.sites import Offer
from tpu_nb._manifests import AUTOPILOT, network, pools
from tpu_nb._manifests.classes import class_name
from tpu_nb._model.spec import PoolRequest
from tpu_nb._plans import ClusterName, Existing
from tpu_nb.errors import TpuError

# What gcloud gives new nodes. The API itself would give them no scope to pull an image with.
_DEFAULT_SCOPES = (
    "devstorage.read_only",
    "logging.write",
    "monitoring",
    "service.management.readonly",
    "servicecontrol",
)


def survey(request: PoolRequest, where: ClusterName, google: Google, fleet: GkeFleet, api: Api) -> Existing:
    cluster, autopilot = fleet.cluster(), fleet.mode == AUTOPILOT
    _check(request, where, autopilot)
    network.check_mode(request.network, fleet.mode)
    known = fleet.pools(cluster)
    groups: dict[Offer, list[Pool]] = {}
    for pool in known:
        if _fits(pool, request) and not fleet.is_emptied(pool):
            groups.setdefault(pool.offer, []).append(pool)
    offer, fitting = max(groups.items(), key=lambda group: len(group[1]), default=(None, []))
    ours = pools.policy_name(request.shape, request.dynamic)
    if len(fitting) < request.num_slices and offer and offer.policy not in (None, ours) and not request.dynamic:
        offer, fitting = None, []  # a job selects one policy, so our pools cannot be added to these
    zone = request.zone or (offer and offer.zone)
    is_a_list = len(request.capacity) > 1  # whose class needs a zone only to keep several slices together
    if not zone and (request.num_slices > 1 if is_a_list else not autopilot and len(fitting) < request.num_slices):
        zone = choose_zone(request, where, google, cluster)
    policy = compute_class = None
    # Whoever may not look must still get a plan for the admin.
    if pools.needs_policy(request.shape):
        with contextlib.suppress(GoogleError):
            policy = google.find("compute", fleet.policy_path(ours))
    if is_a_list:
        check_pool_creation(cluster)
        with contextlib.suppress(Forbidden):
            compute_class = api.find(f"{CLASSES}/{class_name(dataclasses.replace(request, zone=zone or None))}")
    return Existing(
        where=where,
        namespace=api.namespace,
        autopilot=autopilot,
        capacity=offer.capacity if offer else None,
        zone=zone or None,
        fitting=[pool.name for pool in fitting],
        failed=[pool.name for pool in known if pool.ours and has_failed(pool.record)],
        names=[pool["name"] for pool in cluster.get("nodePools", ())],
        has_policy=policy is not None,
        compute_class=compute_class["spec"] if compute_class else None,
        inherited=_inherited(cluster),
    )


def matches(pool: Pool, request: PoolRequest) -> bool:
    """Whether the pool is of the shape, capacity and zone that are asked for."""
    same_kind = pool.shape == request.shape and pool.offer.dynamic == bool(request.dynamic)
    return same_kind and pool.offer.suits(request.capacity, request.zone)


def _fits(pool: Pool, request: PoolRequest) -> bool:
    disks = [disk.get("diskImage") for disk in pool.record["config"].get("secondaryBootDisks", ())]
    usable = pool.record.get("status") != "STOPPING" and not has_failed(pool.record) and pool.most_slices > 0
    by_other_means = pool.offer.compute_class or (pool.offer.queued and not request.queue)
    equipped = request.boot_disk in (None, *disks) and network.has_nics(pool.record, request.network)
    return usable and not by_other_means and matches(pool, request) and equipped


def _check(request: PoolRequest, where: ClusterName, autopilot: bool) -> None:
    if request.zone and not request.zone.startswith(f"{where.region}-"):
        raise TpuError(f"Zone {request.zone} is not in the cluster's region, {where.region}. Choose one that is.")
    if autopilot and not request.scale_to_zero:
        raise TpuError("Autopilot removes nodes that have no job. Leave out scale_to_zero=False.")
    if autopilot and request.boot_disk and len(request.capacity) < 2:
        raise TpuError("On Autopilot, boot_disk needs a ComputeClass. Give a list as capacity, or leave it out.")


def _inherited(cluster: Json) -> dict[str, Any]:
    """New nodes get the identity of the cluster's first pool, so they can pull the same images and no more."""
    first = node_identity(cluster)
    scopes = first.get("oauthScopes") or [f"https://www.googleapis.com/auth/{scope}" for scope in _DEFAULT_SCOPES]
    inherited = {"oauthScopes": scopes}
    if first.get("serviceAccount", "default") != "default":
        inherited["serviceAccount"] = first["serviceAccount"]
    if cluster.get("workloadIdentityConfig", {}).get("workloadPool"):
        inherited["workloadMetadataConfig"] = {"mode": "GKE_METADATA"}
    return inherited
