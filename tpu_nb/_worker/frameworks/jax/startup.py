"""What JAX needs before Python starts: packages and variables."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._protocol.environ import COMPILED_VARIABLE
from tpu_nb._worker.frameworks import chips
from tpu_nb._worker.frameworks.base import Seat

TITLE = "JAX"
SIGTERM_GOES_TO_ALL = True


def requirements(config: WorkerConfig, chosen: set[str], present: Callable[[str], str | None]) -> list[str]:
    """The host's own version, or else the notebook's."""
    pin, version = config.pins["jax"], present("jax")
    if config.replaces_jax and version != pin:
        version = None
    if version and (not chips.are_wanted() or importlib.util.find_spec("libtpu")):
        return []
    if "jax" in chosen:
        return ["jax[tpu]"] if chips.are_wanted() else []
    return [f"jax{'[tpu]' if chips.are_wanted() else ''}=={version or pin}"]


def variables(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    defaults = {COMPILED_VARIABLE: f"{config.scratch}/host-{seat.host}/compiled"}
    if config.storage:
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(Path(config.storage).with_name(".jax-cache"))
    if not chips.are_wanted():
        defaults["JAX_NUM_CPU_DEVICES"] = str(config.devices_per_host)
        # XLA has a thread for each core or device. Launches that wait their turn hold threads too, so with few
        # cores a loop of collectives deadlocks after some dozens of steps.
        defaults["PJRT_NPROC"] = str(max(4 * config.devices_per_host, os.cpu_count() or 1))
    return defaults


def overrides(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    return {}


def preloads(config: WorkerConfig) -> list[str]:
    return ["jax"]
