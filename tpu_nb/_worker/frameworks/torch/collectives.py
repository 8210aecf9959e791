"""Which collectives have not ended, and which ranks they span, from PyTorch's flight recorder. It runs nothing."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker.frameworks.torch import joining


def any_open() -> bool:
    """Quick while none is. Two can end out of order, so the counts alone prove nothing else."""
    groups = _recorded(False).get("pg_status", {}).values()
    return any(it["last_enqueued_collective"] != it["last_completed_collective"] for it in groups) and bool(_open())


@contextlib.contextmanager
def over_a_while() -> Iterator[facts.Look]:
    look: facts.Look = {}
    before, place = {it["record_id"] for it in _open()}, _place_in_a_call()
    yield look
    if oldest := next((it for it in _open() if it["record_id"] in before), None):
        look.update({"waiting": True, "blocked_for": time.time() - oldest["time_created_ns"] / 1e9})
        look["processes"] = wire.to_ranges(_ranks_of(oldest["process_group"][0]))
    elif place and place == _place_in_a_call():  # as in `recv`, which is not recorded
        look["waiting"] = True


def _recorded(with_entries: bool) -> Any:
    if not joining.is_joined():
        return {}
    return pickle.loads(sys.modules["torch"]._C._distributed_c10d._dump_fr_trace(with_entries, False, True))


def _open() -> list[Any]:
    return [it for it in _recorded(True).get("entries", ()) if not it["retired"]]


def _ranks_of(name: str) -> list[int]:
    distributed = sys.modules["torch.distributed"]
    return list(distributed.get_process_group_ranks(distributed.distributed_c10d._resolve_process_group(name)))


def _place_in_a_call() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (frame, frame.f_lasti) if frame and frame.f_code.co_filename.endswith("distributed_c10d.py") else None
