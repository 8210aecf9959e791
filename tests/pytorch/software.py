"""conda-forge's CPU builds of PyTorch, each in a folder of its own. The tests' Python has no torch."""

import sys

from tests.testbed import install
from tests.testbed.util import locked, run

MINOR = "{}.{}".format(*sys.version_info)
TORCH, TORCH_XLA = "2.13", "2.9"


def prefix(version=TORCH):
    def fill(folder):
        install._install_from_conda_forge(folder, [f"python {MINOR}.*", f"pytorch {version}.* cpu_generic*"])
        (folder / "runtime").mkdir()  # the system's are too old, and the first that is loaded stays
        for library in ("libstdc++.so.6", "libgcc_s.so.1"):
            (folder / "runtime" / library).symlink_to(f"../lib/{library}")
        if version == TORCH_XLA:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages(folder)]
            run(*pip, f"torch_xla=={version}.0")

    folder = install.CACHE / f"torch-{version}-python-{MINOR}"
    with locked(install.CACHE / "torch.lock"):
        install._once(folder, f"installing PyTorch {version}", fill)
    return folder


def packages(folder):
    return f"{folder}/lib/python{MINOR}/site-packages"


def variables(place=None, version=TORCH):
    """Under which a Python finds it: on the hosts of this place, or on this machine."""
    folder = prefix(version)
    if place and place.testbed:
        if not (place.testbed.wheels / folder.name).exists():
            run("cp", "--archive", "--link", folder, place.testbed.wheels)
        folder = f"/wheels/{folder.name}"
    return {"PYTHONPATH": packages(folder), "LD_LIBRARY_PATH": f"{folder}/runtime"}
