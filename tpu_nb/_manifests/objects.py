"""All the objects of one job, with the user's patch applied."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from typing import Any

from tpu_nb._manifests import keys, ledger, network, ray, secret, task
from tpu_nb._manifests.controllers import KUBERAY, controller_of
from tpu_nb._manifests.jobset import SCRATCH_FOLDER, first_host, jobset, metadata
from tpu_nb._manifests.placement import Placement
from tpu_nb._manifests.secret import files_name
from tpu_nb._manifests.volumes import worker_paths
from tpu_nb._model.spec import JobSpec, Manifest
from tpu_nb._protocol.contract import RAY_SHIM_FILE, WORKER_FILE
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._worker.archive import worker_zip
from tpu_nb.errors import TpuError


def job_objects(spec: JobSpec, namespace: str = "default", placement: Placement | None = None) -> Manifest:
    """The JobSet or RayJob, the Secret and the ConfigMap, then the ledger's and whatever `spec.patch` added."""
    placement = placement or Placement()
    address = ledger.ledger_address(spec, placement, files_name(spec))
    spec = network.with_nic_flag(spec)
    parts = task.secret_names(spec, placement)
    kept = ledger.worker_fields(spec, address, files_name(spec))
    if task_address(spec, placement):
        holder = spec.task_holder
        kept["task_file"] = ledger.task_beside(
            ledger.worker_fields(holder, address, files_name(holder))["outcome_file"]
        )
    elif parts:
        kept.update(task_file=task.FOLDER, task_secrets=[] if spec.lane else parts)  # another lane may still need them
    if spec.lane:
        kept.setdefault("outputs_limit", ledger.SECRET_OUTPUTS)
        kept["lane_secret"] = files_name(spec) if kept.get("outcome_secret") else None
    if controller_of(spec.workload) is KUBERAY:
        head, hub, scripts = ray.rayjob(spec, namespace, placement), "", {"data": {RAY_SHIM_FILE: ray.SHIM}}
        kept.setdefault("outputs_limit", ledger.SECRET_OUTPUTS)
    else:
        head, hub, scripts = jobset(spec, namespace, placement), first_host(spec), {}
    config = spec.worker_config(hub_address=hub, scratch=SCRATCH_FOLDER, **worker_paths(spec), **kept)
    values = secret.contents(spec, config)
    objects: Manifest = [
        head,
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata(files_name(spec), namespace),
            # The values go in after the patch, which may well print what it is given.
            "stringData": dict.fromkeys(values, secret.REDACTED),
        },
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": metadata(files_name(spec), namespace),
            "binaryData": {WORKER_FILE: base64.b64encode(worker_zip()).decode()},
            **scripts,
        },
    ]
    trials = ledger.trial_secrets(spec, address, metadata("", namespace))
    writable = [
        *config.task_secrets,
        *filter(None, [config.lane_secret]),
        *(item["metadata"]["name"] for item in trials),
    ]
    objects += ledger.ledger_objects(spec, address, metadata("", namespace), writable)
    if spec.patch is not None:
        objects = patched(objects, spec.patch, namespace)
    secret.fill(objects[1], values)
    return objects + task.secrets(spec, parts, metadata("", namespace)) + trials


def task_address(spec: JobSpec, placement: Placement) -> str | None:
    """The gs:// address that the task must be uploaded to, if it does not travel in the Secret."""
    if not task.is_large(spec) or not ledger.in_bucket(spec, placement):
        return None
    holder = spec.task_holder
    return ledger.task_beside(ledger.ledger_address(holder, placement, files_name(holder)) or "")


def patched(objects: Manifest, patch: Callable[[Manifest], Manifest | None], namespace: str) -> Manifest:
    required = [_identity(item) for item in objects[:3]]
    record = objects[0]["metadata"]["annotations"][keys.RECORD]
    labels = dict(objects[0]["metadata"]["labels"])
    returned = patch(objects)
    try:
        # A copy, so that the secret values never reach an object that the patch has kept.
        result = json.loads(json.dumps(objects if returned is None else returned, allow_nan=False))
        by_identity = {_identity(item): item for item in result}
    except (KeyError, TypeError, ValueError):
        raise TpuError(
            "patch must change its list in place and return None, or return a list of Kubernetes objects: "
            "dicts of plain JSON values, each with apiVersion, kind and metadata.name."
        ) from None
    for _, kind, name in (identity for identity in required if identity not in by_identity):
        raise TpuError(f"patch removed or renamed the {kind} {name!r}, which the job needs. Leave it in the list.")
    ordered = [*(by_identity.pop(identity) for identity in required), *by_identity.values()]
    for item in ordered:
        if item["metadata"].setdefault("namespace", namespace) != namespace:
            raise TpuError(
                f"patch moved {a_or_an(item['kind'])} out of namespace {namespace!r}. Use connect(namespace=...)."
            )
        # A patch that sets labels or annotations wholesale must not make the job unfindable.
        item["metadata"]["labels"] = (item["metadata"].get("labels") or {}) | {keys.MANAGED_BY: keys.US}
    head = ordered[0]["metadata"]
    head["labels"] = labels | head["labels"]
    head["annotations"] = (head.get("annotations") or {}) | {keys.RECORD: record}
    return ordered


def _identity(item: dict[str, Any]) -> tuple[str, str, str]:
    return item["apiVersion"], item["kind"], item["metadata"]["name"]
