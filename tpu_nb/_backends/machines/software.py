"""Which Python each machine's host runs. All need the same minor version, and the same JAX."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_nb._keeper.pythons import Python
from tpu_nb._worker.archive import zipped

NOTEBOOK = "{}.{}".format(*sys.version_info)


class Choice(NamedTuple):
    minor: str
    pythons: list[Python | None]  # None where one must be brought
    jax: str | None  # the version that all have; None if they get the notebook's


def choose(machines: Sequence[Sequence[Python]]) -> Choice:
    """A Python and a JAX that all have are used as they are. Otherwise the hosts get the notebook's versions."""
    fit = [
        [it for it in own if it["jax"] and _numbers(it["minor"]) >= (3, 11) and _numbers(it["jax"]) >= (0, 7, 2)]
        for own in machines
    ]
    shared = [it for it in fit[0] if all(_like(it, own) for own in fit)]
    if best := next((it for it in shared if it["minor"] == NOTEBOOK), next(iter(shared), None)):
        return Choice(best["minor"], [_like(best, own) for own in fit], best["jax"])
    of_ours = ([it for it in own if it["minor"] == NOTEBOOK] for own in machines)
    return Choice(NOTEBOOK, [max(own, key=lambda it: bool(it["jax"]), default=None) for own in of_ours], None)


@functools.cache
def pip_zip() -> bytes:
    """The notebook's own pip, which is pure Python."""
    spec = importlib.util.find_spec("pip")
    assert spec and spec.origin
    top = Path(spec.origin).parent
    files = (path for path in top.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".exe"))
    return zipped({path.relative_to(top.parent).as_posix(): path.read_bytes() for path in files})


def _like(python: Python, others: Sequence[Python]) -> Python | None:
    return next((it for it in others if (it["minor"], it["jax"]) == (python["minor"], python["jax"])), None)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdecimal())
