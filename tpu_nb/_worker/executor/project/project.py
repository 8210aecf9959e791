"""The project as a cell meets it: its files written, its folders on the path, and its modules up to date."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker.executor.project.borrowed import Borrowed
from tpu_nb._worker.executor.project.files import Files
from tpu_nb._worker.executor.project.imports import Importer
from tpu_nb._worker.executor.project.reload import Reloader
from tpu_nb._worker.executor.project.source import read_uses


class Project:
    def __init__(self, root: Path, start: Path, shell: Any, notice: Callable[[str], None], is_shared: bool) -> None:
        """`root` holds all that is sent, and cells begin in `start`. The ranks of a host share them."""
        self._root, self._start = root, start
        self._shell = shell
        self._notice = notice
        self._files = Files(root, start, notice)
        self._is_shared = is_shared
        self._importer = Importer(str(root), self._files.watch)
        self._reloader = Reloader(self._importer, shell.user_ns, shell.user_ns_hidden, notice)
        self._borrowed: Borrowed | None = None
        self._imported: set[str] = set()  # the top-level modules that cells name
        self._modules_seen = 0
        self._folders: list[str] = []
        self._paths: list[str] = []  # the same, as we put them on sys.path
        self._path_files: set[Path] = set()

    def enter(self, declared: list[str] | None) -> None:
        """With `declared` requirements, the user is told of packages that are imported and not among them."""
        os.chdir(self._start)
        self._given_path = os.environ.get("PYTHONPATH", "")
        # The fork server ran without these, so that none of the user's modules could stand in for one of ours.
        own = [path for path in self._given_path.split(os.pathsep) if path.startswith(str(self._root))]
        sys.path[:] = [*own, *filter(None, sys.path)]
        self._import_from(["."])
        self._importer.install()
        self._path_files = self._find_path_files()
        self._borrowed = None if declared is None else Borrowed(declared, f"{self._root.parent}/")

    def update(self, work: facts.Work, contents: Sequence[wire.Buffer], cell: str) -> None:
        if not work.keys() & {"files", "deleted", "import_from", "uploaded"}:
            return
        update = functools.partial(self._files.update, work.get("files", []), contents, work.get("deleted", []))
        changed = self._files.once_for_all_ranks(cell, update) if self._is_shared else update()
        self._reloader.note_changed(changed | (self._files.altered(surely=True)[0] if work.get("uploaded") else set()))
        if (folders := work.get("import_from", self._folders)) != self._folders:
            self._import_from(folders)
            self._reloader.note_changed([str(self._root)])  # a name may lead elsewhere now
        for path in sorted(changed) if changed else ():
            self._tell_if_shadowed(Path(path))

    def reload(self) -> None:
        self._reloader.reload()

    def note_cell(self, code: str) -> None:
        if "import" in code:
            uses = read_uses(self._shell.transform_cell(code), None)
            self._reloader.cell_imports |= uses.names
            self._imported |= uses.top_names()
            self._modules_seen = 0

    def note_installs(self, lines: list[str]) -> None:
        """Python reads .pth files only at its start, and an editable install is one."""
        if self._borrowed:
            self._borrowed.note_installs(lines)
        known, self._path_files = self._path_files, self._find_path_files()
        for file in sorted(self._path_files - known):
            site.addpackage(str(file.parent), file.name, None)

    def run_script(self, name: str, args: list[str]) -> None:
        path = Path(os.path.normpath(self._start / name))
        sys.argv = [name, *args]
        sys.path.insert(0, str(path.parent))
        self._shell.user_ns["__file__"] = str(path)
        self._imported |= read_uses(source := path.read_bytes(), None).top_names()
        exec(compile(source, path, "exec", dont_inherit=True), self._shell.user_ns)

    def after_cell(self) -> list[str]:
        """Returns the sent files that the cell has changed or deleted."""
        if self._borrowed and len(sys.modules) != self._modules_seen:
            by_modules = (it.uses.top_names() for it in self._importer.imports.values())
            for text in self._borrowed.notices(self._imported.union(*by_modules)):
                self._notice(text)
            self._modules_seen = len(sys.modules)
        paths, sent = self._files.altered()
        self._reloader.note_changed(paths)
        return sent

    def _import_from(self, folders: list[str]) -> None:
        paths = [os.path.normpath(self._start / folder) for folder in folders]
        sys.path[:] = [*paths, *(path for path in sys.path if path not in self._paths)]
        self._folders, self._paths = folders, paths
        # For commands and worker processes. Python adds the current folder by itself, where it should.
        if others := [path for path in (*paths, self._given_path) if path and path != str(self._start)]:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)

    def _tell_if_shadowed(self, path: Path) -> None:
        place = path.parent if path.name == "__init__.py" else path.with_suffix("")
        module = sys.modules.get(place.name)
        if path.suffix == ".py" and str(place.parent) in self._paths and module and path.exists():
            origin = getattr(module, "__file__", None)
            if origin and not origin.startswith(self._importer.prefix) and place.name not in ("__main__", "tpu_nb"):
                self._notice(
                    f"The hosts have already loaded another module named {place.name}, so `import {place.name}` does "
                    f"not give your {path.relative_to(self._root)}. Rename yours."
                )

    def _find_path_files(self) -> set[Path]:
        return set(Path(sysconfig.get_path("purelib", "venv", vars={"base": sys.prefix})).glob("*.pth"))
