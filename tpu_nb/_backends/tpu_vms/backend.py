"""The back end of a zone. It finds the group of slices that a job is on, and leaves the rest to that."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from tpu_nb._backends import buckets
from tpu_nb._backends.base import Progress, StoredFiles
from tpu_nb._backends.busy import held_by, name_taken, slice_busy
from tpu_nb._backends.machines.machine import on_each
from tpu_nb._backends.machines.options import refuse_options
from tpu_nb._backends.tpu_vms import permissions
from tpu_nb._backends.tpu_vms.access import Access, SliceGone
from tpu_nb._backends.tpu_vms.api import TpuApi
from tpu_nb._backends.tpu_vms.groups import Group, arguments_for, as_offered, short_name
from tpu_nb._backends.tpu_vms.provisioning import Provisioner
from tpu_nb._backends.tpu_vms.vms import Vms
from tpu_nb._hardware import Shape, slices_label
from tpu_nb._model.records import Check, JobInfo, JobStatus, LogLine, SliceInfo
from tpu_nb._model.snapshots import Cube, HostHealth
from tpu_nb._model.spec import JobSpec, PoolRequest, current_user
from tpu_nb._plans import Plan
from tpu_nb._plans.tpu_vms import check_offered, delete_command
from tpu_nb._protocol.names import resource_name
from tpu_nb._transport.stream import Stream
from tpu_nb._worker.units import listed
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError


class TpuVmBackend:
    simulated = False

    def __init__(self, path: str, credentials: object) -> None:
        self._api = TpuApi(path, credentials)
        self.zone, self.target = self._api.zone, f"tpu://{self._api.project}/{self._api.zone}"
        self._access = Access(self._api)
        self._vms: dict[tuple[str, ...], Vms] = {}
        self._homes: dict[str, Vms] = {}  # by the uid of a job
        self._told: set[str] = set()

    # The slices.

    def check(self) -> Iterator[Check]:
        has_ssh = bool(shutil.which("ssh") and shutil.which("ssh-keygen"))
        yield Check("OpenSSH", has_ssh, "installed" if has_ssh else "missing", "" if has_ssh else "Install its client.")
        try:
            groups, offered = self._api.groups(), self._api.listed("acceleratorTypes")
        except TpuError as error:
            yield Check("Cloud TPU API", False, str(error).partition("\n")[0], str(error).partition("\n")[2])
            return
        kinds = listed(it["type"].rpartition("-")[0] for it in offered)
        cure = "" if kinds else "tpu_nb.offers(shape) lists the zones that have a shape."
        yield Check("Cloud TPU API", bool(kinds), f"{self.zone} offers {kinds or 'no TPUs'}", cure)
        yield from permissions.checks(self._api)
        for group in groups:
            if group.is_ours and group.is_dead:
                yield Check(group.name, False, f"{group.state}, and holds quota", "provision removes it.", "quota")
            elif self._may_look_into(group):
                try:
                    self._vms_of(group).enter(everywhere=True)
                    yield Check(group.name, True, "all its VMs can be reached", "", "jobs there")
                except TpuError as error:
                    yield Check(group.name, False, str(error).partition("\n")[0], str(error), "jobs there")

    def slices(self) -> list[SliceInfo]:
        groups, found = self._api.groups(), []
        active = {vms.group.key: jobs for vms, jobs in self._read(groups, Vms.jobs)}
        for group in groups:
            job = next((it for it in active.get(group.key, ()) if it.status in ("pending", "running")), None)
            unseen = "up, but out of reach" if self._may_look_into(group) else "up, and never used by tpu_nb"
            state = group.state if group.state != "ready" else None if group.key in active else unseen
            is_up = group.state == "ready"
            for index in range(group.num_slices):
                node = group.nodes[index] if index < len(group.nodes) else None
                since = job.created if job else node and datetime.fromisoformat(node["createTime"])
                hours = (
                    group.shape.chips * (datetime.now(UTC) - since).total_seconds() / 3600 if is_up and since else None
                )
                name = short_name(node) if node else f"{group.name}-{index}" if group.num_slices > 1 else group.name
                hosts = group.shape.hosts if is_up else 0
                info = SliceInfo(name, group.shape, is_up, None, None, None, str(group.capacity), hosts, hours, state)
                found.append(held_by(info, job))
        return found

    def whole_slices(self) -> list[tuple[Shape, int]]:
        return [(it.shape, it.num_slices) for it in self._api.groups() if it.state == "ready"]

    def fit(self, shape: Shape) -> Shape:
        return as_offered(shape)

    def cubes(self) -> list[Cube]:
        return []

    def check_options(self, options: Mapping[str, object]) -> None:
        refuse_options(self.target, options)

    def check_fit(self, request: PoolRequest) -> None:
        """What is there is asked only when a job starts, since slices come and go."""
        check_offered(request.shape, request.num_slices)

    def plan(self, request: PoolRequest) -> Plan:
        return self._provisioner().plan(request)

    def provision(self, request: PoolRequest, progress: Progress) -> str:
        return self._provisioner().provision(request, progress)

    def deprovision(
        self, request: PoolRequest, own: JobInfo | None, stop: Callable[[], None], progress: Progress
    ) -> str:
        there = self._api.groups()
        groups = [it for it in there if it.suits(request.shape, request.num_slices, request.capacity)]
        ours = [group for group in groups if group.is_ours]
        in_use = {it.name: error for it in ours if it.state == "ready" and (error := self._in_use(it, own))}
        unused = [group for group in ours if group.name not in in_use]
        if in_use and not unused:
            raise SliceBusy("\n".join(map(str, in_use.values())))
        stop()
        self._provisioner().remove(unused, progress)
        disks = "their disks" if unused[1:] else "its disks"
        said = [
            f"Removed {listed(it.name for it in unused)}, with {disks}." if ours else "tpu_nb has made no such slice."
        ]
        if others := listed(group.name for group in groups if not group.is_ours):
            said.append(f"Left alone, since tpu_nb did not make them: {others}.")
        if rest := listed(str(it) for it in there if it.is_ours and it not in unused and it.state == "ready"):
            said.append(f"Still up, and billed: {rest}.")
        return " ".join(said)

    def end_of_bill(self, job: JobInfo) -> str:
        group = self._homes[job.uid].group
        if not group.is_ours:
            return f"{group.name} is billed until you delete it, with or without a job."
        by_itself = ", or until it has sat idle and deletes itself" if group.deletes_itself else ""
        return f"{group.name} is billed until tpu.deprovision(){by_itself}."

    # Their jobs.

    def user(self) -> str:
        return current_user()

    def start(self, spec: JobSpec) -> JobInfo:
        groups = self._api.groups()
        jobs = {vms.group.key: [it for it in found if not it.ended] for vms, found in self._read(groups, Vms.jobs)}
        for job in (
            it for found in jobs.values() for it in found if resource_name(it.name) == resource_name(spec.name)
        ):
            raise name_taken(job)
        suitable = [it for it in groups if it.suits(spec.shape, spec.num_slices, spec.capacity) and it.state == "ready"]
        refusals: list[SliceBusy] = []
        for group in sorted(suitable, key=lambda it: len(jobs.get(it.key, ()))):
            try:
                return self._start_on(group, spec, jobs.get(group.key, []))
            except SliceBusy as error:
                refusals.append(error)
        if refusals:
            raise SliceBusy("\n".join(map(str, refusals)))
        wanted = slices_label(spec.shape, spec.num_slices)
        arguments = arguments_for(spec.shape, spec.num_slices, spec.capacity)
        paid = f" as {' or '.join(map(str, spec.capacity))}" if spec.capacity else ""
        raise SliceUnavailable(
            f"{self.target} has no {wanted}{paid} that is ready. It has {listed(map(str, groups)) or 'no TPU VMs'}. "
            f"To make one, or to replace one that is gone: cluster.provision({arguments})"
        )

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        if uid in self._homes:
            return self._homes[uid].find(name, uid)
        found = self._all(lambda vms: [*filter(None, [vms.find(name, uid)])])
        return found[-1] if found else None

    def jobs(self) -> list[JobInfo]:
        latest = {resource_name(job.name): job for job in self._all(Vms.jobs)}
        return sorted(latest.values(), key=lambda job: job.created)

    def earlier_runs(self) -> list[JobInfo]:
        runs = self._all(lambda vms: [*vms.earlier_runs(), *vms.jobs()])
        latest = {resource_name(job.name): job for job in runs}
        return [job for job in runs if job not in latest.values()]

    def tend(self, job: JobInfo) -> str | None:
        """A preempted slice of ours holds quota until it is deleted."""
        vms = self._homes[job.uid]
        with contextlib.suppress(TpuError):  # the next provision does it, too
            if job.status is JobStatus.FAILED and vms.group.is_ours and vms.preemption() and (dead := vms.now()):
                self._api.delete(dead)
        return None

    def await_change(self, job: JobInfo, timeout: float) -> None:
        self._homes[job.uid].await_change(job, timeout)

    def token(self, job: JobInfo) -> str:
        return self._homes[job.uid].token(job)

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        try:
            return self._homes[job.uid].dial(job, port)
        except SliceGone as error:
            raise ConnectionRefusedError(str(error)) from None

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        return self._homes[job.uid].logs(job, hosts, follow)

    def outcome(self, job: JobInfo) -> bytes | None:
        return self._homes[job.uid].outcome(job)

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        if (storage := str(job.storage)).startswith("gs://") and buckets.may_read(self._api.google, storage):
            return buckets.files_at(self._api.google, f"{storage}/{path}".removesuffix("/."))  # with or without the VMs
        return self._homes[job.uid].stored_files(job, path, progress)

    def cancel(self, job: JobInfo, patience: float = 0) -> None:
        self._homes[job.uid].cancel(job, patience)

    def delete(self, job: JobInfo) -> None:
        self._homes[job.uid].delete(job)

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        return self._homes[job.uid].hosts(job)

    def why_waiting(self, job: JobInfo) -> str:
        return self._homes[job.uid].why_waiting(job)

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        return self._homes[job.uid].why_lost(job, attempt, certain=certain)

    def lane_files(self, lane: JobInfo) -> Mapping[str, bytes]:
        return self._homes[lane.uid].lane_files(lane)

    def ledger(self, lane: JobInfo, trial: str = "") -> bytes | None:
        return self._homes[lane.uid].ledger(lane, trial)

    def write_cancelled(self, lane: JobInfo, keys: bytes) -> None:
        self._homes[lane.uid].write_cancelled(lane, keys)

    def _start_on(self, group: Group, spec: JobSpec, there: list[JobInfo]) -> JobInfo:
        vms = self._vms_of(group)
        vms.enter(everywhere=True)
        if spec.lane and spec.task_holder.name not in (job.name for job in there):
            spec = dataclasses.replace(spec, lane=dataclasses.replace(spec.lane, first=None))
        job = vms.start(spec)
        self._homes[job.uid] = vms
        if spec.task and group.deletes_itself:
            self._tell(
                f"{group.name} deletes itself when idle, with this job's log and result. "
                "Fetch them before, or write to storage."
            )
        return vms.find(job.name, job.uid) or job

    def _in_use(self, group: Group, own: JobInfo | None) -> SliceBusy | None:
        vms = self._vms_of(group)
        try:
            vms.enter(everywhere=False)
            jobs, (_, obstacle) = vms.jobs(), vms.first.agent.holder()
        except SliceGone:
            return None
        except TpuError as error:
            command = delete_command(self._api.project, self.zone, group.name)
            raise TpuError(f"{error}\nNothing was removed, since jobs may run there. If none does: {command}") from None
        others = [job for job in jobs if not job.ended and not (own and job.uid == own.uid)]
        if not (others or obstacle):
            return None
        head = f"Nothing was removed, because {group.name} is in use."
        return slice_busy(head, others, [f"On {group.name}, {obstacle}."] * bool(obstacle))

    def _all(self, read: Callable[[Vms], list[JobInfo]]) -> list[JobInfo]:
        """Oldest first."""
        return sorted(
            (job for _, jobs in self._read(self._api.groups(), read) for job in jobs), key=lambda it: it.created
        )

    def _read(self, groups: list[Group], read: Callable[[Vms], list[JobInfo]]) -> list[tuple[Vms, list[JobInfo]]]:
        def enter_and_read(vms: Vms) -> list[JobInfo]:
            vms.enter(everywhere=False)
            return read(vms)

        places, found = [self._vms_of(group) for group in groups if self._may_look_into(group)], []
        for vms, jobs in zip(places, on_each(places, enter_and_read), strict=True):
            if not isinstance(jobs, TpuError):
                self._homes.update((job.uid, vms) for job in jobs)
                found.append((vms, jobs))
            elif not isinstance(jobs, SliceGone):
                self._tell(f"Any jobs on {vms.group.name} are left out. {jobs}")
        return found

    def _may_look_into(self, group: Group) -> bool:
        return group.state == "ready" and (group.is_ours or self._access.may_hold_jobs(group.nodes[0]))

    def _vms_of(self, group: Group) -> Vms:
        return self._vms.get(group.key) or self._vms.setdefault(group.key, Vms(group, self._api, self._access))

    def _provisioner(self) -> Provisioner:
        return Provisioner(self._api, self._access, self._vms_of)

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            print(text, file=sys.stderr)
