"""The Cloud TPU API and OS Login. With a yard, a node's VMs are its machines, and this plays their guest agent."""

import itertools
import json
import re

from google.longrunning import operations_pb2

from tests.stand_ins.metadata_server import slice_attributes

from .project import ACCOUNT, NUMBER, PROJECT, TPU_ZONE
from .rest import ApiError, Route, as_dict, now, page, parse

PLACE = f"projects/{PROJECT}/locations/{TPU_ZONE}"
VM_ACCOUNT = f"{NUMBER}-compute@developer.gserviceaccount.com"
OS_LOGIN_USER = "sa_1234"
# Written apart from the product's own table: the generation, the hosts, and the chips of each.
TYPES = {
    "v4-8": ("v4", 1, 4),
    "v4-16": ("v4", 2, 4),
    "v5litepod-4": ("v5e", 1, 4),
    "v5litepod-8": ("v5e", 1, 8),
    "v5litepod-16": ("v5e", 4, 4),
    "v5p-16": ("v5p", 2, 4),
    "v6e-1": ("v6e", 1, 1),
    "v6e-16": ("v6e", 4, 4),
}
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_NEXT = {"ACCEPTED": "WAITING_FOR_RESOURCES", "WAITING_FOR_RESOURCES": "PROVISIONING", "PROVISIONING": "ACTIVE"}


def types():
    from google.cloud import tpu_v2

    return tpu_v2


class Tpus:
    def __init__(self, google):
        self._google = google
        self.nodes, self.requests = {}, {}  # by their short names, as JSON
        self.asked = []  # the bodies of requests, each with its version
        self.yard = None
        self.machines = {}  # by node
        self.held_at = None  # a state that requests do not leave
        self.expire_at_once = False  # those that wait for capacity
        self.hides_guest_attributes = False
        self.project_metadata = {}
        self.imported_keys = []
        self.vm_denied = set()
        self._numbers = itertools.count(1)
        self._vm_token = None
        self._flex = set()  # requests; v2 does not show that

    def routes(self):
        zone = r"/tpu/v2/projects/[^/]+/locations/[^/]+"
        node, request = f"{zone}/nodes/([^/:]+)", f"{zone}/queuedResources/([^/:]+)"
        return [
            Route("GET", f"{zone}/(nodes|queuedResources)", "tpu.nodes.list", self._list),
            Route("GET", f"{zone}/acceleratorTypes", None, self._list_types),
            Route("GET", node, "tpu.nodes.get", lambda _, name: parse(types().Node, _get(self.nodes, name))),
            Route("PATCH", node, "tpu.nodes.update", self._patch),
            Route("DELETE", node, "tpu.nodes.delete", self._delete_node),
            Route("POST", f"{node}:getGuestAttributes", "tpu.nodes.get", self._guest_attributes),
            Route(
                "POST",
                r"/tpu/(v2|v2alpha1)/projects/[^/]+/locations/[^/]+/queuedResources",
                "tpu.nodes.create",
                self._create,
            ),
            Route("GET", request, "tpu.nodes.get", lambda _, name: _get(self.requests, name)),
            Route("DELETE", request, "tpu.nodes.delete", self._delete),
            Route("GET", r"/tpu/v2(?:alpha1)?/(projects/.+/operations/[^/]+)", None, self._end_operation),
        ]

    def login_routes(self):
        return [Route("POST", r"/oslogin/v1/users/([^/:]+):importSshPublicKey", None, self._import_key)]

    def advance(self):
        for name, request in list(self.requests.items()):
            state = request["state"]["state"]
            if state == "DELETING":
                for node in self._nodes_of(name):
                    self._remove(node)
                del self.requests[name]
            elif state == "WAITING_FOR_RESOURCES" and self._kind(name, request) in self._google.out_of_stock:
                if self.expire_at_once:
                    error = {"code": 4, "message": "The request expired before there was capacity."}
                    request["state"] = {"state": "FAILED", "failedData": {"error": error}}
            elif state in _NEXT and state != self.held_at:
                request["state"] = {"state": _NEXT[state]}
                if state == "PROVISIONING":
                    self._fill(name, request)

    def add_node(self, name, node, place=None):
        """As somebody would by hand. `place` is its slice and the number of slices, in a Multislice."""
        accelerator = node["acceleratorType"]
        generation, hosts, chips = TYPES[accelerator]
        taken = [it for machines in self.machines.values() for it in machines]
        machines = [it for it in (self.yard.machines if self.yard else []) if it not in taken][:hosts]
        addresses = [(it.address, it.external) for it in machines] or [(f"10.0.0.{n}", "") for n in range(hosts)]
        is_external = node.get("networkConfig", {}).get("enableExternalIps")
        endpoints = [
            {"ipAddress": it, **({"accessConfig": {"externalIp": out}} if is_external else {})} for it, out in addresses
        ]
        self.nodes[name] = {
            **node,
            "name": f"{PLACE}/nodes/{name}",
            "id": str(next(self._numbers)),
            "createTime": now(),
            "state": "READY",
            "networkEndpoints": endpoints,
            "serviceAccount": {"email": VM_ACCOUNT},
        }
        self.machines[name] = machines
        several = {"MEGASCALE_SLICE_ID": place[0], "MEGASCALE_NUM_SLICES": place[1]} if place else {}
        for worker, machine in enumerate(machines):
            machine.give_chips(generation, chips)
            machine.metadata.attributes = slice_attributes(accelerator, [it for it, _ in addresses], worker, **several)
            machine.metadata.token = self.vm_token
        self._play_guest_agent(name)
        for machine in machines if (script := node.get("metadata", {}).get("startup-script")) else ():
            machine.as_root("sh", "-c", "cat > /run/startup; chmod +x /run/startup; /run/startup", input=script)

    def preempt(self, name):
        with self._google.lock:
            for node in self._nodes_of(name):
                self.nodes[node]["state"] = "PREEMPTED"
                self._wipe(node)
            self.requests[name]["state"] = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}

    def vm_token(self):
        with self._google.lock:
            self._vm_token = self._vm_token or self._google.tokens.issue()
            return self._vm_token

    def denied_to(self, request):
        is_a_vm = request.headers.get("Authorization") == f"Bearer {self._vm_token}"
        return self.vm_denied if is_a_vm else self._google.denied

    def close(self):
        for node in list(self.nodes):
            self._remove(node)

    def _list(self, request, kind):
        held = self.nodes if kind == "nodes" else self.requests
        items, token = page(list(held.values()), request.parameters("pageToken").get("pageToken", ""), 2)
        answer = types().ListNodesResponse if kind == "nodes" else types().ListQueuedResourcesResponse
        return parse(answer, {kind: items, "nextPageToken": token})

    def _list_types(self, request):
        return types().ListAcceleratorTypesResponse(accelerator_types=[{"type_": name} for name in TYPES])

    def _create(self, request, version):
        name = request.parameters("queuedResourceId", "requestId")["queuedResourceId"]
        body = json.loads(request.body)
        self.asked.append((version, json.loads(request.body)))
        is_flex = False
        if version == "v2alpha1":  # Google's package lacks these two fields, which its discovery document has
            from google.cloud import tpu_v2alpha1

            is_flex = body.pop("provisioningModel", None) == "FLEX_START"
            if is_flex and not 0 < int(body.pop("runDuration")["maxRunDuration"].rstrip("s")) <= 7 * 24 * 3600:
                raise ApiError(400, "A flex-start request runs for at most 7 days.")
            body = as_dict(parse(tpu_v2alpha1.QueuedResource, body))
            for spec in body["tpu"]["nodeSpec"]:
                spec.update({"multisliceParams": spec.pop("multiNodeParams")} if "multiNodeParams" in spec else {})
        body = as_dict(parse(types().QueuedResource, body))
        [spec] = body["tpu"]["nodeSpec"]
        node = spec["node"]
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name) or spec.get("parent", PLACE) != PLACE:
            raise ApiError(400, "The name or the parent is not valid.")
        if (
            node.get("acceleratorType") not in TYPES
            or node["runtimeVersion"] != RUNTIMES[TYPES[node["acceleratorType"]][0]]
        ):
            raise ApiError(400, "The accelerator type is not offered in this zone, or not with this runtime.")
        if name in self.requests:
            raise ApiError(409, f"Resource '{name}' already exists")
        if is_flex:
            self._flex.add(name)
        if self._kind(name, body) in self._google.out_of_quota:
            raise ApiError(429, "Quota limit 'TPUV5sLitepodPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0.")
        self.requests[name] = {
            **body,
            "name": f"{PLACE}/queuedResources/{name}",
            "createTime": now(),
            "state": {"state": "ACCEPTED"},
        }
        return self._operation()

    def _fill(self, name, request):
        [spec] = request["tpu"]["nodeSpec"]
        node = {**spec["node"], "queuedResource": f"projects/{NUMBER}/locations/{TPU_ZONE}/queuedResources/{name}"}
        if not (several := spec.get("multisliceParams")):
            self.add_node(spec["nodeId"], node)
        for index in range(count := (several or {}).get("nodeCount", 0)):
            self.add_node(f"{several['nodeIdPrefix']}-{index}", {**node, "multisliceNode": True}, (index, count))

    def _delete(self, request, name):
        state = _get(self.requests, name)["state"]["state"]
        if state in ("PROVISIONING", "DELETING") or (
            state == "ACTIVE" and request.parameters("force").get("force") != "true"
        ):
            raise ApiError(
                400, f"DeleteQueuedResource is not supported when state is {state}", status="FAILED_PRECONDITION"
            )
        self.requests[name]["state"] = {"state": "DELETING"}
        return self._operation()

    def _delete_node(self, request, name):
        _get(self.nodes, name)
        self._remove(name)
        return self._operation()

    def _patch(self, request, name):
        assert request.parameters("updateMask") == {"updateMask": "metadata"}
        _get(self.nodes, name)["metadata"] = as_dict(parse(types().Node, request.body)).get("metadata", {})
        self._play_guest_agent(name)
        return self._operation()

    def _guest_attributes(self, request, name):
        parse(types().GetGuestAttributesRequest, request.body)
        if self.hides_guest_attributes:
            raise ApiError(400, "Guest attributes endpoint access is disabled.", status="FAILED_PRECONDITION")
        _get(self.nodes, name)
        items = (
            [
                {"namespace": "hostkeys", "key": "ssh-ed25519", "value": it.host_key},
                {"namespace": "deviceInfo", "key": "hostname", "value": it.name},
            ]
            for it in self.machines[name]
        )
        return parse(
            types().GetGuestAttributesResponse, {"guestAttributes": [{"queryValue": {"items": it}} for it in items]}
        )

    def _import_key(self, request, email):
        from google.cloud import oslogin_v1

        request.parameters("projectId")
        key = parse(oslogin_v1.common.types.SshPublicKey, request.body)
        if email != ACCOUNT or not key.expiration_time_usec:
            raise ApiError(403, "End user credentials must match the user specified in the request.")
        self.imported_keys.append(key.key)
        for name in self.nodes:
            self._play_guest_agent(name)
        accounts = [{"username": "other"}, {"username": OS_LOGIN_USER, "primary": True}]
        return parse(oslogin_v1.ImportSshPublicKeyResponse, {"loginProfile": {"posixAccounts": accounts}})

    def _play_guest_agent(self, name):
        metadata = self.nodes[name].get("metadata", {})
        has_os_login = {**self.project_metadata, **metadata}.get("enable-oslogin") == "TRUE"
        lines = [] if has_os_login else metadata.get("ssh-keys", "").splitlines()
        for machine in self.machines[name]:
            own = {
                key: it
                for key, it in machine.metadata.attributes.items()
                if key.startswith(("agent", "worker", "tpu-env"))
            }
            machine.metadata.attributes = {**metadata, **own}
            machine.admit("tpu-nb", [line.partition(":")[2] for line in lines if line.startswith("tpu-nb:")])
            machine.admit(OS_LOGIN_USER, self.imported_keys if has_os_login else [])

    def _kind(self, name, request):
        paid = "spot" if "spot" in request else "reservation" if "reservationName" in request else "on-demand"
        return "flex-start" if name in self._flex else paid

    def _nodes_of(self, request):
        return [name for name, it in self.nodes.items() if it.get("queuedResource", "").endswith(f"/{request}")]

    def _remove(self, name):
        self._wipe(name)
        del self.nodes[name]

    def _wipe(self, name):
        """What has been installed stays, to save the tests' time."""
        for machine in self.machines.pop(name, ()):
            machine.power_off()
            machine.reset()
            machine.boot()

    def _operation(self):
        return operations_pb2.Operation(name=f"{PLACE}/operations/operation-{next(self._numbers)}")

    def _end_operation(self, request, name):
        return operations_pb2.Operation(name=name, done=True)


def _get(held, name):
    if name not in held:
        raise ApiError(404, f"Resource '{name}' was not found")
    return held[name]
