"""Looks at a job for the views, over a connection of its own, and makes snapshots of what it sees."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from tpu_nb._backends.base import Backend, SecretGone, find_again
from tpu_nb._hardware.prices import Price
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.snapshots import HealthSnapshot, HostHealth, JobSnapshot, Layout
from tpu_nb._monitor.health import assess, marked, taken_hosts
from tpu_nb._monitor.history import history, reported
from tpu_nb._monitor.outcome import document_in, final_verdict, read_outcome
from tpu_nb._monitor.route import HubRoute
from tpu_nb._monitor.usage import price_of, usage
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.members import only_indices
from tpu_nb._transport.stream import Stream, cut
from tpu_nb._views.document import displays_in
from tpu_nb._worker.verdict import Evidence, Verdict, judge
from tpu_nb.errors import TpuError

T = TypeVar("T")

_MOST_DISPLAYS = 8


class Watch:
    """`find` gives the job as it is now, or None while there is none."""

    def __init__(self, backend: Backend, find: Callable[[], JobInfo | None]) -> None:
        self._backend = backend
        self._find = find
        self._turn = threading.Lock()
        self._stream: Stream | None = None
        self._connected_to: tuple[str, int] | None = None
        self._last: JobSnapshot | None = None
        self._displays: tuple[object, int, list[dict[str, Any]]] = (None, -1, [])  # with their attempt and version

    def health(self) -> HealthSnapshot:
        backend, job = self._backend, self._find()
        if job is None:
            return HealthSnapshot(datetime.now(UTC), backend.simulated)
        known = {host.host: host for host in backend.hosts(job)}
        default = "ended" if job.ended else "waiting"
        hosts = [known.get(host) or HostHealth(host, default) for host in range(job.hosts)]
        restarts, note = 0, self._why_waiting(job)
        if vitals := self._ask(job, {"type": "vitals"}):
            (hosts, verdict), restarts = assess(hosts, vitals, job.workload.host_role), vitals["state"]["generation"]
            restarts = restarts if job.workload.takes_cells else 0  # a detached job ends instead
        else:
            verdict = self._verdict_without_a_hub(job, taken_hosts(hosts))
            hosts = marked(hosts, verdict)
            if job.status is JobStatus.RUNNING:
                note = "Host 0 does not answer, so only the cluster's own view is shown."
        return HealthSnapshot(datetime.now(UTC), backend.simulated, job, tuple(hosts), restarts, note, verdict)

    def job(self) -> JobSnapshot:
        snapshot = self.record()
        if snapshot.is_gone:
            return snapshot
        return dataclasses.replace(
            snapshot, verdict=self.health().verdict, displays=self._latest_displays(snapshot.job)
        )

    def journal(self, job: JobInfo) -> facts.Journal:
        return self._ask(job, {"type": "journal"}) or read_outcome(self._backend, job)[0].get("journal", {})

    def stored(self, job: JobInfo) -> list[str]:
        """Some of the names in a live job's own folder of the storage."""
        return (self._ask(job, {"type": "storage"}) or read_outcome(self._backend, job)[0]).get("stored", [])

    def record(self, price: Price | None = None) -> JobSnapshot:
        """The job's history and numbers, which the hosts need not be asked for."""
        backend, job, now = self._backend, self._find(), datetime.now(UTC)
        assert job
        journal = self.journal(job)
        if not journal and job.ended and not find_again(backend, job):
            return dataclasses.replace(self._last or JobSnapshot(now, backend.simulated, job), job=job, is_gone=True)
        if journal.get("phases"):  # a controller that reuses its pods does not see the attempts
            job = dataclasses.replace(job, restarts=max(job.restarts, journal["phases"][-1][2]))
        phases = history(job, journal, lambda attempt: backend.why_lost(job, attempt))
        used = usage(job, journal, price or price_of(backend, job), now.timestamp())
        note = self._why_waiting(job)
        self._last = JobSnapshot(now, backend.simulated, job, phases, reported(journal), note, usage=used)
        return self._last

    def stall(self) -> str:
        """Where a detached job's hosts stand, if they have long printed nothing."""
        job = self._find()
        reply = self._ask(job, {"type": "state"}) if job else None
        return reply["state"].get("stall", "") if reply else ""

    def layout(self, name: str) -> Layout:
        job = self._find()
        reply = self._ask(job, {"type": "layout", "name": name}) if job else None
        if not reply or not (answer := reply["layout"]):
            problem = "The hosts do not answer" if job and not job.ended else "This slice has no live job"
            raise TpuError(f"{problem}, so there is no `{name}` to show. Run a cell that makes it, and try again.")
        if "problem" in answer:
            raise TpuError(answer["problem"])
        indices = only_indices(reply["state"]["processes"]) or range(job.hosts if job else 0)  # ranks name their hosts
        host_of = {process: host for host, process in enumerate(indices)}
        rows = [((host_of[process], index), position, bounds) for process, index, position, bounds in answer["rows"]]
        holders = {host for (host, _), position, bounds in rows if position is not None or bounds is not False}
        return Layout(
            name,
            answer["axes"],
            {device: tuple(position) for device, position, _ in rows if position is not None},
            tuple(answer["shape"]) if "shape" in answer else None,
            answer.get("dtype", ""),
            answer.get("spec", ""),
            {device: tuple(map(tuple, bounds)) for device, _, bounds in rows if bounds is not False},
            only_host=0 if holders <= {0} and len(host_of) > 1 else None,
        )

    def names(self, text: str) -> list[str]:
        """How host 0 would complete a dotted name."""
        job = self._find()
        reply = self._ask(job, {"type": "names", "text": text}) if job else None
        return (reply and reply["names"]) or []

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            cut(stream)
            stream.close()

    __del__ = close

    def _latest_displays(self, job: JobInfo) -> tuple[dict[str, Any], ...]:
        """They are large, so the hub sends them only when they have changed."""
        if job.workload.takes_cells:
            return ()
        if job.ended:
            document = document_in(read_outcome(self._backend, job)[1])
            return tuple(displays_in(document)[-_MOST_DISPLAYS:]) if document else ()
        attempt, version, displays = self._displays
        reply = self._ask(job, {"type": "displays", "known": version if attempt == job.restarts else -1})
        if reply and "displays" in reply:
            version, displays = reply["displays"]
            self._displays = job.restarts, version, displays
        return tuple(displays)

    def _verdict_without_a_hub(self, job: JobInfo, taken: dict[int, str]) -> Verdict:
        if job.ended:
            return final_verdict(self._backend, job, read_outcome(self._backend, job)[0])
        outcome = read_outcome(self._backend, job, of_any_attempt=True)[0]
        # The cluster is a moment behind a job that has ended, or is starting it again for that.
        if "reason" in outcome and outcome["attempt"] >= job.restarts - (job.status is not JobStatus.RUNNING):
            return judge(Evidence(outcome.get("processes", ()), ending=outcome))
        return judge(Evidence(taken=taken, silent=[0] if job.status is JobStatus.RUNNING else []))

    def _why_waiting(self, job: JobInfo) -> str:
        try:
            return self._backend.why_waiting(job) if job.status in (JobStatus.QUEUED, JobStatus.PENDING) else ""
        except TpuError as error:
            return str(error).partition("\n")[0]

    def _ask(self, job: JobInfo, request: messages.ViewToHub) -> messages.ViewReply | None:
        """None if the hub cannot be reached. It can be while the job is pending, as when one host is lost."""
        with self._turn:
            if self._connected_to != (job.uid, job.restarts) or job.ended:
                self.close()
            if job.ended or job.status is JobStatus.QUEUED:
                return None
            for _ in range(2 if self._stream else 1):  # one that has lain idle may have been cut
                try:
                    hello: messages.ObserverHello = {"type": "hello", "role": "observer"}
                    stream = self._stream or HubRoute(self._backend, job).greet(hello)[0]
                    self._stream, self._connected_to = stream, (job.uid, job.restarts)
                    stream.sendall(wire.encode(request))
                    reply: messages.ViewReply = wire.read_frame(stream.recv_into)[0]
                except BaseException as error:
                    self.close()  # an answer that comes late must not pass for the next one
                    if not isinstance(error, OSError | SecretGone):
                        raise
                else:
                    if "failure" in reply:
                        raise TpuError(f"Host 0 could not answer: {reply['failure']}. The job goes on.")
                    if not job.trial or reply["state"].get("trial") == job.trial:
                        return reply
                    self.close()  # the hosts have gone on to another, or have yet to
        return None


@dataclasses.dataclass(frozen=True)
class Source(Generic[T]):
    """What a live view reads from."""

    read: Callable[[], T]
    close: Callable[[], None]
