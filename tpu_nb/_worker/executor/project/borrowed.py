"""On the local cluster, hosts can import whatever the notebook can. A real host could not, so the user hears of it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable

from tpu_nb._worker.units import canonical

_ALWAYS_THERE = {"numpy", "IPython", "cloudpickle", "tpu_nb", "pip", "__main__"}
_REQUIREMENT = re.compile(r"['\"]?([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?")
_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)""")


class Borrowed:
    def __init__(self, declared: list[str], host_folder: str) -> None:
        """`declared` are the requirements that a real host would install."""
        self._declared = ["ipython", "cloudpickle", *declared]
        self._host_folder = host_folder
        self._judged = {*_ALWAYS_THERE, *sys.stdlib_module_names}

    def note_installs(self, lines: Iterable[str]) -> None:
        """Here pip finds them present, and so installs nothing."""
        for line in lines:
            self._declared += line.split()
            for name in re.findall(r"(?:-r|--requirement)[ =]*(\S+)", line):
                with contextlib.suppress(OSError, ValueError), open(name) as file:
                    self._declared += file.read().splitlines()

    def notices(self, imported: set[str]) -> Iterable[str]:
        """Each of these top-level modules is judged once, when it has been loaded."""
        names = sorted(name for name in imported - self._judged if name in sys.modules)
        self._judged.update(names)
        pins, available = [], None
        for name in names:
            module = sys.modules[name]
            place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
            if not place or os.path.abspath(place).startswith(self._host_folder):
                continue
            if not re.search(r"/(site|dist)-packages/", place):
                yield (
                    f"The hosts imported {name} from {place}, which is not among the files that are sent. Edits to it "
                    'are not reloaded, and a real cluster would lack it. Send it with include= or pip="pyproject.toml".'
                )
                continue
            available = available or self._available()
            if not available.intersection(map(canonical, providers := _providers(name))) and providers:
                pins.append(f'"{providers[0]}=={importlib.metadata.version(providers[0])}"')
        if pins:
            yield (
                "The local cluster took packages from the notebook's environment that a real cluster would lack. "
                f"Give cluster.slice pip=[{', '.join(pins)}]."
            )

    def _available(self) -> set[str]:
        """What was declared or installed, and all that it depends on."""
        own = [path for path in sys.path if path.startswith(self._host_folder)]
        todo = [*self._declared, *(it.name for it in importlib.metadata.distributions(path=own))]
        seen = set()
        while todo:
            if not (found := _REQUIREMENT.match(todo.pop())) or (key := (canonical(found[1]), found[2])) in seen:
                continue
            seen.add(key)
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                extras = set(re.findall(r"[\w.-]+", found[2] or ""))
                needs = importlib.metadata.requires(found[1]) or ()
                todo += [it for it in needs if not (only := _EXTRA.findall(it)) or extras.intersection(only)]
        return {name for name, _ in seen}


def _providers(module: str) -> list[str]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # most have the name of their module
        return [importlib.metadata.distribution(module).name]
    return importlib.metadata.packages_distributions().get(module, [])
