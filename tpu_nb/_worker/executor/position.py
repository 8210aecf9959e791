"""Where this Python's main thread is, and what it waits for."""

from __future__ import annotations

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable

from tpu_nb._protocol import facts, messages
from tpu_nb._worker.frameworks.base import current

_SAMPLES = 7
_BETWEEN_SAMPLES = 0.04
_FENCE_PATIENCE = 0.4


class Lookout:
    def __init__(self, place: Callable[[], facts.Place | None]) -> None:
        self._place = place
        self.thread_error = ""  # the main thread may be waiting for what that thread was to bring
        show = threading.excepthook

        def note_and_show(failure: threading.ExceptHookArgs) -> None:
            if failure.exc_type is not SystemExit:
                self.thread_error = traceback.format_exception_only(failure.exc_value)[0].strip()[:200]
            show(failure)

        threading.excepthook = note_and_show

    def look(self) -> facts.Look:
        """It takes a moment, since one glance at a running loop would give any of its lines."""
        seen: Counter[tuple[str, ...]] = Counter()
        with current().pending_work() as look:
            for _ in range(_SAMPLES):
                seen[tuple(self._place() or ())] += 1
                time.sleep(_BETWEEN_SAMPLES)
        look["place"] = list(seen.most_common(1)[0][0]) or None
        if self.thread_error:
            look["thread_error"] = self.thread_error
        if "waiting" not in look:  # only code that stands still gets a computation of ours between its own
            look["waiting"] = len(seen) == 1 and not current().passes_within(_FENCE_PATIENCE)
        return look


class ProcessIndex:
    """Tells the hub what it is, when code that joins by itself has got so far."""

    def __init__(self, send: Callable[[messages.Joined], None]) -> None:
        self._send = send
        self._is_owed = False
        self._turn = threading.Lock()
        current().after_join.append(self._await_devices)

    def tell_if_known(self) -> None:
        if self._is_owed:
            with self._turn:
                if self._is_owed and (process := current().process_index()) is not None:
                    self._send({"type": "joined", "process": process})
                    self._is_owed = False

    def _await_devices(self) -> None:
        def poll() -> None:
            while self._is_owed:
                time.sleep(0.05)
                self.tell_if_known()

        self._is_owed = True
        threading.Thread(target=poll, name="tpu_nb index", daemon=True).start()
