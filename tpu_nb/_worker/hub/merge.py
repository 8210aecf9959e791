"""Merging output in whole blocks, for as long as that gives the same as merging it line by line.

It does while all hosts print the same, and while no two print the same line. Floods are mostly one or the other.
In between, many hosts that print only a few different texts are merged as cohorts.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass

from tpu_nb._worker.hub import cohorts
from tpu_nb._worker.hub.cohorts import Merged
from tpu_nb._worker.hub.line_merge import PATIENCE, LineMerger

_MOST_SEEN = 1 << 20  # lines
_FLOOD = 4_000  # lines unlike host 0's, which is twice what a notebook shows
_SAMPLE = 100  # lines
_MANY = 16  # hosts
_AGREED = 8  # lines in a row from many hosts


@dataclass(slots=True)
class _Block:
    number: int
    host: int
    stream: str
    text: str
    arrived: float
    compared: bool = False


class Merger:
    def __init__(self, hosts: int) -> None:
        self._everyone = tuple(range(hosts))
        self._lines = LineMerger(hosts)
        self._blocks: dict[int, deque[_Block]] = {}  # of the hosts that have any
        self._numbers = itertools.count()
        self._printer: dict[str, int] = {}  # of each line that has been compared
        self._unlike = 0  # how many of those are not host 0's

    @property
    def waiting(self) -> bool:
        return bool(self._blocks) or self._lines.waiting

    def add(self, host: int, stream: str, text: str, now: float) -> None:
        if text:
            self._blocks.setdefault(host, deque()).append(_Block(next(self._numbers), host, stream, text, now))

    def take(self, now: float) -> list[Merged]:
        """What is ready by `now`, which is infinity for everything."""
        ready: list[Merged] = []
        if self._blocks and not self._lines.waiting:
            while self._all_have_printed and not self._printer and (common := self._take_common()):
                ready.append(common)
            overdue = any(blocks[0].arrived + PATIENCE <= now for blocks in self._blocks.values())
            if not (overdue or self._all_have_printed):
                return ready
            if len(self._blocks) > _MANY and (merged := self._take_by_cohort(now)) is not None:
                return ready + merged
            if len(self._everyone) > 1 and self._all_different():
                return ready + self._take_overdue(now)
        for block in sorted(itertools.chain(*self._blocks.values()), key=lambda block: block.number):
            self._lines.add(block.host, block.stream, block.text, block.arrived)
        self._blocks.clear()
        self._forget_compared()
        by_line = self._lines.take(now)
        if len(self._everyone) > _MANY and any(len(it[0]) > _MANY and len(it[2]) >= _AGREED for it in by_line[-2:]):
            for waiting in self._lines.give_back():  # they print the same again, so blocks are worth another try
                self.add(*waiting)
        return ready + [(hosts, stream, "".join(lines)) for hosts, stream, lines in by_line]

    @property
    def _all_have_printed(self) -> bool:
        return len(self._blocks) == len(self._everyone)

    def _take_common(self) -> Merged | None:
        """The text of the host that is furthest behind, if all the others begin with it."""
        if (stream := self._blocks[0][0].stream) == "display":
            return None
        texts = [
            "".join(block.text for block in itertools.takewhile(lambda block: block.stream == stream, blocks))
            for blocks in self._blocks.values()
        ]
        shortest = min(texts, key=len)
        if not shortest.endswith("\n") or not all(text.startswith(shortest) for text in texts):
            return None
        self._remove(self._everyone, len(shortest))
        return self._everyone, stream, shortest

    def _take_by_cohort(self, now: float) -> list[Merged] | None:
        runs = {host: _runs(blocks, now) for host, blocks in self._blocks.items()}
        if not (merged := cohorts.merge(runs, len(self._everyone))):
            return None
        for hosts, count in merged[1].items():
            self._remove(hosts, count)
        if not self._blocks:
            self._forget_compared()
        return merged[0]

    def _remove(self, hosts: tuple[int, ...], characters: int) -> None:
        for host in hosts:
            blocks, left = self._blocks[host], characters
            while blocks and len(blocks[0].text) <= left:
                left -= len(blocks.popleft().text)
            if not blocks:
                del self._blocks[host]
            elif left:
                blocks[0].text = blocks[0].text[left:]

    def _all_different(self) -> bool:
        for block in itertools.chain(*self._blocks.values()):
            if not block.compared:
                if block.stream == "display" or "\r" in block.text or len(self._printer) > _MOST_SEEN:
                    return False
                lines = self._to_compare(block)
                if set(map(self._printer.setdefault, lines, itertools.repeat(block.host))) != {block.host}:
                    return False
                self._unlike += len(lines) if block.host else 0
                block.compared = True
        return True

    def _to_compare(self, block: _Block) -> list[str]:
        """In a flood, all of host 0's lines and the others' last are enough to tell when the hosts come to agree."""
        text = block.text.removesuffix("\n")
        if block.host and self._unlike > _FLOOD:
            return text.rsplit("\n", _SAMPLE)[-_SAMPLE:]
        return text.split("\n")

    def _take_overdue(self, now: float) -> list[Merged]:
        ready: list[Merged] = []
        for host, blocks in sorted(self._blocks.items()):
            while blocks and blocks[0].arrived + PATIENCE <= now:
                block = blocks.popleft()
                ready.append(((host,), block.stream, block.text))
            if not blocks:
                del self._blocks[host]
        if not self._blocks:
            self._forget_compared()
        return ready

    def _forget_compared(self) -> None:
        self._printer.clear()
        self._unlike = 0


def _runs(blocks: deque[_Block], now: float) -> list[cohorts.Run]:
    runs: list[cohorts.Run] = []
    for block in blocks:
        goes_on = runs and runs[-1][0] == block.stream != "display"
        _, text, overdue = runs.pop() if goes_on else ("", "", 0)
        text += block.text
        runs.append((block.stream, text, len(text) if block.arrived + PATIENCE <= now else overdue))
    return runs
