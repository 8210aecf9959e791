"""Keeps what JAX has compiled on this host's own disk, for the next Python.

JAX's own cache needs a folder that all hosts share, and only process 0 writes to it. That cache goes on as before,
behind this one.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from tpu_nb._worker.frameworks.jax import private

_SHORTEST = 0.1  # seconds of compiling that are worth an entry
_MOST_BYTES = 2 << 30


def keep_in(folder: str) -> None:
    private.add_cache(lambda shared: _Cache(folder, shared), _SHORTEST)


class _Cache:
    def __init__(self, folder: str, shared: Any) -> None:
        self._folder, self._shared = folder, shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    def has(self, key: str) -> bool:
        return os.path.exists(self._file(key))

    def get(self, key: str) -> Any:
        with contextlib.suppress(OSError), open(self._file(key), "rb") as file:
            os.utime(file.fileno())
            return file.read()
        return self._shared and self._shared.get(key)

    def put(self, key: str, value: bytes) -> None:
        partial = f"{self._folder}/{os.urandom(8).hex()}.partial"  # a Python may be killed at any time
        with contextlib.suppress(OSError):  # a full disk only costs the next compilation
            os.makedirs(self._folder, exist_ok=True)
            self._make_room(len(value))
            try:
                with open(partial, "wb") as file:
                    file.write(value)
                os.replace(partial, self._file(key))
            finally:
                os.unlink(partial)
        if self._shared:
            self._shared.put(key, value)

    def _file(self, key: str) -> str:
        return f"{self._folder}/{key.rpartition('-')[2]}"  # without the function's name, which may be any text

    def _make_room(self, size: int) -> None:
        for entry in sorted(os.scandir(self._folder), key=lambda it: -it.stat().st_mtime):
            if (size := size + entry.stat().st_size) > _MOST_BYTES:
                os.unlink(entry)
