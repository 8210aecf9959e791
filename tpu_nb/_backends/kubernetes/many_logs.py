"""Following more logs than can each have a connection. New lines come through the hub, and the rest from the pods."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tpu_nb._backends.kubernetes.log_feed import Arrival, HubFeed
from tpu_nb._backends.kubernetes.pod_log import PodLog
from tpu_nb._model.records import LogLine

_MOST_HELD = 16  # of a host's arrivals, while its pod is read
_HUB_PATIENCE = 3.0  # before the pods of hosts that it has not told of are read
_PAUSE = 0.25


class ManyLogs:
    def __init__(self, feed: HubFeed, readers: int, round_time: float) -> None:
        """With no hub, each pod is read once in `round_time`."""
        self._feed, self._readers, self._round_time = feed, readers, round_time
        self._pool = ThreadPoolExecutor(readers, "tpu_nb logs")
        self._held: defaultdict[int, deque[Arrival]] = defaultdict(lambda: deque(maxlen=_MOST_HELD))
        self._has_news: dict[int, bool] = {}  # by host; its first arrival has only old lines
        self._reading: dict[PodLog, Future[list[LogLine]]] = {}
        self._read_at: dict[PodLog, float] = {}
        self._began = time.monotonic()

    def new_lines(self, logs: list[PodLog], reuses_pods: bool) -> list[LogLine]:
        """Of each host's current log. It waits only a moment."""
        time.sleep(_PAUSE / 10)  # so that arrivals are taken many at a time
        for arrival in self._feed.take(0 if self._reading else _PAUSE):
            self._held[host := arrival[0]["host"]].append(arrival)
            self._has_news[host] = host in self._has_news
        now, lines = time.monotonic(), []
        for log in [log for log, future in self._reading.items() if future.done()]:
            lines += self._reading.pop(log).result()
            self._read_at[log] = now
        free = [log for log in logs if log not in self._reading and not log.closed]
        for log in free:
            lines += self._take(log, reuses_pods)
        # A host that has just printed goes before those that only have a long past.
        due = [log for log in free if self._is_due(log, now)]
        due.sort(key=lambda log: (not self._has_news.get(log.host), self._read_at.get(log, 0)))
        for log in due[: 2 * self._readers - len(self._reading)]:
            self._reading[log] = self._pool.submit(log.read_some)
        return lines

    def rest(self) -> list[LogLine]:
        """Of the reads that are under way."""
        return [line for future in self._reading.values() for line in future.result()]

    def close(self) -> None:
        self._feed.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _take(self, log: PodLog, reuses_pods: bool) -> Iterator[LogLine]:
        """Arrivals of a later attempt wait for its pod."""
        arrivals = self._held[log.host]
        while arrivals and (reuses_pods or arrivals[0][0]["attempt"] <= log.attempt):
            head, records = arrivals.popleft()
            if reuses_pods or head["attempt"] == log.attempt:
                yield from log.take(head, records)

    def _is_due(self, log: PodLog, now: float) -> bool:
        unread_for = now - self._read_at.get(log, -math.inf)
        if log.is_behind:
            return log.more or unread_for > _PAUSE
        is_heard = self._feed.is_live and log.host in self._has_news
        return not is_heard and now - self._began > _HUB_PATIENCE and unread_for > self._round_time
