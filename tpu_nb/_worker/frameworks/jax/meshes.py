"""Placing JAX's devices in a mesh."""

from __future__ import annotations

import math
from typing import Any

from tpu_nb._worker.frameworks.axes import in_a_grid


def arrange(devices: list[Any], inner: list[int], outer: list[int]) -> Any:
    from jax.experimental import mesh_utils

    if devices[0].platform == "tpu" and inner:
        # JAX lays the axes along the ICI links. Splitting a physical axis is its last resort.
        if math.prod(outer) == 1:
            return mesh_utils.create_device_mesh(inner, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(inner, outer, devices, allow_split_physical_axes=True)
    # CPU devices know no slice, but their processes are numbered as the hosts are.
    return in_a_grid(sorted(devices, key=lambda device: (device.process_index, device.id)), inner, outer)
