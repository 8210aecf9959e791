"""What a test can do with the cluster."""

import contextlib
import os
import shutil
import subprocess
import tempfile

from . import access, control, crds, gke_nodes, images, install, namespaces, network
from .folder import Folder
from .util import CHECKOUT, module_command, run, wait_for


class Testbed:
    """A running cluster. `Testbed.start()` makes one; `Testbed(folder)` attaches to one that is up."""

    __test__ = False  # Despite its name, nothing for pytest to collect.

    image = images.FULL
    bare_image = images.BARE
    nodes = network.NODES

    def __init__(self, folder, keeper=None):
        self._files = Folder(folder)
        self._keeper = keeper
        self.folder = self._files.path
        self.kubeconfig = self.folder / "kubeconfig"
        self.wheels = self._files.wheels
        if not self._files.supervisor_socket.exists():
            raise RuntimeError(f"no test cluster is up in {folder}; `python -m tests.testbed` starts one")
        self._ports = self._files.read("ports.json")
        self.admin = access.Admin(self._files, self._ports["steady"])

    @classmethod
    def start(cls, **variables):
        """Install what is missing and start a cluster, which lasts until `stop()` or the end of this process."""
        install.prepare()
        beds = install.CACHE / "beds"
        beds.mkdir(exist_ok=True)
        files = Folder(tempfile.mkdtemp(prefix="bed-", dir=beds))
        files.logs.mkdir()
        files.wheels.mkdir()
        # In a process group of its own, so that what kills our group leaves it to clean up.
        command = module_command("keeper", files.path, os.getpid())
        keeper = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

        def is_up():
            if files.ended.exists() or keeper.poll() is not None:
                raise RuntimeError(f"the test cluster did not start\n{_log_tails(files, 15)}")
            return files.supervisor_socket.exists()

        try:
            # Each step of the start has a shorter limit of its own, and says what it waited for.
            wait_for(is_up, "the test cluster", timeout=900)
            return cls(files.path, keeper)
        except BaseException:
            keeper.terminate()
            keeper.wait()
            shutil.rmtree(files.path, ignore_errors=True)
            raise

    def stop(self):
        """Remove the cluster, unless we only attached to it."""
        if self._keeper:
            self._keeper.terminate()
            self._keeper.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def logs(self, lines=15):
        """The end of every component's log. The whole logs are in `folder / "logs"`."""
        return _log_tails(self._files, lines)

    # Access. `kubectl` and `api` have a way in of their own, which the faults below leave alone.

    def kubectl(self, *arguments, input=None):
        flags = [f"--kubeconfig={self.folder / 'steady.kubeconfig'}", f"--cache-dir={self.folder / 'kubectl'}"]
        return run(install.program("kubectl"), *flags, *arguments, input=input)

    def api(self):
        """A new `kubernetes.client.ApiClient` for the administrator."""
        from kubernetes import config  # Slow, and the cluster's own processes import this package too.

        return config.new_client_from_config(str(self.folder / "steady.kubeconfig"), persist_config=False)

    def user_kubeconfig(self, namespace, rules, cluster_rules=()):
        """The kubeconfig of a user who has just `rules` in that namespace and `cluster_rules` everywhere."""
        name, token = namespaces.create_user(self.admin, namespace, rules, cluster_rules)
        config = access.kubeconfig(self._files, self._ports["breakable"], token=token, namespace=namespace)
        return self._files.write(f"users/{name}.kubeconfig", config)

    # Setting the scene.

    @contextlib.contextmanager
    def namespace(self):
        """A fresh namespace. Afterwards its pods, all buckets and added CRDs are gone, and the default pool is back."""
        name = namespaces.create(self.admin)
        try:
            yield name
        finally:
            namespaces.delete(self.admin, name, self._files.read("cgroups.json")[0])
            crds.remove_all(self.admin)
            for folder in (self._files.buckets, self._files.claims / name):
                shutil.rmtree(folder, ignore_errors=True)
            self.regroup(gke_nodes.DEFAULT_POOLS)

    def regroup(self, pools, *, labels=None):
        """Form pools, such as {"a": "2x4", "b": "2x2"}, with further `labels`. Nodes left over have no TPUs."""
        gke_nodes.regroup(self.admin, pools, labels)

    def install_crd(self, name):
        """Add a published CRD, such as "cloud.google.com_computeclasses", or skip the test if it is not at hand."""
        crds.install(self.admin, name)

    def add_on(self, name):
        """The real "kueue", "kuberay" or "lws" during the `with` block. Kueue manages RayJobs if KubeRay came first."""
        install.prepare_add_on(name)
        return _between(self._files.supervisor_socket, f"install {name}", f"uninstall {name}")

    def bucket(self, name, *, uniform=True):
        """Make a bucket, if it is new, and return the folder that pods get when they mount it with GCS FUSE."""
        folder = self._files.buckets / name
        folder.mkdir(parents=True, exist_ok=True)
        if not uniform:  # it mounts, and our writes fail with an error that is not about permissions
            (folder / ".tpu-nb").symlink_to(".tpu-nb")
        return folder

    def claim(self, namespace, name):
        """Make a bound ReadWriteMany claim, and return the folder behind it."""
        folder = self._files.claims / namespace / name
        folder.mkdir(parents=True)
        namespaces.create_claim(self.admin, namespace, name, folder)
        return folder

    def download_wheels(self, *requirements):
        """Put wheels of these requirements, and of all they depend on, where pods see them as /wheels."""
        for wheel in install.download_wheels(requirements).glob("*.whl"):
            if not (self.wheels / wheel.name).exists():
                os.link(wheel, self.wheels / wheel.name)

    # Faults.

    def cut_connections(self):
        """Drop every connection that was opened with `kubeconfig` or a user's."""
        control.ask(self._files.relay_socket, "cut")

    def unreachable(self):
        """Drop those connections, and refuse new ones during the `with` block."""
        return _between(self._files.relay_socket, "refuse", "accept")

    def silent(self):
        """Keep those connections open, but hold back all they carry until the `with` block ends."""
        return _between(self._files.relay_socket, "hold", "release")

    def restart_api_server(self):
        """Kill it and the controllers, and return when new ones are ready."""
        control.ask(self._files.supervisor_socket, "restart-api-server")

    def halt(self, component):
        """End a component, such as "scheduler", for good."""
        control.ask(self._files.supervisor_socket, f"halt {component}")

    def frozen(self, component):
        """Make a component, such as "jobset", lag for as long as the `with` block lasts."""
        return _between(self._files.supervisor_socket, f"freeze {component}", f"thaw {component}")

    def evict(self, namespace, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.admin.call("POST", f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction", eviction)

    def node_down(self, name):
        """Pull a node's cable. The block begins at once, about 10 s before Kubernetes notices."""
        return self._without_heartbeats(name, f"link {name} down", f"link {name} up")

    def kubelet_frozen(self, name):
        """To Kubernetes this looks like `node_down`, but the node's pods still reach their peers."""
        return self._without_heartbeats(name, f"freeze {name} kubelet", f"thaw {name} kubelet")

    @contextlib.contextmanager
    def _without_heartbeats(self, name, begin, end):
        if name not in self.nodes:
            raise ValueError(f"{name!r} is not one of {self.nodes}")
        lease = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"

        def last_heard():
            return self.admin.call("GET", lease)["spec"]["renewTime"]

        try:
            with _between(self._files.supervisor_socket, begin, end):
                yield
        finally:
            # The node may still count as Ready only because its loss has not been noticed yet.
            before = last_heard()
            wait_for(lambda: last_heard() != before, f"a heartbeat from {name}")
            wait_for(lambda: gke_nodes.is_ready(self.admin.call("GET", f"/api/v1/nodes/{name}")), f"{name} to be Ready")

    def without_jobset(self):
        """No JobSet CRD, webhooks or controller during the `with` block. Existing JobSets are lost."""
        return _between(self._files.supervisor_socket, "uninstall-jobset", "install-jobset")


@contextlib.contextmanager
def _between(socket, before, after):
    control.ask(socket, before)
    try:
        yield
    finally:
        control.ask(socket, after)


def _log_tails(files, lines):
    # The supervisor's comes last, nearest to the reader, because it names the step that failed.
    logs = sorted(files.logs.glob("*.log"), key=lambda log: (log.stem == "supervisor", log.stem))
    tails = {log.stem: log.read_text(errors="replace").splitlines()[-lines:] for log in logs}
    return "\n".join(f"--- {name}\n" + "\n".join(line[:400] for line in tail) for name, tail in tails.items() if tail)
