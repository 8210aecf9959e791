"""Reaching into the user's variables with no computation.

One on a global array may be a collective, which one host must never start alone.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from tpu_nb._protocol.paths import steps_of
from tpu_nb._worker import objects
from tpu_nb._worker.values import TravelError

IsArray = Callable[[Any], bool]

_COMPUTED = ("T", "mT", "H", "mH", "real", "imag", "at")
_MISSING = object()


def look_up(names: Iterable[str], namespace: Mapping[str, Any], is_array: IsArray) -> dict[str, Any]:
    try:
        return {name: namespace[name] if name.isidentifier() else follow(name, namespace, is_array) for name in names}
    except KeyError as missing:
        name = missing.args[0]
        close = get_close_matches(name, [known for known in list(namespace) if not known.startswith("_")], 1)
        advice = f"Did you mean `{close[0]}`?" if close else "Set it in a %%tpu cell first."
        raise TravelError(f"`{name}` is not defined there. {advice}") from None


def follow(path: str, namespace: Mapping[str, Any], is_array: IsArray) -> Any:
    value: Any = namespace
    if not (steps := steps_of(path)):
        raise TravelError(f"`{path}` is not a name with dots and plain indices, such as `params.layers[0].w`.")
    for step in steps:
        acts_as_array = is_array(value) or hasattr(type(value), "__jax_array__")
        if acts_as_array and (step["key"] or step["name"] in _COMPUTED):
            raise TravelError(f"`{path[: step.end()]}` would have to be computed. Assign it to a variable in a cell.")
        if (value := _inside(value, step)) is _MISSING:
            raise TravelError(f"The hosts have no `{path[: step.end()]}`. Make it in a cell first.")
    return value


def array_paths(values: Mapping[str, Any], is_array: IsArray) -> dict[int, str]:
    """For each array that the values hold, by its id: how the user would write it, which is the same on each host."""
    paths: dict[int, str] = {}
    for name, value in values.items():
        for path, array in objects.find(name, value, is_array):
            paths.setdefault(id(array), path)
    return paths


def holds_arrays(names: Iterable[str], namespace: Mapping[str, Any], is_array: IsArray) -> bool:
    try:
        return any(next(objects.find(*it, is_array), None) for it in look_up(names, namespace, is_array).items())
    except TravelError:  # the pull will say so
        return False


def example_in(name: str, value: Any, is_array: IsArray) -> str:
    """The end of a sentence that names the first array in the value, if it has one."""
    path = next(objects.find(name, value, is_array), ("", None))[0]
    path = re.sub(r"\['([A-Za-z_]\w*)'\]", r".\1", re.sub(r"\._(modules|parameters|buffers)(?=\[)", "", path))
    return f", such as `{path}`" if path else ""


def _inside(value: Any, step: re.Match[str]) -> Any:
    try:
        key = step["name"] or ast.literal_eval(step["key"])
        if isinstance(value, Mapping):
            return value.get(key, _MISSING)
        return getattr(value, key, _MISSING) if step["name"] else value[key]
    except (LookupError, TypeError, SyntaxError):
        return _MISSING
