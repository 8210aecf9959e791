#!/usr/bin/env python3
"""A stand-in for `vllm serve`, which needs a TPU. tests/serving/test_vllm_source.py checks it against vLLM's source.

It answers one request at a time, with its host's name and its own flags. A prompt that is a number takes that many
seconds. A model that is named as one of FAILURES fails so.
"""

import argparse
import json
import os
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FLAGS = ("--port", "--tensor-parallel-size", "--data-parallel-size", "--served-model-name", "--shutdown-timeout")
FLAGS += ("--max-model-len",)
LOG = ("Resolved architecture: ", "Loading weights from ", "Precompile all the subgraphs with possible input shapes.")
FAILURES = {
    "heads": "ValueError: Total number of attention heads (6) must be divisible by tensor parallel size (4).",
    "gated": "huggingface_hub.errors.GatedRepoError: 401 Client Error.",
}
turn, counts = threading.Lock(), {"waiting": [], "running": [], "answered": []}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        metrics = {
            "vllm:num_requests_waiting": len(counts["waiting"]),
            "vllm:num_requests_running": len(counts["running"]),
            "vllm:prompt_tokens_total": len(counts["answered"]),
            "vllm:time_to_first_token_seconds_count": len(counts["answered"]),
            "vllm:time_to_first_token_seconds_sum": sum(counts["answered"]),
        }
        text = "".join(f'{name}{{engine="0",model_name="a }} b"}} {value}\n' for name, value in metrics.items())
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        began, request = time.monotonic(), json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        counts["waiting"].append(self)
        with turn:
            counts["running"].append(counts["waiting"].pop())
            try:
                counts["answered"].append(time.monotonic() - began)
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
                self.say(socket.gethostname())
                time.sleep(float(prompt) if prompt[0].isdecimal() else 0)
                self.say(f" {' '.join(sys.argv[2:])} {os.environ.get('HF_TOKEN')} {prompt}")
                self.event("[DONE]")
                self.wfile.write(b"0\r\n\r\n")
            finally:
                counts["running"].pop()

    def say(self, text):
        choice = {"index": 0, "delta": {"content": text}}
        self.event(json.dumps({"id": "0", "object": "chat.completion.chunk", "choices": [choice]}))

    def event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for flag in FLAGS:
        parser.add_argument(flag)
    arguments = parser.parse_args()
    if os.environ.get("TPU_MULTIHOST_BACKEND") == "ray":
        import ray

        ray.init()
        assert ray.cluster_resources()["TPU"] == int(arguments.tensor_parallel_size)
    if failure := FAILURES.get(arguments.model.rpartition("/")[2]):
        sys.exit(f"(APIServer pid=1) {failure}\n" + "  a frame\n" * 50 + "RuntimeError: See root cause above.")
    for line in LOG:
        print(line)
    while arguments.model.startswith("/") and not os.path.exists(f"{arguments.model}/config.json"):
        time.sleep(0.1)
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("", int(arguments.port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
