"""What libtpu needs, whichever framework loads it."""

from __future__ import annotations

import contextlib
import os

_LIBTPU_LOCK = "/tmp/libtpu_lockfile"
_CHIPS_BUSY = ("already in use by", "Device or resource busy")


def are_wanted() -> bool:
    """One variable says so for all frameworks, so that one `env=` keeps any job on CPUs."""
    return os.environ.get("JAX_PLATFORMS", "").lower().startswith("tpu")


def keep_off_the_chips() -> None:
    """Only one process of a host can have them."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def clear_chip_lock() -> None:
    """A killed executor leaves it, and libtpu then refuses to start."""
    with contextlib.suppress(OSError):
        os.unlink(_LIBTPU_LOCK)


def says_chips_are_busy(failure: str) -> bool:
    """Whether libtpu failed because an old process still holds them."""
    return any(sign in failure for sign in _CHIPS_BUSY)
