"""Network namespaces that last as long as this process holds them. No route leads out of any."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

from tests.testbed.util import run

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    def __init__(self):
        def make():
            _check(_libc.unshare(_CLONE_NEWNET))
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self._descriptor = _in_a_thread(make)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    def ip(self, *commands):
        run("nsenter", f"--net={self.path}", "ip", "-batch", "-", input="\n".join(commands) + "\n")

    def inside(self, function):
        """Calls it there. A socket that it makes stays there, whichever thread uses it."""

        def enter_and_call():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            return function()

        return _in_a_thread(enter_and_call)

    def close(self):
        os.close(self._descriptor)


def _in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
