"""The user's arrays, for errors and the debugger, whichever framework's they are."""

from __future__ import annotations

from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.base import current

# These read no data, so the debugger asks them of the array itself.
ABOUT_THE_WHOLE = {"shape", "dtype", "ndim", "size", "nbytes", "sharding", "aval", "addressable_shards", "devices"}
ABOUT_THE_WHOLE |= {"placements", "device_mesh", "to_local", "numel", "grad", "requires_grad"}


def largest_variables(shell: Any, only_ready: bool = False) -> list[tuple[str, int]]:
    """The five variables that take most bytes on this executor's devices."""
    arrays, sizes, counted = current().arrays, dict[str, int](), set[int]()
    for name, value in list(shell.user_ns.items()):
        found = [] if name in shell.user_ns_hidden else [it for _, it in objects.find(name, value, arrays.is_array)]
        for array in found if not only_ready or all(map(arrays.is_ready, found)) else ():
            if id(array) not in counted and (size := arrays.local_bytes(array)) is not None:
                counted.add(id(array))
                sizes[name] = sizes.get(name, 0) + size
    return sorted(sizes.items(), key=lambda item: -item[1])[:5]


def worth_keeping(shell: Any) -> list[str]:
    """The largest variables, and all models, optimizers and schedulers: a setup cell would reset one in silence."""
    arrays, names = current().arrays, [name for name, _ in largest_variables(shell, only_ready=True)]
    for name, value in list(shell.user_ns.items()):
        if name not in names and name not in shell.user_ns_hidden and hasattr(type(value), "load_state_dict"):
            found = [array for _, array in objects.find(name, value, arrays.is_array)]
            names += [name] if found and all(map(arrays.is_ready, found)) else []
    return names


def with_local_parts(value: Any, name: str, notes: dict[str, None], inside: bool = True) -> Any:
    """Also `inside` lists, tuples and dicts. `notes` gets a line for each array of which this is not the whole."""
    arrays = current().arrays
    if arrays.is_spread(value):
        return arrays.local_part(value, name, notes)
    if inside and isinstance(value, list | tuple | dict) and holds_spread(value):
        return arrays.map_spread(lambda array, path: arrays.local_part(array, path, notes), value, name)
    return value


def holds_spread(value: Any) -> bool:
    return next(objects.find("", value, current().arrays.is_spread), None) is not None


def brief(value: Any) -> str | None:
    """For an array, words that need none of its data."""
    return current().arrays.brief(value) if current().arrays.is_array(value) else None
