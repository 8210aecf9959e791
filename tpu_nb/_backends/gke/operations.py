"""Creating and deleting one cluster, node pool, network or workload policy.

Each change is a generator. It yields what it waits for, and its caller decides when to let it look again.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator

from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes.waits import QUOTA_ADVICE, STOCK_ADVICE
from tpu_nb._plans import ClusterName
from tpu_nb._transport.stream import Unreachable
from tpu_nb.errors import SliceUnavailable, TpuError

_OUT_OF_STOCK = re.compile(r"STOCKOUT|RESOURCE_POOL_EXHAUSTED|lack of capacity|enough resources", re.IGNORECASE)
_ANOTHER_OPERATION = re.compile(r"(incompatible|wait for) .*operation|currently being created|is currently \w+ing")


def has_failed(pool: Json) -> bool:
    return pool.get("status") == "ERROR" and not _stays_queued(_trouble(pool))


class Operations:
    def __init__(self, google: Google, where: ClusterName) -> None:
        self._google = google
        self._where = where

    def create_pool(self, body: Json) -> Iterator[str]:
        name = body["name"]
        try:
            failure = yield from self._change(
                "POST", f"{self._where.path}/nodePools", {"nodePool": body}, f"Creating node pool {name}"
            )
        except GoogleError as error:
            if error.status == 403 and "quota" not in error.said.lower():
                raise TpuError(f"{error}\nOr give them cluster.plan(...), which has the commands.") from None
            if error.status != 409:  # another run got there first, which is as good
                raise _failure(name, error.said) from None
            failure = ""
        if failure and not _stays_queued(failure):
            raise _failure(name, failure)
        yield from self.await_pool(name, failure)

    def await_pool(self, name: str, failure: str = "") -> Iterator[str]:
        while True:
            pool = yield from self._look("container", f"{self._where.path}/nodePools/{name}")
            if pool is None:
                raise _failure(name, failure or "it has been deleted")
            trouble = failure or _trouble(pool)
            if pool["status"] in ("RUNNING", "RECONCILING"):
                return
            if _stays_queued(trouble):
                yield (
                    f"Out of stock for node pool {name}. The request stays queued, even if you interrupt this, until "
                    f"its nodes come or you deprovision. Google says: {trouble}"
                )
            elif pool["status"] == "PROVISIONING":
                yield f"Creating node pool {name}"
            elif pool["status"] == "RUNNING_WITH_ERROR":
                return
            else:
                raise _failure(name, trouble or f"its state is {pool['status']}")

    def delete_pool(self, name: str) -> Iterator[str]:
        yield from self._delete(f"{self._where.path}/nodePools/{name}", f"node pool {name}")

    def create_cluster(self, body: Json) -> Iterator[str]:
        name, path = self._where.cluster, self._where.path.rpartition("/")[0]
        doing = f"Creating cluster {name}, which takes about 10 minutes"
        if failure := (yield from self._change("POST", path, {"cluster": body}, doing)):
            raise TpuError(
                f"Cluster {name} could not be created. Google says: {failure}\n"
                "Run create_cluster again, which replaces it, or choose another location. GKE removes a failed one."
            )

    def update_cluster(self, update: Json, doing: str) -> Iterator[str]:
        if failure := (yield from self._change("PUT", self._where.path, {"update": update}, doing)):
            raise TpuError(f"{doing} failed. Google says: {failure}\nTry again.")

    def delete_cluster(self) -> Iterator[str]:
        yield from self._delete(self._where.path, f"cluster {self._where.cluster}")

    def _delete(self, path: str, what: str) -> Iterator[str]:
        try:
            failure = yield from self._change("DELETE", path, None, f"Deleting {what}")
        except GoogleError as error:
            if error.status == 404:
                return
            raise
        if failure:
            raise TpuError(f"The {what} could not be deleted, and may still be billed: {failure}\nTry again.")

    def change_compute(self, method: str, path: str, kind: str, body: Json | None = None) -> Iterator[str]:
        try:
            operation: Json | None = self._google.call(method, "compute", path, body)
        except GoogleError as error:
            # It is there already; or it is gone, or another pool or cluster still needs it.
            if error.status in ((409,) if body else (400, 404)):
                return
            raise
        while operation and operation["status"] != "DONE":
            yield f"{'Creating' if body else 'Deleting'} the {kind}"
            scope = "global" if "/global/" in path else f"regions/{self._where.region}"
            operation = yield from self._look(
                "compute", f"projects/{self._where.project}/{scope}/operations/{operation['name']}"
            )
        if body and operation and (errors := operation.get("error", {}).get("errors")):
            raise SliceUnavailable(f"The {kind} could not be created: {errors[0].get('message')}")

    def _change(self, method: str, path: str, body: Json | None, doing: str) -> Generator[str, None, str]:
        """Returns the operation's error, if it has one. DONE alone does not mean that it worked."""
        operation: Json | None = None
        while operation is None:
            try:
                operation = self._google.call(method, "container", path, body)
            except Unreachable as error:  # above all, the 429 for too many operations at once
                yield str(error).partition("\n")[0]
            except GoogleError as error:
                if error.status not in (400, 409) or not _ANOTHER_OPERATION.search(error.said):
                    raise
                yield f"Waiting for another operation on the cluster to end. Google says: {error.said}"
        operations = f"projects/{self._where.project}/locations/{self._where.location}/operations"
        while operation and operation["status"] != "DONE":
            yield f"{doing}{f': {detail}' if (detail := operation.get('detail')) else ''}"
            operation = yield from self._look("container", f"{operations}/{operation['name']}")
        if not operation or not (operation.get("error") or operation.get("statusMessage")):
            return ""
        return str(operation.get("error", {}).get("message") or operation.get("statusMessage") or operation["error"])

    def _look(self, service: str, path: str) -> Generator[str, None, Json | None]:
        """The change goes on at Google whether or not we can ask, so an outage is only waited out."""
        while True:
            try:
                return self._google.find(service, path)
            except Unreachable as error:
                yield str(error).partition("\n")[0]


def _trouble(pool: Json) -> str:
    said = [pool.get("statusMessage"), *(it.get("message") for it in pool.get("conditions", ()))]
    return " ".join(dict.fromkeys(filter(None, said)))


def _stays_queued(said: str) -> bool:
    return "lack of capacity" in said and "asynchronously" in said


def _failure(name: str, said: str) -> SliceUnavailable:
    if _OUT_OF_STOCK.search(said):
        cause, advice = "the zone is out of stock", STOCK_ADVICE
    elif "quota" in said.lower():
        cause, advice = "the project lacks quota", QUOTA_ADVICE
    else:
        cause, advice = "GKE reports an error", "cluster.plan(...) shows what was asked for"
    return SliceUnavailable(f"Node pool {name} could not be created: {cause}. Google says: {said}\n{advice}.")
