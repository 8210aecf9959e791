"""A host's Python environment: a virtual one on top of the image's, with what the image lacks.

Installs go into that layer, so they need no root in a pod and leave the user's own environment alone on the local
cluster.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import secrets
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

from tpu_nb._protocol import messages
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._protocol.environ import FRAMEWORK_VARIABLE, SLICES_VARIABLE, STORAGE_VARIABLE, WITNESS_VARIABLE
from tpu_nb._worker.frameworks.base import startup
from tpu_nb._worker.frameworks.chips import clear_chip_lock
from tpu_nb._worker.supervisor import uv
from tpu_nb._worker.supervisor.layers import Layer, can_be_kept
from tpu_nb._worker.supervisor.output import Log
from tpu_nb._worker.units import canonical, without_passwords

_UNREACHABLE = re.compile(r"NewConnectionError|ConnectTimeoutError|ProxyError|NameResolutionError|connection broken")
_RAY_WITH_EXTRAS = ("ray", "aiohttp_cors", "tensorboardX")  # the last two stand for ray[default] and ray[train]


class InstallError(Exception):
    pass


def why_not_started(error: Exception) -> str:
    return str(error) if isinstance(error, InstallError | OSError) else f"{type(error).__name__}: {error}"


class Environment:
    def __init__(self, config: WorkerConfig, host: int) -> None:
        self._config = config
        self.folder = Path(config.scratch) / f"host-{host}"
        self.workdir = self.folder / "work"
        self.venv = self.folder / "venv"
        self._packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(self.venv)}))
        self.python = self.venv / "bin" / "python"
        self.start = self.workdir / config.folder
        self._storage = config.storage
        self._ready: tuple[object, asyncio.Future[None]] | None = None
        self._below = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]

    def variables(self) -> dict[str, str]:
        defaults = {
            "PYTHONHASHSEED": "0",  # hosts must iterate over a set in the same order, or they trace different programs
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_INPUT": "1",
            "PIP_PROGRESS_BAR": "off",
        }
        if self._storage:
            defaults[STORAGE_VARIABLE] = self._storage
        return {
            **defaults,
            **os.environ,
            **self._python_path(),
            FRAMEWORK_VARIABLE: self._config.framework,
            SLICES_VARIABLE: str(self._config.num_slices),
            "VIRTUAL_ENV": str(self.venv),
            "IPYTHONDIR": str(self.folder / "ipython"),
            "PATH": os.pathsep.join([str(self.venv / "bin"), os.environ.get("PATH", os.defpath)]),
        }

    def _python_path(self) -> dict[str, str]:
        """As if Python were started where cells start."""
        paths = [
            os.path.normpath(self.start / path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path
        ]
        return {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}

    def packages(self) -> dict[str, int]:
        """What has been installed here, and when."""
        installed = (path for path in self._packages.iterdir() if path.stem not in ("tpu_nb", "__pycache__"))
        return {path.name: path.stat().st_mtime_ns for path in installed if path.suffix}

    async def make_ready(self, port: int, trial: messages.TrialStart | None, log: Log) -> None:
        """For the Pythons that will meet at this port. It is done once, however many of them ask."""
        if not self._ready or self._ready[0] != (port, trial) or self._config.ranks_per_host == 1:
            if self._config.own_machine:
                clear_chip_lock()
            if trial:
                log.begin_trial(trial["key"])
            work = asyncio.to_thread(self._begin_trial, trial["folder"]) if trial else asyncio.sleep(0)
            self._ready = (port, trial), asyncio.ensure_future(work)
        await self._ready[1]

    def _begin_trial(self, folder: str) -> None:
        """It must not find what the one before has left."""
        self._storage = self._storage and str(Path(self._storage).with_name(folder))
        self.workdir.with_name("sent.json").unlink(missing_ok=True)
        old = self.workdir.with_name(f"work-{secrets.token_hex(4)}")  # so that what cannot be removed is out of the way
        with contextlib.suppress(FileNotFoundError):
            self.workdir.rename(old)
        shutil.rmtree(old, ignore_errors=True)
        self._make_workdir()

    def _make_workdir(self) -> None:
        self.start.mkdir(parents=True, exist_ok=True)
        for name, target in self._config.links.items():
            (self.start / name).symlink_to(target)

    async def prepare(self, log: Log, note: Callable[[str], None]) -> None:
        self._make_workdir()
        self._create()
        ours, theirs = self._missing(), self._config.pip
        # Together, so that pip can find versions that suit both. But one hash makes it want a hash for everything.
        kept = self._config.kept_packages
        are_apart = any("--hash" in line for line in theirs) or (kept and not can_be_kept(theirs))
        for requirements in filter(None, [ours, theirs] if are_apart else [[*ours, *theirs]]):
            if not kept or not can_be_kept(requirements):
                await self._install(requirements, log, note)
                continue
            layer = Layer(Path(kept), [*requirements, *self._config.constraints], self._below)
            async with layer.turn():
                if not layer.is_whole:
                    await self._install(requirements, log, note, layer)
                    layer.seal(self.python)
            layer.copy_scripts(self.python)
            self._below.insert(0, str(layer.packages))
            self._write_paths()

    async def _install(
        self, requirements: list[str], log: Log, note: Callable[[str], None], layer: Layer | None = None
    ) -> None:
        names = [without_passwords(line).partition(" --")[0] for line in requirements if not line.startswith("-")]
        note(f"Installing {', '.join(names[:6])}{' and more' if names[6:] else ''}")
        file = self.folder / "requirements.txt"
        (self.folder / "constraints.txt").write_text("\n".join(self._config.constraints), encoding="utf-8")
        locked = ["-c constraints.txt"] if self._config.constraints else []
        file.write_text("\n".join([*requirements, *locked]), encoding="utf-8")
        pip, flags = self.venv / "bin" / "pip", ["-r", str(file), *(["--prefix", layer.clear()] if layer else [])]
        if uv.is_worth_it(requirements, _version) and (
            ready := await uv.command(pip, self.folder / "uv", self.variables())
        ):
            with uv.showing([str(self._packages), *self._below], layer.packages if layer else self._packages):
                if not await self._run([*ready[0], f"--python={self.python}", *flags], ready[1], log):
                    return
            log.write("stdout", ["uv could not install the packages, so pip tries."])
        command = [str(pip), "install", "--no-compile", "--no-warn-script-location", *flags]
        if lines := await self._run(command, self.variables(), log):
            raise self._failure(lines)

    def _create(self) -> None:
        venv.EnvBuilder(symlinks=True).create(self.venv)
        packages = self._packages
        if self._config.own_machine:
            with zipfile.ZipFile(sys.argv[0]) as worker:
                worker.extractall(packages, [name for name in worker.namelist() if name.startswith("tpu_nb/")])
        else:
            (packages / "tpu_nb").symlink_to(Path(sys.argv[0], "tpu_nb"))
        self._write_paths()
        # The `pip` of the environment below would install into that one.
        for name in ("pip", "pip3"):
            script = self.venv / "bin" / name
            script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m tpu_nb._worker.run_pip "$@"\n')
            script.chmod(0o755)

    def _write_paths(self) -> None:
        lines = [
            *(f"import site; site.addsitedir({path!a})" for path in filter(None, [*self._below, self._config.tools])),
            "import tpu_nb._worker.installs as installs; installs.watch_pip()",
            f"import os, tpu_nb._worker.frameworks.{self._config.framework}.joining as joining; joining.install(); "
            f"os.getenv({WITNESS_VARIABLE!r}) and "
            "__import__('tpu_nb._worker.executor.witness', fromlist=['install']).install(joining)",
        ]
        (self._packages / "tpu_nb.pth").write_text("\n".join(lines) + "\n")

    def _missing(self) -> list[str]:
        pins = self._config.pins
        chosen = {
            canonical(re.split(r"[^\w.-]", line, maxsplit=1)[0])
            for line in (*self._config.pip, *self._config.constraints)
        }
        lacking = (name for name in ("ipython", "cloudpickle") if name not in chosen and not _version(name))
        needed = [f"{name}=={pins[name]}" for name in lacking]
        if self._config.joins:
            needed += startup(self._config.framework).requirements(self._config, chosen, _version)
        if "ray" in pins and not all(map(_version, _RAY_WITH_EXTRAS)):
            needed.append("ray[default,train]" + ("" if "ray" in chosen else f"=={_version('ray') or pins['ray']}"))
        return needed

    async def _run(self, command: list[str], variables: dict[str, str], log: Log) -> list[str]:
        """What it said, if it failed."""
        process = await asyncio.create_subprocess_exec(
            *command,
            env=variables,
            cwd=self.start,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            limit=16 << 20,
        )
        assert process.stdout
        said: deque[str] = deque(maxlen=1000)
        async for raw in process.stdout:
            line = without_passwords(raw.decode(errors="replace").rstrip())
            log.write("stdout", [line])
            if not line.startswith("Requirement already satisfied"):
                said.append(f"  {line[:500]}")
        return (list(said) or [f"  It exited with code {code}."]) if (code := await process.wait()) else []

    def _failure(self, lines: list[str]) -> InstallError:
        other_way = "install them there yourself" if self._config.has_keeper else "use an image= that has them"
        advice = (
            "The package index cannot be reached from the hosts. Give them a route to it, name a mirror with "
            f'env={{"PIP_INDEX_URL": ...}}, or {other_way}.'
            if any(map(_UNREACHABLE.search, lines))
            else f"Correct pip=, or {other_way}."
        )
        return InstallError("\n".join(["pip could not install the packages:", *lines[-20:], advice]))


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
