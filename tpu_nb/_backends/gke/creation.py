"""From an empty project to a cluster. Each step looks before it acts, so a second run does only what is left."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tpu_nb._backends.base import Progress
from tpu_nb._backends.gke import policies
from tpu_nb._backends.gke.operations import Operations
from tpu_nb._backends.gke.provisioning import pause, run
from tpu_nb._backends.google import BILLING_PAGE, Google, GoogleError, Json
from tpu_nb._manifests import cluster as made
from tpu_nb._manifests.cluster import NewCluster
from tpu_nb._manifests.pools import is_ours
from tpu_nb._plans import ClusterName
from tpu_nb.errors import TpuError

T = TypeVar("T")

_FOR_THE_CLUSTER = (
    "serviceusage.services.enable",
    "compute.networks.get",
    "iam.serviceAccounts.create",
    "iam.serviceAccounts.actAs",
    "resourcemanager.projects.getIamPolicy",
    "resourcemanager.projects.setIamPolicy",
    "container.clusters.create",
    "container.operations.get",
)
_FOR_JOBSET = ("container.customResourceDefinitions.create", "container.clusterRoles.create")
_FOR_THE_BUCKET = ("storage.buckets.create", "storage.buckets.getIamPolicy", "storage.buckets.setIamPolicy")
# Google's parts hear of a new API, account or identity pool only after a while.
_NOT_YET = re.compile(r"has not been used in project|does not exist|not ready", re.IGNORECASE)
_SPREAD_PATIENCE = 600.0


class Creation:
    def __init__(self, google: Google, new: NewCluster, progress: Progress) -> None:
        self._google, self._new, self._progress = google, new, progress
        self._where = ClusterName(new.project, new.location, new.name)
        self._operations = Operations(google, self._where)
        self._cluster: Json | None = None
        self._has_permissions = False  # as far as Google has said

    def check(self) -> Iterator[str]:
        """It changes nothing. It yields what it could not check."""
        new = self._new
        self._progress("Checking the project")
        try:
            billing = self._google.call("GET", "cloudbilling", f"projects/{new.project}/billingInfo")
        except GoogleError as error:  # the Billing API may itself be off
            if error.status != 403:
                raise
            yield "Whether the project has billing could not be checked. If it has none, the first step will say so."
        else:
            if not billing.get("billingEnabled"):
                raise TpuError(
                    f"Project {new.project} has no billing account, so nothing was changed. Link one at "
                    f"{BILLING_PAGE}{new.project}"
                )
        with _unless_disabled():
            self._cluster = self._google.find("container", self._where.path)
        self._check_cluster()
        with _unless_disabled():
            self._check_permissions()
        if not self._has_permissions:
            yield "Your permissions can be checked only once the APIs are on, which costs nothing."
        if new.bucket:
            with _unless_disabled():
                self._existing_bucket()

    def make_cluster(self) -> Json:
        if not self._cluster or self._cluster["status"] in ("ERROR", "STOPPING"):
            self._enable_apis()
            if not self._has_permissions:
                self._patiently(self._check_permissions)
            network = self._patiently(self._network)
            self._patiently(self._node_account)
            self._patiently(lambda: self._create_cluster(network))
        return self._await_cluster()

    def make_bucket(self) -> None:
        """After the cluster, with which the pool of the pods' identities comes."""
        new = self._new
        self._progress(f"Making the bucket gs://{new.bucket}")
        if not self._existing_bucket():
            with self._unless_there():
                self._google.call("POST", "storage", "b", new.bucket_body(), project=new.project)
            self._existing_bucket()  # another project may have got the name first
        pods = policies.grant([made.BUCKET_ROLE], new.pods(self._google.project_number()))
        self._patiently(lambda: policies.change_bucket(self._google, str(new.bucket), pods))

    def _check_cluster(self) -> None:
        if not (cluster := self._cluster):
            return
        if not is_ours(cluster):
            raise TpuError(
                f"Cluster {self._new.name} exists, and tpu_nb did not make it, so nothing was changed. Choose another "
                f'name, or use that one: tpu_nb.connect("{self._where.target}").check() says what it lacks.'
            )
        if (is_autopilot := bool(cluster.get("autopilot", {}).get("enabled"))) != self._new.autopilot:
            raise TpuError(
                f"Cluster {self._new.name} exists as {'an Autopilot' if is_autopilot else 'a Standard'} cluster, which "
                f"cannot be changed. Give autopilot={is_autopilot}, or another name."
            )

    def _check_permissions(self) -> None:
        is_there = self._cluster and self._cluster["status"] not in ("ERROR", "STOPPING")
        needed = [*(() if is_there else _FOR_THE_CLUSTER), *_FOR_JOBSET, *(_FOR_THE_BUCKET if self._new.bucket else ())]
        if lacking := self._google.lacking(needed):
            commands = "".join(f"\n  {it}" for it in dict.fromkeys(map(self._google.grant_command, lacking)))
            raise TpuError(
                f"Your account lacks {', '.join(lacking)} in project {self._new.project}, so nothing was made. Give "
                f"its admin create_cluster(..., dry_run=True), or ask for these:{commands}"
            )
        self._has_permissions = True

    def _existing_bucket(self) -> Json | None:
        name = self._new.bucket
        try:
            bucket = self._google.find("storage", f"b/{name}")
        except GoogleError as error:
            if error.status != 403 or error.is_disabled:
                raise
            raise TpuError(
                f"The bucket gs://{name} is somebody else's: all of Google shares these names. Choose another, such as "
                f'bucket="{self._new.project.rpartition(":")[2]}-tpu".'
            ) from None
        if bucket and not bucket.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {}).get("enabled"):
            raise TpuError(
                f"Pods could not write to gs://{name}, which lacks uniform access. Choose a new name, or run: "
                f"gcloud storage buckets update gs://{name} --uniform-bucket-level-access"
            )
        return bucket

    def _enable_apis(self) -> None:
        parent = f"projects/{self._new.project}"
        with contextlib.suppress(GoogleError):  # Service Usage documents only the number
            parent = f"projects/{self._google.project_number()}"
        names = [f"{parent}/services/{api}.googleapis.com" for api in made.APIS]
        services = self._google.call("GET", "serviceusage", f"{parent}/services:batchGet", names=names)["services"]
        if not (off := [it["name"].rpartition("/")[2] for it in services if it.get("state") != "ENABLED"]):
            return
        operation = self._google.call("POST", "serviceusage", f"{parent}/services:batchEnable", {"serviceIds": off})
        while not operation.get("done"):
            self._progress(f"Enabling {', '.join(off)}")
            pause()
            operation = self._google.call("GET", "serviceusage", operation["name"])
        if error := operation.get("error"):
            raise TpuError(f"The APIs could not be enabled. Google says: {error.get('message')}\nNothing was made.")

    def _network(self) -> str:
        self._progress("Looking for a network")
        networks = f"projects/{self._new.project}/global/networks"
        if not self._google.find("compute", f"{networks}/{self._new.own_name}"):
            if (self._google.find("compute", f"{networks}/{made.DEFAULT_NETWORK}") or {}).get("autoCreateSubnetworks"):
                return made.DEFAULT_NETWORK
            run(self._operations.change_compute("POST", networks, "network", self._new.network_body()), self._progress)
        return self._new.own_name

    def _node_account(self) -> None:
        self._progress("Making the nodes' service account")
        with self._unless_there():
            self._google.call("POST", "iam", f"projects/{self._new.project}/serviceAccounts", self._new.account_body())
        policies.change_project(
            self._google, policies.grant(made.NODE_ROLES, f"serviceAccount:{self._new.node_account}")
        )

    def _create_cluster(self, network: str) -> None:
        if self._cluster:  # ours, which has failed or is going
            run(self._operations.delete_cluster(), self._progress)
            self._cluster = None
        with self._unless_there():
            run(self._operations.create_cluster(self._new.cluster_body(network)), self._progress)

    def _await_cluster(self) -> Json:
        while True:
            self._cluster = cluster = self._google.find("container", self._where.path)
            self._check_cluster()  # somebody else may have got the name first
            if not cluster or cluster["status"] in ("ERROR", "STOPPING"):
                said = cluster and cluster.get("statusMessage")
                raise TpuError(f"Cluster {self._new.name} has failed: {said or 'it is being deleted'}\nTry again.")
            if cluster["status"] != "PROVISIONING":
                return cluster
            self._progress(f"Creating cluster {self._new.name}, which takes about 10 minutes")
            pause()

    def _patiently(self, step: Callable[[], T]) -> T:
        deadline = time.monotonic() + _SPREAD_PATIENCE
        while True:
            try:
                return step()
            except GoogleError as error:
                if not _NOT_YET.search(error.said) or error.is_elsewhere or time.monotonic() > deadline:
                    raise
                self._progress("Waiting for Google to take in the last change, which can take some minutes")
                pause()

    @contextlib.contextmanager
    def _unless_there(self) -> Iterator[None]:
        try:
            yield
        except GoogleError as error:
            if error.status != 409:
                raise


@contextlib.contextmanager
def _unless_disabled() -> Iterator[None]:
    try:
        yield
    except GoogleError as error:
        if not error.is_disabled or error.is_elsewhere:
            raise
