"""The pods' logs: each line once and in order per host, however often a read is cut."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tpu_nb._backends.base import LogsGone
from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.log_feed import HubFeed
from tpu_nb._backends.kubernetes.many_logs import ManyLogs
from tpu_nb._backends.kubernetes.pod_log import PodLog
from tpu_nb._backends.kubernetes.pods import attempt_of, created, host_of, worker_state
from tpu_nb._manifests.controllers import controller_of
from tpu_nb._model.records import JobInfo, LogLine
from tpu_nb._transport.stream import Stream, Unreachable
from tpu_nb.errors import TpuError

MOST_STREAMS = 16  # with more hosts than this, new lines come through the hub, and the pods are read in turn
_POLL = 1.0


class JobLogs:
    """`look` gives the job as it is now, and the pods of all its attempts that are still there."""

    def __init__(
        self, api: Api, hosts: Sequence[int], look: Callable[[], tuple[JobInfo, list[Item]]], hub: Callable[[], Stream]
    ) -> None:
        self._api, self._hub = api, hub
        self._reuses_pods = False  # for later attempts
        self._hosts = set(hosts)
        self._look = look
        self._logs: dict[str, PodLog] = {}  # by the pod's UID, earlier attempts first
        self._newest: dict[int, PodLog] = {}  # by host
        self._seen_active = False
        self._without_pod: list[LogLine] = []  # marks for hosts whose pod went before it was seen

    def read(self, follow: bool) -> Iterator[list[LogLine]]:
        """Raises `LogsGone`, before any line, if the job has ended and its pods go before they can be read."""
        if follow:
            yield from self._stream() if len(self._hosts) <= MOST_STREAMS else self._follow_many()
        else:
            self._survey()
        for log in self._logs.values():
            log.final = True
        for lines in self._catch_up():
            if not self._seen_active and all(log.gone and not log.reached for log in self._logs.values()):
                raise _gone()
            yield lines
        if self._without_pod:
            yield self._without_pod

    def _survey(self) -> bool:
        """Notes what has become of the pods, and says whether the job has ended."""
        job, pods = self._look()
        pods = [pod for pod in pods if host_of(job, pod) in self._hosts]
        self._seen_active |= not job.ended
        self._reuses_pods = controller_of(job.workload).has_head
        if not (pods or self._seen_active):
            raise _gone()
        for pod in sorted(pods, key=lambda pod: (attempt_of(pod), created(pod))):
            host, state, uid = host_of(job, pod), worker_state(pod), pod["metadata"]["uid"]
            if uid not in self._logs and state.keys() & {"running", "terminated"}:
                if earlier := self._newest.get(host):
                    earlier.final = True
                after_gap = attempt_of(pod) > (earlier.attempt + 1 if earlier else 0)
                self._logs[uid] = self._newest[host] = PodLog(self._api, pod, host, after_gap)
            if uid in self._logs:
                self._logs[uid].final |= job.ended or "terminated" in state
        for uid in self._logs.keys() - {pod["metadata"]["uid"] for pod in pods}:
            self._logs[uid].gone = True
        if job.ended and self._logs:  # with no log at all, the job may never have started
            unseen = self._hosts - self._newest.keys() - {host_of(job, pod) for pod in pods}
            mark, when = "[This host's lines are missing: its pod is gone]", job.finished or datetime.now(UTC)
            self._without_pod = [LogLine(when, host, "stderr", mark) for host in sorted(unseen)]
        return job.ended

    def _current(self) -> list[PodLog]:
        """Each host's earliest log that is still open."""
        return list({log.host: log for log in reversed(self._logs.values()) if not log.closed}.values())

    def _catch_up(self) -> Iterator[list[LogLine]]:
        done: set[PodLog] = set()
        with ThreadPoolExecutor(MOST_STREAMS, "tpu_nb logs") as pool:
            while turn := [log for log in self._current() if log not in done]:
                yield [line for lines in pool.map(PodLog.read_some, turn) for line in lines]
                done |= {log for log in turn if not log.more}

    def _follow_many(self) -> Iterator[list[LogLine]]:
        round_time = _POLL * len(self._hosts) / MOST_STREAMS / 2
        with contextlib.closing(ManyLogs(HubFeed(self._hub, self._hosts), MOST_STREAMS, round_time)) as many:
            while True:
                with contextlib.suppress(Unreachable):
                    if self._survey():
                        break
                deadline = time.monotonic() + _POLL
                while time.monotonic() < deadline:
                    yield many.new_lines(self._current(), self._reuses_pods)
            yield many.rest()

    def _stream(self) -> Iterator[list[LogLine]]:
        arrivals: queue.Queue[list[LogLine] | TpuError] = queue.Queue(4 * MOST_STREAMS)
        readers: dict[PodLog, threading.Thread] = {}

        def follow(log: PodLog) -> None:
            try:
                for batch in log.batches(follow=True):
                    arrivals.put(batch)
            except TpuError as error:
                arrivals.put(error)

        def reading() -> list[PodLog]:
            return [log for log, thread in readers.items() if thread.is_alive()]

        def take(timeout: float) -> list[LogLine]:
            try:
                arrival = arrivals.get(timeout=timeout)
            except queue.Empty:
                for log in readers:
                    if log.stalled and readers[log].is_alive():
                        log.interrupt()
                return []
            if isinstance(arrival, TpuError):
                raise arrival
            return arrival

        try:
            while True:
                with contextlib.suppress(Unreachable):
                    if self._survey():
                        break
                    busy = {log.host for log in reading()}
                    for log in self._current():
                        if log.host not in busy:
                            readers[log] = threading.Thread(target=follow, args=(log,), daemon=True)
                            readers[log].start()
                deadline = time.monotonic() + _POLL
                while (left := deadline - time.monotonic()) > 0:
                    yield take(left)
            while reading() or not arrivals.empty():  # a stream can still hold lines of a pod that is gone
                yield take(0.02)
        finally:
            while logs := reading():
                for log in logs:
                    log.interrupt()
                with contextlib.suppress(TpuError):
                    take(0.02)


def _gone() -> LogsGone:
    return LogsGone("The job's pods are gone. On GKE, job.logs_url() still has their logs.")
