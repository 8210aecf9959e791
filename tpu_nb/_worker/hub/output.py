"""Gathers the hosts' output, and passes it on merged, as events."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Callable

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._worker.hub.merge import Merger

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.5
_INTERVAL_A_HOST = 0.0002  # a merge looks at every host
_EVENT_SIZE = 1 << 19


class MergedOutput:
    def __init__(
        self, hosts: int, running_cell: Callable[[], str | None], emit: Callable[[messages.OutputEvent, bytes], None]
    ) -> None:
        # The order between the two streams differs from host to host, so each is merged by itself.
        self._stdout, self._stderr = Merger(hosts), Merger(hosts)
        self._interval = min(max(_SHORTEST_INTERVAL, hosts * _INTERVAL_A_HOST), _LONGEST_INTERVAL)
        self._running_cell = running_cell
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None  # set while output waits

    def add(self, host: int, stream: str, text: str) -> None:
        (self._stderr if stream == "stderr" else self._stdout).add(host, stream, text, time.monotonic())
        self._timer = self._timer or self._loop.call_later(self._interval, self._send_what_is_due)

    def flush(self, cell: str | None) -> None:
        """Sends all that waits, as this cell's."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._send(cell, math.inf)

    def _send_what_is_due(self) -> None:
        self._send(self._running_cell(), time.monotonic())
        waiting = self._stdout.waiting or self._stderr.waiting
        self._timer = self._loop.call_later(self._interval, self._send_what_is_due) if waiting else None

    def _send(self, cell: str | None, now: float) -> None:
        items: list[tuple[facts.Ranges, str, int]] = []
        texts: list[str] = []

        def send() -> None:
            event: messages.OutputEvent = {"type": "output", "id": cell, "items": items[:]}
            self._emit(*wire.with_text(event, "".join(texts)))
            del items[:], texts[:]

        size, to_ranges = 0, functools.cache(wire.to_ranges)
        for hosts, stream, text in self._stdout.take(now) + self._stderr.take(now):
            ranges = to_ranges(hosts)
            step = len(text) if stream == "display" else _EVENT_SIZE
            for start in range(0, len(text), step):
                texts.append(text[start : start + step])
                items.append((ranges, stream, len(texts[-1])))
                size += len(texts[-1]) + 32
                if size >= _EVENT_SIZE:
                    send()
                    size = 0
        if items:
            send()
