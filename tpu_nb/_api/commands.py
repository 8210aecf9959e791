"""What each command of `tpu-nb` does. Each returns its exit status."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import json
import os
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tpu_nb._api.cluster import Cluster, connect
from tpu_nb._api.job import Job
from tpu_nb._api.options import check_price
from tpu_nb._api.sweep import Sweep
from tpu_nb._model.records import Usage
from tpu_nb._views.listings import jobs_table, usage_table
from tpu_nb.errors import TpuError

_AT_ONCE = 8


def run(arguments: Namespace) -> int:
    cluster = connect(getattr(arguments, "cluster", None), namespace=getattr(arguments, "namespace", None))
    return _COMMANDS[arguments.command](cluster, arguments) or 0


def _jobs(cluster: Cluster, arguments: Namespace) -> None:
    jobs = [job._info for job in cluster.jobs()]
    records = (
        {
            **{field: getattr(it, field) for field in ("name", "status", "shape", "num_slices", "owner", "restarts")},
            **{field: getattr(it, field) for field in ("created", "finished", "storage")},
            "kind": it.workload.name,
            "sweep": it.lane and it.lane.sweep,
        }
        for it in jobs
    )
    print(_json(list(records)) if arguments.json else jobs_table(cluster._backend.target, jobs).text())


def _slices(cluster: Cluster, arguments: Namespace) -> None:
    print(_json(list(map(_fields, cluster.slices()))) if arguments.json else cluster)


def _logs(cluster: Cluster, arguments: Namespace) -> None:
    jobs = _jobs_in([cluster._named(arguments.name)])
    for job in jobs:
        for line in job.logs(follow=arguments.follow, host=arguments.host, grep=arguments.grep):
            record = {"job": job.name, "time": line.time, "host": line.host, "stream": line.stream, "text": line.text}
            text = f"{job.name} {line}" if len(jobs) > 1 else line
            print(_json(record, indent=None) if arguments.json else text, flush=arguments.follow)


def _submit(cluster: Cluster, arguments: Namespace) -> None:
    words = [*filter(None, [arguments.file]), *arguments.rest]
    given = ("storage", "capacity", "image", "queue", "service_account", "time_limit", "include")
    options: dict[str, Any] = {name: getattr(arguments, name) for name in given}
    is_a_file = len(arguments.pip) == 1 and os.path.isfile(arguments.pip[0])
    options.update(pip=arguments.pip[0] if is_a_file else arguments.pip, env=dict(map(_variable, arguments.env)))
    tpu = cluster.slice(arguments.shape, arguments.slices, **options)
    is_code = arguments.file and arguments.file.lower().endswith((".py", ".ipynb"))
    job = tpu.submit(
        Path(words[0]) if is_code else words[:1],
        args=words[1:],
        name=arguments.name,
        inputs=dict(map(_input, arguments.input)),
        retries=arguments.retries,
    )
    with contextlib.suppress(BrokenPipeError):  # its exit status is still wanted
        print(_json({"name": job.name, "storage": job.storage}) if arguments.json else job.name, flush=True)
    name = shlex.quote(job.name)
    try:
        if arguments.wait:
            job.wait()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The job goes on. To end it: tpu-nb cancel {name}") from None
    except TpuError as error:
        raise TpuError(f"{str(error).splitlines()[0].rstrip('.')}. For more: tpu-nb logs {name}") from None


def _cancel(cluster: Cluster, arguments: Namespace) -> None:
    try:
        found = list(map(cluster._named, arguments.names))
    except TpuError as error:
        raise TpuError(f"{error} Nothing was cancelled.") from None
    if arguments.all:
        me = cluster._backend.user()
        mine = [job for job in cluster.jobs() if job._info.owner == me and not job._info.ended]
        sweeps = dict.fromkeys(str(job._info.lane.sweep) for job in mine if job._info.lane)
        found = [*(job for job in mine if not job._info.lane), *map(cluster.sweep, sweeps)]
        # Those that wait come first, or they would get the slices that the others leave.
        found.sort(key=lambda it: any(job._info.status == "running" for job in _jobs_in([it])))
        if not found:
            print(f"{me} has no job that runs or waits.")
    for it in found:
        has_ended = all(job._info.ended for job in _jobs_in([it]))
        it.cancel()
        print(f"{it.name} had already ended." if has_ended else f"Cancelled {it.name}.", flush=True)


def _services(cluster: Cluster, arguments: Namespace) -> None:
    services = cluster.services()
    records = [
        {
            **{field: getattr(it.record, field) for field in ("name", "kind", "what", "shape", "owner")},
            **{field: getattr(it, field) for field in ("status", "created", "address")},
            "replicas": it.wanted,
        }
        for it in (service._info for service in services)
    ]
    print(_json(records) if arguments.json else services)


def _delete(cluster: Cluster, arguments: Namespace) -> None:
    try:
        found = list(map(cluster.service, arguments.names))
    except TpuError as error:
        raise TpuError(f"{error} Nothing was deleted.") from None
    for service in found:
        service.delete()
        print(f"Deleted {service.name}.", flush=True)


def _check(cluster: Cluster, arguments: Namespace) -> int:
    checks = cluster.check()
    print(_json(list(map(_fields, checks))) if arguments.json else checks)
    return int(any(check.ok is False and not check.needed_for for check in checks))


def _usage(cluster: Cluster, arguments: Namespace) -> None:
    def of(job: Job) -> Usage | None:
        with contextlib.suppress(*([] if len(jobs) == 1 else [TpuError])):
            return job.usage(price)
        return None

    price = check_price(arguments.price)
    jobs = _jobs_in(map(cluster._named, arguments.names)) if arguments.names else cluster.jobs()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        rows = [(job._info, usage) for job, usage in zip(jobs, pool.map(of, jobs), strict=True)]
    unknown = dict.fromkeys(field.name for field in dataclasses.fields(Usage))
    records = [{"name": job.name, "status": job.status, **(_fields(it) if it else unknown)} for job, it in rows]
    print(_json(records) if arguments.json else usage_table(rows, cluster._backend.simulated).text())


def _jobs_in(found: Iterable[Job | Sweep]) -> list[Job]:
    return list(dict.fromkeys(job for it in found for job in (it.jobs if isinstance(it, Sweep) else [it])))


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise TpuError(f"--env {name}: there is no such variable here. Set it, or write --env {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def _input(text: str) -> tuple[str, Any]:
    """What is not a Python literal is text."""
    name, _, value = text.partition("=")
    value = {"true": "True", "false": "False", "null": "None", "none": "None"}.get(value.lower(), value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return name.strip(), ast.literal_eval(value)
    return name.strip(), value


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _json(value: object, indent: int | None = 2) -> str:
    def as_text(it: object) -> str:
        return it.astimezone(UTC).isoformat() if isinstance(it, datetime) else str(it)

    return json.dumps(value, indent=indent, default=as_text)


_COMMANDS: dict[str, Callable[[Cluster, Namespace], int | None]] = {
    "jobs": _jobs,
    "slices": _slices,
    "logs": _logs,
    "submit": _submit,
    "cancel": _cancel,
    "services": _services,
    "delete": _delete,
    "check": _check,
    "usage": _usage,
}
