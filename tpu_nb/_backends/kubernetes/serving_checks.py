"""What a cluster lacks for serving."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from tpu_nb._backends.kubernetes.api import Api, group_path
from tpu_nb._backends.kubernetes.ray import RayJobs
from tpu_nb._manifests.releases import LWS
from tpu_nb._manifests.service import LWS_API, MONITORING_API
from tpu_nb._model.records import Check
from tpu_nb._model.services import ServiceSpec
from tpu_nb.errors import SliceUnavailable, TpuError

_ADAPTER_CURE = """\
kubectl apply -f https://raw.githubusercontent.com/GoogleCloudPlatform/k8s-stackdriver/master/\
custom-metrics-stackdriver-adapter/deploy/production/adapter_new_resource_model.yaml
gcloud projects add-iam-policy-binding PROJECT --role=roles/monitoring.viewer \
--member=principal://iam.googleapis.com/projects/PROJECT_NUMBER/locations/global/workloadIdentityPools/\
PROJECT.svc.id.goog/subject/ns/custom-metrics/sa/custom-metrics-stackdriver-adapter
# It takes the place of any other metrics adapter, such as KEDA's."""
_PROMETHEUS_CURE = "gcloud container clusters update CLUSTER --location=LOCATION --enable-managed-prometheus"
_AUTOSCALING = "serve with a range of replicas"


def checks(api: Api) -> Iterator[Check]:
    yield _lws(api)
    yield from _autoscaling(api)


def require(api: Api, spec: ServiceSpec, kuberay: RayJobs) -> bool:
    """Raises if it cannot run, and says if it cannot scale. Returns whether its metrics can be collected."""
    needed = kuberay.check() if spec.kind == "ray" else _lws(api) if spec.shape.hosts > 1 else None
    if needed and not needed.ok:
        raise SliceUnavailable(f"This service needs {needed.name}, which is {needed.detail}. For it:\n  {needed.cure}")
    if spec.most == spec.least:
        return False
    scraping, adapter = _autoscaling(api)
    if lacking := [it.name for it in (scraping, adapter) if not it.ok]:
        print(
            f"The service will not scale by itself until the cluster has {' and '.join(lacking)}. cluster.check() has "
            "the cure. Then serve it again.",
            file=sys.stderr,
        )
    return bool(scraping.ok)


def _lws(api: Api) -> Check:
    return _has(api, "LeaderWorkerSet", LWS_API, LWS.cure, "serve on several hosts")


def _autoscaling(api: Api) -> tuple[Check, Check]:
    return (
        _has(api, "Managed Prometheus", MONITORING_API, _PROMETHEUS_CURE, _AUTOSCALING),
        _has(api, "Custom Metrics Adapter", "custom.metrics.k8s.io/v1beta2", _ADAPTER_CURE, _AUTOSCALING),
    )


def _has(api: Api, name: str, api_version: str, cure: str, needed_for: str) -> Check:
    try:
        found = api.find(group_path(api_version)) is not None
    except TpuError:
        return Check(name, False, "installed, but does not answer", cure, needed_for)
    return Check(name, found, "installed" if found else "not installed", "" if found else cure, needed_for)
