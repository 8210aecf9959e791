"""The worker's source, as it travels with a job."""

from __future__ import annotations

import functools
import io
from pathlib import Path


@functools.cache
def worker_zip() -> bytes:
    """An archive that Python can run. The same source always gives the same bytes."""
    return runnable("_worker", ["errors.py", "host.py", "_protocol/*.py", "_worker/**/*.py"])


def runnable(main: str, patterns: list[str]) -> bytes:
    """These files of tpu_nb, which start at the `main.py` of the package `main`."""
    package = Path(__file__).parents[1]
    sources = [path for pattern in patterns for path in sorted(package.glob(pattern))]
    files = {
        "__main__.py": f"from tpu_nb.{main}.main import main\n\nmain()\n".encode(),
        "tpu_nb/__init__.py": b"",
        **{path.relative_to(package.parent).as_posix(): path.read_bytes() for path in sources},
    }
    return zipped(files)


def zipped(files: dict[str, bytes]) -> bytes:
    import zipfile  # slow to import

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, source in files.items():
            writer.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return archive.getvalue()
