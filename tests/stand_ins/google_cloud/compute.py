"""The Compute Engine API: networks, workload policies, and where machine types, reservations and quotas are."""

import re
import uuid

from .project import MACHINES, PROJECT, REGION, ZONES, machine_types
from .rest import ApiError, Route, now, page, parse

LINK = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"


def types():
    from google.cloud import compute_v1  # It takes seconds, and most tests never come here.

    return compute_v1


class Compute:
    def __init__(self, google):
        self._google = google
        self._operations = {}

    def routes(self):
        project = "/compute/v1/projects/[^/]+"
        policies, operation = (
            f"{project}/regions/([^/]+)/resourcePolicies",
            f"{project}/regions/{REGION}/operations/([^/]+)",
        )
        networks, group = f"{project}/global/networks", f"{project}/zones/[^/]+/instanceGroupManagers/([^/]+)"
        return [
            Route("GET", project, "compute.projects.get", self._get_project),
            Route("POST", policies, "compute.resourcePolicies.create", self._insert_policy),
            Route("GET", f"{policies}/([^/]+)", "compute.resourcePolicies.get", self._get_policy),
            Route("DELETE", f"{policies}/([^/]+)", "compute.resourcePolicies.delete", self._delete_policy),
            Route("POST", networks, "compute.networks.create", self._insert_network),
            Route("GET", f"{networks}/([^/]+)", "compute.networks.get", self._get_network),
            Route("DELETE", f"{networks}/([^/]+)", "compute.networks.delete", self._delete_network),
            Route("GET", f"{project}/global/operations/([^/]+)", "compute.globalOperations.get", self._end_operation),
            Route("POST", f"{project}/global/operations/([^/]+)/wait", None, self._end_operation),
            Route("GET", f"{project}/regions/([^/]+)", "compute.regions.get", self._get_region),
            Route("GET", group, "compute.instanceGroupManagers.get", self._get_group),
            Route("GET", operation, "compute.regionOperations.get", self._end_operation),
            Route("POST", f"{operation}/wait", "compute.regionOperations.get", self._end_operation),
            Route("GET", f"{project}/aggregated/machineTypes", "compute.machineTypes.list", self._machine_types),
            Route("GET", f"{project}/aggregated/reservations", "compute.reservations.list", self._reservations),
        ]

    def _insert_network(self, request):
        network = parse(types().Network, request.body)
        if "auto_create_subnetworks" not in network:
            raise ApiError(400, "Legacy networks can no longer be created.", reason="invalid")
        if network.name in self._google.networks:
            raise ApiError(409, f"The resource '{network.name}' already exists", reason="alreadyExists")
        network.self_link = f"{LINK}/global/networks/{network.name}"
        self._google.networks[network.name] = network
        return self._begin("insert", network)

    def _get_network(self, request, name):
        if name not in self._google.networks:
            raise ApiError(404, f"The resource '{name}' was not found", reason="notFound")
        return self._google.networks[name]

    def _delete_network(self, request, name):
        self._get_network(request, name)
        if self._google.has_cluster and self._google.cluster.network == name:
            raise ApiError(400, f"The network '{name}' is already being used", reason="resourceInUseByAnotherResource")
        return self._begin("delete", self._google.networks.pop(name))

    def _get_project(self, request):
        items = [{"key": key, "value": value} for key, value in self._google.tpus.project_metadata.items()]
        return parse(types().Project, {"name": PROJECT, "commonInstanceMetadata": {"items": items}})

    def _get_region(self, request, region):
        limits = self._google.regional_quotas.get(region, {})
        return types().Region(name=region, quotas=[{"metric": name, "limit": it} for name, it in limits.items()])

    def _get_group(self, request, pool):
        size = 0 if pool in self._google.emptied else self._google.pools[pool].initial_node_count
        return types().InstanceGroupManager(name=pool, target_size=size)

    def _insert_policy(self, request, region):
        policy = parse(types().ResourcePolicy, request.body)
        workload = policy.workload_policy
        topology = workload.accelerator_topology
        checks = {
            "region": region == REGION,
            "resource.name": re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", policy.name),
            "resource.workloadPolicy.type": workload.type_ == "HIGH_THROUGHPUT",
            "resource.workloadPolicy.acceleratorTopology": any(m.forms_slice(topology) for m in MACHINES.values()),
        }
        for field, valid in checks.items():
            if not valid:
                raise ApiError(400, f"Invalid value for field '{field}'.", reason="invalid")
        if policy.name in self._google.policies:
            raise ApiError(409, f"The resource '{_path(region, policy.name)}' already exists", reason="alreadyExists")
        policy.kind, policy.status, policy.creation_timestamp = "compute#resourcePolicy", "READY", now()
        policy.region = f"{LINK}/regions/{REGION}"
        policy.self_link = f"{policy.region}/resourcePolicies/{policy.name}"
        self._google.policies[policy.name] = policy
        return self._begin("insert", policy)

    def _get_policy(self, request, region, name):
        if region != REGION or name not in self._google.policies:
            raise ApiError(404, f"The resource '{_path(region, name)}' was not found", reason="notFound")
        return self._google.policies[name]

    def _delete_policy(self, request, region, name):
        policy = self._get_policy(request, region, name)
        for pool in self._google.pools.values():
            if pool.placement_policy.policy_name == name:
                user = f"projects/{PROJECT}/zones/{pool.locations[0]}/instanceGroupManagers/gke-{pool.name}-grp"
                message = f"The resource_policy resource '{_path(region, name)}' is already being used by '{user}'"
                raise ApiError(400, message, reason="resourceInUseByAnotherResource")
        del self._google.policies[name]
        return self._begin("delete", policy)

    def _begin(self, kind, target):
        scope = "global" if isinstance(target, types().Network) else f"regions/{REGION}"
        name = f"operation-{uuid.uuid4()}"
        self._operations[name] = types().Operation(
            kind="compute#operation",
            name=name,
            operation_type=kind,
            status="RUNNING",
            region=None if scope == "global" else f"{LINK}/{scope}",
            target_link=target.self_link,
            self_link=f"{LINK}/{scope}/operations/{name}",
        )
        return self._operations[name]

    def _end_operation(self, request, name):
        if not (operation := self._operations.get(name)):
            raise ApiError(404, f"The resource '{name}' was not found", reason="notFound")
        operation.status, operation.progress = "DONE", 100
        return operation

    def _machine_types(self, request):
        def scope(zone, wanted):
            return [{"name": name, "zone": zone} for name in machine_types(zone) if wanted in (None, name)]

        return _aggregated(request, types().MachineTypeAggregatedList, "machineTypes", scope)

    def _reservations(self, request):
        def scope(zone, wanted):
            return [
                {"name": name, "zone": f"{LINK}/zones/{zone}", "status": "READY", "specificReservationRequired": True}
                for where, name in self._google.reservations
                if where == zone and wanted in (None, name)
            ]

        return _aggregated(request, types().ReservationAggregatedList, "reservations", scope)


def _aggregated(request, kind, field, scope):
    """Like the real one, it lists the zones that have nothing too, each with a warning."""
    query = request.parameters(
        "filter", "maxResults", "pageToken", "returnPartialSuccess", "includeAllScopes", "fields"
    )
    match = re.fullmatch(r'\s*(?:\(?name\s*=\s*("?)([-\w]+)\1\)?)?\s*', query.get("filter", ""))
    if not match:
        raise ApiError(400, f"Invalid value for field 'filter': '{query['filter']}'.", reason="invalid")
    zones, token = page(ZONES[::-1], query.get("pageToken", ""), int(query.get("maxResults", 500)))
    nothing = {
        "warning": {"code": "NO_RESULTS_ON_PAGE", "message": "There are no results for this scope on this page."}
    }
    items = {f"zones/{zone}": {field: found} if (found := scope(zone, match[2])) else nothing for zone in zones}
    return parse(kind, {"items": items, "nextPageToken": token or None})


def _path(region, name):
    return f"projects/{PROJECT}/regions/{region}/resourcePolicies/{name}"
