"""What a test can do with the stand-in."""

import collections
import contextlib
import shutil
import threading
from http.client import HTTPException
from pathlib import Path

from google.cloud.container_v1 import NodePool

from tests.testbed import gke_nodes
from tests.testbed.access import Refused

from . import accounts, iam, monitoring, pools
from .autoscaler import Autoscaler
from .clusters import Clusters
from .compute import Compute
from .container import Container, new_cluster
from .endpoints import Endpoints
from .log_agent import LogAgent
from .logs import Logs
from .nodes import Nodes
from .operations import CLUSTER_LINK, ENDINGS
from .project import CLUSTER, PROJECT, REGION, TPU_ZONE
from .rest import parse
from .server import Fault, Server
from .services import ServiceUsage, billing_routes, quota_routes
from .storage import Storage
from .tpus import Tpus


class GoogleCloud:
    """One project with one GKE cluster, on loopback, for the length of a `with` block.

    With a testbed, the cluster's endpoints lead to it and pools get its nodes. The autoscaler and the logging agent
    serve the pods of `namespace`. After `start_empty`, the project has nothing, until somebody makes that cluster.
    """

    target = f"gke://{PROJECT}/{REGION}/{CLUSTER}"

    def __init__(self, folder, testbed=None, namespace=None, autopilot=False):
        self.testbed = testbed
        self.namespace = namespace
        self._folder = Path(folder)
        self._buckets = (testbed.folder if testbed else self._folder) / "buckets"
        self._autopilot = autopilot

        # What the project holds.
        self.has_cluster = True
        self.networks, self.accounts, self.bucket_records = {}, {}, {}
        self.policy = accounts.Policy(self)
        self.bucket_policies = collections.defaultdict(lambda: accounts.Policy(self))
        self.quotas = {}  # by their IDs: dimensions, each with its value
        self.regional_quotas = {}  # by region and metric
        self.emptied = set()  # pools that have been resized to nothing
        self.pools = {}
        self.policies = {}
        self.reservations = []  # zones and names
        self.log_entries = []
        self.time_series = []

        # How Google behaves.
        self.billing = True
        self.denied = set()
        self.may_act_as = set()  # accounts on which actAs is granted, even if it is denied on the project
        self.others_buckets = set()
        self.lagging = {}  # new APIs and accounts, each with the number of requests that will not know of it yet
        self.disabled = set()
        self.out_of_stock = set()
        self.out_of_quota = set()
        self.token_lifetime = 3600
        self.log_calls_per_minute = 60
        self.scale_up_seconds = 1
        self.dns_forwards_ports = True
        self.endpoints_without_agent = set()  # "dns" or "ip": a port-forward through it gets a 500

        # What it was asked.
        self.requests = []
        self.kubernetes_requests = []

        # Shared by the parts.
        self.lock = threading.RLock()
        self.defects = []  # the stand-in's own exceptions, which its threads cannot raise to the test
        self.tokens = iam.Tokens(self)
        self.nodes = Nodes(self)
        self.container = Container(self)
        self.tpus = Tpus(self)
        self._autoscaler = Autoscaler(self)
        self._log_agent = LogAgent(self)

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        services = {
            "container": [*self.container.routes(), *Clusters(self).routes()],
            "compute": Compute(self).routes(),
            "logging": Logs(self).routes(),
            "monitoring": monitoring.routes(self),
            "storage": Storage(self, self._buckets).routes(),
            "cloudresourcemanager": [*iam.routes(self), *accounts.project_routes(self)],
            "iam": accounts.account_routes(self),
            "serviceusage": ServiceUsage(self).routes(),
            "cloudbilling": billing_routes(self),
            "cloudquotas": quota_routes(self),
            "tpu": self.tpus.routes(),
            "oslogin": self.tpus.login_routes(),
        }
        with contextlib.ExitStack() as stack:
            if self.testbed:
                self.testbed.regroup({})
                stack.callback(self.testbed.regroup, gke_nodes.DEFAULT_POOLS)
            self._endpoints = stack.enter_context(Endpoints(self, self._folder))
            addresses, authorities = self._endpoints.addresses, self._endpoints.authorities
            self.cluster = new_cluster(addresses["ip"], addresses["dns"], authorities["ip"], self._autopilot)
            self._server = stack.enter_context(Server(self, services))
            self._services, url = services, self._server.url
            stack.callback(self.tpus.close)
            paths = {service: service for service in services} | {"compute": "compute/v1", "storage": "storage/v1"}
            self.variables = {
                **{f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{name.upper()}": f"{url}/{path}/" for name, path in paths.items()},
                "GOOGLE_APPLICATION_CREDENTIALS": str(iam.write_account(self._folder / "account.json", url)),
                "NO_GCE_CHECK": "true",
                "SSL_CERT_FILE": str(authorities["dns"]),
            }
            stack.enter_context(self._time_passing())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()
        if self.defects:
            raise RuntimeError("the stand-in for Google Cloud failed") from self.defects[0]

    # Access.

    @property
    def tokens_issued(self):
        return len(self.tokens.deadlines)

    def issue_token(self):
        with self.lock:
            return self.tokens.issue()

    def expire_tokens(self):
        with self.lock:
            self.tokens.expire()

    def act_as(self, kubeconfig):
        """From now on, Kubernetes sees every caller as the user of this kubeconfig."""
        self._endpoints.act_as(kubeconfig)

    # Setting the scene.

    def use_machines(self, yard):
        """As TPU VMs. They find the APIs on their own loopback, at the same port."""
        self.tpus.yard, port = yard, self._server.server_port
        for machine in yard.machines:
            self._stack.enter_context(machine.network.inside(lambda: Server(self, self._services, port)))

    def start_empty(self):
        """As a new project in an organization: no network, and hardly an API."""
        with self.lock:
            self.has_cluster, self.policy = False, accounts.Policy(self)
            self.disabled = {"container", "compute", "iam", "cloudresourcemanager", "cloudbilling", "cloudquotas"}
            for held in (self.networks, self.accounts, self.bucket_records, self.bucket_policies, self.lagging):
                held.clear()
            shutil.rmtree(self._buckets, ignore_errors=True)

    def lags(self, name):
        self.lagging[name] = self.lagging.get(name, 0) - 1
        return self.lagging[name] >= 0

    def add_pool(self, pool):
        """Put in a pool, given as the API's JSON, at once and without the rules for new pools."""
        with self.lock:
            return self.container.add(parse(NodePool, pool))

    def add_reservation(self, name, zone=TPU_ZONE):
        self.reservations.append((zone, name))

    def bucket(self, name):
        """Make a bucket, if it is new, and return its folder."""
        (self._buckets / name).mkdir(parents=True, exist_ok=True)
        return self._buckets / name

    def install_crd(self, name):
        self.testbed.install_crd(name)

    def collect_logs(self):
        """Add to `log_entries` what the namespace's pods have logged since the last call."""
        with self.lock:
            self._log_agent.collect()

    def scale_down(self):
        """Take idle nodes from autoscaling pools, with the finished pods on them, and remove GKE's own empty pools."""
        with self.lock:
            self._autoscaler.scale_down()

    # Faults.

    def fail_next(self, method, path_regex, status, times=1, after=False):
        """Answer matching requests with this status; with `after`, only once they have taken effect."""
        self._server.faults.append(Fault(method, path_regex, status, times, after))

    def next_operation(self, ending, pool=None):
        """Make the next creation of a pool whose name matches end as "error", "stockout", "queued" or "quota"."""
        if ending not in ENDINGS:
            raise ValueError(f"{ending!r} is not one of {list(ENDINGS)}")
        self.container.endings.append((ending, pool or ""))

    def restock(self):
        """Nothing is out of stock any more, and queued pools get their nodes."""
        with self.lock:
            self.out_of_stock.clear()
            self.container.restock()

    def shortage(self, pool):
        """What keeps the pool from getting nodes: "quota", "stockout" or None."""
        kind = pools.capacity(pool)
        return "quota" if kind in self.out_of_quota else "stockout" if kind in self.out_of_stock else None

    @contextlib.contextmanager
    def other_operation(self):
        """An upgrade runs during the block, so that no pool can be created or deleted."""
        with self.lock:
            operation = self.container.operations.begin("UPGRADE_MASTER", CLUSTER_LINK)
        try:
            yield operation
        finally:
            with self.lock:
                self.container.operations.end(operation)

    @contextlib.contextmanager
    def operations_held(self):
        """No operation on a pool ends during the block."""
        self.container.operations.holds += 1
        try:
            yield
        finally:
            self.container.operations.holds -= 1

    @contextlib.contextmanager
    def _time_passing(self):
        stopped = threading.Event()

        def run():
            try:
                while not stopped.wait(0.25):
                    with self.lock:
                        self.container.operations.advance()
                        self.tpus.advance()
                        if self.testbed and self.namespace:
                            with contextlib.suppress(OSError, HTTPException, Refused):  # the API server may restart
                                self._autoscaler.step()
            except Exception as error:
                self.defects.append(error)

        thread = threading.Thread(target=run, name="google-background", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
