"""A JAX trace of one cell."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_nb._protocol.contract import TRACE_NAME


@contextlib.contextmanager
def traced(namespace: dict[str, Any], scratch: Path) -> Iterator[None]:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it slows the cell, and fills the trace with IPython's own calls
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield
        namespace[TRACE_NAME] = {
            ending: file.read_bytes()
            for ending in ("xplane.pb", "trace.json.gz")
            for file in Path(folder).rglob(f"*.{ending}")
        }
