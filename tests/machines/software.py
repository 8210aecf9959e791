"""What the machines have, and what they can fetch. It is made once, outside the checkout."""

import json
import shutil
import sys
import tarfile

from tests.places_of_work.environments import conda_python
from tests.testbed import install
from tests.testbed.util import locked
from tpu_nb._model.spec import version_of

MINOR = "{}.{}".format(*sys.version_info)


def install_openssh():
    with locked(install.CACHE / "install.lock"):
        install.install_debian_packages({"openssh-server": "/usr/sbin/sshd", "openssh-client": "ssh", "iproute2": "ip"})


def old_python():
    """As Ubuntu 22.04's: 3.10, with neither pip nor the means to make it."""
    prefix = conda_python("3.10").parents[1]
    for name in ("ensurepip", "site-packages/pip"):
        shutil.rmtree(prefix / "lib/python3.10" / name, ignore_errors=True)
    return prefix


def wheels():
    pins = (f"{name}=={version_of(name)}" for name in ("jax", "ipython", "cloudpickle", "uv", "grain", "tqdm"))
    return install.download_wheels(list(pins))


def python_mirror():
    """A stand-in for the builds that uv fetches from GitHub: conda-forge's Python, packed and listed as those are."""

    def pack(folder):
        prefix = conda_python(MINOR).parents[1]
        [record] = prefix.glob("conda-meta/python-3*.json")
        major, minor, patch = map(int, json.loads(record.read_text())["version"].split("."))
        left_out = ("conda-meta", "/include", "/share", "/man", "/ssl", "_sysconfigdata_x86", ".a")

        def chosen(entry):
            return None if entry.name.endswith(left_out) or "_sysconfigdata_x86" in entry.name else entry

        with tarfile.open(folder / "python.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(prefix, "python", filter=chosen)
        build = {"name": "cpython", "arch": {"family": "x86_64", "variant": None}, "os": "linux", "libc": "gnu"}
        build |= {"major": major, "minor": minor, "patch": patch, "prerelease": "", "variant": None, "sha256": None}
        listed = {
            f"cpython-{major}.{minor}.{patch}-linux-x86_64-gnu": {**build, "url": (folder / "python.tar.gz").as_uri()}
        }
        (folder / "builds.json").write_text(json.dumps(listed))

    folder = install.CACHE / f"python-mirror-{MINOR}"
    with locked(install.CACHE / "mirror.lock"):
        install._once(folder, "packing a Python for uv", pack)
    return folder
