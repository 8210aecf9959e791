"""The Cloud TPU API, for one zone. Its "node" is a whole slice of VMs."""

from __future__ import annotations

import re
import time
import uuid

from tpu_nb._backends.google import Google, GoogleError, Json, url_of
from tpu_nb._backends.tpu_vms.groups import Group, groups_of
from tpu_nb._plans.tpu_vms import Order
from tpu_nb._transport.stream import Unreachable
from tpu_nb.errors import SliceUnavailable, TpuError

_TARGET = re.compile(r"(?:projects/)?([a-z0-9][-a-z0-9.:]*)/(?:locations/|zones/)?([a-z]+-[a-z]+\d+-[a-z0-9]+)")
_OPERATION_PATIENCE = 300.0
_CURES = {
    "vmExternalIpAccess|IN_USE_ADDRESSES": (
        "The VMs may not all have an external address. Make them with cluster.plan(...).gcloud and --internal-ips, in "
        "a network with Cloud NAT. tpu_nb then reaches them from the same VPC, or by IAP."
    ),
    "(?i)quota": "Ask for more quota, delete a queued resource that holds some, or try another capacity or zone.",
    "(?i)capacity|expired|valid until": "Try again later, or try another capacity or zone.",
}


class TpuApi:
    def __init__(self, path: str, credentials: object) -> None:
        """`path` is what follows `tpu://`."""
        if not (parts := _TARGET.fullmatch(re.sub(r"\s*/\s*", "/", path[:500]).strip("/ ").lower())):
            raise TpuError(
                f'"tpu://{path}" does not name a project and a zone. Write "tpu://PROJECT/ZONE", such as '
                '"tpu://my-project/us-west4-a".'
            )
        self.project, self.zone = parts.groups()
        self.google = Google(self.project, credentials)
        self._place = f"projects/{self.project}/locations/{self.zone}"
        self.url = url_of("tpu", self._place)

    def groups(self) -> list[Group]:
        return groups_of(self.listed("nodes"), self.listed("queuedResources"))

    def listed(self, kind: str) -> list[Json]:
        return [it for page in self.google.pages("tpu", f"{self._place}/{kind}") for it in page.get(kind, ())]

    def node(self, name: str) -> Json | None:
        return self.google.find("tpu", f"{self._place}/nodes/{name}")

    def queued(self, name: str) -> Json | None:
        return self.google.find("tpu", f"{self._place}/queuedResources/{name}")

    def guest_attributes(self, name: str) -> list[dict[str, str]]:
        """By worker."""
        workers = self.google.call("POST", "tpu", f"{self._place}/nodes/{name}:getGuestAttributes", {})
        return [
            {item["key"]: item.get("value", "") for item in it.get("queryValue", {}).get("items", ())}
            for it in workers.get("guestAttributes", ())
        ]

    def set_metadata(self, name: str, metadata: dict[str, str]) -> None:
        """All of it."""
        path = f"{self._place}/nodes/{name}"
        self._await(self.google.call("PATCH", "tpu", path, {"metadata": metadata}, updateMask="metadata"))

    def create(self, order: Order, metadata: dict[str, str]) -> None:
        """Returns once the request has been accepted."""
        path = f"{order.version}/{self._place}/queuedResources"
        query = {"queuedResourceId": order.name, "requestId": str(uuid.uuid4())}
        try:
            operation = self.google.send("POST", "tpu", path, json=order.body(metadata), params=query).json()
        except GoogleError as error:
            if error.status != 409:  # another notebook has just asked for the same
                raise refusal(order.name, error.said) if "quota" in error.said.lower() else error from None
        except Unreachable as error:  # Google gives a used-up quota the status of a busy server
            said = str(error).partition("\n")[0].partition("): ")[2]
            raise refusal(order.name, said) if "quota" in said.lower() else error from None
        else:
            self._await(operation)

    def delete(self, group: Group) -> bool:
        """Sets it going. False if Google will not yet, as while it provisions."""
        assert group.is_ours
        try:
            if group.queued:
                self.google.call("DELETE", "tpu", group.queued["name"], force="true")
            for node in () if group.queued else group.nodes:
                self.google.call("DELETE", "tpu", node["name"])
        except GoogleError as error:
            if error.status not in (400, 404, 409):
                raise
            return error.status == 404 or "DELETING" in error.said
        return True

    def _await(self, operation: Json) -> None:
        deadline, pause = time.monotonic() + _OPERATION_PATIENCE, 0.05
        while not operation.get("done"):
            if time.monotonic() > deadline:
                raise Unreachable(f"Google has not finished {operation['name']}.\nTry again in a minute.")
            time.sleep(pause := min(2 * pause, 2))
            operation = self.google.call("GET", "tpu", operation["name"])
        if "error" in operation:
            target = operation.get("metadata", {}).get("target", "the slice").rpartition("/")[2]
            raise refusal(target, operation["error"].get("message", ""))


def refusal(name: str, said: str) -> SliceUnavailable:
    cure = next((cure for sign, cure in _CURES.items() if re.search(sign, said)), "Correct that, and try again.")
    return SliceUnavailable(f"Google refused {name}: {said or 'it gave no reason'}\n{cure}")
