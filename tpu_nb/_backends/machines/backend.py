"""The back end of one set of machines, which runs one job at a time. Host 0 has the records."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tpu_nb._backends import folders
from tpu_nb._backends.base import Progress, StoredFiles
from tpu_nb._backends.busy import held_by
from tpu_nb._backends.machines import checks, software, volumes
from tpu_nb._backends.machines.layout import Layout, first_of, layout_of
from tpu_nb._backends.machines.machine import Machine, keeper_zip, on_all
from tpu_nb._backends.machines.options import refuse_options
from tpu_nb._hardware import Shape, slices_label
from tpu_nb._keeper.agent import Agent, Kit
from tpu_nb._keeper.seat import KEEPER_FILE
from tpu_nb._keeper.store import Record
from tpu_nb._keeper.survey import Facts
from tpu_nb._model.records import Check, JobInfo, JobStatus, SliceInfo
from tpu_nb._model.snapshots import Cube, HostHealth
from tpu_nb._model.spec import JobSpec, PoolRequest
from tpu_nb._model.volumes import parse_volume
from tpu_nb._plans import ClusterName, Plan
from tpu_nb._protocol.workloads import RAY
from tpu_nb._transport.stream import Stream
from tpu_nb._worker.verdict import lost_lines
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError


class MachinesBackend(folders.FolderBackend):
    _log_pause = 0.25
    _shares_the_kernels_machine = False

    def __init__(self, target: str, machines: Sequence[Machine], capacity: str | None = None) -> None:
        self.target = target
        self._given = machines
        self._capacity = capacity
        self._facts: dict[int, Facts] = {}  # by their places as given
        self._layout: Layout | None = None

    @property
    def simulated(self) -> bool:
        return not next(iter(self._facts.values()))["chips"]

    @property
    def first(self) -> Machine:
        """Host 0. Its records can be read while others are down."""
        if len(self._facts) < len(self._given) and (place := first_of(self._facts)) is not None:
            return self._given[place]
        return self._given[self.layout().order[0]]

    @property
    def _registry(self) -> Agent:  # type: ignore[override]
        return self.first.agent

    def survey(self) -> TpuError | None:
        """Asks the machines that have not answered yet, and returns why some still have not."""
        unknown = [place for place in range(len(self._given)) if place not in self._facts]
        try:
            on_all(unknown, lambda place: self._facts.update({place: self._given[place].agent.facts()}))
        except TpuError as error:
            return error
        return None

    def knows_host_0(self) -> bool:
        return len(self._facts) == len(self._given) or first_of(self._facts) is not None

    def layout(self) -> Layout:
        if failure := self.survey():
            raise failure
        names = [machine.name for machine in self._given]
        self._layout = self._layout or layout_of(names, [self._facts[place] for place in range(len(names))])
        return self._layout

    def whole_slices(self) -> list[tuple[Shape, int]]:
        return [self.layout().whole()]

    def fit(self, shape: Shape) -> Shape:
        chips = {count for it in self._facts.values() for count in it["chips"].values()}
        is_one_host = chips == {8} or (not chips and len(self._given) == 1)
        with contextlib.suppress(TpuError):
            return Shape.parse(shape, chips_per_host=8) if is_one_host else shape
        return shape

    def cubes(self) -> list[Cube]:
        return []

    def check_options(self, options: Mapping[str, object]) -> None:
        refuse_options(self.target, options)

    def check_fit(self, request: PoolRequest) -> None:
        self.layout().check_fit(request.shape, request.num_slices, self.target)

    def plan(self, request: PoolRequest) -> Plan:
        title = f"{slices_label(request.shape, request.num_slices)} on {self.target}"
        return Plan(title, ClusterName(), [], [self.provision(request, lambda words: None)])

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        self.check_fit(request)
        return f"The machines of {self.target} exist, so there is nothing to create."

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        stop()
        return f"tpu_nb did not make the machines of {self.target}, so it removes nothing."

    def check(self) -> Iterator[Check]:
        return checks.check(self._given, self.layout)

    def slices(self) -> list[SliceInfo]:
        job, is_whole = self.holder(), not self.survey()
        shape, count = (job.shape, job.num_slices) if job else self.layout().whole()
        names = [self.first.name] if count == 1 else [f"slice {index}" for index in range(count)]
        nodes = shape.hosts if is_whole else len(self._facts) // count
        state = self._held_from_elsewhere() if is_whole and not job else None
        free = (SliceInfo(name, shape, is_whole, capacity=self._capacity, nodes=nodes, state=state) for name in names)
        return [held_by(it, job) for it in free]

    def holder(self) -> JobInfo | None:
        return next((job for job in self.jobs() if job.status in (JobStatus.PENDING, JobStatus.RUNNING)), None)

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        order = self.layout().order if len(self._facts) == len(self._given) else ()
        names = {host: self._given[place].name for host, place in enumerate(order)}
        return [dataclasses.replace(it, node=names.get(it.host)) for it in super().hosts(job)]

    def why_waiting(self, job: JobInfo) -> str:
        if job.status is JobStatus.FAILED and "waiting" in (self._record(job) or {}):  # it never ran
            raise SliceUnavailable("\n".join(lost_lines(self.why_lost(job, 0))).replace(" lost: ", " not started: "))
        return super().why_waiting(job)

    def start(self, spec: JobSpec) -> JobInfo:
        if spec.workload is RAY:
            raise TpuError(f"submit_ray needs KubeRay or the local cluster, and this is {self.target}. Use submit.")
        layout = self.layout()
        layout.check_fit(spec.shape, spec.num_slices, self.target)
        machines, facts = [self._given[it] for it in layout.order], [self._facts[it] for it in layout.order]
        is_later_lane, spec = spec.task_holder is not spec, self._as_there(spec, facts[0])
        self._refuse_if_held(spec, machines)
        if not is_later_lane:
            volumes.check(spec, machines, facts)
        kits = self._kits(spec, machines, layout)
        self._remove_old_runs(spec.name)
        job = folders.job_info(kits[0]["record"])
        try:
            answer = self.first.agent.lead(kits[0], spec.task_holder.name if is_later_lane else None)
            if not isinstance(answer, dict):
                raise folders.refused(answer, f"{self.target} runs one job at a time.")

            def follow(host: int) -> None:
                machines[host].agent.follow({**kits[host], "record": {**answer, "host": host}}, facts[0]["addresses"])

            on_all(range(1, len(machines)), follow)
        except BaseException:  # such as Ctrl-C, after which nobody would know of the job
            with contextlib.suppress(TpuError):
                self.delete(job)
            raise
        if answer["status"] == JobStatus.QUEUED and not is_later_lane:
            self._tell_of_own_live_job(spec)
        return folders.job_info(answer)

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        hub_port = self._hub_port(job)
        return self.first.dial(port or hub_port)

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        volume, agent = parse_volume("storage", job.storage), self.first.agent
        with contextlib.ExitStack() as stack:
            top = volume.typed
            if volume.kind == "gs":
                stack.callback(agent.unmount, top := agent.mount(volume.root, volume.path))
            yield from self._files_in(f"{top}/{path}")

    def hang_up(self) -> None:
        for machine in self._given:
            machine.hang_up()

    def _as_there(self, spec: JobSpec, facts: Facts) -> JobSpec:
        return volumes.as_on_machines(spec, facts["home"])

    def _choose_software(self, spec: JobSpec, machines: Sequence[Machine]) -> software.Choice:
        found = on_all(machines, lambda it: it.agent.pythons(spec.env.get("PATH")))
        choice = software.choose([own for own, _ in found])
        lack_pip = [
            machine
            for machine, python, (_, was_given) in zip(machines, choice.pythons, found, strict=True)
            if not was_given and not (python and python["has_pip"])
        ]
        on_all(lack_pip, lambda it: it.agent.give_pip(software.pip_zip()))
        return choice

    def _kits(self, spec: JobSpec, machines: Sequence[Machine], layout: Layout) -> list[Kit]:
        choice = self._choose_software(spec, machines)
        record: Record = folders.new_record(spec, 1, 1, self._shares_the_kernels_machine)
        config = folders.config_of(spec, hub_address="", scratch="", replaces_jax=choice.jax is None)
        shared: dict[str, Any] = {
            "record": record | {"capacity": self._capacity},
            "config": json.loads(config.to_json()),
            "env": {"JAX_PLATFORMS": "tpu,cpu" if layout.shape else "cpu", **spec.env},
            "storage": spec.storage and volumes.plain(spec.storage),
            "mounts": {place: volumes.plain(it) for place, it in spec.mounts.items() if place[0] != "/"},
            "claim": f"{record['uid']} {spec.workload.word} job {spec.name!r} of {spec.owner}, on {self.target}",
        }
        return [
            Kit(
                **shared,  # type: ignore[typeddict-item]
                files={**folders.files_of(spec, host), KEEPER_FILE: keeper_zip()},
                python=python["path"] if python else choice.minor,
            )
            for host, python in enumerate(choice.pythons)
        ]

    def _held_from_elsewhere(self) -> str | None:
        """By a job whose host 0 is another machine, or by a program that is no job."""
        for machine, (job, obstacle) in zip(
            self._given, on_all(self._given, lambda it: it.agent.holder()), strict=True
        ):
            if job or obstacle:
                return f"held by {job.partition(' ')[2]}" if job else f"on {machine.name}, {obstacle}"
        return None

    def _refuse_if_held(self, spec: JobSpec, machines: Sequence[Machine]) -> None:
        """By anything but the jobs in host 0's records, for which there is a queue."""
        found = on_all(machines, lambda it: it.agent.holder())
        ours = {record["uid"] for record in self._registry.records()}
        for machine, (job, obstacle) in zip(machines, found, strict=True):
            uid, _, words = job.partition(" ")
            if job and uid not in ours:
                raise SliceBusy(
                    f"{machine.name} is held by {words}. Wait for it, or connect as they did and cancel it."
                )
            if obstacle:
                raise SliceBusy(f"On {machine.name}, {obstacle}. tpu_nb ends only what it started, so end that first.")

    def _tell_of_own_live_job(self, spec: JobSpec) -> None:
        if (live := self.holder()) and live.workload.takes_cells and live.owner == spec.owner:
            print(
                f"Your live job {live.name!r} holds the machines, so this job waits for it. To free them: tpu.stop(), "
                f"or cluster.job({live.name!r}).cancel()",
                file=sys.stderr,
            )
