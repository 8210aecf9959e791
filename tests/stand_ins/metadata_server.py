"""A stand-in for a VM's metadata server, with the keys that JAX reads on a TPU VM. It listens on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_INSTANCE = "/computeMetadata/v1/instance/"


def slice_attributes(accelerator, addresses, worker, **variables):
    variables = {"ACCELERATOR_TYPE": accelerator, "WORKER_ID": worker, **variables}
    return {
        "agent-worker-number": str(worker),
        "worker-network-endpoints": ",".join(f"unknown:{n}:{address}" for n, address in enumerate(addresses)),
        "tpu-env": "".join(f"{name}: '{value}'\n" for name, value in variables.items()),
    }


class MetadataServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.2,), name="metadata", daemon=True).start()

    def reset(self):
        self.attributes, self.token, self.asked = {}, None, []

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        self.asked.append(path)
        if path == "service-accounts/default/token" and self.token:
            return json.dumps({"access_token": self.token(), "expires_in": 3600, "token_type": "Bearer"})
        if path == "attributes/?recursive=true":
            return json.dumps(self.attributes)
        return self.attributes.get(path.removeprefix("attributes/"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_meant = self.headers.get("Metadata-Flavor") == "Google" and self.path.startswith(_INSTANCE)
        text = self.server.answer(self.path.removeprefix(_INSTANCE)) if is_meant else None
        self.send_response(403 if not is_meant else 404 if text is None else 200)
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *_):
        pass
