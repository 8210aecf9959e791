"""The machines of one group of slices. Unlike others they can vanish, and their jobs' records with them."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any, cast

from tpu_nb._backends.base import LogsGone
from tpu_nb._backends.machines.backend import MachinesBackend
from tpu_nb._backends.machines.machine import Machine
from tpu_nb._backends.machines.remote import RemoteMachine
from tpu_nb._backends.tpu_vms.access import Access, SliceGone
from tpu_nb._backends.tpu_vms.api import TpuApi
from tpu_nb._backends.tpu_vms.groups import PREEMPTED, Group, short_name
from tpu_nb._keeper.agent import Agent
from tpu_nb._keeper.store import ENDED, Record
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb.errors import TpuError

_KEY_PATIENCE = 90.0  # for a new key to reach the VMs


class Vms(MachinesBackend):
    def __init__(self, group: Group, api: TpuApi, access: Access) -> None:
        machines = [
            RemoteMachine(f"worker {worker} of {short_name(node)}", functools.partial(access.logins, node, worker))
            for node in group.nodes
            for worker in range(group.shape.hosts)
        ]
        super().__init__(f"TPU VM {group.name}", machines, str(group.capacity))
        self.group, self._api, self._access = group, api, access
        self._records = _Records(self)
        self._was_preempted = False

    @property
    def first(self) -> Machine:
        """Google has said which it is, so listing jobs reaches no other."""
        return self._given[0]

    @property
    def _registry(self) -> Agent:  # type: ignore[override]
        return cast(Agent, self._records)

    def enter(self, everywhere: bool) -> None:
        """Logs in to host 0, or to all hosts, with patience for a key that is new."""
        while True:
            try:
                self.layout() if everywhere else self.first.agent.records()
                return
            except TpuError as error:
                if "Permission denied" not in str(error):
                    raise
                if time.monotonic() - self._access.key_given > _KEY_PATIENCE:
                    raise TpuError(f"{str(error).splitlines()[0]}\n{self._login_cure()}") from None
            time.sleep(2)

    def preemption(self) -> str:
        """How its hosts were lost, if that is how. It is remembered, since the evidence is soon deleted."""
        if not self._was_preempted:
            now = self.now()
            self._was_preempted = bool(now and now.state == PREEMPTED)
        cure = "provision replaces it" if self.group.is_ours else "Delete it, and make or provision another"
        how = f"{self.target} was preempted. {cure}, and then the same submit resumes from what is in storage"
        return how if self._was_preempted else ""

    def now(self) -> Group | None:
        """What has become of these very VMs. A dead request may have lost its nodes."""
        made = (self.group.queued or {}).get("createTime")
        same = (it for it in self._api.groups() if it.name == self.group.name)
        return next(
            (it for it in same if it.key == self.group.key or (made and made == (it.queued or {}).get("createTime"))),
            None,
        )

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        causes = super().why_lost(job, attempt, certain=certain)
        with contextlib.suppress(TpuError):
            if job.status is JobStatus.FAILED and "machine" in str(causes) and (how := self.preemption()):
                return dict.fromkeys(range(job.hosts), how)
        return causes

    def _login_cure(self) -> str:
        if self._access.uses_os_login(self.group.template):
            grant = self._api.google.grant_command("oslogin.")
            return f"These VMs use OS Login, which needs roles/iam.serviceAccountUser on their account, and: {grant}"
        return (
            "The key in their metadata is not accepted. If the project enforces OS Login, this account must be able "
            f"to see that: {self._api.google.grant_command('compute.projects.get')}"
        )


class _Records:
    """Host 0's registry, and what we last saw in it once it is gone."""

    def __init__(self, vms: Vms) -> None:
        self._vms = vms
        self._seen: dict[str, Record] = {}  # by uid
        self._is_gone = False

    def find(self, name: str, uid: str | None = None) -> Record | None:
        record: Record | None = self._call("find", None, name, uid)
        if record:
            self._seen[record["uid"]] = record
        elif self._is_gone and (record := self._seen.get(uid or "")) and record["status"] not in ENDED:
            if not (how := self._vms.preemption()):  # nobody knows how it ended
                return None
            lost = {str(record["restarts"]): dict.fromkeys(map(str, range(record["hosts"])), how)}
            record.pop("waiting", None)
            record.update(status="failed", lost=lost, preempted=True)
        return record

    def records(self) -> Any:
        return self._call("records", [])

    def earlier_records(self) -> Any:
        return self._call("earlier_records", [])

    def read(self, name: str, uid: str, file: str) -> Any:
        found = self._call("read", None, name, uid, file)
        if self._is_gone and (record := self.find(name, uid)) and record["status"] == "succeeded":
            raise SliceGone(self._went_with_it(f"The result of job {name!r}"))
        return found

    def read_logs(self, name: str, uid: str, offsets: dict[int, int]) -> Any:
        found = self._call("read_logs", None, name, uid, offsets)
        if self._is_gone and not any(offsets.values()):
            raise LogsGone(self._went_with_it(f"The log of job {name!r}"))
        return found

    def __getattr__(self, method: str) -> Any:
        if method in ("await_change", "cancel", "delete", "append"):
            return functools.partial(self._call, method, None)
        return getattr(self._vms.first.agent, method)

    def _call(self, method: str, when_gone: object, *arguments: object) -> Any:
        if not self._is_gone:
            try:
                return getattr(self._vms.first.agent, method)(*arguments)
            except SliceGone:
                self._is_gone = True
        return when_gone

    def _went_with_it(self, what: str) -> str:
        return f"{what} went with the disks of {self._vms.target}, which is gone. Keep what must last in storage."
