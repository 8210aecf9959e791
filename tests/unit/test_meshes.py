from dataclasses import dataclass

import numpy as np
import pytest

from tpu_nb._worker.frameworks.axes import axis_sizes
from tpu_nb._worker.frameworks.jax.meshes import arrange
from tpu_nb.errors import ShapeError


@dataclass(frozen=True)
class StandInChip:
    """The attributes of a v5e device that JAX's mesh_utils reads."""

    id: int
    process_index: int
    slice_index: int
    coords: tuple
    core_on_chip: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v5 lite"


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"a": 4, "b": 2}, "multiply to 8, which must equal the 16 devices"),
        ({"a": -1, "b": 5}, "multiply to 5, which must divide .* 1, 2, 4, 8, 16"),
        ({"a": -1, "b": -1}, "only one axis"),
        ({"a": 0}, "sizes above 0"),
        ((4, 4), "maps names"),
    ],
)
def test_sizes_that_do_not_fit(axes, message):
    with pytest.raises(ShapeError, match=message):
        axis_sizes("ici", axes, 16, "devices")


def test_on_tpus_the_dcn_axis_follows_the_slices_and_not_the_processes():
    chips = [StandInChip(n, (n // 4 * 3) % 8, n // 16, (n % 4, n // 4 % 4, 0)) for n in range(32)]
    slices = np.vectorize(lambda chip: chip.slice_index)(arrange(chips, [1, 8, 2], [2, 1, 1]))
    assert slices.shape == (2, 8, 2) and (slices[0] == 0).all() and (slices[1] == 1).all()
