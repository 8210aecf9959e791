"""vLLM's image, command and variables. tests/serving checks the names against the source of this release."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tpu_nb._manifests.volumes import STORAGE_FOLDER
from tpu_nb._model.services import ServiceSpec
from tpu_nb._protocol import services
from tpu_nb.errors import TpuError

VERSION = "0.32.0"
TPU_IMAGE, GPU_IMAGE = f"vllm/vllm-tpu:v{VERSION}", f"vllm/vllm-openai:v{VERSION}"
WEIGHTS_FOLDER = "/tpu-nb/model"
DRAIN = 25  # seconds for running requests to end in, within the pod's grace

_TENSOR, _DATA = ("--tensor-parallel-size", "-tp"), ("--data-parallel-size", "-dp")
_PIPELINE = ("--pipeline-parallel-size", "-pp")
_NOT_FOR_ARGS = {
    "--api-key": 'Anyone who can list pods would see it. Pass env={"VLLM_API_KEY": ...} to cluster.slice.',
    "--hf-token": 'Anyone who can list pods would see it. Pass env={"HF_TOKEN": ...} to cluster.slice.',
    "--port": "tpu_nb sets it.",
    "--host": "tpu_nb sets it.",
    "--model": "Give the model as the first argument of serve.",
}


def check_args(args: Sequence[str]) -> None:
    for flag in (word.split()[0] for word in args if re.match(r"--?[\w-]+\s", word)):
        raise TpuError(f"In args, {flag} and its value must be two words, or one as in {flag}=VALUE.")
    for flag, cure in _NOT_FOR_ARGS.items():
        if _find(args, [flag]):
            raise TpuError(f"Leave {flag} out of args. {cure}")


def served_name(model: str, args: Sequence[str]) -> str:
    """What clients must ask for."""
    return found[2] if (found := _find(args, ["--served-model-name"])) else model


def command(spec: ServiceSpec, on_gpu: bool) -> list[str]:
    args = list(spec.args)
    for flags in (_TENSOR, _DATA, _PIPELINE) if on_gpu else ():  # which were chosen for the TPUs
        while found := _find(args, flags):
            del args[found[0] : found[1]]
    devices = spec.gpus if on_gpu else spec.job.shape.devices
    asked = _number(args, _TENSOR) * _number(args, _DATA) * _number(args, _PIPELINE)
    if asked > devices or (devices % asked and not _find(args, _TENSOR)):
        raise TpuError(
            f"The parallel sizes in args multiply to {asked}, which does not divide the {devices} devices of a "
            f"{spec.job.shape}. Change them, or the shape."
        )
    defaults = {
        _TENSOR: devices // asked,
        ("--served-model-name",): spec.what,
        ("--shutdown-timeout",): DRAIN,
    }
    ours = [f"{flags[0]}={value}" for flags, value in defaults.items() if not _find(args, flags)]
    return ["vllm", "serve", WEIGHTS_FOLDER if spec.weights else spec.model, f"--port={services.PORT}", *ours, *args]


def variables(spec: ServiceSpec, on_gpu: bool) -> dict[str, str]:
    found = {"VLLM_ENGINE_READY_TIMEOUT_S": str(services.STARTUP_LIMIT)}
    if spec.job.storage:  # services share it, since each entry is named for its contents
        cache = f"{STORAGE_FOLDER}/.tpu-nb/cache"
        found |= {"HF_HOME": f"{cache}/huggingface", "VLLM_CACHE_ROOT": f"{cache}/vllm"}
        found |= {"VLLM_XLA_CACHE_PATH": f"{cache}/xla"}
    if spec.job.shape.hosts > 1 and not on_gpu:
        found["TPU_MULTIHOST_BACKEND"] = "ray"
    return found


def _find(args: Sequence[str], flags: Sequence[str]) -> tuple[int, int, str] | None:
    """Where the last such flag starts and ends, and its value. vLLM takes underscores for hyphens."""
    for at in reversed(range(len(args))):
        name, has_value, value = args[at].partition("=")
        if name.replace("_", "-") in flags:
            return (at, at + 1, value) if has_value else (at, at + 2, "".join(args[at + 1 : at + 2]))
    return None


def _number(args: Sequence[str], flags: Sequence[str]) -> int:
    if (found := _find(args, flags)) and not re.fullmatch(r"[1-9]\d{0,5}", found[2]):
        raise TpuError(f"{flags[0]} needs a whole number above 0, not {found[2]!r}.")
    return int(found[2]) if found else 1
