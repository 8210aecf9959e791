"""`pip` on a host. An environment made by uv has no pip, so it is added on first use."""

import fcntl
import importlib.util
import os
import subprocess
import sys

if __name__ == "__main__":
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":  # the ranks of a host share its environment, so they take turns
        os.set_inheritable(turn := os.open(os.path.join(sys.prefix, "pyvenv.cfg"), os.O_RDONLY), True)
        fcntl.flock(turn, fcntl.LOCK_EX)
    if not importlib.util.find_spec("pip"):
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    os.execv(sys.executable, [sys.executable, "-m", "pip", *sys.argv[1:]])
