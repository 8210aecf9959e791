"""What a Kubernetes cluster, or the user's account in it, lacks."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tpu_nb._backends.kubernetes import serving_checks
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.failures import Forbidden
from tpu_nb._backends.kubernetes.fleet import Fleet
from tpu_nb._backends.kubernetes.pods import label
from tpu_nb._backends.kubernetes.ray import RayJobs
from tpu_nb._hardware import Shape
from tpu_nb._manifests import job_objects, keys, rights
from tpu_nb._manifests.jobset import API_VERSION
from tpu_nb._manifests.kueue import API as KUEUE_API
from tpu_nb._manifests.releases import JOBSET, KUEUE
from tpu_nb._manifests.slices import API as SLICE_API
from tpu_nb._model.records import Check
from tpu_nb._model.spec import JobSpec
from tpu_nb._plans.gcloud import apply_command
from tpu_nb._protocol.names import fresh_name
from tpu_nb.errors import TpuError

# A namespaced user cannot read the controller's image, but anyone can read the schema, which dates it.
_JOBSET_SIGNS = {"onJobFailureMessagePatterns": "v0.10", "RestartJobSetAndIgnoreMaxRestarts": "v0.6"}
_CONTROLLER = "/apis/apps/v1/namespaces/jobset-system/deployments/jobset-controller-manager"


def kubernetes_checks(api: Api, fleet: Fleet) -> Iterator[Check]:
    try:
        version, user = api.get("/version")["gitVersion"], api.user()
    except TpuError as error:
        yield failed("Kubernetes API", error)
        return
    yield Check("Kubernetes API", True, f"{version}, as {user}")
    user = shlex.quote(user)
    role, viewer, slicer = rights.roles()
    in_namespace = f"--namespace={api.namespace} "
    lacking = lacking_rights(api, rights.IN_NAMESPACE, api.namespace)
    bind = f"kubectl create rolebinding {keys.US}-{fresh_name('user')} {in_namespace}--role={keys.US} --user={user}"
    cure = f"{apply_command([role], in_namespace)}\n{bind}"
    yield _rights(f"Rights in namespace {api.namespace}", lacking, cure)
    lacking_to_see = lacking_rights(api, rights.TO_SEE_THE_CLUSTER, "")  # the role's watches only save time
    yield _rights("Rights to see the cluster", lacking_to_see, _cluster_cure(viewer, user), "seeing who holds what")
    yield _jobset(api, may_create="create jobsets" not in lacking)
    yield _tpus(fleet)
    if api.find(f"/apis/{KUEUE_API}"):
        yield _rights(
            "Rights to see Kueue's queues", lacking_rights(api, rights.FOR_KUEUE, api.namespace), cure, "queue="
        )
    else:
        yield Check("Kueue", False, "not installed", KUEUE.cure, "queue=")
    yield (kuberay := RayJobs(api).check())
    if kuberay.ok:
        yield _rights("Rights to run RayJobs", lacking_rights(api, rights.FOR_RAY, api.namespace), cure, "submit_ray")
    yield _rights("Rights to serve", lacking_rights(api, rights.FOR_SERVING, api.namespace), cure, "serve")
    yield from serving_checks.checks(api)
    if api.find(f"/apis/{SLICE_API}"):
        lacking_to_form = lacking_rights(api, rights.FOR_SLICING, "")
        yield _rights(
            "Rights to form Slices", lacking_to_form, _cluster_cure(slicer, user), "dynamic slicing without Kueue"
        )


def _cluster_cure(role: rights.Rule, user: str) -> str:
    name = role["metadata"]["name"]
    bind = f"kubectl create clusterrolebinding {fresh_name(name)} --clusterrole={name} --user={user}"
    return f"{apply_command([role])}\n{bind}"


def failed(name: str, error: TpuError, needed_for: str = "") -> Check:
    """Our errors give the cause first, and then the cure."""
    first_line = str(error).partition("\n")[0]
    return Check(name, False, first_line.partition(". ")[0].rstrip(".:"), str(error), needed_for)


def _rights(name: str, lacking: list[str], cure: str, needed_for: str = "") -> Check:
    if lacking:
        return Check(name, False, f"cannot {', '.join(lacking)}", f"# For the cluster's admin:\n{cure}", needed_for)
    return Check(name, True, "all", needed_for=needed_for)


def lacking_rights(api: Api, rules: list[rights.Rule], namespace: str) -> list[str]:
    def refused(action: tuple[str, rights.Rule]) -> bool:
        verb, rule = action
        resource, _, subresource = rule["resources"][0].partition("/")
        attributes = {"verb": verb, "group": rule["apiGroups"][0], "resource": resource, "subresource": subresource}
        attributes |= {"namespace": namespace, "name": rule.get("resourceNames", [""])[0]}
        review = {"spec": {"resourceAttributes": attributes}}
        answer = api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return not answer["status"]["allowed"]

    actions = [(verb, rule) for rule in rules for verb in rule["verbs"]]
    with ThreadPoolExecutor(8) as pool:
        answers = zip(actions, pool.map(refused, actions), strict=True)
        return [f"{verb} {rule['resources'][0]}" for (verb, rule), no in answers if no]


def _jobset(api: Api, may_create: bool) -> Check:
    if not api.find(f"/apis/{API_VERSION}"):
        return Check("JobSet", False, "not installed", JOBSET.cure)
    schema = json.dumps(api.find(f"/openapi/v3/apis/{API_VERSION}"))
    if not (least := next((version for sign, version in _JOBSET_SIGNS.items() if sign in schema), None)):
        return Check("JobSet", False, "older than v0.6", f"kubectl apply --server-side -f {JOBSET.url}")
    try:
        controller = api.find(_CONTROLLER)
    except Forbidden:
        controller = None
    tag = controller and controller["spec"]["template"]["spec"]["containers"][0]["image"].rpartition(":")[2]
    try:
        if may_create:  # a dry run reaches the controller's webhook
            jobset = job_objects(JobSpec(fresh_name("check"), False, Shape.parse("v5e-16")), api.namespace)[0]
            api.call("POST", api.path("jobsets", API_VERSION), jobset, dryRun="All", fieldValidation="Strict")
    except TpuError as error:
        return failed("JobSet", error)
    return Check("JobSet", True, tag or f"{least} or later")


def _tpus(fleet: Fleet) -> Check:
    try:
        shapes = dict.fromkeys(str(site.shape) for site in fleet.sites())
        if any(label(node, keys.TOPOLOGY_MODE) == keys.PROVISION_ONLY for node in fleet.nodes(None)):
            shapes["tpu7x cubes for dynamic slicing"] = None
    except Forbidden:
        return Check("TPU slices", None, "not visible to this account")
    if shapes or fleet.may_grow():
        return Check("TPU slices", True, ", ".join(shapes) or "none now, but an autoscaler may add them")
    cure = 'cluster.provision("v5e-16"), or cluster.plan("v5e-16") for an admin'
    return Check("TPU slices", False, "none", cure, "cluster.slice")
