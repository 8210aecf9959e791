"""What `provision` asks of the Cloud TPU API: one queued resource for all the slices."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_nb._hardware import Shape, slices_label, topology_label
from tpu_nb._hardware.generations import CUBE_CHIPS, GENERATIONS
from tpu_nb._hardware.prices import dollars_text, list_price
from tpu_nb._keeper import idle
from tpu_nb._manifests.pools import OUR_LABELS
from tpu_nb._model.capacity import Capacity
from tpu_nb._model.spec import PoolRequest
from tpu_nb._plans.gcloud import command
from tpu_nb._plans.plan import Plan
from tpu_nb._plans.resources import ClusterName, Resource
from tpu_nb._plans.terraform import Reference, block
from tpu_nb._worker.units import duration_text
from tpu_nb.errors import SliceUnavailable

QUEUED_RESOURCE = "queued resource"
# By generation: the start of its `acceleratorType`, its `acceleratorConfig.type`, and its `runtimeVersion`.
OFFERED = {
    "v3": ("v3", "V3", "tpu-ubuntu2204-base"),
    "v4": ("v4", "V4", "tpu-ubuntu2204-base"),
    "v5e": ("v5litepod", "V5LITE_POD", "v2-alpha-tpuv5-lite"),
    "v5p": ("v5p", "V5P", "v2-alpha-tpuv5"),
    "v6e": ("v6e", "V6E", "v2-alpha-tpuv6e"),
}
LONGEST_WAIT = 24 * 3600  # so that the request of a notebook that has died is not filled days later
FALLBACK_WAIT = 600  # for each capacity of a list but the last
_LONGEST_FLEX_START = 7 * 24 * 3600
_MOST_SLICES = 256


def check_offered(shape: Shape, num_slices: int) -> None:
    if shape.generation not in OFFERED:
        raise SliceUnavailable(
            f'The Cloud TPU API has no {shape.generation}. Use "gke://PROJECT/LOCATION/CLUSTER", or make the VMs with '
            'Compute Engine and use "ssh://HOST,HOST".'
        )
    if num_slices > _MOST_SLICES:
        raise SliceUnavailable(f"A queued resource has at most {_MOST_SLICES} slices. Ask for fewer, or use gke://.")


def fate(request: PoolRequest) -> str:
    if not request.scale_to_zero:
        return "It stays, and is billed, until deprovision()."
    return (
        f"After {duration_text(request.idle_timeout)} (idle_timeout) with no job, no process on the chips and no "
        "login, it deletes itself. Its disks go too, with jobs' logs and results, so keep what must last in storage. "
        "scale_to_zero=False keeps it."
    )


@dataclass(frozen=True)
class Order:
    """`api` is the zone's address in the API."""

    project: str
    zone: str
    api: str
    request: PoolRequest
    capacity: Capacity
    patience: int = LONGEST_WAIT

    def __post_init__(self) -> None:
        shape = self.request.shape
        if shape.chips == 8 and GENERATIONS[shape.generation].eight_chip_hosts and shape.hosts > 1:
            raise SliceUnavailable(
                f"In the Cloud TPU API a {shape} is one host with 8 chips, and tpu_nb joins only slices of several "
                f"hosts. Ask for one {shape}, or for {shape.generation}-16."
            )

    @property
    def name(self) -> str:
        count = f"-x{self.request.num_slices}" if self.request.num_slices > 1 else ""
        return f"tpu-nb-{self.request.shape}-{self.capacity.kind}{count}"

    @property
    def version(self) -> str:
        return "v2alpha1" if self.capacity.kind == "flex-start" else "v2"

    @property
    def price(self) -> str:
        request = self.request
        what = f"{slices_label(request.shape, request.num_slices)}, {self.capacity}"
        if price := list_price(request.shape, str(self.capacity), self.zone):
            hourly = dollars_text(price.dollars * request.shape.chips * request.num_slices)
            return f"{what}, costs {hourly} an hour at {price.source}, from when it is up."
        return f"{what}, is billed from when it is up, at a price that tpu_nb does not know."

    def body(self, metadata: Mapping[str, str]) -> dict[str, Any]:
        count, capacity, parent = (
            self.request.num_slices,
            self.capacity,
            f"projects/{self.project}/locations/{self.zone}",
        )
        node = {
            **self._hardware(),
            "networkConfig": {"enableExternalIps": True},  # without one, pip needs Cloud NAT
            "labels": OUR_LABELS,
            "metadata": {**metadata, **self._own_metadata()},
        }
        several = "multiNodeParams" if self.version == "v2alpha1" else "multisliceParams"
        names = {"nodeId": self.name} if count == 1 else {several: {"nodeCount": count, "nodeIdPrefix": self.name}}
        reservation = f"projects/{capacity.project or self.project}/locations/{self.zone}/reservations/{capacity.name}"
        paid: dict[str, dict[str, Any]] = {
            "on-demand": {},
            "spot": {"spot": {}},
            "reservation": {"reservationName": reservation, "guaranteed": {}},
            "flex-start": {
                "provisioningModel": "FLEX_START",
                "runDuration": {"maxRunDuration": f"{_LONGEST_FLEX_START}s"},
            },
        }
        return {
            "tpu": {"nodeSpec": [{"parent": parent, **names, "node": node}]},
            "queueingPolicy": {"validUntilDuration": f"{self.patience}s"},
            **paid[capacity.kind],
        }

    def gcloud(self) -> str:
        count, kind, hardware = self.request.num_slices, self.capacity.kind, self._hardware()
        config, files = hardware.get("acceleratorConfig", {}), self._own_metadata()
        flags = {
            "project": self.project,
            "zone": self.zone,
            **({"node-id": self.name} if count == 1 else {"node-count": count, "node-prefix": self.name}),
            "accelerator-type": hardware.get("acceleratorType"),
            "type": config.get("type", "").lower().replace("_", "-") or None,
            "topology": config.get("topology"),
            "runtime-version": hardware["runtimeVersion"],
            "labels": ",".join(map("=".join, OUR_LABELS.items())),
            "metadata-from-file": ",".join(f"{name}={name}.txt" for name in files),
            "valid-until-duration": f"{self.patience}s",
            "spot": kind == "spot" or None,
            "reserved": kind == "reservation" or None,
            "reservation-host-project": self.capacity.project,
            "provisioning-model": "flex-start" if kind == "flex-start" else None,
            "max-run-duration": f"{_LONGEST_FLEX_START}s" if kind == "flex-start" else None,
        }
        written = [f"cat > {name}.txt <<'END'\n{text.rstrip()}\nEND" for name, text in files.items()]
        return "\n".join(
            [*written, command(f"gcloud alpha compute tpus queued-resources create {self.name}", flags), ""]
        )

    def terraform(self) -> str:
        if self.request.num_slices > 1 or self.capacity.kind == "flex-start":
            return "# Terraform's provider cannot ask this API for Multislice or flex-start. Use the gcloud commands.\n"
        paid = {"spot": {"spot": True}, "reservation": {"reserved": True}}.get(self.capacity.kind)
        fields = {
            "provider": Reference("google-beta"),
            "project": self.project,
            "zone": self.zone,
            "name": self.name,
            **self._hardware(),
            "networkConfig": {"enableExternalIps": True},
            **({"schedulingConfig": paid} if paid else {}),
        }
        note = "# It is Terraform's, so it never deletes itself, and tpu_nb never deletes it.\n"
        return note + block("google_tpu_v2_vm", self.name.replace("-", "_"), fields)

    def _hardware(self) -> dict[str, Any]:
        shape = self.request.shape
        (short, kind, runtime), generation = OFFERED[shape.generation], GENERATIONS[shape.generation]
        if generation.axes == 2 or shape.chips <= CUBE_CHIPS:  # beyond that, a size comes in several topologies
            return {"acceleratorType": f"{short}-{shape.chips * generation.cores_per_chip}", "runtimeVersion": runtime}
        return {"acceleratorConfig": {"type": kind, "topology": topology_label(shape)}, "runtimeVersion": runtime}

    def _own_metadata(self) -> dict[str, str]:
        count = self.request.num_slices
        nodes = [self.name] if count == 1 else [f"{self.name}-{index}" for index in range(count)]
        return {
            "startup-script": Path(idle.__file__).read_text(),
            **idle_settings(self.request, self.api, self.name, nodes),
        }


def idle_settings(request: PoolRequest, api: str, queued: str, nodes: Sequence[str]) -> dict[str, str]:
    settings = {
        "format": 1,
        "seconds": request.idle_timeout,
        "nodes": [f"{api}/nodes/{name}" for name in nodes],
        "delete": f"{api}/queuedResources/{queued}?force=true",
    }
    return {idle.ATTRIBUTE: json.dumps(settings)} if request.scale_to_zero else {}


def delete_command(project: str, zone: str, name: str) -> str:
    flags = f"--project={shlex.quote(project)} --zone={zone} --force"
    return f"gcloud compute tpus queued-resources delete {name} {flags}"


class TpuVmPlan(Plan):
    def __init__(self, order: Order, resources: Sequence[Resource], notes: Sequence[str]) -> None:
        title = f"{slices_label(order.request.shape, order.request.num_slices)} in {order.zone}"
        super().__init__(title, ClusterName(order.project, order.zone), resources, notes)
        self._order = order

    @property
    def gcloud(self) -> str:
        """Shell commands that do the same."""
        order = self._order
        return "".join(
            order.gcloud() if it.action == "create" else f"{delete_command(order.project, order.zone, it.name)}\n"
            for it in self._to_do()
        )

    @property
    def terraform(self) -> str:
        """A Terraform resource for what is missing."""
        return self._order.terraform() if any(it.action == "create" for it in self._resources) else ""
