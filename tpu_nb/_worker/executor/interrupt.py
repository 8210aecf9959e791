"""The executor's half of an interrupt; `hub/halt.py` explains the whole.

The main thread pauses at the top of a loop in the user's code, where variables are whole: between a call and the
assignment of its result, a donated array is already gone. If it reaches no such place soon, it pauses where it is.
"""

from __future__ import annotations

import enum
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from tpu_nb._protocol import messages
from tpu_nb._worker.executor import loops
from tpu_nb._worker.executor.errors import Sources
from tpu_nb._worker.frameworks.base import current

_SEEK = 0.25  # seconds to look for the top of a loop
_NUDGE = 0.05
_GENTLE_SIGNAL = signal.SIGURG  # the code's own handler of Ctrl-C must not hear of a hold
_DEAF = 1.0  # seconds without a signal handled, as in os.system, before child processes are interrupted too


class _Mode(enum.Enum):
    RUNNING = enum.auto()
    SEEKING = enum.auto()
    PAUSED = enum.auto()
    RAISING = enum.auto()
    STOPPED = enum.auto()


def _trace_no_new_frame(frame: FrameType, event: str, argument: object) -> None:
    return None


class Interrupter:
    """A context for the code of each cell. Outside it, signals do nothing."""

    def __init__(self, sources: Sources, tell_paused: Callable[[messages.Paused], None]) -> None:
        self._sources = sources
        self._tell_paused = tell_paused
        self._mode = _Mode.RUNNING
        self._inside = False
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._offsets: dict[FrameType, int] = {}  # the traced frames, and where each last was
        self._seeking_since: float | None = None
        self._heard = 0.0
        self._steps = 0
        self._laps_left = 0
        self._holding = False  # the cell is to go on afterwards
        self._resumed = False
        self._goal: str | None = None  # the only loop whose top counts
        self._lapped = False  # since the last step
        self._has_ctrl_c = False  # a cell may have set a handler of its own
        signal.signal(_GENTLE_SIGNAL, self._on_gentle_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        self._cell = self._expected = 0  # so that a thread left over from an earlier cell knows it

    @property
    def stopped(self) -> bool:
        return self._mode is _Mode.STOPPED

    def __enter__(self) -> None:
        self._inside = True

    def __exit__(self, *exception: object) -> None:
        self._inside = False
        self._cell += 1
        self._stop_tracing()

    def send_whole(self, send: Callable[[bytes], None], frame: bytes) -> None:
        """Holds an interrupt back, since half a frame on the wire would garble all that follow."""
        if not self._inside or threading.current_thread() is not threading.main_thread():
            send(frame)
            return
        self._inside = False
        try:
            send(frame)
        finally:
            self._inside = True

    def expect_cell(self) -> None:
        self._mode = _Mode.RUNNING
        self._expected = self._cell

    def order(self, order: str, laps: int, goal: str | None) -> None:
        """From the side thread: "halt" or "hold", then any number of "step", then "raise" or "resume"."""
        self._goal = goal
        if order in ("halt", "hold"):
            self._holding = order == "hold"
            if self._mode in (_Mode.RUNNING, _Mode.STOPPED) or self._resumed:
                self._resumed = self._has_ctrl_c = False
                self._orders = queue.SimpleQueue()
                self._steps = self._laps_left = 0
                self._seeking_since, self._heard = None, time.monotonic()
                self._mode = _Mode.SEEKING
                threading.Thread(target=self._nudge, args=(self._expected,), daemon=True).start()
            return
        self._laps_left = laps
        self._holding = self._holding and order != "raise"
        if order == "resume" and self._mode is not _Mode.STOPPED:
            self._resumed, self._mode = True, _Mode.RUNNING
        self._orders.put(order)
        if order == "raise" and self._mode is _Mode.SEEKING:
            self._mode = _Mode.RAISING

    def _nudge(self, cell: int) -> None:
        children_told = False
        while cell == self._cell and self._mode in (_Mode.SEEKING, _Mode.PAUSED, _Mode.RAISING):
            if self._mode is not _Mode.PAUSED:
                signal.pthread_kill(
                    threading.main_thread().ident or 0, signal.SIGINT if self._has_ctrl_c else _GENTLE_SIGNAL
                )
                if time.monotonic() - self._heard > _DEAF and not (children_told or self._holding):
                    children_told = True
                    os.killpg(0, signal.SIGINT)
            time.sleep(_NUDGE)

    def _on_gentle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._on_signal(number, frame)
        elif self._mode in (_Mode.SEEKING, _Mode.RAISING):
            signal.signal(signal.SIGINT, self._on_signal)
            self._has_ctrl_c, self._heard = True, time.monotonic()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._heard = time.monotonic()
        if not self._inside:
            return
        if self._mode is _Mode.RAISING:
            self._raise()
        elif self._mode is _Mode.SEEKING and self._seeking_since is None:
            self._seeking_since = self._heard
            self._trace_users_frames(frame)
        elif self._mode is _Mode.SEEKING and self._seeking_since and self._heard - self._seeking_since > _SEEK:
            self._pause(frame, None)

    def _trace_users_frames(self, innermost: FrameType | None) -> None:
        for frame, _ in traceback.walk_stack(innermost):
            if self._sources.is_users(frame):
                self._offsets.setdefault(frame, frame.f_lasti)
                frame.f_trace = self._on_line
        sys.settrace(_trace_no_new_frame)  # which turns tracing on

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._mode is _Mode.RUNNING:  # resumed before it had paused
            self._stop_tracing()
        elif event == "line" and self._mode is _Mode.SEEKING and frame in self._offsets:
            jumped_back = frame.f_lasti <= self._offsets[frame]
            self._offsets[frame] = frame.f_lasti
            if jumped_back:
                self._lapped = True
                self._laps_left -= 1
                if self._laps_left <= 0:
                    loop = loops.loop_begun(frame)
                    if self._goal in (None, loop and loops.name_of(loop, frame)):
                        self._pause(frame, loop)
        return self._on_line

    def _pause(self, frame: FrameType | None, at_top_of: loops.Loop | None) -> None:
        orders, self._mode = self._orders, _Mode.PAUSED
        report = self._describe(frame, at_top_of)
        threading.Thread(target=self._tell_when_settled, args=(report, orders, self._steps), daemon=True).start()
        if (order := orders.get()) == "raise":
            self._raise()
        if order == "resume":
            self._stop_tracing()
            self._mode = _Mode.RUNNING if self._resumed else _Mode.SEEKING
            return
        self._steps += 1
        self._lapped = False
        if not at_top_of:  # it may have entered more functions since
            self._trace_users_frames(frame)
        self._seeking_since = self._heard = time.monotonic()
        self._mode = _Mode.SEEKING

    def _describe(self, innermost: FrameType | None, at_top_of: loops.Loop | None) -> messages.Paused:
        frames = [frame for frame, _ in traceback.walk_stack(innermost) if self._sources.is_users(frame)]
        outer = loops.outside_generators(frames[::-1])
        around = [(loop, frame) for frame in outer for loop in loops.loops_around(frame)]
        at_top_of = at_top_of if len(outer) == len(frames) else None
        while at_top_of and around[-1][0] is not at_top_of:  # a loop that begins on the first line of its body
            around.pop()
        return {
            "type": "paused",
            "lapped": self._lapped,
            "place": self._sources.first_place((it, at_top_of.lineno if at_top_of else it.f_lineno) for it in frames),
            "loops": [loops.name_of(*it) for it in around],
            "at_top": at_top_of is not None,
            "in_generator": len(outer) < len(frames),
            "counters": {name: value for it in reversed(around) for name, value in loops.counters(*it).items()},
        }

    def _tell_when_settled(self, report: messages.Paused, orders: object, steps: int) -> None:
        current().passes_within(None)
        current().passes_within(None)  # the first may have shared a wait that began before the last launch
        if self._mode is _Mode.PAUSED and orders is self._orders and steps == self._steps:
            self._tell_paused(report)

    def _raise(self) -> None:
        self._mode = _Mode.STOPPED
        self._stop_tracing()
        raise KeyboardInterrupt

    def _stop_tracing(self) -> None:
        if sys.gettrace() is _trace_no_new_frame:
            sys.settrace(None)
        self._seeking_since = None
        self._offsets.clear()
