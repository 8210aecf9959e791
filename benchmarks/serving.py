"""The time to a real model's first token through `service.url`, beside a direct connection to the same server."""

import ctypes
import functools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
from measuring import duration, head, row

import tpu_nb
from tests.places import Place
from tests.serving import engine
from tests.testbed import Testbed

PORT, ROUNDS = 18000, 60
CLONE_NEWNET = 0x40000000


def run(workdir):
    head("To the first token", "Direct", "Through url", "More", "url ÷ direct")
    options = {"init_jax": False, "workdir": None}
    command, model = engine.command(PORT, engine.prefix() / "model")
    os.environ.update(HF_HUB_OFFLINE="1")  # only now, because a new machine has just fetched the model
    service = tpu_nb.connect("local").slice("v5e-4", env=engine.variables(), **options).serve(command, port=PORT)
    compare("Local cluster", service, model, os.getpid())
    with Testbed.start() as bed:
        bed.regroup({"pool": "2x2"})
        place = Place("kube://", {"KUBECONFIG": str(bed.kubeconfig)}, bed)
        command, model = engine.command(PORT)
        service = place.slice("v5e-4", env=engine.variables(place), **options).serve(command, port=PORT)
        service.wait()
        [server] = (it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"][1:] == command[1:])
        compare("Test cluster", service, model, server.pid)


def compare(title, service, model, neighbour):
    """The direct client runs in the network of the process `neighbour`."""

    def enter():
        with open(f"/proc/{neighbour}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0

    service.wait()
    try:
        with ThreadPoolExecutor(1, initializer=enter) as inside:
            for how, headers in (("a kept connection", {}), ("a new connection", {"Connection": "close"})):
                client = functools.partial(openai.OpenAI, api_key="none", default_headers=headers)
                direct, ours = client(base_url=f"http://127.0.0.1:{PORT}/v1"), client(base_url=f"{service.url}/v1")
                pairs = [
                    (inside.submit(first_token, direct, model).result(), first_token(ours, model))
                    for _ in range(ROUNDS)
                ]
                theirs, mine = (statistics.median(times) for times in zip(*pairs, strict=True))
                more = statistics.median(second - first for first, second in pairs)
                row(f"{title}, {how}", duration(theirs), duration(mine), duration(more), f"{mine / theirs:.2f}")
    finally:
        service.delete()


def first_token(client, model):
    time.sleep(0.1)  # or what one request leaves to do would slow the other
    started, messages = time.perf_counter(), [{"role": "user", "content": "Hello"}]
    reply = client.chat.completions.create(model=model, messages=messages, stream=True, max_tokens=2, temperature=0)
    times = [time.perf_counter() for chunk in reply if chunk.choices and chunk.choices[0].delta.content]
    return times[0] - started
