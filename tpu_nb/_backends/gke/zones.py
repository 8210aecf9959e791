"""Which zone of a cluster's region new nodes go to."""

from __future__ import annotations

from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._hardware.zones import ZONES, region_of
from tpu_nb._model.spec import JobSpec, PoolRequest
from tpu_nb._plans import ClusterName
from tpu_nb.errors import SliceUnavailable, TpuError


def choose_zone(request: PoolRequest | JobSpec, where: ClusterName, google: Google, cluster: Json) -> str:
    """The reservation's zone, or one that has the machine type: if possible, one where the cluster has nodes."""
    reserved = next((capacity for capacity in request.capacity if capacity.name), None)
    kind, name = ("reservations", reserved.name) if reserved else ("machineTypes", request.shape.machine_type)
    path = f"projects/{(reserved and reserved.project) or where.project}/aggregated/{kind}"
    try:
        pages = list(google.pages("compute", path, filter=f'name = "{name}"'))
    except GoogleError as error:
        if where.location != where.region:
            return where.location
        known = [zone for zone in ZONES[request.shape.generation] if region_of(zone) == where.region]
        if known and not reserved:
            return known[0]
        raise TpuError(f"Cannot look up which zone has {name}: {error.said}\nName one with zone=.") from None
    scopes = {scope: found for page in pages for scope, found in page.get("items", {}).items()}
    zones = sorted(scope.removeprefix("zones/") for scope, found in scopes.items() if found.get(kind))
    if near := [zone for zone in zones if zone.startswith(f"{where.region}-")]:
        return str(min(near, key=lambda zone: zone not in cluster.get("locations", ())))
    what = f"reservation {name}" if reserved else f"{request.shape.generation} ({name})"
    advice = f"It is in {', '.join(zones)}: use a cluster there." if zones else "Check its name, or give zone=."
    raise SliceUnavailable(f"No zone of {where.region} has {what}. {advice}")
