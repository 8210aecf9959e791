"""Carries variables over a restart in a file on each host, so that no shard crosses the network."""

from __future__ import annotations

import io
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import cloudpickle

from tpu_nb._worker import by_name
from tpu_nb._worker.frameworks.variables import IsArray, array_paths, look_up
from tpu_nb._worker.values import TravelError, defined_in_a_cell, main_object

Reduce = Callable[[Any, str], Any]  # given a value and its path; NotImplemented for what is not the framework's


class _Keeper(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], paths: dict[int, str], reduce: Reduce) -> None:
        super().__init__(file, protocol=5)
        self._paths, self._reduce = paths, reduce
        self.name = ""
        self.classes_by_name = True

    def reducer_override(self, value: Any) -> Any:
        if (reduced := self._reduce(value, self._paths.get(id(value), self.name))) is not NotImplemented:
            return reduced
        if (reduced := by_name.reduce(value)) is not NotImplemented:
            return reduced
        if self.classes_by_name and isinstance(value, type) and defined_in_a_cell(value):
            file = io.BytesIO()
            by_value = _Keeper(file, self._paths, self._reduce)
            by_value.classes_by_name = False
            by_value.dump(value)
            return main_object, (value.__name__, file.getvalue())
        return super().reducer_override(value)


class Kept:
    """The file stays until a later cell shows that the notebook knows of the restore, which it may else repeat."""

    def __init__(self, file: Path, namespace: dict[str, Any], is_array: IsArray) -> None:
        self._file = file
        self._namespace = namespace
        self._is_array = is_array
        self._restored = False
        self._saving = threading.Lock()  # an interrupted restart leaves its thread at work

    def save(self, names: list[str], processes: list[int], *, write: bool) -> str | None:
        """Returns what prevents it, if anything. Without `write`, it only checks."""
        if not write:
            return self._dump(names, processes, None)
        with self._saving:
            self._restored = False
            return self._dump(names, processes, self._file)

    def restore(self, processes: list[int]) -> None:
        self._namespace.update(self._arrive(self._load, processes))
        self._restored = True

    def discard_if_restored(self) -> None:
        if self._restored:
            with self._saving:
                if self._restored:
                    self._file.unlink(missing_ok=True)
                self._restored = False

    def _reducer(self, processes: list[int], with_data: bool) -> Reduce:
        raise NotImplementedError

    def _leave(self, values: dict[str, Any], with_data: bool) -> dict[str, Any]:
        """What is saved of the values."""
        return values

    def _arrive(self, load: Callable[[], dict[str, Any]], processes: list[int]) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self) -> dict[str, Any]:
        with open(self._file, "rb") as source:
            unpickler = pickle.Unpickler(source)
            return {name: unpickler.load() for name in unpickler.load()}

    def _dump(self, names: list[str], processes: list[int], file: Path | None) -> str | None:
        name = ""
        try:
            values = self._leave(look_up(names, self._namespace, self._is_array), file is not None)
            with open(file or os.devnull, "wb") as output:
                keeper = _Keeper(
                    output, array_paths(values, self._is_array), self._reducer(processes, file is not None)
                )
                keeper.dump(names)
                for name, value in values.items():
                    keeper.name = name
                    keeper.dump(value)
        except TravelError as error:
            return str(error)
        except Exception as error:
            return f"`{name}` cannot be saved: {error}."
        return None
