"""Bring the test cluster up for trying things by hand."""

import argparse
import contextlib
import signal
import sys

from . import Testbed, install, why_unavailable


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.testbed", description=__doc__)
    parser.add_argument("--prepare", action="store_true", help="only install and build what the cluster needs")
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(reason)
    if arguments.prepare:
        install.prepare()
        install.prepare_add_on("kueue")
        install.prepare_add_on("lws")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Testbed.start() as bed:
        print(f"export KUBECONFIG={bed.kubeconfig}")
        print(f"export TPU_NB_TESTBED={bed.folder}")
        print(f"export PATH={install.KUBERNETES / 'bin'}:$PATH")
        print("# The cluster is up. Ctrl-C takes it down.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
