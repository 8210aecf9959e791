"""Whether this machine can run the test cluster."""

import os
import platform
import shutil
import subprocess

from . import cgroups


def why_unavailable(needs_cgroups=True):
    """One line that says why the cluster cannot run here, or None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"the test cluster needs Linux on x86_64, not {platform.system()} on {platform.machine()}"
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if not shutil.which("apt-get") or not os.path.islink("/bin"):
        return "the test cluster needs Debian or a relative of it, with a merged /usr"
    if needs_cgroups and (reason := cgroups.why_unusable()):
        return f"the test cluster needs {reason}"
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode:
        return "the test cluster needs the right to make network, mount and PID namespaces"
    return None
