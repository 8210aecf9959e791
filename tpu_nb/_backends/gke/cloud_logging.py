"""A job's lines from Cloud Logging, for when its pods are gone."""

from __future__ import annotations

import json
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from tpu_nb._backends.base import LogsGone
from tpu_nb._backends.google import Google, GoogleError, Json
from tpu_nb._backends.kubernetes.pod_log import in_sequence
from tpu_nb._manifests import keys
from tpu_nb._manifests.controllers import controller_of
from tpu_nb._manifests.log_filter import host_of_pod, log_filter, pod_label
from tpu_nb._model.records import JobInfo, LogLine, LogScope
from tpu_nb._transport.stream import Unreachable

CALLS_A_MINUTE = 50  # of the 60 that a whole project has
_PAGE = 1_000  # the most that Google allows
_QUOTA_PAUSES = (10, 20, 35, 60)
_REORDERING = timedelta(seconds=2)  # entries of the same time come in any order
_DELAY = timedelta(minutes=1)  # how long a line may take to arrive

_calls: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=CALLS_A_MINUTE))  # by project
_calls_lock = threading.Lock()


def read_logs(google: Google, job: JobInfo, scope: LogScope, hosts: Sequence[int]) -> Iterator[list[LogLine]]:
    """Batches of lines from all attempts, each line once and in order per host.

    Raises:
        LogsGone: While iterating, if Cloud Logging has nothing of the job or may not be read.
    """
    wanted = set(hosts)
    slices = {host // job.shape.hosts for host in wanted}
    terms = (
        log_filter(job, scope, _only(wanted), _only(slices)),
        f'resource.labels.container_name="{keys.CONTAINER}"',
        # The worker's bookkeeping has no line number, and would only use up pages.
        "(jsonPayload.n>=0 OR NOT jsonPayload.tpu_nb:*)",
    )
    pods: dict[str, _Pod] = {}
    newest: dict[int, _Pod] = {}  # by host
    for entries in _of_one_run(job, _pages(google, "\n".join(terms), _PAGE)):
        lines: list[LogLine] = []
        for host, entry in entries:
            if host not in wanted:
                continue
            name = entry["resource"]["labels"]["pod_name"]
            if controller_of(job.workload).reuses_pods:  # which count from 0 in each attempt
                name += f"/{entry.get('jsonPayload', {}).get('attempt')}"
            if name not in pods:
                if host in newest:
                    lines += newest[host].release(None)
                pods[name] = newest[host] = _Pod(host)
            lines += pods[name].add(entry)
        if entries:
            settled = datetime.fromisoformat(entries[-1][1]["timestamp"]) - _REORDERING
            yield lines + [line for pod in pods.values() for line in pod.release(settled)]
    yield [line for pod in pods.values() for line in pod.release(None)]
    if not pods and not any(_pages(google, log_filter(job, scope), 1)):  # else these hosts just printed nothing
        raise LogsGone(
            f"The pods of job {job.name!r} are gone, and Cloud Logging has nothing of them. Lines take up to a minute "
            "to arrive, and last 30 days by default. If the cluster does not send them, its admin runs: gcloud "
            f"container clusters update {scope.cluster} --location={scope.location} --project={google.project} "
            "--logging=SYSTEM,WORKLOAD"
        )
    if job.finished and (now := datetime.now(UTC)) - job.finished < _DELAY:
        mark = "[Lines may be missing from here on: they take up to a minute to reach Cloud Logging]"
        yield [LogLine(now, host, "stderr", mark) for host in hosts]


def _only(numbers: set[int]) -> int | None:
    return min(numbers) if len(numbers) == 1 else None


class _Pod:
    """Puts one pod's entries in the order of their numbers. The agent may send one twice, or drop it."""

    def __init__(self, host: int) -> None:
        self._host = host
        self._next = 0
        self._held: dict[int, tuple[datetime, Json]] = {}

    def add(self, entry: Json) -> list[LogLine]:
        received, record = datetime.fromisoformat(entry["timestamp"]), entry.get("jsonPayload", {})
        if "tpu_nb" not in record:  # such as Python failing to start
            text = json.dumps(record, ensure_ascii=False) if record else entry.get("textPayload", "")
            return [LogLine(received, self._host, "stderr", text.removesuffix("\n"))]
        if record["n"] >= self._next:
            self._held[int(record["n"])] = received, {"message": ""} | record
        lines = []
        while self._next in self._held:
            lines += self._give(self._next)
        return lines

    def release(self, settled: datetime | None) -> Iterator[LogLine]:
        """Stops waiting for the lines before those that were received by then."""
        for number in sorted(self._held):
            if settled and number > self._next and self._held[number][0] > settled:
                return
            yield from self._give(number)

    def _give(self, number: int) -> list[LogLine]:
        expected, self._next = self._next, number + 1
        return in_sequence(self._held.pop(number)[1], expected, self._host, "not in Cloud Logging")


def _of_one_run(job: JobInfo, pages: Iterator[list[Json]]) -> Iterator[list[tuple[int, Json]]]:
    """Entries with their hosts. Where pods lack the JobSet's UID, a second pod in one place begins a later job."""
    names: dict[tuple[int, str | None], str] = {}
    one_pod_each = controller_of(job.workload).indexes_names
    for page in pages:
        entries: list[tuple[int, Json]] = []
        for entry in page:
            name, labels = entry["resource"]["labels"]["pod_name"], entry.get("labels", {})
            if (host := host_of_pod(job, name, labels)) is None:
                continue
            first = names.setdefault((host, labels.get(pod_label(keys.ATTEMPT))), name)
            if first != name and one_pod_each and pod_label(keys.JOBSET_UID) not in labels:
                yield entries
                return
            entries.append((host, entry))
        yield entries


def _pages(google: Google, query: str, size: int) -> Iterator[list[Json]]:
    body = {"resourceNames": [f"projects/{google.project}"], "filter": query, "orderBy": "timestamp asc"}
    while True:
        page = _list(google, body | {"pageSize": size})
        yield page.get("entries", [])
        if not page.get("nextPageToken"):  # an empty page only means that the search took long
            return
        body["pageToken"] = page["nextPageToken"]


def _list(google: Google, body: Json) -> Json:
    pauses = list(_QUOTA_PAUSES)
    while True:
        _await_turn(google.project)
        try:
            return google.call("POST", "logging", "entries:list", body)
        except Unreachable as error:
            if not pauses or "(429)" not in str(error):
                raise
            _pause(pauses.pop(0))  # others in the project have used the quota
        except GoogleError as error:
            if error.status != 403:
                raise
            raise LogsGone(f"The job's pods are gone, and Cloud Logging cannot be read. {error}") from None


def _await_turn(project: str) -> None:
    with _calls_lock:
        calls, now = _calls[project], time.monotonic()
        turn = max(now, calls[0] + 60) if len(calls) == calls.maxlen else now
        calls.append(turn)
    _pause(turn - now)


def _pause(seconds: float) -> None:
    # From a view's thread, the words would land under another cell.
    if seconds >= 5 and threading.current_thread() is threading.main_thread():
        print(f"Waiting {seconds:.0f} s: Cloud Logging allows a project 60 reads a minute.", file=sys.stderr)
    time.sleep(seconds)
