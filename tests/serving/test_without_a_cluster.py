import json

import pytest
import requests

from tests.ray.conftest import offline  # noqa: F401
from tpu_nb._manifests import vllm
from tpu_nb._model.services import ServiceRecord
from tpu_nb._monitor import startup
from tpu_nb.errors import TpuError


def objects(local, shape, what="Qwen/Qwen3-4B", options=None, **arguments):
    found = local.cluster.slice(shape, workdir=None, **(options or {})).serve(what, dry_run=True, **arguments)
    return {item["kind"]: item for item in reversed(found)}


@pytest.mark.parametrize(
    ("shape", "args", "size"),
    [
        ("v6e-1", [], 1),
        ("v5e-4", [], 4),
        ("tpu7x-2x2x1", [], 8),
        ("tpu7x-2x2x1", ["--data_parallel_size", 4], 2),
        ("v6e-16", [], 16),
        ("v6e-16", ["-pp=4"], 4),
    ],
)
def test_the_tensor_parallel_size_counts_devices(local, shape, args, size):
    found = objects(local, shape, args=args)
    spec = (found.get("Deployment") or found["LeaderWorkerSet"])["spec"]
    pod = spec.get("template") or spec["leaderWorkerTemplate"]["leaderTemplate"]
    assert f"--tensor-parallel-size={size}" in pod["spec"]["containers"][0]["args"]


def test_a_deployment_avoids_the_traps_of_the_samples(local):
    found = objects(local, "v5e-4", options={"env": {"HF_TOKEN": "hush"}, "storage": "gs://runs"}, name="vllm")
    spec = found["Deployment"]["spec"]
    [container] = (pod := spec["template"]["spec"])["containers"]
    variables, probe = {it["name"]: it.get("value") for it in container["env"]}, container["startupProbe"]
    assert found["Service"]["spec"]["type"] == "ClusterIP" and pod["enableServiceLinks"] is False
    assert spec["strategy"]["rollingUpdate"]["maxSurge"] == 0 and container["image"] == vllm.TPU_IMAGE
    assert probe["failureThreshold"] * probe["periodSeconds"] >= 1800 and probe["httpGet"]["path"] == "/health"
    assert all(variables[it].startswith("/tpu-nb/storage/") for it in ("HF_HOME", "VLLM_XLA_CACHE_PATH"))
    assert "JAX_PLATFORMS" not in variables and "hush" not in json.dumps(found) and local.cluster.services() == []


def test_a_group_keeps_to_one_slice(local):
    group = objects(local, "v6e-16", replicas=(1, 4))["LeaderWorkerSet"]
    assert "cloud.google.com/gke-nodepool" in group["metadata"]["annotations"].values()
    assert json.dumps(group).count('"TPU_MULTIHOST_BACKEND", "value": "ray"') == 2


@pytest.mark.parametrize(
    ("what", "arguments", "words"),
    [
        ("a/b", {"args": ["--hf_token=x"]}, "HF_TOKEN"),
        ("a/b", {"args": "--max-model-len 4"}, r"\['--max-model-len', '4'\]"),
        ("a/b", {"args": ["-dp", "two"]}, "whole number"),
        ("a/b", {"args": ["-dp", "3"]}, "multiply to 3, which does not divide the 4"),
        ("a/b", {"args": ["-tp=8"]}, "multiply to 8"),
        ("a/b", {"args": ["--max-model-len 9"]}, "--max-model-len=VALUE"),
        ("pyproject.toml", {}, "is no folder"),
        ("a/b", {"replicas": (0, 2)}, r"scale\(0\)"),
        ("a/b", {"replicas": True}, "replicas must"),
        ("a/b", {"fallback": "L4"}, "nvidia-l4"),
        ("a/b", {"port": 1}, "goes with a command"),
        ("python server.py", {}, "A command is a list"),
        (["python", "server.py"], {}, "needs the port="),
        ("app", {"ray": True}, "import path"),
        (None, {}, "serve takes"),
    ],
)
def test_bad_arguments(local, what, arguments, words):
    with pytest.raises(TpuError, match=words):
        objects(local, "v5e-4", what, **arguments)


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("OSError: You are trying to access a gated repo.", "Accept its terms"),
        ("OSError: a/b is not a local folder and is not a valid model identifier", "no such model"),
        ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Error allocating device buffer", "too little HBM"),
        ("larger than the available KV cache memory. the estimated maximum model length is 9000.", "len=9000"),
        ("KeyError: 'new'", "code 1. Its last lines:\n  KeyError: 'new'\n  …"),
    ],
)
def test_the_first_cause_is_told(local, line, cure):
    record = ServiceRecord.from_json(objects(local, "v5e-4")["Service"]["metadata"]["annotations"]["tpu-nb/record"])
    lines = [f"\x1b[1;36m(EngineCore pid=7)\x1b[0m {line}", *["  frame"] * 99, "RuntimeError: See root cause above."]
    assert cure in startup.cause(record, {"revision": "", "how": "It exited with code 1", "lines": lines})


@pytest.mark.slow
def test_ray_serve_on_the_local_cluster(offline, project):  # noqa: F811
    service = offline.slice("v5e-4", workdir=project, env={"KEY": "hush"}).serve("app:app", ray=True)
    try:
        service.wait(timeout=240)
        assert requests.get(service.url, timeout=120).text == "one hush"
    finally:
        service.delete()
