import shutil
import socket

import openai
import pytest

import tpu_nb
from tests.places import ROOT
from tpu_nb._manifests import rights

# A server of the user's own, which listens only on loopback.
SERVER = """
import os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from words import WORD

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{WORD} {sys.argv[2:]} {os.environ.get('KEY')} {os.getpid()}".encode())

print("listening")
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
RAY_APP = """
import os
from ray import serve
from words import WORD

@serve.deployment(ray_actor_options={"resources": {"TPU": 4}, "num_cpus": 0})
class Model:
    async def __call__(self, request):
        return f"{WORD} {os.environ['KEY']}"

app = Model.bind()
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name, text in {"server.py": SERVER, "app.py": RAY_APP, "words.py": "WORD = 'one'"}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def local(local):
    yield local
    for service in local.cluster.services():
        service.delete()


@pytest.fixture
def kube(kube):
    """Two slices of one host, a node without TPUs, and a user who has the shipped Role."""
    rules = rights.roles()[0]["rules"]
    kube.variables["KUBECONFIG"] = str(kube.testbed.user_kubeconfig(kube.namespace, rules))
    kube.cluster = tpu_nb.connect("kube://", kubeconfig=kube.variables["KUBECONFIG"])
    regroup(kube, {"a": "2x2", "b": "2x2"})
    return kube


def regroup(kube, pools):
    kube.testbed.regroup(pools)
    kube.testbed.kubectl("taint", "node", kube.testbed.nodes[-1], "google.com/tpu-")


def with_stand_in(kube, shape="v5e-4", env=None, **options):
    """A slice on which `vllm` is the stand-in."""
    (kube.testbed.wheels / "bin").mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/stand_ins/vllm.py", kube.testbed.wheels / "bin/vllm")
    variables = {"PATH": "/wheels/bin:/usr/local/bin:/usr/bin", **(env or {})}
    return kube.slice(shape, image=kube.testbed.image, env=variables, **options)


def pieces(service, prompt, model="any", **options):
    """Of a reply, through the stock client."""
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0) as client:
        messages = [{"role": "user", "content": prompt}]
        for chunk in client.chat.completions.create(model=model, messages=messages, stream=True, **options):
            if chunk.choices and chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content


def reply(service, prompt="hi", model="any", **options):
    return "".join(pieces(service, prompt, model, **options))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
