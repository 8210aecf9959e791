"""The rights that a user needs. deploy/rights.yaml is made from these."""

from __future__ import annotations

from typing import Any

from tpu_nb._manifests import keys
from tpu_nb._model.spec import Manifest

Rule = dict[str, Any]


def _rule(group: str, resource: str, verbs: str, **more: Any) -> Rule:
    return {"apiGroups": [group], "resources": [resource], "verbs": verbs.split(), **more}


IN_NAMESPACE = [
    _rule("jobset.x-k8s.io", "jobsets", "create get list watch patch delete"),
    _rule("", "pods", "list watch"),
    _rule("", "pods/log", "get"),
    _rule("", "pods/portforward", "get create"),
    _rule("", "secrets", "create get patch"),
    _rule("", "configmaps", "create"),
    _rule("", "events", "list"),
    # To let a job's pods write the one Secret in which its outcome outlasts them.
    _rule("rbac.authorization.k8s.io", "roles", "create"),
    _rule("rbac.authorization.k8s.io", "rolebindings", "create"),
]
FOR_KUEUE = [_rule("kueue.x-k8s.io", "workloads", "list"), _rule("kueue.x-k8s.io", "localqueues", "get list")]
FOR_RAY = [_rule("ray.io", "rayjobs", "create get list watch patch delete")]
FOR_SERVING = [
    _rule("", "services", "create get list patch delete"),
    _rule("", "configmaps", "patch"),
    _rule("rbac.authorization.k8s.io", "roles", "get patch"),
    _rule("rbac.authorization.k8s.io", "rolebindings", "patch"),
    _rule("apps", "deployments", "create get patch delete"),
    _rule("apps", "deployments/scale", "get patch"),
    _rule("leaderworkerset.x-k8s.io", "leaderworkersets", "create get patch delete"),
    _rule("leaderworkerset.x-k8s.io", "leaderworkersets/scale", "get patch"),
    _rule("autoscaling", "horizontalpodautoscalers", "create get patch delete"),
    _rule("monitoring.googleapis.com", "podmonitorings", "create get patch delete"),
    _rule("batch", "jobs", "create get delete"),
    _rule("ray.io", "rayservices", "create get patch delete"),
]
# To form Slices without Kueue.
FOR_SLICING = [_rule("accelerator.gke.io", "slices", "create list delete"), _rule("", "nodes", "list")]
# Not needed to run jobs. With these, a busy or missing slice shows at once, and health includes the nodes.
TO_SEE_THE_CLUSTER = [
    _rule("", "nodes", "list"),
    _rule("", "pods", "list"),
    _rule("", "configmaps", "get", resourceNames=["cluster-autoscaler-status"]),
    _rule("cloud.google.com", "computeclasses", "get list"),
    _rule("accelerator.gke.io", "slices", "list"),
    _rule("kueue.x-k8s.io", "clusterqueues", "get"),
    _rule("kueue.x-k8s.io", "workloadpriorityclasses", "list"),
]
# With these, a refresh of a large job sends only changes.
TO_WATCH_EVENTS = [_rule("", "events", "watch")]
TO_WATCH_THE_CLUSTER = [_rule("", "nodes", "watch"), _rule("", "pods", "watch")]

FOR_THE_LEDGER = [_rule("", "secrets", "get patch"), *IN_NAMESPACE[-2:]]


def roles() -> Manifest:
    common = {"apiVersion": "rbac.authorization.k8s.io/v1"}
    rules = [*IN_NAMESPACE, *FOR_KUEUE, *FOR_RAY, *TO_WATCH_EVENTS, *FOR_SERVING]
    to_see = [*TO_SEE_THE_CLUSTER, *TO_WATCH_THE_CLUSTER]
    return [
        {**common, "kind": "Role", "metadata": {"name": keys.US}, "rules": rules},
        {**common, "kind": "ClusterRole", "metadata": {"name": f"{keys.US}-viewer"}, "rules": to_see},
        {**common, "kind": "ClusterRole", "metadata": {"name": f"{keys.US}-slicer"}, "rules": FOR_SLICING},
    ]
