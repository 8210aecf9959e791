"""The Python that a host runs: one of the machine's own, or one that uv brings and that is kept for later jobs."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from tpu_nb._keeper.store import locked, machine_home, make_private
from tpu_nb._worker.units import without_passwords
from tpu_nb.errors import TpuError

_NAMES = ("python3", "python", *(f"python3.{minor}" for minor in range(11, 16)))
_PROBE = """
import importlib.metadata, importlib.util, json, sys
jax = next((it.version for it in importlib.metadata.distributions(name="jax")), None)
print(json.dumps([sys.executable, "%d.%d" % sys.version_info[:2], jax, bool(importlib.util.find_spec("pip"))]))
"""


class Python(TypedDict):
    path: str
    minor: str  # such as "3.12"
    jax: str | None
    has_pip: bool


def tools() -> Path:
    """Where pip and uv are put for a machine that lacks them."""
    return machine_home() / "tools"


def own(path: str | None) -> list[Python]:
    """Those on this `PATH`, the first first."""
    found: dict[str, Python] = {}
    for program in filter(None, (shutil.which(name, path=path) for name in _NAMES)):
        if any(it["minor"] == Path(program).name.removeprefix("python") for it in found.values()):
            continue
        done = subprocess.run([program, "-c", _PROBE], capture_output=True, cwd="/", stdin=subprocess.DEVNULL)
        if done.returncode == 0:
            real, minor, jax, has_pip = json.loads(done.stdout.splitlines()[-1])
            found.setdefault(os.path.dirname(real) + minor, Python(path=real, minor=minor, jax=jax, has_pip=has_pip))
    return list(found.values())


def bring(minor: str, say: Callable[[str], None]) -> Path:
    folder = machine_home() / "pythons"
    make_private(machine_home())
    with locked(machine_home() / ".python.lock"):  # machines may share their home
        if not _brought(folder, minor):
            say(f"Installing Python {minor}")
            if not (uv := tools() / "uv/bin/uv").exists():
                pip = [sys.executable, "-m", "pip", "install", "--no-input", "--upgrade", "--only-binary=uv", "uv"]
                advice = 'Give the machines a route to a package index, or name a mirror: env={"PIP_INDEX_URL": ...}'
                _run([*pip, "--target", str(tools() / "uv")], minor, advice, PYTHONPATH=str(tools()))
            advice = 'uv takes it from GitHub. For a mirror: env={"UV_PYTHON_INSTALL_MIRROR": ...}'
            _run([str(uv), "python", "install", "--no-bin", "--no-cache", "-i", str(folder), minor], minor, advice)
    return _brought(folder, minor)[-1]


def _brought(folder: Path, minor: str) -> list[Path]:
    return sorted(folder.glob(f"cpython-{minor}.*/bin/python{minor}"))


def _run(command: list[str], minor: str, advice: str, **variables: str) -> None:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n  ".join(without_passwords(done.stderr).strip().splitlines()[-6:])
        raise TpuError(f"it has no Python {minor}, and none could be installed:\n  {said}\n{advice}")
