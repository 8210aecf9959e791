"""The back end whose hosts are processes on this machine."""

from __future__ import annotations

import dataclasses
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tpu_nb._backends import folders
from tpu_nb._backends.base import Progress, StoredFiles
from tpu_nb._backends.local import capacity
from tpu_nb._backends.local.services import LocalServices
from tpu_nb._keeper.registry import Registry, share_task, start_keeper
from tpu_nb._keeper.store import JobFolder, Record, Store, home, workload_of
from tpu_nb._manifests import STANDARD, as_asked, job_objects, redacted
from tpu_nb._manifests.secret import MAX_TASK, TaskTooLarge
from tpu_nb._manifests.slices import to_be_formed
from tpu_nb._model.records import Check, JobInfo, JobStatus, LogScope, SliceInfo
from tpu_nb._model.spec import JobSpec, Manifest, PoolRequest
from tpu_nb._model.volumes import Volume, parse_volume
from tpu_nb._plans import Existing, Plan, make_plan
from tpu_nb._protocol import contract
from tpu_nb._protocol.names import resource_name
from tpu_nb._transport.stream import Stream, dial_loopback
from tpu_nb._worker.units import size_text
from tpu_nb.errors import SliceUnavailable, TpuError

_KEEPER = "import sys; sys.path.append(sys.argv.pop(1)); from tpu_nb._backends.local.crew import main; main()"


class LocalBackend(folders.FolderBackend):
    target = "local"
    simulated = True

    def __init__(self, namespace: str | None) -> None:
        self.log_scope = LogScope((namespace or "").strip() or "default", cluster="local")
        self._home = home()
        self._registry = Registry(Store(self._home / "jobs" / resource_name(self.log_scope.namespace)))
        root = self._home / "services" / resource_name(self.log_scope.namespace)
        self.services = LocalServices(root, self._folder_of, self._volumes)

    def check(self) -> Iterator[Check]:
        try:
            with self._registry.store.locked():
                yield Check("Folder for jobs", True, "writable")
        except TpuError as error:
            yield Check("Folder for jobs", False, "not writable", str(error))
        hosts = capacity.memory_offered() // capacity.HOST_WITH_JAX
        cure = "" if hosts else "Use a machine with more memory, or init_jax=False."
        yield Check("Memory", hosts > 0, f"enough to simulate {hosts} hosts", cure)

    def plan(self, request: PoolRequest) -> Plan:
        existing = Existing(namespace=self.log_scope.namespace)
        return make_plan(request, existing, ["Simulated: this is what an empty GKE cluster would get."])

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        return "The local cluster is simulated on CPUs, so there is nothing to create."

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        stop()
        return "The local cluster is simulated on CPUs, so there is nothing to remove."

    def slices(self) -> list[SliceInfo]:
        return [
            SliceInfo(
                f"{job.name}-{index}",
                job.shape,
                job.status is JobStatus.RUNNING,
                job.name,
                job.owner,
                job.created,
                nodes=job.shape.hosts,
            )
            for job in self.jobs()
            if job.status in (JobStatus.PENDING, JobStatus.RUNNING)
            for index in range(job.num_slices)
        ]

    def manifest(self, spec: JobSpec) -> Manifest:
        placement = dataclasses.replace(as_asked(spec, STANDARD), reads_buckets=True)
        return redacted(job_objects(spec, self.log_scope.namespace, placement)) + to_be_formed(
            placement.slices, spec.shape
        )

    def start(self, spec: JobSpec) -> JobInfo:
        record = folders.new_record(spec, capacity.memory_needed(spec), capacity.memory_offered(), True)
        if record["memory"] > record["memory_offered"]:
            raise SliceUnavailable(
                f"Simulating {record['hosts']:,} hosts takes about {size_text(record['memory'])} of memory, and this "
                f"machine can give {size_text(record['memory_offered'])}. Choose a smaller shape, or a real cluster. "
                "The slice still draws itself and gives its manifest()."
            )
        has_bucket = spec.storage and spec.storage.kind == "gs"
        if len(spec.task or b"") > MAX_TASK and not has_bucket and spec.task_holder is spec:
            print(
                f"A real cluster would refuse this. {TaskTooLarge(spec)} tpu.files() lists the files.", file=sys.stderr
            )
        volumes = self._volumes(spec)
        self._remove_old_runs(spec.name)

        def waits_for(other: Record) -> bool:
            return bool(spec.queue) or (spec.workload.queues and workload_of(other).queues)

        if refusal := self._registry.add(record, waits_for, lambda folder: _launch(folder, spec, record, volumes)):
            raise folders.refused(refusal, "This machine has no memory for another slice.")
        return folders.job_info(record)

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        hub_port = self._hub_port(job)
        return dial_loopback(port or hub_port)

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        return self._files_in(str(self._folder_of(parse_volume("storage", job.storage)) / path))

    def _folder_of(self, volume: Volume) -> Path:
        """A bucket or a claim is simulated by a folder of its name. A folder's own path is absolute."""
        return self._home / "volumes" / volume.kind / volume.root / volume.path

    def _volumes(self, spec: JobSpec) -> dict[str, Any]:
        """The worker's paths."""
        links = {}
        for place, volume in spec.mounts.items():
            source = self._folder_of(volume)
            if not source.is_dir():
                if volume.kind == "folder":
                    raise TpuError(f"mounts[{place!r}]: there is no folder {source}. Name one that exists.")
                source.mkdir(mode=0o700, parents=True)
                print(f"The local cluster simulates {volume} with the empty folder {source}", file=sys.stderr)
            if place[0] != "/":
                links[place] = str(source)
            elif Path(place) != source:
                advice = f"A name, such as {Path(place).name!r}, works on every cluster"
                print(f"The local cluster cannot mount anything at {place}. {advice}.", file=sys.stderr)
        storage = spec.storage and str(self._folder_of(spec.storage) / resource_name(spec.name))
        return {"storage": storage, "links": links}


def _launch(folder: JobFolder, spec: JobSpec, record: Record, volumes: dict[str, Any]) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        record["port"] = listener.getsockname()[1]
        config = folders.config_of(
            spec,
            hub_address="127.0.0.1",
            hub_port=record["port"],
            scratch=str(folder.scratch),
            own_machine=False,
            kept_packages=str(home() / "packages"),
            borrows=spec.image is None,
            outcome_file=str(folder.outcome),
            **volumes,
        )
        if spec.task_holder is not spec:
            share_task(folder, spec.task_holder.name)
        folder.fill({**folders.files_of(spec), contract.CONFIG_FILE: config.to_json().encode()})
        command = [sys.executable, "-c", _KEEPER, str(Path(__file__).parents[3])]
        variables = {**folders.inherited_variables(), "JAX_PLATFORMS": "cpu", **spec.env}
        start_keeper(folder, record, command, variables, [listener])
