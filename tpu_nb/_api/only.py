"""`cluster.slice()` with no shape."""

from __future__ import annotations

from tpu_nb._backends.base import Backend, Fixed
from tpu_nb._hardware import Shape, slices_label
from tpu_nb._worker.units import listed
from tpu_nb.errors import SliceUnavailable, TpuError


def only_slice(backend: Backend, num_slices: int) -> tuple[Shape, int]:
    if isinstance(backend, Fixed):
        choices = {(shape, count if num_slices == 1 else num_slices) for shape, count in backend.whole_slices()}
    elif backend.simulated:
        raise TpuError('The local cluster simulates any shape, so name one: cluster.slice("v5e-16")')
    else:
        choices = {(it.shape, num_slices) for it in backend.slices()}
    if not choices:
        raise SliceUnavailable(
            f'{backend.target} has no slice now. Name a shape, or make one: cluster.provision("v5e-16")'
        )
    if len(choices) > 1:
        raise TpuError(f"{backend.target} has {listed(slices_label(*it) for it in choices)}. Name the shape to use.")
    return choices.pop()
