"""`create_cluster`."""

from __future__ import annotations

import re
from typing import Literal, overload

from tpu_nb._api.cluster import Cluster
from tpu_nb._hardware.zones import zones_in
from tpu_nb._manifests.cluster import NewCluster
from tpu_nb._manifests.releases import JOBSET
from tpu_nb._model.volumes import parse_volume
from tpu_nb._plans import ClusterName, Plan
from tpu_nb._plans.new_cluster import ClusterPlan
from tpu_nb._session.call import Call, Interrupt, notice
from tpu_nb.errors import TpuError


@overload
def create_cluster(
    target: str, *, autopilot: bool = ..., bucket: str | None = ..., dry_run: Literal[False] = ...
) -> Cluster: ...


@overload
def create_cluster(target: str, *, autopilot: bool = ..., bucket: str | None = ..., dry_run: Literal[True]) -> Plan: ...


def create_cluster(
    target: str, *, autopilot: bool = False, bucket: str | None = None, dry_run: bool = False
) -> Cluster | Plan:
    """Make a GKE cluster that is ready for `cluster.provision`, from an empty project. It takes about 10 minutes.

    It checks billing and your permissions first, and says what the cluster will cost. It is safe to interrupt and to
    run again, and it never alters a cluster that tpu_nb did not make. `cluster.delete()` undoes it.

    Args:
        target: `"gke://PROJECT/LOCATION/CLUSTER"`. `offers(shape)` lists the places that have your TPUs.
        autopilot: Lets Google manage the nodes. `LOCATION` must then be a region.
        bucket: The name of a bucket to make, for `storage="gs://NAME"`.
        dry_run: Return a `Plan`, with gcloud commands and Terraform for an admin. That needs no account.

    Example:
        >>> cluster = tpu_nb.create_cluster("gke://my-project/us-west4/research", bucket="my-project-runs")
    """
    new = _checked(target, autopilot, bucket)
    if not zones_in(new.region):
        notice(f"No zone of {new.region} is known to have TPUs. tpu_nb.offers(shape) lists those that do.")
    if dry_run:
        return ClusterPlan(new)
    from tpu_nb._backends.gke.backend import GkeBackend  # which loads the Kubernetes client
    from tpu_nb._backends.gke.creation import Creation
    from tpu_nb._backends.google import Google

    google, where = Google(new.project, None), ClusterName(new.project, new.location, new.name)
    with Call() as call:

        def progress(reason: str) -> None:
            call.waiting(reason, at_once=True)

        creation = Creation(google, new, progress)
        for words in list(creation.check()):
            notice(words)
        print(new.standing_cost(), flush=True)
        way_out = f'Run create_cluster again for the rest, or remove it: tpu_nb.connect("{where.target}").delete()'
        cluster = None
        try:
            backend = GkeBackend(google, where, cluster := creation.make_cluster(), "default")
            backend.await_api(progress)
            if new.bucket:
                creation.make_bucket()
            backend.install([JOBSET.name], progress)
        except KeyboardInterrupt:
            raise Interrupt(f"If Google has begun the cluster, it finishes it, and bills for it. {way_out}") from None
        except TpuError as error:
            if cluster:
                raise TpuError(f"{error}\nThe cluster is there, and is billed. {way_out}") from None
            raise
    storage = f' Its pods can write to storage="gs://{new.bucket}".' if new.bucket else ""
    print(f'{backend.target} is ready.{storage} For TPUs: tpu = cluster.provision("v5e-16")')
    return Cluster(backend)


def _checked(target: object, autopilot: object, bucket: object) -> NewCluster:
    scheme, _, path = str(target).strip().partition("://")
    if scheme.lower() != "gke":
        raise TpuError(f'create_cluster takes "gke://PROJECT/LOCATION/CLUSTER", not {target!r}. Others need no making.')
    where = ClusterName.parse(path)
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+(-[a-z0-9]+)?", where.location):
        raise TpuError(f"{where.location!r} is not a region or a zone, such as us-west4. offers(shape) lists them.")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", where.cluster):
        raise TpuError(
            f"A cluster's name has up to 40 letters, digits and hyphens, with a letter first: {where.cluster}"
        )
    if autopilot not in (True, False):
        raise TpuError(f"autopilot must be True or False, not {autopilot!r}.")
    if autopilot and where.location != where.region:
        raise TpuError(f"An Autopilot cluster spans a region. Write {where.region} in place of {where.location}.")
    name = None
    if bucket is not None:
        volume = parse_volume("bucket", f"gs://{re.sub(r'(?i)^gs:/*', '', str(bucket).strip())}")
        if volume.path or not isinstance(bucket, str):
            raise TpuError(f'bucket must be only a name, such as "{where.project}-runs". A path goes into storage=.')
        name = volume.root
    return NewCluster(where.project, where.location, where.region, where.cluster, bool(autopilot), name)
