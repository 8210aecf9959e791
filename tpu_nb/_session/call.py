"""A blocking call: it says what it waits for, and gives up at its deadline."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

from tpu_nb._backends.base import Progress
from tpu_nb._views.live.board import tick
from tpu_nb._views.outlet import outlet
from tpu_nb._views.status import StatusLine
from tpu_nb.errors import WaitTimeout

logger = logging.getLogger(__name__)

POLL = 0.25
_QUIET = 1.5  # a short wait needs no words


def with_progress(work: Callable[[Progress], str]) -> None:
    """Shows what the work waits for while it runs, and then what it returns."""
    with Call() as call:
        summary = work(lambda reason: call.waiting(reason, at_once=True))
    print(summary)


def notice(text: str) -> None:
    outlet().write("stderr", f"{text}\n")


class Interrupt(KeyboardInterrupt):
    """Our frames would only hide what it says."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


Interrupt.__name__ = "KeyboardInterrupt"


class Call:
    def __init__(self, timeout: float | None = None, ctrl_c: threading.Event | None = None) -> None:
        """`ctrl_c` stands for that key in a background thread, which no signal reaches."""
        self.timeout = timeout
        self.ctrl_c = ctrl_c
        self.status = StatusLine()
        self._started = time.monotonic()
        self._reason = ""

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.status.close()
        if kind is KeyboardInterrupt and self._reason and not self.ctrl_c:
            raise Interrupt(f"Stopped waiting. The last word was: {self._reason.rstrip('.')}.") from None

    @property
    def remaining(self) -> float:
        return math.inf if self.timeout is None else self._started + self.timeout - time.monotonic()

    def waiting(
        self, reason: str, *, at_once: bool = False, overtime: float = 0, then: str = "That goes on; try again later."
    ) -> None:
        """`then` says how things stand if the call gives up here."""
        tick()
        self.heed_ctrl_c()
        if reason != self._reason:
            self._reason = reason
            logger.debug("Waiting, %.1f s into the call: %s", time.monotonic() - self._started, reason)
        if self.remaining + overtime <= 0:
            raise WaitTimeout(f"Gave up after {self.timeout:g} s. {reason.rstrip('.')}. {then}")
        if at_once or time.monotonic() - self._started > _QUIET:
            self.status.show(reason)

    def forget_reason(self) -> None:
        """That wait is over, so a later Ctrl-C must not seem to have cut it short."""
        self._reason = ""

    def heed_ctrl_c(self) -> None:
        if self.ctrl_c and self.ctrl_c.is_set():
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def turn(self, lock: threading.RLock, reason: str, needed: Callable[[], bool] = lambda: True) -> Iterator[bool]:
        """Holds a lock that other threads may have for hours. It gives False if that is no longer `needed`."""
        held = lock.acquire(blocking=False)
        try:
            while not held and needed():
                self.waiting(reason)
                if held := lock.acquire(timeout=min(POLL, max(self.remaining, 0))):
                    self.status.close()
            yield held
        finally:
            if held:
                lock.release()
