"""All that we use of JAX's internals, for want of a public way. If one has moved, the user hears what that costs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

_BRIDGE, _RUNTIME = "jax._src.xla_bridge", "jax._src.lib._jax"


def is_imported() -> bool:
    """To its end."""
    jax: Any = sys.modules.get("jax")
    return hasattr(jax, "distributed") and not getattr(jax.__spec__, "_initializing", False)


def backend_is_open() -> bool:
    """Every public way to ask would open it, and so take the chips."""
    if not is_imported():
        return False
    if check := getattr(sys.modules.get(_BRIDGE), "backends_are_initialized", None):
        return bool(check())
    _warn("backends_are_initialized", "Cells wait for their device work only once jax.distributed is initialized")
    return bool(sys.modules["jax"].distributed.is_initialized())


def read_options(names: tuple[str, ...]) -> list[Any]:
    """`jax.config.values` would read all of them, after every cell."""
    holders = getattr(sys.modules["jax"].config, "_value_holders", None)
    if holders is None:
        values = sys.modules["jax"].config.values
        return [values.get(name) for name in names]
    return [name in holders and holders[name].value for name in names]


def pytree_rules(cls: type) -> Any:
    """How JAX takes the class's objects apart and puts them together, if it has been registered."""
    if not is_imported():
        return None
    if (registry := getattr(sys.modules.get("jax._src.tree_util"), "_registry", None)) is None:
        _warn("its pytree registry", "A class that is pushed or pulled must be registered again on the other side")
        return None
    return (registry[cls].to_iter, registry[cls].from_iter) if cls in registry else None


def register_pytree(cls: type, rules: Any) -> None:
    with contextlib.suppress(ImportError, ValueError):  # no JAX here, or its metaclass has registered it
        importlib.import_module("jax.tree_util").register_pytree_node(cls, *rules)


def weakly_typed(array: Any) -> Any:
    """As what is made from a Python number, which takes the type of whatever it is used with."""
    if convert := getattr(sys.modules.get("jax._src.lax.lax"), "_convert_element_type", None):
        return convert(array, array.dtype, weak_type=True)
    _warn("_convert_element_type", "A kept array that was made from a Python number gets a fixed type")
    return array


def bind_gloo(address: str) -> None:
    """Gloo listens on whatever the machine's name resolves to. On the host network, it may not resolve at all."""
    _preset("make_gloo_tcp_collectives", "CPU collectives listen on the machine's own name", hostname=address)


def set_shutdown_timeout(seconds: int) -> None:
    """For Colab's JAX 0.7.2, which has the setting only below its API."""
    for name in ("get_distributed_runtime_service", "get_distributed_runtime_client"):
        _preset(name, "A host that ends 5 minutes before the others aborts them", shutdown_timeout=seconds)


def add_cache(in_front_of: Callable[[Any], Any], shortest: float) -> None:
    """`in_front_of` makes a compilation cache from JAX's own, if there is one. Every process writes to the former."""
    caching: Any = sys.modules.get("jax._src.compilation_cache")
    compiler: Any = sys.modules.get("jax._src.compiler")
    find, write = getattr(caching, "_get_cache", None), getattr(compiler, "_cache_write", None)
    if not (find and write and write.__code__.co_argcount == 6):
        _warn("its compilation cache", "A restart compiles everything again, unless there is storage")
        return
    is_ours_alone = contextvars.ContextVar("is_ours_alone", default=False)

    def write_here_too(key: str, seconds: float, name: str, backend: Any, executable: Any, callbacks: Any) -> None:
        write(key, seconds, name, backend, executable, callbacks)
        if seconds >= shortest and not callbacks and not in_front_of(None).has(key):
            before = is_ours_alone.set(True)
            with contextlib.suppress(Exception):  # not every program can be serialized
                caching.put_executable_and_time(key, name, executable, backend, int(seconds))
            is_ours_alone.reset(before)

    caching._get_cache = lambda backend: in_front_of(None if is_ours_alone.get() else find(backend))
    compiler._cache_write = write_here_too


def _preset(name: str, cost: str, **options: Any) -> None:
    package, _, module = _RUNTIME.rpartition(".")
    try:
        runtime = getattr(importlib.import_module(package), module)
        setattr(runtime, name, functools.partial(getattr(runtime, name), **options))
    except (ImportError, AttributeError):
        _warn(name, cost)


@functools.cache
def _warn(name: str, cost: str) -> None:
    version = sys.modules["jax"].__version__
    print(
        f"tpu_nb cannot find {name} in JAX {version}. {cost}. Upgrade tpu_nb, or choose another JAX with pip=.",
        file=sys.stderr,
    )
