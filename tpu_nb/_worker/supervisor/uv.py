"""Installing with uv, where it is sure to take the same packages as pip. In any doubt or failure, pip does it.

uv reads neither pip.conf nor `PIP_*`, and sees only the packages in the folder that it installs to.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import importlib.metadata
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tpu_nb._worker.units import canonical

_UV = "uv>=0.8,<1"
_BY_NAME = re.compile(r"(\w[\w.-]*)\s*(\[[\w\s,.-]*\])?\s*([<>=!~][\w\s<>=!~.,*+]*)?(;[^@/]*)?")
_LARGE = ("jax", "torch", "torch-tpu", "torch-xla", "ray")
_FEWEST = 3  # packages that are not large, to make up for fetching uv
# With several indexes, uv and pip choose differently. So that is among the settings which leave the work to pip.
_HARMLESS = {
    *("cache-dir", "no-cache-dir", "config-file", "disable-pip-version-check", "no-input", "no-color", "progress-bar"),
    *("quiet", "verbose", "retries", "root-user-action", "break-system-packages", "no-warn-script-location"),
}
_CARRIED = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE", "timeout": "UV_HTTP_TIMEOUT"}


def is_worth_it(requirements: Sequence[str], present: Callable[[str], object]) -> bool:
    matches = [_BY_NAME.fullmatch(line) for line in requirements]
    lacking = [canonical(it[1]) for it in matches if it and (it[2] or not present(it[1]))]
    is_plain = all(matches) and not any(re.search(r"\.(whl|zip|gz|tgz|bz2)\b|--", line) for line in requirements)
    return is_plain and (len(lacking) >= _FEWEST or any(name in _LARGE for name in lacking))


def as_for_uv(pip_config: str) -> tuple[list[str], dict[str, str]] | None:
    """Flags and variables for what `pip config list` has printed. None if it has a setting that we cannot carry."""
    found = re.findall(r"^(global|install|:env:)\.([^=]+)=(.*)$", pip_config, re.MULTILINE)
    found.sort(key=lambda it: ("global", "install", ":env:").index(it[0]))
    settings = {name.removeprefix("default-"): str(ast.literal_eval(value)) for _, name, value in found}
    settings = {name: value for name, value in settings.items() if value and name not in _HARMLESS}
    links = settings.pop("find-links", "").split()
    flags = ["--no-index"] if settings.pop("no-index", "").lower() in ("1", "true", "yes", "on", "y", "t") else []
    if settings.keys() - _CARRIED.keys() or "," in "".join(links):
        return None
    variables = {_CARRIED[name]: value for name, value in settings.items()}  # a URL may hold a password
    return flags, variables | ({"UV_FIND_LINKS": ",".join(links)} if links else {})


async def command(pip: Path, folder: Path, variables: Mapping[str, str]) -> tuple[list[str], dict[str, str]] | None:
    """`uv pip install` and its variables. If the host has no uv, it is fetched into `folder`, as pip would."""

    async def ask_pip(*arguments: str) -> str | None:
        process = await asyncio.create_subprocess_exec(
            pip, *arguments, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        said = (await process.communicate())[0]
        return None if process.returncode else said.decode(errors="replace")

    def find() -> str | None:
        return shutil.which("uv", path=f"{folder}/bin:{variables['PATH']}")

    fetch = "install", "--no-deps", "--no-compile", "--only-binary=uv", "--retries=0", f"--target={folder}", _UV
    config, _ = await asyncio.gather(ask_pip("config", "list"), asyncio.sleep(0) if find() else ask_pip(*fetch))
    if config is None or not (settings := as_for_uv(config)) or not (uv := find()):
        return None
    own = {name: value for name, value in variables.items() if not name.startswith("UV_")}  # which pip would not heed
    own |= {"SSL_CERT_FILE": bundle} if (bundle := own.get("REQUESTS_CA_BUNDLE")) else {}
    flags = ["--no-config", "--no-progress", "--color=never", f"--cache-dir={folder}/cache", *settings[0]]
    return [uv, "pip", "install", *flags], own | settings[1]


@contextlib.contextmanager
def showing(below: list[str], target: Path) -> Iterator[None]:
    """Meanwhile `target` has the metadata of the packages below it. uv can remove that, and never their files."""
    target.mkdir(parents=True, exist_ok=True)
    seen, stubs = set(), []
    for package in importlib.metadata.distributions(path=[str(target), *below]):
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{field}: *([\w.!+-]+)\s*$", text, re.MULTILINE) for field in ("Name", "Version"))
        if name and version and canonical(name[1]) not in seen:
            seen.add(canonical(name[1]))
            if package.locate_file("") != target:
                stubs.append((target / f"{canonical(name[1]).replace('-', '_')}-{version[1]}.dist-info", text))
    try:
        for stub, text in stubs:
            stub.mkdir()
            (stub / "METADATA").write_text(text, encoding="utf-8")
            (stub / "RECORD").write_text("".join(f"{stub.name}/{name},,\n" for name in ("METADATA", "RECORD")))
        yield
    finally:
        for stub, _ in stubs:
            if not (stub / "INSTALLER").exists():  # or it is a real one by now
                shutil.rmtree(stub, ignore_errors=True)
