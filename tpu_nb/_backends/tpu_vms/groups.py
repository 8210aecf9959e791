"""Google's nodes and queued resources, as the groups of slices that are used together. Pure."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_nb._hardware import Shape, slices_label
from tpu_nb._keeper import idle
from tpu_nb._manifests.keys import US
from tpu_nb._model.capacity import Capacity
from tpu_nb._plans.tpu_vms import OFFERED
from tpu_nb.errors import ShapeError

Json = dict[str, Any]

PREEMPTED = "preempted"
_FINAL_NODES = {"PREEMPTED": PREEMPTED, "TERMINATED": "terminated"}
_FINAL_REQUESTS = {"SUSPENDING": "suspended", "SUSPENDED": "suspended", "FAILED": "failed"}
_COMING = ("creating", "accepted", "waiting for resources", "provisioning", "starting", "restarting", "repairing")


@dataclass(frozen=True)
class Group:
    """One slice, or all those of a Multislice."""

    name: str
    shape: Shape
    num_slices: int
    nodes: Sequence[Json]  # none, while it waits for them
    queued: Json | None
    template: Json  # a node, or what one is to be

    @property
    def key(self) -> tuple[str, ...]:
        """It tells these VMs from later ones of the same name."""
        return self.name, *(str(node.get("id", node.get("createTime"))) for node in self.nodes)

    @property
    def is_ours(self) -> bool:
        return bool(self.template.get("labels", {}).get("managed-by") == US)

    @property
    def deletes_itself(self) -> bool:
        return idle.ATTRIBUTE in self.template.get("metadata", {})

    @property
    def arguments(self) -> str:
        return arguments_for(self.shape, self.num_slices, [self.capacity])

    @property
    def state(self) -> str:
        """Google's word in lower case, or one of ours. Only "ready" takes work."""
        request = (self.queued or {}).get("state", {})
        states = [node.get("state", "UNKNOWN") for node in self.nodes]
        if "DELETING" in (*states, request.get("state")) and request.get("state") not in _FINAL_REQUESTS:
            return "deleting"
        if final := next((_FINAL_NODES[it] for it in states if it in _FINAL_NODES), None):
            return final
        if final := _FINAL_REQUESTS.get(request.get("state", "")):
            return PREEMPTED if final == "suspended" and request.get("stateInitiator") == "SERVICE" else final
        if len(states) < self.num_slices:
            states = [request.get("state", "CREATING").replace("ACTIVE", "PROVISIONING")]
        return str(next((it for it in states if it != "READY"), "READY")).lower().replace("_", " ")

    @property
    def is_dead(self) -> bool:
        """It will never take work again, and still holds its quota."""
        return self.state in (*_FINAL_NODES.values(), *_FINAL_REQUESTS.values())

    @property
    def is_coming(self) -> bool:
        return self.state in _COMING

    @property
    def failure(self) -> str:
        return str((self.queued or {}).get("state", {}).get("failedData", {}).get("error", {}).get("message", ""))

    @property
    def capacity(self) -> Capacity:
        queued, scheduling = self.queued or {}, self.template.get("schedulingConfig", {})
        if "spot" in queued or scheduling.get("spot") or scheduling.get("preemptible"):
            return Capacity("spot")
        if queued.get("reservationName") or scheduling.get("reserved"):
            return Capacity("reservation", queued.get("reservationName", "").rpartition("/")[2] or None)
        # This version of the API does not show the provisioning model.
        is_flex = "terminationTimestamp" in scheduling or (self.is_ours and "-flex-start" in self.name)
        return Capacity("flex-start" if is_flex else "on-demand")

    def suits(self, shape: Shape, num_slices: int, capacities: Sequence[Capacity]) -> bool:
        own = self.capacity
        is_paid_so = any(it.kind == own.kind and own.name in (None, it.name) for it in capacities)
        return (self.shape, self.num_slices) == (shape, num_slices) and (is_paid_so or not capacities)

    def __str__(self) -> str:
        return f"{self.name} ({slices_label(self.shape, self.num_slices)}, {self.capacity}, {self.state})"


def groups_of(nodes: Sequence[Json], requests: Sequence[Json]) -> list[Group]:
    """Ours come first. Shapes that tpu_nb does not know are left out."""
    found: list[tuple[str, list[Json], Json | None, Json, int]] = []
    rest = {short_name(node): node for node in nodes}
    for request in requests:
        for spec in request.get("tpu", {}).get("nodeSpec", ()):
            if several := spec.get("multisliceParams"):
                prefix = several.get("nodeIdPrefix") or short_name(request)
                name, names = short_name(request), [f"{prefix}-{index}" for index in range(several["nodeCount"])]
            else:
                name = spec.get("nodeId") or short_name(request)
                names = [name]
            # A node of that name may be a later one, of another request.
            theirs = [
                it for it in names if rest.get(it, {}).get("queuedResource", "").endswith(f"/{short_name(request)}")
            ]
            own = [rest.pop(it) for it in theirs]
            found.append((name, own, request, own[0] if own else spec.get("node", {}), len(names)))
    found += [(name, [node], None, node, 1) for name, node in rest.items()]
    groups = [
        Group(name, shape, count, own, request, template)
        for name, own, request, template, count in found
        if (shape := _shape_of(template))
    ]
    return sorted(groups, key=lambda group: (not group.is_ours, group.name))


def arguments_for(shape: Shape, num_slices: int, capacities: Sequence[Capacity]) -> str:
    """As one would write them for `cluster.slice`."""
    paid = json.dumps(str(capacities[0]) if len(capacities) == 1 else list(map(str, capacities)))
    return ", ".join([f'"{shape}"', *[str(num_slices)] * (num_slices > 1), *[f"capacity={paid}"] * bool(capacities)])


def short_name(resource: Json) -> str:
    return str(resource["name"].rpartition("/")[2])


def endpoints_of(node: Json) -> list[Json]:
    """By worker. One with several networks has an entry for each."""
    return list(node.get("networkEndpoints", []))[:: len(node.get("networkConfigs", ())) or 1]


def _shape_of(node: Json) -> Shape | None:
    config = node.get("acceleratorConfig", {})
    generation = next((name for name, (_, kind, _) in OFFERED.items() if kind == config.get("type")), None)
    for text in (f"{generation}-{config.get('topology')}", node.get("acceleratorType", "")):
        with contextlib.suppress(ShapeError):
            shape = Shape.parse(text)
            return as_offered(shape) if len(endpoints_of(node)) != shape.hosts else shape
    return None


def as_offered(shape: Shape) -> Shape:
    """Here a 2x4 is one host."""
    with contextlib.suppress(ShapeError):
        return Shape.parse(shape, chips_per_host=8)
    return shape
