"""One pod's log: each line once and in order, however often a read is cut."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from typing import Any

from tpu_nb._backends.kubernetes.api import Api, Item
from tpu_nb._backends.kubernetes.failures import Forbidden, NotFound, Unauthorized
from tpu_nb._backends.kubernetes.pods import attempt_of, created
from tpu_nb._manifests import keys
from tpu_nb._model.records import LogLine, logged_line
from tpu_nb._protocol import messages, wire
from tpu_nb._protocol.logformat import decode_line
from tpu_nb.errors import TpuError

_BATCH = 5_000  # lines from one pod, before the others get their turn
_PATIENCE = 3.0  # for a last read that fails, or a stream that should have ended
_RECORD_END = re.compile(r'"tpu_nb":\d+,"n":\d+}$')  # a rotation can cut off the start of a long record


def in_sequence(record: Item, expected: int, host: int, cause: str) -> list[LogLine]:
    """A record's line, after a mark if its number is higher than expected."""
    line = logged_line(record, host)
    if not (missed := int(record["n"]) - expected):
        return [line]
    count = "1 line is" if missed == 1 else f"{missed:,} lines are"
    return [LogLine(line.time, host, "stderr", f"[{count} missing: {cause}]"), line]


class PodLog:
    """One pod's log, and how far it has been read."""

    def __init__(self, api: Api, pod: Item, host: int, after_gap: bool) -> None:
        self.host = host
        self.attempt = attempt_of(pod)
        self.final = False  # what it has now is all that is wanted
        self.gone = False
        self.closed = False  # there is nothing more to give
        self.more = False  # the last `read_some` stopped short
        self.reached = False
        self._api = api
        self._path = f"{api.path('pods')}/{pod['metadata']['name']}/log"
        self._created = created(pod)
        self._after_gap = after_gap
        self._time = datetime.min.replace(tzinfo=UTC)  # when the node received the last line
        self._next = 0  # the number of the next record
        self._counting = 0  # a RayJob's pod serves several attempts, and each counts from 0
        self._drained = False  # the kubelet ended the stream itself, as it does when the container exits
        self._failing_since = self._silent_since = math.inf
        self._heard_of = (0, 0)  # from the hub: an attempt, and how many records it has
        self._response: Any = None

    def batches(self, follow: bool) -> Generator[list[LogLine], None, None]:
        """One request's worth of new lines."""
        if self._after_gap:
            self._after_gap = False
            yield [self._mark("Lines from before a restart are missing: their pod is gone")]
        final, began, cause = self.final, time.monotonic(), "the pod is gone"
        try:
            if not self.gone:
                with contextlib.closing(self._request(follow and not final)) as batches:
                    for lines in batches:
                        yield lines
                        began = time.monotonic()  # a long read that is cut has not been failing all along
                self._drained, self.closed = follow, final
                return
        except (Forbidden, Unauthorized):
            raise
        except NotFound:
            self.gone = True
        except TpuError as error:
            if not final:
                return
            self._failing_since = min(self._failing_since, began)
            if time.monotonic() - self._failing_since < _PATIENCE:
                time.sleep(_PATIENCE / 10)
                return
            cause = f"the log cannot be read. {str(error).splitlines()[0]}"
        self.closed = True
        if not self._drained:
            yield [self._mark(f"Lines may be missing from here on: {cause}")]

    def read_some(self) -> list[LogLine]:
        lines: list[LogLine] = []
        with contextlib.closing(self.batches(follow=False)) as batches:
            for batch in batches:
                lines += batch
                if len(lines) >= _BATCH:
                    break
        self.more = not self.closed and (self.final or len(lines) >= _BATCH)
        return lines

    def take(self, head: messages.Records, records: wire.Buffer) -> list[LogLine]:
        """Records that came through the hub. If earlier ones are missing, it is left `behind`."""
        self._heard_of = max(self._heard_of, (head["attempt"], head["count"]))
        if self._after_gap or head["first"] > (self._next if head["attempt"] == self._counting else 0):
            return []
        found = filter(None, map(decode_line, bytes(records).splitlines()))
        lines = [line for record in found for line in self._if_new(record)]
        if lines:  # the node has the same clock
            self._time, self.reached, self._drained = max(self._time, lines[-1].time), True, False
        return lines

    @property
    def is_behind(self) -> bool:
        lacks_records = self._heard_of[1] > 0 and self._heard_of > (self._counting, self._next)
        return self.more or self.final or self.gone or lacks_records

    @property
    def stalled(self) -> bool:
        """A stream from a lost node stays open long after its pod has been replaced."""
        return (self.final or self.gone) and time.monotonic() - self._silent_since > _PATIENCE

    def interrupt(self) -> None:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):  # it has ended by itself
            self._response.shutdown()

    def _request(self, follow: bool) -> Generator[list[LogLine], None, None]:
        resumed = self._time
        query = {"container": keys.CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if resumed.year > 1:
            query["sinceTime"] = f"{resumed:%Y-%m-%dT%H:%M:%SZ}"  # in whole seconds, so some lines come again
        partial = b""
        with self._api.stream("GET", self._path, None, query, timeout=300 if follow else 30) as self._response:
            self._silent_since = time.monotonic()
            for chunk in self._response.stream(1 << 16):
                *whole, partial = (partial + chunk).split(b"\n")
                if lines := [line for raw in whole for line in self._parse(raw.decode(errors="replace"), resumed)]:
                    self.reached, self._drained = True, False
                    self._failing_since = self._silent_since = math.inf  # a slow consumer is not silence
                    yield lines
                self._silent_since = time.monotonic()
        if partial[:1].isalpha():  # in place of a timestamp: the kubelet reports a failure with status 200
            raise TpuError(partial.decode(errors="replace"))
        self.reached = True

    def _parse(self, raw: str, resumed: datetime) -> Iterator[LogLine]:
        stamp, _, text = raw.partition(" ")
        try:
            self._time = max(self._time, received := datetime.fromisoformat(stamp).astimezone(UTC))
        except ValueError:  # the rest of a long line that began before `sinceTime`
            return
        record = decode_line(text)
        if record is None:
            if received > resumed and not _RECORD_END.search(text[-60:]):
                yield LogLine(received, self.host, "stderr", text)
        else:
            yield from self._if_new(record)

    def _if_new(self, record: Item) -> Iterator[LogLine]:
        if "message" in record and (record["attempt"], record["n"]) >= (self._counting, self._next):
            if record["attempt"] > self._counting:
                self._counting, self._next = record["attempt"], 0
            yield from in_sequence(record, self._next, self.host, "the node rotated its log")
            self._next = record["n"] + 1

    def _mark(self, words: str) -> LogLine:
        return LogLine(max(self._time, self._created), self.host, "stderr", f"[{words}]")
