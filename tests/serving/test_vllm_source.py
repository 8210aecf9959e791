"""vLLM cannot run here, so each name that we or its stand-in use is looked for in the source of the pinned release."""

import json
import re
import sys
import zipfile

import pytest

from tests.stand_ins import vllm as stand_in
from tests.testbed import install
from tests.testbed.util import locked, run
from tpu_nb._manifests import vllm
from tpu_nb._monitor import startup
from tpu_nb._protocol import services

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source():
    def download(folder):
        wheels = [f"{name}=={vllm.VERSION}" for name in ("vllm-tpu", "tpu-inference")]
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
        run(*pip, "--dest", folder, *wheels)

    with locked(install.CACHE / "wheels.lock"):
        install._once(folder := install.CACHE / f"vllm-{vllm.VERSION}", "downloading vLLM's source", download)
    wheels = map(zipfile.ZipFile, folder.glob("*.whl"))
    return {name: it.read(name).decode() for it in wheels for name in it.namelist() if name.endswith(".py")}


def test_flags_and_variables(source, local):
    tpu = local.cluster.slice("v6e-16", workdir=None, storage="gs://runs")
    sent = json.dumps([it for it in tpu.serve("a/b", dry_run=True) if it["kind"] == "LeaderWorkerSet"])
    flags = {*re.findall(r'"(--[a-z-]+)=', sent), *stand_in.FLAGS, *vllm._NOT_FOR_ARGS, "-tp", "-dp", "-pp"}
    options = source["vllm/engine/arg_utils.py"]
    fields = "".join(text for name, text in source.items() if name.endswith("cli_args.py"))
    assert [
        it for it in flags if f'"{it}"' not in options and f"\n    {it[2:].replace('-', '_')}: " not in fields
    ] == []
    variables = set(re.findall(r'"((?:VLLM_|TPU_MULTI)\w+)"', sent)) | {"VLLM_API_KEY"}
    assert len(variables) == 5
    assert [it for it in variables if f'"{it}"' not in source["vllm/envs.py"] + source["tpu_inference/envs.py"]] == []


def test_metrics(source):
    names = [services.VLLM_WAITING, services.VLLM_RUNNING, services.VLLM_LATENCY, services.VLLM_TOKENS]
    loggers = source["vllm/v1/metrics/loggers.py"]
    assert [it for it in names if f'name="{it.removesuffix("_total")}"' not in loggers] == []


def test_the_words_of_stages_and_failures(source):
    text = re.sub(r'"\s*\n\s*f?"', "", "".join(source.values()))
    words = [*startup.STAGES, *stand_in.LOG, "Invalid repository ID", "larger than the available KV cache"]
    words += ["No available memory for the cache", "GiB exceeds", "estimated maximum model length is"]
    assert [it for it in [*words, ") must be divisible by tensor parallel size"] if it not in text] == []
