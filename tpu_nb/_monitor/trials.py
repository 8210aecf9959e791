"""A back end whose jobs are a sweep's trials, so that all that works for a job works for a trial."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from datetime import UTC, datetime
from typing import NoReturn, cast

from tpu_nb._backends.base import (
    Exporting,
    Located,
    LogsGone,
    Measuring,
    Progress,
    StoredFiles,
    exporting,
    sweeping,
    tend,
)
from tpu_nb._model.records import JobInfo, JobStatus, LogLine, Metric
from tpu_nb._model.snapshots import HostHealth
from tpu_nb._model.spec import JobSpec, Manifest
from tpu_nb._monitor.lanes import Lanes, LaneState
from tpu_nb._protocol import facts, wire
from tpu_nb._protocol.contract import OUTCOME_FORMAT
from tpu_nb._protocol.wording import counted
from tpu_nb._transport.stream import Stream
from tpu_nb.errors import SliceUnavailable, TpuError

_WAITING = (JobStatus.QUEUED, JobStatus.PENDING)
_LAST_LINES = 2.0  # seconds for the end of a trial's log to arrive


class Trials:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self._backend = backend = lanes.backend
        self._known: dict[str, JobInfo] = {}  # by uid
        self.target, self.simulated = backend.target, backend.simulated
        if isinstance(backend, Exporting):
            self.log_scope = backend.log_scope
        if isinstance(backend, Located):
            self.zone = backend.zone

    def know(self, trial: JobInfo) -> JobInfo:
        self._known[trial.uid] = trial
        return trial

    def find(self, name: str, uid: str | None = None) -> JobInfo | None:
        trial = self._known.get(uid or "")
        return trial and self.state(trial).trials.get(trial.trial, trial)

    def state(self, trial: JobInfo) -> LaneState:
        assert trial.lane
        return self.lanes.now(trial.lane)

    def await_change(self, job: JobInfo, timeout: float) -> None:
        time.sleep(min(timeout, 0.5))

    def token(self, job: JobInfo) -> str:
        return self._backend.token(self.state(job).lane)

    def dial(self, job: JobInfo, port: int | None = None) -> Stream:
        if port and self.state(job).trials[job.trial].status is not JobStatus.RUNNING:
            raise ConnectionRefusedError("the trial is not running")
        return self._backend.dial(self.state(job).lane, port)

    def logs(self, job: JobInfo, hosts: Sequence[int], follow: bool) -> Iterator[list[LogLine]]:
        batches = self._backend.logs(self.state(job).lane, hosts, follow and not job.ended)
        deadline, has_lines = None, False
        with contextlib.closing(cast(Generator[list[LogLine], None, None], batches)):
            for batch in batches:
                start, end = self._window(job)
                own = [it for it in batch if it.trial == job.trial or (not it.trial and start <= it.time <= end)]
                has_lines = has_lines or any(it.trial for it in own)
                yield own
                if follow and not job.ended and self.state(job).trials.get(job.trial, job).ended:
                    deadline = time.monotonic() + _LAST_LINES if own or not deadline else deadline
                    if time.monotonic() > deadline:
                        return
        if not has_lines and (outcome := self.outcome(job)) and next(wire.stored_frames(outcome))[0].get("log"):
            raise LogsGone(f"The pods that ran trial {job.name!r} are gone.")

    def outcome(self, job: JobInfo) -> bytes | None:
        state = self.state(job)
        if (own := sweeping(self._backend).ledger(state.lane, job.trial)) or job.trial in state.summaries:
            return own
        never_began: facts.Outcome = {"type": "outcome", "format": OUTCOME_FORMAT, "attempt": 0}
        if job.status is JobStatus.FAILED:
            note = state.outcome.get("note") or f"Job {state.lane.name!r}, which was to run it, failed before its turn."
            never_began.update({"reason": "failed", "note": note})
        return wire.encode({**never_began, "journal": {"phases": []}})

    def stored_files(self, job: JobInfo, path: str, progress: Progress) -> StoredFiles:
        return self._backend.stored_files(job, path, progress)

    def cancel(self, job: JobInfo, patience: float = 0) -> None:
        lane = self.state(job).lane
        sweeping(self._backend).write_cancelled(lane, f"{job.trial}\n".encode())
        self.lanes.forget(lane)
        state = self.state(job)
        if state.lane.status in _WAITING and all(trial.ended for trial in state.trials.values()):
            self._backend.cancel(state.lane)
            self.lanes.forget(lane)

    def tend(self, job: JobInfo) -> str | None:
        lane = self.state(job).lane
        try:
            return tend(self._backend, lane) or (self._backend.why_waiting(lane) if lane.status in _WAITING else None)
        except SliceUnavailable:
            self._backend.cancel(lane)  # none of its trials can ever start
            raise

    def hosts(self, job: JobInfo) -> list[HostHealth]:
        if job.ended or job.status is JobStatus.QUEUED:
            return []
        return self._backend.hosts(self.state(job).lane)

    def why_waiting(self, job: JobInfo) -> str:
        state = self.state(job)
        if state.lane.status in _WAITING:
            return self._backend.why_waiting(state.lane)
        unended = [key for key, trial in state.trials.items() if not trial.ended]
        ahead = unended.index(job.trial) if job.trial in unended else 0
        return f"Queued behind {counted(ahead, 'trial')} of its sweep" if ahead else "Starting a fresh Python"

    def why_lost(self, job: JobInfo, attempt: int, *, certain: bool = False) -> dict[int, str]:
        """A trial counts its attempts apart from its lane's, so only a lane's last loss can be told to be its own."""
        lane = self.state(job).lane
        is_its_own = lane.status is JobStatus.FAILED and job.finished == lane.finished and attempt == job.restarts
        return self._backend.why_lost(lane, lane.restarts, certain=certain) if is_its_own else {}

    def metrics(self, job: JobInfo) -> list[Metric]:
        measured = self._backend.metrics(self.state(job).lane) if isinstance(self._backend, Measuring) else []
        start, end = self._window(job)
        return [metric for metric in measured if start <= metric.time <= end]

    def user(self) -> str:
        return self._backend.user()

    def manifest(self, spec: JobSpec) -> Manifest:
        return exporting(self._backend).manifest(spec)

    def _window(self, job: JobInfo) -> tuple[datetime, datetime]:
        """In which it has had the hosts."""
        state, never = self.state(job), datetime.max.replace(tzinfo=UTC)
        if not (summary := state.summaries.get(job.trial)):
            return job.created if job.status is JobStatus.FAILED else never, never
        is_first = job.trial == next(iter(state.summaries))
        began = job.created if is_first else datetime.fromtimestamp(summary["began"], UTC)
        return began, datetime.fromtimestamp(summary["finished"], UTC) if "finished" in summary else never

    def _only_for_a_cluster(self, *arguments: object) -> NoReturn:
        raise TpuError("That is for a cluster to do, and this is one of its sweeps.")

    start = jobs = earlier_runs = delete = check = slices = _only_for_a_cluster
