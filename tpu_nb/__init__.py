"""Work on a multi-host TPU slice as if it were the notebook's own process.

Example:
    >>> import tpu_nb
    >>> tpu = tpu_nb.connect("local").slice("v5e-16")
    >>> tpu.run("import jax; print(jax.device_count())")
    [hosts 0-3] 16

`%load_ext tpu_nb` adds the `%%tpu` cell magic.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tpu_nb import errors

if TYPE_CHECKING:
    from tpu_nb._api.cluster import Cluster, connect
    from tpu_nb._api.create import create_cluster
    from tpu_nb._api.estimate import estimate
    from tpu_nb._api.job import Job
    from tpu_nb._api.offers import offers
    from tpu_nb._api.service import Service
    from tpu_nb._api.slice import Slice
    from tpu_nb._api.sweep import Sweep
    from tpu_nb._hardware import Shape
    from tpu_nb._session.background import Cell
    from tpu_nb._session.cells import Result

__all__ = [
    "Cell",
    "Cluster",
    "Job",
    "Result",
    "Service",
    "Shape",
    "Slice",
    "Sweep",
    "connect",
    "create_cluster",
    "errors",
    "estimate",
    "offers",
]

# Each is imported at its first use, so a module that only needs `Shape`, `errors` or `host` pays for no more.
_HOMES = {
    "Cluster": "_api.cluster",
    "connect": "_api.cluster",
    "create_cluster": "_api.create",
    "estimate": "_api.estimate",
    "offers": "_api.offers",
    "Shape": "_hardware",
    "Job": "_api.job",
    "Cell": "_session.background",
    "Result": "_session.cells",
    "Service": "_api.service",
    "Slice": "_api.slice",
    "Sweep": "_api.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_nb' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tpu_nb.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext tpu_nb`."""
    from tpu_nb._api.magic import TpuMagics

    shell.register_magics(TpuMagics)
