"""Prints the tables of docs/benchmarks.md. It needs Linux and, for the test cluster, root."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PARTS = ("peers", "files", "starting", "links", "scale", "full_pod", "cluster", "ssh", "serving")
QUIET_PEERS = {"RAY_DEDUP_LOGS": "0", "RAY_USAGE_STATS_ENABLED": "0", "JAX_PLATFORMS": "cpu"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}")
        if arguments.here:
            run_here(part)
            continue
        # Ray asks cloud metadata servers who hosts it, so it gets a network that has only loopback.
        offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        subprocess.run([*(offline if part == "peers" else []), sys.executable, __file__, "--here", part], check=True)


def run_here(part):
    sys.path.append(str(Path(__file__).parents[1]))  # for the test cluster
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QUIET_PEERS, TPU_NB_HOME=f"{folder}/home", IPYTHONDIR=f"{folder}/ipython", RAY_TMPDIR=folder)
        (workdir := Path(folder, "work")).mkdir()
        importlib.import_module(part).run(workdir)


if __name__ == "__main__":
    main()
