"""After a reload, brings the objects that variables hold over to the new code."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
from collections import defaultdict, deque
from collections.abc import Mapping
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.bytecode import codes_in, essence

_MISSING = object()
# These have taken a copy of whatever code they run.
_SEALED = {
    "jax._src.stages.Compiled",
    "jax._src.stages.Lowered",
    "concurrent.futures.process.ProcessPoolExecutor",
    "multiprocessing.pool.Pool",
}


class Successors:
    """Make it before the reload, `add` each module afterwards, and then `carry_over` each variable."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self.before = {name: dict(vars(module)) for name, module in modules.items()}
        self._functions: dict[str, list[FunctionType]] = defaultdict(list)
        self._classes: dict[str, list[type]] = defaultdict(list)
        self._new: dict[int, tuple[Any, Any]] = {}  # by the id of the old object, which is kept so that it stays unique
        self._outdated: set[int] = set()  # functions and classes that nothing can take the place of
        self._seen: dict[int, Any] = {}
        self._todo: list[Any] = []
        self._met_outdated = False
        by_globals = {id(vars(module)): name for name, module in modules.items()}
        self._globals = by_globals.keys()
        for it in gc.get_objects():
            if type(it) is FunctionType and id(it.__globals__) in by_globals:
                self._functions[by_globals[id(it.__globals__)]].append(it)
            elif objects.is_a(it, type) and type(name := vars(it).get("__module__")) is str and name in modules:
                self._classes[name].append(it)

    def add(self, name: str, module: ModuleType, code: CodeType) -> None:
        for cls in self._classes[name]:
            self._add_class(cls, module)
        for key, old in self.before[name].items():
            if _is_renewed(old, new := vars(module).get(key, _MISSING), name):
                self._new.setdefault(id(old), (old, new))
        codes = defaultdict(list)
        for inner in codes_in(code):
            codes[inner.co_qualname].append(inner)
        for function in self._functions[name]:
            self._update(function, codes[function.__code__.co_qualname], module)

    def drop(self, name: str) -> None:
        """For a module that is not imported any more."""
        self._outdated.update(map(id, (*self._functions[name], *self._classes[name])))

    def carry_over(self, value: Any) -> tuple[Any, bool]:
        """The value, changed in place where it can be, and whether some of it still has the old code."""
        self._met_outdated = False
        value = self._swap(value)
        while self._todo:
            self._visit(self._todo.pop())
        return value, self._met_outdated

    def _add_class(self, old: type, module: ModuleType) -> None:
        if "<locals>" in old.__qualname__:  # a function makes it, and its methods are updated in place
            return
        new = _look_up(old.__qualname__, module)
        if not isinstance(new, type) or getattr(old, "_fields", None) != getattr(new, "_fields", None):
            self._outdated.add(id(old))
            return
        self._new[id(old)] = old, new
        if isinstance(old, enum.EnumType) and isinstance(new, enum.EnumType):
            members: Mapping[str, Any] = old.__members__
            for name in members.keys() & new.__members__.keys():
                self._new[id(members[name])] = members[name], new.__members__[name]

    def _update(self, function: FunctionType, candidates: list[CodeType], module: ModuleType) -> None:
        """In place, since a wrapper such as `jax.jit` holds it where nothing else can reach."""
        old = function.__code__
        if len(candidates) > 1:  # lambdas share a name, so only one that is unchanged can be known again
            candidates = [it for it in candidates if essence(it) == essence(old)][:1]
        if not candidates or candidates[0].co_freevars != old.co_freevars:
            self._outdated.add(id(function))
            return
        new = _look_up(old.co_qualname, module)
        with contextlib.suppress(AttributeError):
            while type(new) is not FunctionType or new.__code__.co_qualname != old.co_qualname:
                new = objects.own_dict(new).get("__wrapped__") or new.__func__
        if type(new) is FunctionType:
            function.__defaults__, function.__kwdefaults__ = new.__defaults__, new.__kwdefaults__
        elif _parameters(candidates[0]) != _parameters(old) and (function.__defaults__ or function.__kwdefaults__):
            self._outdated.add(id(function))
            return
        function.__code__ = candidates[0]

    def _swap(self, value: Any) -> Any:
        """Its successor, or a copy of what cannot be changed. What can is left for `_visit`."""
        kind = type(value)
        if kind in objects.ATOMS:
            return value
        if id(value) in self._new:
            return self._new[id(value)][1]
        self._met_outdated = self._met_outdated or id(value) in self._outdated or id(kind) in self._outdated
        if self._is_sealed(value):
            self._met_outdated = True
            return value
        if id(value) in self._seen:
            return value
        self._seen[id(value)] = value
        new = value
        if kind is MethodType:
            new = MethodType(self._swap(value.__func__), self._swap(value.__self__))
        elif issubclass(kind, tuple | frozenset):
            base: Any = tuple if issubclass(kind, tuple) else frozenset
            if items := self._swap_all(list(base.__iter__(value))):
                with contextlib.suppress(TypeError):
                    new = base.__new__(kind, items)
        if new is not value:
            self._new[id(value)] = value, new
        if not objects.is_closed(kind) or (issubclass(kind, type) and self._may_be_changed(value)):
            self._todo.append(new)
        return new

    def _may_be_changed(self, cls: type) -> bool:
        """A cell's class, or one that a library has derived from the user's, as FSDP does."""
        return cls.__module__ == "__main__" or any(id(base) in self._new for base in cls.__bases__)

    def _is_sealed(self, value: Any) -> bool:
        if (kind := type(value)) is GeneratorType:
            return value.gi_frame is not None and id(value.gi_frame.f_globals) in self._globals
        return f"{kind.__module__}.{kind.__qualname__}" in _SEALED

    def _swap_all(self, items: list[Any]) -> list[Any] | None:
        """None if all stay."""
        if objects.only_atoms(items):
            return None
        swapped = list(map(self._swap, items))
        return None if all(new is old for new, old in zip(swapped, items, strict=True)) else swapped

    def _visit(self, value: Any) -> None:
        try:
            if objects.is_a(value, type):
                self._visit_class(value)
            else:
                self._visit_object(value)
        except (TypeError, AttributeError, RecursionError):  # such as a class whose slots have changed
            self._met_outdated = True

    def _visit_class(self, cls: type) -> None:
        for name, old in list(vars(cls).items()):
            if (new := self._swap(old)) is not old:
                type.__setattr__(cls, name, new)
        if bases := self._swap_all(list(cls.__bases__)):
            cls.__bases__ = tuple(bases)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        self._swap(objects.own_dict(value) or None)
        if kind is functools.partial:
            state = [value.func, value.args, value.keywords]
            value.__setstate__((*(self._swap_all(state) or state), vars(value)))
            return
        for slot in objects.slots(kind):
            with contextlib.suppress(AttributeError, ValueError):  # it is empty, or cannot be set
                if (new := self._swap(old := slot.__get__(value))) is not old:
                    slot.__set__(value, new)
        if issubclass(kind, dict):
            keys, items = list(dict.keys(value)), list(dict.values(value))
            new_keys, new_items = self._swap_all(keys), self._swap_all(items)
            if new_keys:
                value.clear()
                value.update(zip(new_keys, new_items or items, strict=True))
            elif new_items:
                dict.update(value, zip(keys, new_items, strict=True))
        elif issubclass(kind, list | set | deque) and (swapped := self._swap_all(list(value))):
            value.clear()
            (value.update if issubclass(kind, set) else value.extend)(swapped)
        if (new_kind := self._swap(kind)) is not kind:
            if issubclass(kind, enum.Enum):  # a member that is gone, or a combination of flags
                raise TypeError
            object.__setattr__(value, "__class__", new_kind)


def _is_renewed(old: Any, new: Any, module: str) -> bool:
    """Whether a global's new value stands for its old one everywhere: it is code, or an object that came out equal."""
    if new is _MISSING or new is old or objects.is_closed(type(old)) or objects.is_a(old, (tuple, list, dict, set)):
        return False
    if callable(old) and (type(old) is FunctionType or "__wrapped__" in objects.own_dict(old)):
        return getattr(old, "__module__", None) == module and callable(new)
    if type(old) is not object and (type(old).__module__ != module or objects.slots(type(old))):
        return False
    with contextlib.suppress(Exception):
        return _are_alike(old, new)
    return False


def _are_alike(old: Any, new: Any) -> bool:
    """Equal, but for being of two versions of a class."""
    if old is new or type(old).__qualname__ != type(new).__qualname__:
        return old is new
    if objects.is_a(old, (type, FunctionType)):
        return bool(old.__qualname__ == new.__qualname__ and old.__name__ != "<lambda>")
    if objects.is_a(old, enum.Enum):
        return bool(old.name == new.name)
    if objects.is_a(old, dict):
        return _are_alike(list(old.items()), list(new.items()))
    if objects.is_a(old, (list, tuple)):
        return len(old) == len(new) and all(map(_are_alike, old, new))
    if type(old) is object or (type(old) is not type(new) and not objects.slots(type(old))):
        return _are_alike(objects.own_dict(old), objects.own_dict(new))
    return type(old) in objects.ATOMS and bool(old == new)


def _look_up(qualified_name: str, module: ModuleType) -> Any:
    found: Any = module
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
