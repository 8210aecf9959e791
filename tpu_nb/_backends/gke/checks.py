"""What a Google project, the user's account in it, or a GKE cluster lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tpu_nb._backends.gke.endpoints import open_dns_command
from tpu_nb._backends.google import Google, Json
from tpu_nb._backends.kubernetes.checks import failed
from tpu_nb._hardware import Shape
from tpu_nb._hardware.generations import CUBE_CHIPS
from tpu_nb._model.records import Check
from tpu_nb._plans import ClusterName
from tpu_nb.errors import SliceUnavailable, TpuError

_PERMISSIONS = {
    "provision": ("container.clusters.update", "container.operations.get", "compute.machineTypes.list"),
    "provision on tpu7x": ("compute.resourcePolicies.create", "compute.resourcePolicies.get"),
    "logs of pods that are gone": ("logging.logEntries.list",),
    "job.metrics()": ("monitoring.timeSeries.list",),
}
_ADD_ONS = (
    ("Cloud Storage FUSE", "gcsFuseCsiDriverConfig", "--update-addons=GcsFuseCsiDriver=ENABLED", "gs:// storage"),
    ("Lustre driver", "lustreCsiDriverConfig", "--update-addons=LustreCsiDriver=ENABLED", "claims on Managed Lustre"),
    ("Ray operator", "rayOperatorConfig", "--update-addons=RayOperator=ENABLED", "submit_ray"),
    ("Slice controller", "sliceControllerConfig", "--enable-slice-controller", "dynamic slicing"),
)
# The least version, on Standard and on Autopilot.
GATES = {
    "Multislice": ("1.27.4-gke.900", "1.29.2-gke.1521000"),
    "Multislice metrics": ("1.29.1-gke.1016000",) * 2,
    "a list of capacities": ("1.33.3-gke.1136000", "1.31.2-gke.1518000"),
    "flex-start": ("1.33.0-gke.1712000",) * 2,
    "gs:// storage with host networking": ("1.33.3-gke.1226000", None),
    "tpu7x": ("1.34.0-gke.2201000", "1.34.1-gke.3084001"),
    "dynamic slicing": ("1.35.2-gke.1842000", None),
    "dynamic slices below 4x4x4": ("1.36.0-gke.3712000", None),
}


def lacks_version(cluster: Json, feature: str) -> str | None:
    """The version that the feature needs, if the cluster's is older."""
    least = GATES[feature][bool(cluster.get("autopilot", {}).get("enabled"))]
    return least if least and _numbers(cluster.get("currentMasterVersion", "")) < _numbers(least) else None


def node_identity(cluster: Json) -> Json:
    """With the `serviceAccount` and `oauthScopes` that new nodes take over."""
    defaults = cluster.get("autoscaling", {}).get("autoprovisioningNodePoolDefaults")
    pools = [] if defaults and cluster.get("autopilot", {}).get("enabled") else cluster.get("nodePools")
    found: Json = pools[0].get("config", {}) if pools else defaults or {}
    return found


def check_pool_creation(cluster: Json) -> None:
    """An older GKE takes the ComputeClass, and then never makes a pool from it."""
    least = lacks_version(cluster, "a list of capacities")
    if least and not cluster.get("autoscaling", {}).get("enableNodeAutoprovisioning"):
        raise SliceUnavailable(
            f"A list of capacities needs GKE {least} or node auto-provisioning, and this cluster runs "
            f"{cluster.get('currentMasterVersion')}. Give one capacity. cluster.check() has the command to upgrade."
        )


def check_dynamic_slicing(cluster: Json, shape: Shape, where: ClusterName) -> None:
    if cluster.get("autopilot", {}).get("enabled"):
        raise SliceUnavailable("Autopilot has no dynamic slicing. Leave out dynamic_slicing, or use Standard.")
    feature = "dynamic slicing" if shape.chips >= CUBE_CHIPS else "dynamic slices below 4x4x4"
    if least := lacks_version(cluster, feature):
        raise SliceUnavailable(
            f"GKE has {feature} from {least}, and this cluster runs {cluster.get('currentMasterVersion')}. "
            "cluster.check() has the command to upgrade it."
        )
    if not cluster.get("addonsConfig", {}).get("sliceControllerConfig", {}).get("enabled"):
        raise SliceUnavailable(
            "Dynamic slicing needs GKE's slice controller. The admin runs:\n"
            f"  gcloud container clusters update {where.cluster} {where.flags} --enable-slice-controller"
        )


def google_checks(google: Google, where: ClusterName) -> Iterator[Check]:
    step = "Google credentials"
    try:
        google.token()
        yield Check(step, True, "valid")
        step = "GKE API"
        cluster = google.call("GET", "container", where.path)
    except TpuError as error:
        yield failed(step, error)
        return
    autopilot = cluster.get("autopilot", {}).get("enabled")
    yield Check(step, True, f"{'Autopilot' if autopilot else 'Standard'} cluster, {cluster.get('status', '').lower()}")
    yield from _permissions(google)
    yield _may_act_as(google, node_identity(cluster).get("serviceAccount", "default"))
    update = f"gcloud container clusters update {where.cluster} {where.flags}"
    dns = cluster.get("controlPlaneEndpointsConfig", {}).get("dnsEndpointConfig", {}).get("allowExternalTraffic")
    yield _switch("DNS endpoint", dns, open_dns_command(where), "Colab, if the IP endpoint is restricted")
    identity = cluster.get("workloadIdentityConfig", {}).get("workloadPool")
    cure = f"{update} --workload-pool={where.project}.svc.id.goog"
    yield _switch("Workload Identity", identity, cure, "service_account and gs:// storage")
    for name, field, flag, needed_for in _ADD_ONS:
        call = 'cluster.install("ray")  # or: ' if name == "Ray operator" else ""
        is_on = cluster.get("addonsConfig", {}).get(field, {}).get("enabled")
        yield _switch(name, is_on, f"{call}{update} {flag}", needed_for)
    logged = "WORKLOADS" in cluster.get("loggingConfig", {}).get("componentConfig", {}).get("enableComponents", ())
    yield _switch("Cloud Logging", logged, f"{update} --logging=SYSTEM,WORKLOAD", "logs of pods that are gone")
    too_old = {feature: least for feature in GATES if (least := lacks_version(cluster, feature))}
    newest = max(too_old.values(), key=_numbers, default="")
    upgrade = f"gcloud container clusters upgrade {where.cluster} {where.flags}"
    cure = f"{upgrade} --master --cluster-version={newest}  # or later"
    needed_for = ", ".join(too_old) or "newer features"
    yield Check(
        "GKE version", not too_old, cluster.get("currentMasterVersion", ""), cure if too_old else "", needed_for
    )
    machines = [pool["config"].get("machineType", "") for pool in cluster.get("nodePools", ())]
    if not autopilot and all(re.match(r"ct\d|tpu", machine) for machine in machines):
        cure = f"gcloud container node-pools create system --cluster={where.cluster} {where.flags} --num-nodes=1"
        yield Check("A pool without TPUs", False, "none, so JobSet and DNS have no node", cure)


def _permissions(google: Google) -> Iterator[Check]:
    try:
        refused = google.lacking([permission for needed in _PERMISSIONS.values() for permission in needed])
    except TpuError as error:
        yield Check("IAM", None, str(error).partition("\n")[0], str(error), "provision, logs and metrics")
        return
    for use, needed in _PERMISSIONS.items():
        lacking = [permission for permission in needed if permission in refused]
        cure = "\n".join(dict.fromkeys(map(google.grant_command, lacking)))
        yield Check(f"IAM for {use}", not lacking, f"lacks {', '.join(lacking)}" if lacking else "granted", cure, use)


def _may_act_as(google: Google, account: str) -> Check:
    """The right can be given on the project, or on the account alone."""
    name, permission = "IAM for the nodes' account", "iam.serviceAccounts.actAs"
    try:
        if google.lacking([permission]):
            if account == "default":
                account = f"{google.project_number()}-compute@developer.gserviceaccount.com"
            if google.lacking([permission], "iam", f"projects/-/serviceAccounts/{account}"):
                flags = f"--member={google.member} --role=roles/iam.serviceAccountUser"
                cure = f"gcloud iam service-accounts add-iam-policy-binding {account} {flags}"
                return Check(name, False, f"lacks {permission} on {account}", cure, "provision")
    except TpuError as error:
        return Check(name, None, str(error).partition("\n")[0], str(error), "provision")
    return Check(name, True, "granted", needed_for="provision")


def _switch(name: str, on: object, cure: str, needed_for: str) -> Check:
    return Check(name, bool(on), "on" if on else "off", "" if on else cure, needed_for)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
