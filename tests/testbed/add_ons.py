"""The real Kueue, KubeRay and LeaderWorkerSet controllers. They run beside the control plane, on request."""

import shutil
from pathlib import Path

from . import webhooks
from .access import Refused
from .crds import CRDS
from .install import ADD_ONS, LWS, program
from .util import run, wait_for

KUEUE_PORT, LWS_PORT = 9445, 9446
GROUPS = {"kueue": "kueue.x-k8s.io", "kuberay": "ray.io", "lws": "leaderworkerset.x-k8s.io"}
_PROBES = {"kueue": "/apis/kueue.x-k8s.io/v1beta2/workloads", "kuberay": "/apis/ray.io/v1/rayjobs"}
_PROBES["lws"] = "/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"
_KUEUE_HOOKS = {
    "jobsets": ("jobset.x-k8s.io", "jobset-x-k8s-io-v1alpha2-jobset"),
    "rayjobs": ("ray.io", "ray-io-v1-rayjob"),
    "workloads": ("kueue.x-k8s.io", "kueue-x-k8s-io-v1beta2-workload"),
    "clusterqueues": ("kueue.x-k8s.io", "kueue-x-k8s-io-v1beta2-clusterqueue"),
    "resourceflavors": ("kueue.x-k8s.io", "kueue-x-k8s-io-v1beta2-resourceflavor"),
}


def install(name, folder, admin, kubeconfig):
    """Returns the controller's command."""
    kubectl = [program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir=/run/kubectl"]
    crds = (LWS if name == "lws" else ADD_ONS) / f"{name}-crds"
    run(*kubectl, "create", "--validate=false", "-f", crds)
    kinds = len(list(crds.iterdir()))

    def is_discoverable():  # a controller that misses one kind exits
        return len(run(*kubectl, "api-resources", f"--api-group={GROUPS[name]}", "-o", "name").split()) == kinds

    wait_for(lambda: admin.succeeds("GET", _PROBES[name]) and is_discoverable(), f"the API of {name}")
    if name == "kuberay":
        flags = ["--enable-leader-election=false", "--metrics-addr=0", "--health-probe-bind-address=127.0.0.1:8083"]
        flags.append("--use-kubernetes-proxy")  # it runs outside the cluster, where Services have no names
        return [ADD_ONS / "ray-operator", f"--kubeconfig={kubeconfig}", *flags]
    return (_lws if name == "lws" else _kueue)(folder, admin, kubeconfig)


def is_working(name, admin):
    if name == "kuberay":
        return True  # it has no webhook, so nothing is refused before it is up
    if name == "lws":
        group = {"workerTemplate": {"spec": {"containers": [{"name": "probe", "image": "probe"}]}}}
        probe = {"apiVersion": f"{GROUPS[name]}/v1", "kind": "LeaderWorkerSet", "metadata": {"name": "probe"}}
        path = f"/apis/{GROUPS[name]}/v1/namespaces/default/leaderworkersets?dryRun=All"
        return admin.succeeds("POST", path, probe | {"spec": {"leaderWorkerTemplate": group}})
    api = "/apis/kueue.x-k8s.io/v1beta2"
    probe = {"apiVersion": api.removeprefix("/apis/"), "kind": "ResourceFlavor", "metadata": {"name": "probe"}}
    return admin.succeeds("POST", f"{api}/resourceflavors?dryRun=All", probe)


def uninstall(name, admin):
    for collection in (webhooks.MUTATING, webhooks.VALIDATING):
        admin.delete(f"{collection}/{name}")

    def all_gone():
        left = [crd for crd in admin.items(CRDS) if crd["spec"]["group"] == GROUPS[name]]
        for crd in left:
            admin.delete(f"{CRDS}/{crd['metadata']['name']}")
            _drop_finalizers(admin, crd)
        return not left

    wait_for(all_gone, f"the CRDs of {name} to go")


def _drop_finalizers(admin, crd):
    version = next(version["name"] for version in crd["spec"]["versions"] if version["storage"])
    api, plural = f"/apis/{crd['spec']['group']}/{version}", crd["spec"]["names"]["plural"]
    try:
        items = admin.items(f"{api}/{plural}")
    except Refused:  # it has gone already
        return
    for item in items:
        space = f"/namespaces/{item['metadata']['namespace']}" if "namespace" in item["metadata"] else ""
        admin.succeeds("PATCH", f"{api}{space}/{plural}/{item['metadata']['name']}", {"metadata": {"finalizers": None}})


def _lws(folder, admin, kubeconfig):
    members = {"matchExpressions": [{"key": "leaderworkerset.sigs.k8s.io/name", "operator": "Exists"}]}
    for collection, verb in ((webhooks.MUTATING, "mutate"), (webhooks.VALIDATING, "validate")):
        path, plural = f"/{verb}-leaderworkerset-x-k8s-io-v1-leaderworkerset", "leaderworkersets"
        sets = webhooks.webhook(folder, "sets.lws.io", LWS_PORT, path, GROUPS["lws"], plural, ["CREATE", "UPDATE"])
        pods = webhooks.webhook(folder, "pods.lws.io", LWS_PORT, f"/{verb}--v1-pod", "", "pods", objectSelector=members)
        webhooks.register(admin, collection, "lws", [sets, pods])
    settings = {
        "apiVersion": "config.lws.x-k8s.io/v1alpha1",
        "kind": "Configuration",
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "webhook": {"host": "127.0.0.1", "port": LWS_PORT, "certDir": str(folder.certificate.parent)},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "127.0.0.1:8084"},
    }
    return [LWS / "cmd", f"--kubeconfig={kubeconfig}", f"--config={folder.write('lws.json', settings)}"]


def _kueue(folder, admin, kubeconfig):
    with_ray = admin.succeeds("GET", _PROBES["kuberay"])
    for collection, verb, operations in (
        (webhooks.MUTATING, "mutate", ["CREATE"]),
        (webhooks.VALIDATING, "validate", ["CREATE", "UPDATE"]),
    ):
        hooks = [
            webhooks.webhook(folder, f"{plural}.kueue.io", KUEUE_PORT, f"/{verb}-{path}", group, plural, operations)
            for plural, (group, path) in _KUEUE_HOOKS.items()
        ]
        webhooks.register(admin, collection, "kueue", hooks)
    settings = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "webhook": {"host": "127.0.0.1", "port": KUEUE_PORT, "certDir": str(folder.certificate.parent)},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "127.0.0.1:8082"},
        "integrations": {"frameworks": ["jobset.x-k8s.io/jobset", *(["ray.io/rayjob"] if with_ray else [])]},
    }
    # Kueue insists on a certificate under /etc, so it gets a layer of its own on top of the machine's.
    certificates = Path("/run/kueue-etc/kueue/metrics/certs")
    certificates.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder.certificate, certificates / "tls.crt")
    shutil.copy(folder.key, certificates / "tls.key")
    layered = 'mount -t overlay -o lowerdir=/run/kueue-etc:/etc overlay /etc && exec "$@"'
    flags = [f"--kubeconfig={kubeconfig}", f"--config={folder.write('kueue.json', settings)}"]
    flags.append("--feature-gates=VisibilityOnDemand=false")
    return ["unshare", "--mount", "sh", "-c", layered, "sh", ADD_ONS / "kueue", *flags]
