"""The arithmetic behind `host.mesh`."""

from __future__ import annotations

import math
import numbers
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_nb.errors import ShapeError

_TENSOR_AXIS = re.compile(r"tensor.*|model|tp|mp", re.IGNORECASE)


def axes_of(
    ici: Mapping[str, int] | None, dcn: Mapping[str, int] | None, devices: int, num_slices: int
) -> tuple[tuple[str, ...], list[int], list[int]]:
    """The axes' names, their sizes inside a slice, and their sizes across slices."""
    if dcn is None:
        dcn = {"data": -1} if num_slices > 1 else {}
    inner = axis_sizes("ici", {"fsdp": -1} if ici is None else ici, devices // num_slices, "devices in a slice")
    outer = axis_sizes("dcn", dcn, num_slices, "slices" if num_slices > 1 else "slice")
    for name in (name for name, size in outer.items() if size > 1 and _TENSOR_AXIS.fullmatch(name)):
        warnings.warn(
            f"The axis {name!r} crosses DCN, which is ten or more times slower than ICI. Tensor parallelism "
            "communicates in every layer, so keep it in ici= and put data parallelism in dcn=.",
            stacklevel=4,
        )
    names = tuple({**outer, **inner})
    return names, [inner.get(name, 1) for name in names], [outer.get(name, 1) for name in names]


def axis_sizes(keyword: str, axes: Mapping[str, int], total: int, what: str) -> dict[str, int]:
    """With -1 replaced by what the other axes leave."""
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) and _is_size(axes[name]) for name in axes):
        raise ShapeError(f'{keyword} maps names to sizes above 0, or -1 for the rest: {{"data": -1}}. Not {axes!r}.')
    open_axes = [name for name, size in axes.items() if size == -1]
    if len(open_axes) > 1:
        raise ShapeError(f"In {keyword}, only one axis can be -1. Give {' or '.join(map(repr, open_axes))} a size.")
    fixed = math.prod(size for size in axes.values() if size != -1)
    if total % fixed if open_axes else total != fixed:
        need = "must divide" if open_axes else "must equal"
        divisors = ", ".join(str(number) for number in range(1, total + 1) if total % number == 0)
        raise ShapeError(
            f"The sizes in {keyword}={dict(axes)} multiply to {fixed}, which {need} the {total} {what}. "
            f"Give one axis -1, and let the others multiply to one of {divisors}."
        )
    return {name: total // fixed if size == -1 else int(size) for name, size in axes.items()}


def in_a_grid(ordered: Sequence[Any], inner: list[int], outer: list[int]) -> Any:
    """Devices that come slice by slice. Each axis runs through a slice before it crosses to the next."""
    import numpy as np

    paired = [axis for number in range(len(inner)) for axis in (number, number + len(inner))]
    sizes = [across * within for across, within in zip(outer, inner, strict=True)]
    return np.array(ordered).reshape([*outer, *inner]).transpose(paired).reshape(sizes)


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and (int(size) > 0 or size == -1)
