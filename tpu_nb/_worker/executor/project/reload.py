"""Makes the imported modules what a fresh Python would make of the files as they are now.

A module is stale if its file has changed, or anything that its import used: another module, a file that it read, or a
module that it wrote into. All stale modules are unloaded and then imported again, as at the start.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.executor.project import effects
from tpu_nb._worker.executor.project.imports import Importer, state_of
from tpu_nb._worker.executor.project.successors import Successors
from tpu_nb._worker.frameworks.base import current
from tpu_nb._worker.units import listed

_MISSING = object()


class Reloader:
    def __init__(
        self, importer: Importer, namespace: dict[str, Any], hidden: Iterable[str], notice: Callable[[str], None]
    ) -> None:
        self.cell_imports: set[tuple[str, str, str]] = set()  # module, name and alias
        self._importer = importer
        self._imports = importer.imports
        self._namespace = namespace
        self._hidden = set(hidden)
        self._notice = notice
        self._changed: set[str] = set()  # paths
        self._broken: set[str] = set()  # modules in use that failed to import

    def note_changed(self, paths: Iterable[str]) -> None:
        self._changed.update(paths)

    def reload(self) -> None:
        """A module that variables come from, and that cannot be imported, raises at each call until it is mended."""
        if not self._changed and not self._broken:
            return
        failures = self._reload_stale()
        # A fresh Python cannot import a submodule if it cannot import its package.
        if orphans := [it for name, it in self._imports.items() if name in sys.modules and not _has_packages(name)]:
            self._changed.update(it.path for it in orphans)
            failures = self._reload_stale()
        for name, failure in failures.items():
            if name in self._broken:
                raise _with_advice(failure, name)

    def _reload_stale(self) -> dict[str, BaseException]:
        stale = self._stale()
        known = {name: it.module for name, it in self._imports.items() if name in stale}
        loaded = {name: module for name, module in known.items() if name in sys.modules or name in self._broken}
        self._tell_what_is_reset(loaded)
        self._tell_what_is_patched(loaded)
        settings = self._undo_effects(known)
        successors = Successors(loaded) if loaded else None
        in_use = {name for name in loaded if self._is_in_use(name)}
        self._broken, self._changed = self._broken | set(loaded), set()  # in case this is interrupted
        for name in stale:
            _unload(name)
        if not successors:
            return {}
        current().forget_compiled()
        packages = {name for name in loaded if any(other.startswith(f"{name}.") for other in sys.modules)}
        failures: dict[str, BaseException] = {}
        try:
            for name in loaded:
                if (name in in_use | packages or self._imports[name].direct) and (failure := _try_import(name)):
                    failures[name] = failure
            self._broken = {name for name in in_use if name in failures and not _is_gone(name, failures[name])}
        finally:
            self._carry_over(successors)
        if changed := [
            f"{kind}[{name!r}]" for (kind, name), was in settings.items() if effects.current((kind, name)) != was
        ]:
            self._notice(f"The edit has changed what importing your modules sets: {listed(changed)}.")
        return failures

    def _stale(self) -> set[str]:
        paths, imports = self._changed, self._imports
        folders = {os.path.dirname(path) for path in paths}
        data = {os.path.basename(path) for path in paths if not path.endswith(".py")}
        stale = self._broken | set(filter(self._has_moved, list(sys.modules)))
        stale |= {
            name
            for name, it in imports.items()
            if it.path in paths or it.read & (paths | folders) or data & (it.uses.files | it.uses.words)
        }
        # A module that was not there may be now, for a `try: import` or for a folder's plugins.
        todo = stale | {name for path in paths for name in _module_names(path) if name not in sys.modules}
        while todo:
            name = todo.pop()
            users = {other for other, it in imports.items() if it.uses.module(name) or name in it.changed_by}
            # What it has set outside itself is undone, so those that set or read the same must run again.
            settings = {which for _, which in imports[name].outside} if name in imports else set()
            users |= {other for other, it in imports.items() if it.uses.words & settings}
            if name not in sys.modules:  # so neither could its submodules be imported
                users |= {other for other, it in imports.items() if it.uses.submodule_of(name)}
            todo |= users - stale
            stale |= users
        return stale

    def _has_moved(self, name: str) -> bool:
        """Whether it is the project's, and its name now leads elsewhere, as when a package has become a file."""
        module = sys.modules.get(name)
        if not objects.is_a(module, ModuleType) or not (spec := vars(module).get("__spec__")) or spec.name != name:
            return False
        parent = name.rpartition(".")[0]
        if name not in self._imports and not (spec.origin is None and self._is_projects_folder(name, spec)):
            return False
        if parent and (parent not in sys.modules or self._has_moved(parent)):
            return True
        now = PathFinder.find_spec(name, getattr(sys.modules[parent], "__path__", []) if parent else None)
        return now is None or now.origin != spec.origin

    def _is_projects_folder(self, name: str, spec: Any) -> bool:
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules:  # whose path Python would ask for
            return False
        return any(str(path).startswith(self._importer.prefix) for path in spec.submodule_search_locations or ())

    def _is_in_use(self, name: str) -> bool:
        module = self._imports[name].module
        if any(value is module for value in list(self._namespace.values())):
            return True
        package = self._namespace.get(name.partition(".")[0])
        if "." in name and self._imports[name].direct and objects.is_a(package, ModuleType):
            return True
        return any(self._bound_from(name, vars(module)))

    def _bound_from(self, module: str, names: dict[str, Any]) -> dict[str, str]:
        """By variable, the names that cells imported from the module, if the variable still has that value."""
        bound = {alias: name for source, name, alias in self.cell_imports if source == module}
        if bound.pop("*", None):
            bound |= {name: name for name in _public(names)}
        return {
            alias: name for alias, name in bound.items() if self._namespace.get(alias, _MISSING) is names.get(name, ())
        }

    def _tell_what_is_reset(self, modules: dict[str, ModuleType]) -> None:
        reset = []
        for name, module in modules.items():
            then, now = self._imports[name].state, state_of(module)
            reset += [f"{name}.{key}" for key in now if now[key] != then.get(key) and name not in self._broken]
        if reset:
            self._notice(f"An edit reloaded modules, and so reset what code had set in them: {listed(reset)}.")

    def _tell_what_is_patched(self, modules: dict[str, ModuleType]) -> None:
        for name, module in modules.items():
            if patched := [it for it in self._imports[name].uses.patches if self._is_a_librarys(it, module)]:
                self._notice(
                    f"Importing {name} sets {listed(patched)}. An edit has imported it again, on top of what it had "
                    "set before. For what a fresh Python gives, run tpu.restart(keep=[...])."
                )

    def _is_a_librarys(self, dotted: str, module: ModuleType) -> bool:
        owner = vars(module).get(dotted.partition(".")[0])
        if objects.is_a(owner, ModuleType):
            return self._importer.is_library(vars(owner).get("__name__", ""))
        return objects.is_a(owner, type) and self._importer.is_library(owner.__module__)

    def _undo_effects(self, modules: Iterable[str]) -> dict[effects.Key, Any]:
        """Returns the settings as they were."""
        records = [self._imports[name] for name in modules]
        settings = {key: effects.current(key) for it in records for key in it.outside if key[0] != "handler"}
        setters = [record for record in records if record.outside]
        for record in setters * len(setters):  # one may have set what another had, and not in this order
            effects.undo(record.outside)
        for record in records:
            record.outside = {}
        if flags := [flag for name in modules for flag in effects.forget_flags(name)]:
            self._notice(f"An edit reloaded modules, and so reset the flags that they define: {listed(flags)}.")
        return settings

    def _carry_over(self, successors: Successors) -> None:
        namespace, gone = self._namespace, []
        for name, before in successors.before.items():
            record, bound = self._imports[name], self._bound_from(name, before)
            if name in sys.modules:
                now = vars(sys.modules[name])
                if sys.modules[name] is record.module and (code := record.code):
                    successors.add(name, record.module, code)
                if (name, "*", "*") in self.cell_imports:
                    bound |= {key: key for key in _public(now) if key not in namespace}
                for alias, key in bound.items():
                    # A submodule is bound in its package only by an import of it.
                    if key in now or not _try_import(f"{name}.{key}"):
                        namespace[alias] = now[key]
                    elif f"{name}.{key}" not in self._broken:
                        gone.append(alias)
                namespace.update({key: sys.modules[name] for key, it in namespace.items() if it is record.module})
            elif name not in self._broken:
                successors.drop(name)
                gone += [*bound, *(key for key, it in namespace.items() if it is record.module)]
        for alias in gone:
            namespace.pop(alias, None)
        outdated = []
        for name in [name for name in namespace if name not in self._hidden]:
            namespace[name], is_outdated = successors.carry_over(namespace[name])
            if is_outdated:
                outdated.append(name)
        if gone:
            self._notice(f"What these were imported from is gone, so they have been deleted: {listed(gone)}.")
        if outdated:
            self._notice(
                f"These hold code that was removed, is running or compiled, or cannot be updated: {listed(outdated)}. "
                "They may keep the old code until you make them again."
            )


def _module_names(path: str) -> Iterable[str]:
    """By which this file, and the folders that it lies in, can be imported."""
    for entry in map(os.path.abspath, sys.path) if path.endswith(".py") else ():
        if path.startswith(f"{entry}/"):
            parts = path[len(entry) + 1 : -3].removesuffix("/__init__").split("/")
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def _has_packages(name: str) -> bool:
    return all(name[:place] in sys.modules for place, letter in enumerate(name) if letter == ".")


def _unload(name: str) -> None:
    module = sys.modules.pop(name, None)
    parent, _, child = name.rpartition(".")
    if module and parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
        delattr(sys.modules[parent], child)  # or `from parent import child` would not import it


def _try_import(name: str) -> BaseException | None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        return error
    return None


def _is_gone(name: str, failure: BaseException) -> bool:
    return isinstance(failure, ModuleNotFoundError) and f"{name}.".startswith(f"{failure.name}.")


def _with_advice(failure: BaseException, name: str) -> BaseException:
    if isinstance(failure, SystemExit):  # which would end the cell as a success
        failure = ImportError(f"{name} calls sys.exit when it is imported")
    failure.add_note(
        f"The cell was not run, because {name} cannot be imported since the last edit. Mend that first. "
        "If it only cannot be imported twice, run tpu.restart(keep=[...])."
    )
    return failure


def _public(names: dict[str, Any]) -> list[str]:
    return list(names.get("__all__") or (name for name in names if not name.startswith("_")))
