"""Deleting a cluster that we made, with its network and its nodes' account. A second run does what is left."""

from __future__ import annotations

import contextlib

from tpu_nb._backends.base import Progress
from tpu_nb._backends.gke import policies
from tpu_nb._backends.gke.fleet import GkeFleet
from tpu_nb._backends.gke.operations import Operations
from tpu_nb._backends.gke.provisioning import run
from tpu_nb._backends.google import Google, GoogleError
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.tenants import tenants
from tpu_nb._manifests.cluster import NewCluster
from tpu_nb._manifests.pools import OUR_DESCRIPTION, is_ours
from tpu_nb._plans import ClusterName
from tpu_nb._transport.stream import Unreachable
from tpu_nb._worker.units import listed
from tpu_nb.errors import SliceBusy, TpuError

_MOST_NAMED = 20


def delete_cluster(google: Google, where: ClusterName, fleet: GkeFleet, api: Api, progress: Progress) -> str:
    operations, made = Operations(google, where), NewCluster(where.project, where.location, where.region, where.cluster)
    cluster = google.find("container", where.path)
    if not is_ours(cluster or fleet.known_cluster):
        raise TpuError(
            f"tpu_nb did not make cluster {where.cluster}, so it will not delete it. tpu.deprovision() removes the "
            f"pools that it made. For the admin: gcloud container clusters delete {where.cluster} {where.flags}"
        )
    if cluster:
        if cluster["status"] != "STOPPING":
            progress("Looking for what still uses the cluster")
            _check_empty(api, is_up=cluster["status"] not in ("ERROR", "PROVISIONING"))
        fleet.known_cluster = cluster
        run(operations.delete_cluster(), progress)
    removed = [f"cluster {where.cluster}, with its node pools and all job records"] if cluster else []
    left: list[str] = []
    own_policies = {pool.offer.policy for pool in fleet.pools(fleet.known_cluster) if pool.ours and pool.offer.policy}
    paths = {fleet.policy_path(name): "workload policy" for name in sorted(own_policies)}
    for path, kind in {**paths, f"projects/{where.project}/global/networks/{made.own_name}": "network"}.items():
        if (google.find("compute", path) or {}).get("description") == OUR_DESCRIPTION:
            run(operations.change_compute("DELETE", path, kind), progress)
            (left if google.find("compute", path) else removed).append(f"{kind} {path.rpartition('/')[2]}")
    account = f"projects/{where.project}/serviceAccounts/{made.node_account}"
    if (google.find("iam", account) or {}).get("description") == OUR_DESCRIPTION:
        progress("Deleting the nodes' service account")
        policies.change_project(google, policies.revoke(f"serviceAccount:{made.node_account}"))
        google.call("DELETE", "iam", account)
        removed.append(f"service account {made.own_name}")
    buckets = f" ({listed(names)})" if (names := _our_buckets(google)) else ""
    words = [] if cluster else [f"Cluster {where.cluster} was gone already, with all job records."]
    words += [f"Deleted {'; '.join(removed)}."] if removed else []
    words += [f"Left, since something else uses it: {', '.join(left)}."] if left else []
    words.append(
        f"Left and still billed: your buckets{buckets}, any reservations and disk images, and logs that are kept for "
        "more than 30 days. The APIs stay on, which costs nothing."
    )
    return "\n".join(words)


def _check_empty(api: Api, is_up: bool) -> None:
    try:
        found = tenants(api)
    except Unreachable:
        if is_up:
            raise
        return
    if found:
        rest = [f"and {len(found) - _MOST_NAMED:,} more"] if found[_MOST_NAMED:] else []
        lines = "".join(f"\n  {line}" for line in [*found[:_MOST_NAMED], *rest])
        raise SliceBusy(
            f"Nothing was deleted, because the cluster still holds:{lines}\n"
            "End your jobs with tpu.stop() or job.cancel(). Ask the owners of the rest to remove it."
        )


def _our_buckets(google: Google) -> list[str]:
    with contextlib.suppress(GoogleError):
        items = (it for page in google.pages("storage", "b", project=google.project) for it in page.get("items", ()))
        return [f"gs://{it['name']}" for it in items if is_ours(it)]
    return []
