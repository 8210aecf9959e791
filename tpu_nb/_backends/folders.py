"""What the back ends share whose jobs are folders, each with a keeper process: the local cluster, and machines."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from tpu_nb._backends.base import MOST_EARLIER_RUNS, LogsGone, SecretGone, StoredFiles, ended_long_ago
from tpu_nb._backends.busy import name_taken, slice_busy
from tpu_nb._hardware import Shape
from tpu_nb._keeper.registry import PIECE, Refusal, Registry
from tpu_nb._keeper.store import FORMAT, OUTCOME_FILE, Record, in_the_way, workload_of
from tpu_nb._model.records import JobInfo, JobStatus, LogLine, parse_log_line
from tpu_nb._model.snapshots import HostHealth
from tpu_nb._model.spec import JobSpec, current_user
from tpu_nb._protocol import contract, sweeps
from tpu_nb._protocol.names import resource_name
from tpu_nb._protocol.workloads import RAY
from tpu_nb._transport.stream import Unreachable
from tpu_nb._worker.archive import worker_zip
from tpu_nb._worker.folders import Entry
from tpu_nb.errors import TpuError

OUTPUTS_LIMIT = 1 << 30
# A pod sees none of the notebook's variables. Hosts on its machine see only those that it takes to run Python and pip.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|(DY)?LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE)|PIP_\w+"
    r"|SSL_CERT_\w+|\w+_CA_BUNDLE|OPENBLAS_\w+|(?i:(https?|no)_proxy)"
)


class FolderBackend:
    """A subclass says how jobs start, and how their hosts are reached."""

    _registry: Registry
    _log_pause = 0.1

    def user(self) -> str:
        return current_user()

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        record = self._registry.find(name, uid)
        return job_info(record) if record else None

    def jobs(self) -> list[JobInfo]:
        return list(map(job_info, self._registry.records()))

    def earlier_runs(self) -> list[JobInfo]:
        return list(map(job_info, self._registry.earlier_records()))

    def await_change(self, job: JobInfo, timeout: float) -> None:
        self._registry.await_change(job.name, job.uid, job.status.value, job.restarts, timeout)

    def why_waiting(self, job: JobInfo) -> str:
        record = self._record(job) or {}
        if job.status is JobStatus.QUEUED and record and (ahead := in_the_way(record, self._registry.records())):
            return f"Queued behind {', '.join(repr(other['name']) for other in ahead)}"
        return str(record.get("waiting", "Starting the hosts' processes"))

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        record = self._record(job)
        return {int(host): how for host, how in record["lost"].get(str(attempt), {}).items()} if record else {}

    def token(self, job: JobInfo) -> str:
        if not (token := self._read(job, contract.TOKEN_FILE) or b"") and self._record(job):
            raise SecretGone(job, f"The file `{contract.TOKEN_FILE}` in the job's folder has been deleted or emptied")
        return token.decode()

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        if not self._record(job):
            raise LogsGone(f"The logs of job {job.name!r} are gone: its record has expired, or was deleted.")
        offsets = dict.fromkeys(hosts, 0)
        while found := self._read_logs(job, offsets, patiently=follow):
            (is_kept, texts), now, lines = found, datetime.now(UTC), []
            for host, text in texts.items():
                offsets[host] += len(text)
                lines += [parse_log_line(raw, host, now) for raw in text.decode(errors="replace").split("\n")[:-1]]
            yield [line for line in lines if line]
            if all(len(text) < PIECE for text in texts.values()):
                if not (follow and is_kept):
                    return
                time.sleep(self._log_pause)

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        lost = self.why_lost(job, job.restarts - 1 if job.status is JobStatus.PENDING else job.restarts)
        state = "ended" if job.ended else {"queued": "waiting", "pending": "starting"}.get(job.status, "silent")
        return [HostHealth(host, "lost" if host in lost else state, lost.get(host, "")) for host in range(job.hosts)]

    def outcome(self, job: JobInfo) -> bytes | None:
        return self._read(job, OUTCOME_FILE)

    def lane_files(self, lane: JobInfo) -> dict[str, bytes]:
        return {name: data for name in (sweeps.PLAN_FILE, sweeps.CANCELLED_FILE) if (data := self._read(lane, name))}

    def ledger(self, lane: JobInfo, trial: str = "") -> bytes | None:
        return self._read(lane, sweeps.trial_ledger(OUTCOME_FILE, trial) if trial else OUTCOME_FILE)

    def write_cancelled(self, lane: JobInfo, keys: bytes) -> None:
        self._registry.append(lane.name, lane.uid, sweeps.CANCELLED_FILE, keys)

    def cancel(self, job: JobInfo, patience: float = 0) -> None:
        self._registry.cancel(job.name, job.uid, patience)

    def delete(self, job: JobInfo) -> None:
        self._registry.delete(job.name, job.uid)

    def _files_in(self, top: str) -> StoredFiles:
        def pieces(entry: Entry) -> Iterator[bytes]:
            offset = 0
            while piece := self._registry.read_piece(top, entry.name, offset):
                yield piece
                if (offset := offset + len(piece)) == entry.size:
                    return

        for entry in map(Entry._make, self._registry.list_files(top)):
            yield entry, pieces(entry)

    def _remove_old_runs(self, name: str) -> None:
        """Before a new run of this name, which makes the latest one an earlier one."""
        runs = [*self.earlier_runs(), *self.jobs()]
        same = [run for run in runs if run.ended and resource_name(run.name) == resource_name(name)]
        for run in runs:
            if ended_long_ago(run) or run in same[:-MOST_EARLIER_RUNS]:
                self.delete(run)

    def _hub_port(self, job: JobInfo) -> int:
        record = self._record(job)
        if not record or record["status"] != JobStatus.RUNNING:
            raise ConnectionRefusedError("the job is not running")
        return int(record["port"])

    def _read_logs(
        self, job: JobInfo, offsets: dict[int, int], patiently: bool
    ) -> tuple[bool, dict[int, bytes]] | None:
        try:
            return self._registry.read_logs(job.name, job.uid, offsets)
        except Unreachable:
            if not patiently:
                raise
            time.sleep(1)
            return True, {}

    def _record(self, job: JobInfo) -> Record | None:
        return self._registry.find(job.name, job.uid)

    def _read(self, job: JobInfo, name: str) -> bytes | None:
        return self._registry.read(job.name, job.uid, name)


def new_record(spec: JobSpec, memory: int, memory_offered: int, ends_with_kernel: bool) -> Record:
    return {
        "format": FORMAT,
        "name": spec.name,
        "uid": str(uuid.uuid4()),
        "detached": not spec.workload.takes_cells,
        "ray": spec.workload is RAY,
        "shape": str(spec.shape),
        "chips_per_host": spec.shape.chips_per_host,
        "num_slices": spec.num_slices,
        "hosts": spec.shape.hosts * spec.num_slices,
        "image": spec.image,
        "queue": spec.queue,
        "storage": spec.own_storage,
        "owner": spec.owner,
        "kernel": os.getpid() if ends_with_kernel and spec.workload.takes_cells and not spec.named else 0,
        "created": datetime.now(UTC).isoformat(timespec="microseconds"),
        "retries": spec.restarts,
        "price": spec.price,
        "sweep": spec.lane and spec.lane.sweep,
        "memory": memory,
        "memory_offered": memory_offered,
        "grace": spec.grace,
        "status": JobStatus.PENDING.value,
        "restarts": 0,
        "lost": {},  # by attempt, and then by host
    }


def job_info(record: Record) -> JobInfo:
    if record["format"] > FORMAT:
        raise TpuError(f"Job {record['name']!r} was started by a newer tpu_nb. Upgrade this one to see it.")
    return JobInfo(
        name=record["name"],
        uid=record["uid"],
        workload=workload_of(record),
        shape=Shape.parse(record["shape"], chips_per_host=record["chips_per_host"]),
        num_slices=record["num_slices"],
        image=record["image"],
        owner=record["owner"],
        created=datetime.fromisoformat(record["created"]),
        status=JobStatus(record["status"]),
        restarts=record["restarts"],
        capacity=record.get("capacity"),
        queue=record["queue"],
        storage=record.get("storage"),
        price=record.get("price"),
        sweep=record.get("sweep"),
        finished=datetime.fromisoformat(record["finished"]) if "finished" in record else None,
    )


def files_of(spec: JobSpec, host: int = 0) -> dict[str, bytes]:
    """But for the config. Only host 0 needs the task, and a later lane shares the first's."""
    files = {contract.WORKER_FILE: worker_zip(), contract.TOKEN_FILE: spec.token.encode()}
    if host == 0 and spec.lane:
        files[sweeps.PLAN_FILE] = spec.lane.plan
    if host == 0 and spec.task_holder is spec:
        files[contract.TASK_FILE] = spec.task or b""
    return files


def config_of(spec: JobSpec, **placement: Any) -> contract.WorkerConfig:
    return spec.worker_config(has_keeper=True, outputs_limit=OUTPUTS_LIMIT, **placement)


def refused(refusal: Refusal, why_busy: str) -> TpuError:
    kind, records = refusal
    return name_taken(job_info(records[0])) if kind == "taken" else slice_busy(why_busy, map(job_info, records))


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
