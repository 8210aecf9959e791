"""The notebook of a fault campaign: a process of its own, so that it can be killed.

It reads one order a line, and answers each on a line that begins with "=". All else that it prints is the screen.
"""

import builtins
import contextlib
import gc
import itertools
import json
import signal
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import urllib3

import tpu_nb
from tpu_nb._api.made import last_slice
from tpu_nb.errors import TpuError

MOVING = "Data is on its way"


def plain(tpu, number):
    return tpu.run(f"value = cell({number})")


def background(tpu, number):
    cell = tpu.start(f"value = cell({number})")
    with contextlib.suppress(TpuError):  # the cell hears of a loss too
        tpu.pull("host")
    return cell.wait()


def push(tpu, number):
    data = np.random.default_rng(number).bytes(12 << 20)
    print(MOVING, flush=True)
    return tpu.run(f"assert zlib.crc32(data) == {zlib.crc32(data)}; value = cell({number})", inputs={"data": data})


def transfers(tpu, number):
    data = np.random.default_rng(number).bytes(4 << 20)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "up.bin").write_bytes(data)
        print(MOVING, flush=True)
        tpu.upload(Path(folder, "up.bin"))
        result = tpu.run(
            f"assert zlib.crc32(Path('up.bin').read_bytes()) == {zlib.crc32(data)}; value = cell({number})"
        )
        assert tpu.download("up.bin", Path(folder, "down.bin"), host=1).read_bytes() == data
    return result


def debugger(tpu, number):
    return tpu.run(f"value = cell({number}, stops=True)")


WORK = {work.__name__: work for work in (plain, background, push, transfers, debugger)}


def obey(tpu, order):
    if "stop" in order:
        tpu.stop()
        return {}
    if "leaks" in order:
        threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        for pool in gc.get_objects():  # a connection that waits in a pool for the next request is no leak
            if isinstance(pool, urllib3.PoolManager):
                pool.clear()
        return {"threads": threads, "sockets": psutil.Process().net_connections("all")}
    result = (
        tpu.run(order["setup"], setup="counting") if "setup" in order else WORK[order["work"]](tpu, order["number"])
    )
    return {"stdout": result.stdout, "values": tpu.pull("value", each=True)}


def answer(work):
    try:
        found = work()
    except TpuError as error:
        found = {"error": [kind.__name__ for kind in type(error).__mro__], "message": str(error)}
    print(f"\n={json.dumps(found)}", flush=True)


def main():
    typed = itertools.cycle(["p number", "all p host", "host 1", "c"])
    builtins.input = lambda prompt: time.sleep(0.08) or next(typed)
    target, namespace, shape, options = json.loads(sys.argv[1])
    cluster = tpu_nb.connect(target, namespace=namespace)
    answer(lambda: cluster.slice(shape, name="campaign", **options) and {})
    tpu = last_slice()
    signal.signal(signal.SIGUSR1, lambda *_: (job := tpu._session.connector.job) and job.link and job.link.cut())
    for line in sys.stdin:
        answer(lambda: obey(tpu, json.loads(line)))  # noqa: B023


if __name__ == "__main__":
    main()
