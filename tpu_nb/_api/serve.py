"""From the arguments of `tpu.serve` to a running service."""

from __future__ import annotations

import dataclasses
import gzip
import io
import os
import re
import shlex
import tarfile
from collections.abc import Callable
from typing import Any

from tpu_nb._api.detached import checked_words
from tpu_nb._api.job import Job
from tpu_nb._api.service import MOST_REPLICAS, Service
from tpu_nb._backends.base import Backend, Exporting, serving
from tpu_nb._manifests import STANDARD, as_asked, redacted, vllm
from tpu_nb._manifests.secret import MAX_TASK
from tpu_nb._manifests.service import service_objects
from tpu_nb._model import services as model
from tpu_nb._model.services import ServiceRecord, ServiceSpec
from tpu_nb._model.spec import JobSpec, Manifest, version_of
from tpu_nb._model.volumes import parse_volume
from tpu_nb._monitor.usage import hourly, price_of
from tpu_nb._protocol import services, workloads
from tpu_nb._protocol.names import clean_name
from tpu_nb._session.call import Call, notice
from tpu_nb._session.workdir import Workdir
from tpu_nb._views.service import idle_words
from tpu_nb._worker.units import duration_text, size_text
from tpu_nb.errors import TpuError

_ON_THE_HUB = re.compile(r"(?:https?://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?", re.ASCII)
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*[:.]\w+")
_GPUS = re.compile(r"(nvidia-[a-z0-9-]{1,40})(?::([1-9]\d?))?")


def service_spec(job_for: Callable[[str, bool], JobSpec], workdir: Workdir, what: object, **given: Any) -> ServiceSpec:
    args, port = checked_words("args", given["args"]), given["port"]
    least, most = _replicas(given["replicas"])
    own: dict[str, Any] = {"least": least, "most": most, **_fallback(given["fallback"])}
    if isinstance(what, list | tuple) and not given["ray"]:
        if isinstance(port, bool) or not isinstance(port, int) or not 0 < port < 65536 or port == services.FRONT_PORT:
            raise TpuError(f"A command needs the port= that it listens on, such as 8000, not {port!r}.")
        if not (command := [*checked_words("A command", what), *args]):
            raise TpuError('The command is empty. Give one such as ["python", "server.py"].')
        command = ["python", *command] if command[0].endswith(".py") else command
        script = next((it for it in command[1:] if not it.startswith("-")), "") if "python" in command[0] else ""
        stem = os.path.splitext(os.path.basename(script or command[0]))[0]
        own |= {"kind": "command", "what": shlex.join(command)[:200], "args": tuple(command), "port": port}
        default_name = f"{stem[:30]}-{port}"
    elif port is not None:
        raise TpuError('port goes with a command, such as ["python", "server.py"]. Leave it out.')
    elif given["ray"]:
        if not isinstance(what, str) or not _IMPORT_PATH.fullmatch(what := what.strip()):
            raise TpuError(
                f'With ray=True, give the import path of a Ray Serve application: "app:bound", not {what!r}.'
            )
        if args or most > least or own["fallback"]:
            raise TpuError("ray=True takes no args, fallback or range of replicas. Ray Serve scales its own.")
        own, default_name = own | {"kind": "ray", "what": what, "args": (what,)}, what
    else:
        vllm.check_args(args)
        own |= {"kind": "model", "args": tuple(args), **_model(what)}
        own["what"], default_name = vllm.served_name(own["model"], args), own["model"].rpartition("/")[2]
    name = re.sub(r"[^a-z0-9]+", "-", default_name.lower()).strip("-") if given["name"] is None else given["name"]
    job = _as_served(job_for(clean_name(name or "service"), given["name"] is not None), own["kind"])
    return ServiceSpec(job, **own, **({} if own["kind"] == "model" else _files(workdir)))


def dry_run(backend: Backend, spec: ServiceSpec) -> Manifest:
    namespace = backend.log_scope.namespace if isinstance(backend, Exporting) else "default"
    return redacted(service_objects(spec, namespace, as_asked(spec.job, STANDARD)))


def start(backend: Backend, spec: ServiceSpec) -> Service:
    source, name = serving(backend), spec.job.name
    if (old := source.find(name)) and not spec.job.named:
        _check_same(old.record, spec)
    with Call() as call:
        source.apply(spec, call.waiting)
    if not (info := source.find(name)):
        raise TpuError(f"Service {name!r} was deleted as it was made. Serve it again.")
    if spec.weights and old and old.replicas and old.record.revision == info.record.revision:
        notice(
            f"Service {name!r} goes on with the weights that it has loaded. If the folder has changed, "
            f"service.scale(0) and then scale({spec.least}) load them again."
        )
    if not backend.simulated:
        price = price_of(backend, info.as_job())
        cost = f"costs {hourly(info.as_job(), price)}" if price else "is billed"
        notice(
            f"Each replica of service {name!r} {cost}, also once this notebook has ended. {idle_words(info)} "
            "service.delete() ends it."
        )
        if spec.fallback:
            wait = duration_text(model.FALLBACK_AFTER)
            notice(f"If it has no {spec.shape} in {wait}, it starts on {spec.fallback}, until a TPU replica is ready.")
    return Service(backend, info, spec.job.env.get("VLLM_API_KEY"))


def _check_same(old: ServiceRecord, spec: ServiceSpec) -> None:
    """A name that we have made up must not replace something else."""
    if old.owner != spec.job.owner or (spec.kind == "model" and old.what != spec.what):
        raise TpuError(
            f"{old.owner} has a service {old.name!r}, which serves {old.what}. Give this one another name=, or that "
            "one to replace it."
        )


def _as_served(job: JobSpec, kind: services.Kind) -> JobSpec:
    for refused, words in [(job.num_slices > 1, "Multislice"), (job.queue, "queue="), (job.dynamic, "dynamic slicing")]:
        if refused:
            raise TpuError(f"A service cannot use {words}. Serve from a plain slice; replicas= takes more of them.")
    if kind == "model":  # the slice's packages are for training, and could break vLLM's
        return dataclasses.replace(job, pip=(), constraints=(), workload=workloads.DETACHED)
    pip = (*job.pip, f"ray[serve]=={version_of('ray')}") if kind == "ray" else job.pip
    return dataclasses.replace(job, pip=pip, workload=workloads.DETACHED)


def _model(what: object) -> dict[str, Any]:
    if isinstance(what, Job) and not what.storage:
        raise TpuError(f"Job {what.name!r} has no storage, so it has left no model. Give cluster.slice storage=.")
    if isinstance(what, Job):
        return {**_model(what.storage), "made_by": what._info.uid}
    if not isinstance(what, str | os.PathLike) or not (text := os.fspath(what).strip()):
        raise TpuError(f"serve takes a model's name or URL, a job, or a command with its port=, not {what!r}.")
    if isinstance(what, str) and (on_hub := _ON_THE_HUB.fullmatch(text[:300])) and not os.path.exists(text):
        return {"model": on_hub[1]}
    weights = parse_volume("The model", text)
    if weights.kind == "folder" and not os.path.isdir(weights.path):
        raise TpuError(
            f'{text!r} is no folder, and no name such as "Qwen/Qwen3-4B". A command is a list, with its port=.'
        )
    return {"model": str(weights), "weights": weights}


def _replicas(given: Any) -> tuple[int, int]:
    least, most = given if isinstance(given, list | tuple) and len(given) == 2 else (given, given)
    if not all(type(it) is int for it in (least, most)) or not 1 <= least <= most <= MOST_REPLICAS:
        raise TpuError(
            f"replicas must be a number from 1 to {MOST_REPLICAS}, or (least, most), not {given!r}. An idle service "
            "pauses by itself, and service.scale(0) pauses it now."
        )
    return least, most


def _fallback(given: object) -> dict[str, Any]:
    if given is None:
        return {"fallback": None}
    if not (gpus := _GPUS.fullmatch(re.sub(r"\s", "", str(given)).lower())):
        raise TpuError(
            f'fallback names a GPU as GKE does, such as "nvidia-l4", or "nvidia-l4:2" for two. Not {given!r}.'
        )
    return {"fallback": gpus[1], "gpus": int(gpus[2] or 1)}


def _files(workdir: Workdir) -> dict[str, Any]:
    """The same files give the same bytes, so that serving them again restarts nothing."""
    step, archive = workdir.everything(), io.BytesIO()
    with gzip.GzipFile(fileobj=archive, mode="wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
        for (name, mode, _), content in zip(step.work.get("files", ()), step.buffers, strict=True):
            entry = tarfile.TarInfo(os.path.normpath(f"{workdir.start_folder}/{name}"))
            entry.mode, entry.size = mode, len(content)
            tar.addfile(entry, io.BytesIO(content))
    if archive.tell() > MAX_TASK:
        raise TpuError(
            f"The working folder takes {size_text(archive.tell())} even when compressed, and a service carries 10 MiB. "
            "tpu.files() lists the files. Put weights in storage or mounts."
        )
    return {"files": archive.getvalue(), "import_from": ("", *step.work.get("import_from", ()))}
