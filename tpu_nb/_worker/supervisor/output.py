"""What the executor and its children write: all of it to the log, and up to an allowance to the notebook."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import fcntl
import functools
import json
import os
import select
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from tpu_nb._protocol import logformat, messages, wire
from tpu_nb._protocol.contract import PAGER_KEY
from tpu_nb._worker.frameworks.jax.errors import ABORT_WORDS
from tpu_nb._worker.frameworks.jax.gloo import BannerFilter
from tpu_nb._worker.frameworks.signs import without_log_stamps
from tpu_nb._worker.supervisor.bars import NestedBars
from tpu_nb._worker.supervisor.batches import Batches
from tpu_nb._worker.supervisor.log_feed import LogFeed

_PIPE_SIZE = 1 << 20
_GATHER = 0.01  # seconds between reads, so that a flood is handled in few large pieces
_PARTIAL_WAIT = 0.2  # seconds that text waits for its line ending, and at most twice that
_LONGEST_LOG_LINE = 32_000  # Cloud Logging refuses entries over 256 KiB
_TAIL_LINES = 20
_KEPT_LINES = 100  # of a host's log, for when its pod is gone
_HOST_ALLOWANCE = 8 << 20
_DETACHED_ALLOWANCE = 64 << 10
_JOB_ALLOWANCE = 128 << 20
_JOB_LINES = 8_000_000  # a line takes the hub time and memory, however short it is


class Log:
    """This process's standard output, which Kubernetes keeps as the pod's log."""

    def __init__(self, host: int, attempt: int, hosts: int = 1) -> None:
        self.feed = LogFeed(attempt, hosts)
        self._host = host
        self._attempt = attempt
        self._trial = ""
        self._count = 0
        self._lost = 0  # lines, since the last that could be written
        self.on_loss: Callable[[str], None] = lambda text: None
        self.last: defaultdict[int | None, deque[tuple[float, str, str]]]  # by rank: time, stream, text
        self.last = defaultdict(lambda: deque(maxlen=_KEPT_LINES))

    def begin_trial(self, key: str) -> None:
        self._trial = key
        self.last.clear()

    def write(self, stream: str, lines: list[str], error: bool = False, rank: int | None = None) -> None:
        if max(map(len, lines)) > _LONGEST_LOG_LINE:
            step = _LONGEST_LOG_LINE
            lines = [line[start : start + step] for line in lines for start in range(0, len(line) or 1, step)]
        self.last[rank].extend((time.time(), stream, line[:500]) for line in lines[-_KEPT_LINES:])
        if self._lost and self._put("stderr", [f"[{self._lost:,} lines are missing here: they could not be written]"]):
            self._lost = 0
        if self._lost or not self._put(stream, lines, error, rank):
            self._lost += len(lines)

    def _put(self, stream: str, lines: list[str], error: bool = False, rank: int | None = None) -> bool:
        records = logformat.encode_lines(
            lines,
            self._count,
            stream=stream,
            host=self._host,
            attempt=self._attempt,
            time=time.time(),
            error=error,
            trial=self._trial,
            rank=rank,
        )
        rest = memoryview(records)
        try:
            while rest:
                rest = rest[os.write(1, rest) :]
        except OSError as error:  # a full disk must not end the job
            with contextlib.suppress(OSError):  # nor leave half a line
                os.ftruncate(1, os.fstat(1).st_size - (len(records) - len(rest)))
            if not self._lost:
                self.on_loss(
                    f"Lines are missing from the job's log, because they could not be written: {error.strerror}."
                )
            return False
        self._count += len(lines)
        self.feed.add(len(lines), records)
        return True


class RankLog:
    """One executor's lines in its host's log."""

    def __init__(self, whole: Log, rank: int | None) -> None:
        self.whole, self._rank = whole, rank

    def write(self, stream: str, lines: list[str]) -> None:
        self.whole.write(stream, lines, rank=self._rank)

    def write_failure(self, lines: list[str]) -> None:
        """The first line is marked, so that a viewer can find it whatever it says."""
        self.whole.write("stderr", [lines[0][:_LONGEST_LOG_LINE]], True, self._rank)
        if lines[1:]:
            self.write("stderr", lines[1:])

    def last(self) -> list[tuple[float, str, str]]:
        return list(self.whole.last[self._rank])


def data_check(fd: int) -> Callable[[], object]:
    """Tells whether a read would find something, for far less than the read would cost."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return functools.partial(poll.poll, 0)


class _Pipe:
    """Reads one stream of the executor, and passes on its text in whole lines where it can."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._loop = asyncio.get_running_loop()
        self._fd, self.write_end = os.pipe()
        os.set_blocking(self._fd, False)
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        self._has_data = data_check(self._fd)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._banners = BannerFilter()
        self._bars = NestedBars()
        self._partial = ""
        self._partial_timer: asyncio.TimerHandle | None = None
        self._timer = self._loop.call_soon(self._listen)

    def flush(self) -> None:
        if self._has_data():
            self._read()
        if self._bars.is_holding:
            self._add(self._bars.release())
        if self._partial:
            self._release_partial()

    def close(self) -> None:
        self.flush()
        self._bars.calls += 1  # so that no timer looks at the pipe again
        self._timer.cancel()
        self._loop.remove_reader(self._fd)
        os.close(self._fd)

    def _listen(self) -> None:
        self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._fd)
        if self._read():
            self._timer = self._loop.call_later(_GATHER, self._listen)

    def _read(self) -> bool:
        """Returns False once every writer has gone."""
        try:
            data = os.read(self._fd, _PIPE_SIZE)
        except BlockingIOError:
            return True
        self._add(self._bars(self._decode(data)))
        if self._bars.is_holding:
            self._loop.call_later(_PARTIAL_WAIT, self._release_held, self._bars.calls)
        return bool(data)

    def _release_held(self, calls: int) -> None:
        if calls == self._bars.calls and not self._has_data():
            self._add(self._bars.release())

    def _add(self, text: str) -> None:
        lines, ending, self._partial = (self._partial + text).rpartition("\n")
        if ending:
            self._cancel_partial_timer()
            if text := self._banners(lines + ending):
                self._on_text(text)
        if len(self._partial) > _PIPE_SIZE:
            self._release_partial()
        self._wait_for_ending()

    def _wait_for_ending(self) -> None:
        if self._partial and not self._partial_timer:
            self._partial_timer = self._loop.call_later(_PARTIAL_WAIT, self._release_overdue, len(self._partial))

    def _release_overdue(self, length: int) -> None:
        """Newer text waits on. Cut from its ending, a bar's last state would not merge with the other hosts'."""
        timer = self._partial_timer
        if self._has_data():
            self._read()
        if self._partial_timer is timer and self._bars.is_holding:  # what may be its ending
            self._partial_timer = None
            self._wait_for_ending()
        elif self._partial_timer is timer:  # no ending has come
            text, self._partial, self._partial_timer = self._partial[:length], self._partial[length:], None
            self._on_text(text)
            self._wait_for_ending()

    def _release_partial(self) -> None:
        self._cancel_partial_timer()
        if text := self._partial:
            self._partial = ""
            self._on_text(text)

    def _cancel_partial_timer(self) -> None:
        if self._partial_timer:
            self._partial_timer.cancel()
            self._partial_timer = None


class _Allowance:
    """Passes on a cell's output until it is a flood. After that, only the newest line, once a second."""

    def __init__(self, send: Callable[[str], None], size: int, lines: int) -> None:
        self._send = send
        self._whole = self._left = (size, lines)
        self._skipped = 0
        self._newest: deque[str] = deque(maxlen=_TAIL_LINES)
        self._sent_at = 0.0

    def renew(self) -> None:
        self._left = self._whole

    def add(self, text: str) -> None:
        size, count = self._left[0] - len(text), self._left[1] - text.count("\n")
        if min(size, count) >= 0:
            self._left = (size, count)
            self._send(text)
            return
        self._left = (0, 0)
        lines = text.removesuffix("\n").split("\n")
        self._skipped += len(lines)
        self._newest.extend(line.rpartition("\r")[2][:1000] for line in lines[-_TAIL_LINES:])
        if time.monotonic() - self._sent_at > 1:
            self.flush(1)

    def flush(self, count: int = _TAIL_LINES) -> None:
        if self._newest:
            lines = list(self._newest)[-count:]
            if skipped := self._skipped - len(lines):
                lines.insert(0, f"[{skipped:,} lines are only in the log: tpu.job.logs()]")
            self._send("\n".join(lines) + "\n")
            self._newest.clear()
            self._skipped, self._sent_at = 0, time.monotonic()


class Output:
    def __init__(
        self,
        log: RankLog,
        tell_hub: Callable[[messages.Output, bytes], None],
        hosts: int,
        has_notebook: bool,
    ) -> None:
        """With no notebook, the hub gets only enough to write the job up as one."""
        self._log = log
        self._tell_hub = tell_hub
        self._pipes: list[_Pipe] = []
        self._unlogged = {"stdout": "", "stderr": ""}  # lines that have not ended yet
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._abort = ""
        size = min(_HOST_ALLOWANCE if has_notebook else _DETACHED_ALLOWANCE, _JOB_ALLOWANCE // hosts)
        self._batches = {stream: Batches(functools.partial(self._send, stream), hosts) for stream in self._unlogged}
        self._allowances = {
            stream: _Allowance(batches.add, size, _JOB_LINES // hosts) for stream, batches in self._batches.items()
        }

    def open_pipes(self) -> tuple[int, int]:
        """The write ends for a new executor's stdout and stderr."""
        self._tail.clear()
        self._abort = ""
        self._pipes = [_Pipe(lambda text: self._add("stdout", text)), _Pipe(lambda text: self._add("stderr", text))]
        return self._pipes[0].write_end, self._pipes[1].write_end

    def close_pipes(self) -> None:
        self.flush()
        while self._pipes:
            self._pipes.pop().close()

    def begin_cell(self) -> None:
        self._tail.clear()
        for allowance in self._allowances.values():
            allowance.renew()

    def flush(self) -> None:
        for pipe in self._pipes:
            pipe.flush()
        for stream, allowance in self._allowances.items():
            allowance.flush()
            self._batches[stream].flush()
            if self._unlogged[stream]:
                self._write_log(stream, "\n")

    def display(self, display: dict[str, Any]) -> None:
        data = display.get("data", {})
        text = data.get("text/plain", "")
        if text and PAGER_KEY not in display.get("metadata", ()):
            self._log.write("stdout", text.split("\n"))
        plain = display.keys() == {"data"} and data.keys() == {"text/plain"}
        # Plain text merges line by line, like print.
        stream, text = ("result", text + "\n") if plain else ("display", json.dumps(display))
        self._send(stream, text)

    def tail(self) -> list[str]:
        """A native stack trace must not push out the line that says why JAX aborted."""
        lines = [line[:500] for line in self._tail]
        return [self._abort, *lines] if self._abort and self._abort not in lines else lines

    def _send(self, stream: str, text: str) -> None:
        self._tell_hub(*wire.with_text(messages.Output(type="output", stream=stream), text))

    def _add(self, stream: str, text: str) -> None:
        # First, so that the hub need not wait for the log.
        self._allowances[stream].add(without_log_stamps(text) if stream == "stderr" else text)
        self._write_log(stream, text)

    def _write_log(self, stream: str, text: str) -> None:
        text = self._unlogged[stream] + text
        lines = text.split("\n")
        if "\r" in text:  # a progress bar: keep its last state
            lines = [line[line.rfind("\r", 0, -1) + 1 :] for line in lines]
            lines[:-1] = [line.removesuffix("\r") for line in lines[:-1]]
        self._unlogged[stream] = lines.pop() if len(lines[-1]) < _LONGEST_LOG_LINE else ""
        if lines:
            self._log.write(stream, lines)
            self._tail.extend(lines[-_TAIL_LINES:])
            if stream == "stderr" and ABORT_WORDS in text:
                self._abort = next((line[:500] for line in lines if ABORT_WORDS in line), "")
