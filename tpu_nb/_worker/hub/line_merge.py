"""Turns each host's output into one sequence in which identical text appears once.

A line goes out as soon as every host has printed it, and takes with it whatever each host printed before. Any other
line goes out when it has waited long enough, for all the hosts that have it by then. No host's lines change order.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from tpu_nb._worker.lines import split_lines

PATIENCE = 1.5

Line = tuple[str, str]  # stream, text
Merged = tuple[tuple[int, ...], str, list[str]]  # hosts, stream, lines


class LineMerger:
    def __init__(self, hosts: int) -> None:
        self._everyone = tuple(range(hosts))
        self._queues: list[deque[tuple[Line, float]]] = [deque() for _ in range(hosts)]
        self._holders: dict[Line, dict[int, int]] = {}  # how often each host has this line waiting
        self._ready: list[Merged] = []

    @property
    def waiting(self) -> bool:
        return bool(self._holders)

    def add(self, host: int, stream: str, text: str, now: float) -> None:
        queue = self._queues[host]
        for piece in [text] if stream == "display" else split_lines(text):
            line = (stream, piece)
            queue.append((line, now))
            holders = self._holders.setdefault(line, {})
            holders[host] = holders.get(host, 0) + 1
            if len(holders) == len(self._everyone):
                self._release(line, self._everyone)

    def take(self, now: float) -> list[Merged]:
        """What is ready by `now`, which is infinity for everything."""
        for queue in self._queues if self._holders else ():
            while queue and queue[0][1] + PATIENCE <= now:
                line = queue[0][0]
                self._release(line, sorted(self._holders[line]))
        ready, self._ready = self._ready, []
        return ready

    def give_back(self) -> Iterator[tuple[int, str, str, float]]:
        """All that waits, as arguments for `add`."""
        self._holders.clear()
        for host, queue in enumerate(self._queues):
            for (stream, arrived), entries in itertools.groupby(queue, lambda entry: (entry[0][0], entry[1])):
                texts = [text for (_, text), _ in entries]
                for text in texts if stream == "display" else ["".join(texts)]:
                    yield host, stream, text, arrived
            queue.clear()

    def _release(self, line: Line, hosts: Iterable[int]) -> None:
        queues = self._queues
        for host in hosts:
            while (earlier := queues[host][0][0]) != line:
                self._emit(earlier, sorted(other for other in self._holders[earlier] if queues[other][0][0] == earlier))
        self._emit(line, hosts)

    def _emit(self, line: Line, hosts: Iterable[int]) -> None:
        hosts = tuple(hosts)
        holders = self._holders[line]
        for host in hosts:
            self._queues[host].popleft()
            if holders[host] == 1:
                del holders[host]
            else:
                holders[host] -= 1
        if not holders:
            del self._holders[line]
        stream, text = line
        if self._ready and self._ready[-1][:2] == (hosts, stream) and stream != "display":
            self._ready[-1][2].append(text)
        else:
            self._ready.append((hosts, stream, [text]))
